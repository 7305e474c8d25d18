import itertools

import numpy as np
import pytest

from ncnnq.runtime.layers.reduction import Reduce
from support.graphs import noise
from support.layers import RANKS, check, check_refused, run


@pytest.mark.parametrize("operation", Reduce, ids=lambda operation: operation.name)
def test_operations(operation):
    x = noise((4, 3, 5))
    x = np.abs(x) + 0.1 if operation == Reduce.LOG_SUM else x
    check("Reduction", x, operation=operation, coeff=0.5)
    check("Reduction", x, operation=operation, reduce_all=0, axes=(-1, 0), fixbug0=1)


@pytest.mark.parametrize("keepdims", [0, 1])
@pytest.mark.parametrize("shape", RANKS)
def test_every_set_of_axes(shape, keepdims):
    params = {"operation": Reduce.MEAN, "reduce_all": 0, "keepdims": keepdims, "fixbug0": 1}
    for count in range(1, len(shape) + 1):
        for axes in itertools.combinations(range(len(shape)), count):
            check("Reduction", shape, axes=axes, **params)


@pytest.mark.parametrize("shape", RANKS)
def test_softmax_and_cumulative_sum(shape):
    for axis in range(-1, len(shape)):
        check("Softmax", noise(shape) * 3 + 200, axis=axis, fixbug0=1)
        check("CumulativeSum", shape, axis=axis)


def test_arg_max():
    # The wheel is built without this layer.
    x = np.array([[1, 7], [3, 7]], np.float32)
    assert run("ArgMax", x).tolist() == [[3]]
    assert run("ArgMax", x, topk=3, out_max_val=1).tolist() == [[7, 7, 3], [3, 1, 2]]


def test_refusals():
    check_refused("fixbug0", "Softmax", (4, 3), axis=1)
    check_refused("fixbug0", "Reduction", (4, 3), axes=(1,))
    check_refused("(4, 3) has no axis 2", "Softmax", (4, 3), axis=2, fixbug0=1)
    check_refused("no axes", "Reduction", (4, 3), reduce_all=0)
