import numpy as np
import pytest

from ncnnq.runtime import Net
from support.graphs import graph_of, noise
from support.layers import RANKS, check, check_refused, make, run
from support.wheel import assert_close, run_wheel

AXES = [(shape, axis) for shape in RANKS for axis in range(-1, len(shape))]


@pytest.mark.parametrize(("shape", "axis"), AXES)
def test_concat(shape, axis):
    other = list(shape)
    other[axis] = 4
    check("Concat", shape, tuple(other), shape, axis=axis)


@pytest.mark.parametrize(("shape", "axis"), AXES)
def test_slice(shape, axis):
    shape = tuple(size + 4 for size in shape)
    check("Slice", shape, outputs=3, axis=axis, slices=(1, -233, -233))
    check("Slice", shape, outputs=2, axis=axis, slices=(4, shape[axis] - 4))
    check("Slice", shape, outputs=3, axis=axis, indices=(2, -1))


@pytest.mark.parametrize("shape", RANKS)
def test_tile(shape):
    for axis in range(len(shape)):
        check("Tile", shape, axis=axis, tiles=2)
    for repeats in [(2,), (1, 1), (2, 1, 3), (2, 3, 1, 2)]:
        check("Tile", shape, repeats=repeats)


@pytest.mark.parametrize("load_type", [0, 1])
@pytest.mark.parametrize("rank", range(1, 5))
def test_memory_data(rank, load_type):
    sizes = dict(zip("whcd"[:rank], (5, 3, 4, 2), strict=False))
    graph = graph_of(make("MemoryData", 0, load_type=load_type, **sizes))
    assert_close(Net(graph).run({})["out0"], run_wheel(graph, {})["out0"], 0)


@pytest.mark.parametrize("shape", RANKS)
def test_layers_that_change_nothing(shape):
    check("Noop", shape)
    check("DeepCopy", shape)
    check("Packing", shape)
    np.testing.assert_array_equal(run("Packing", shape, out_elempack=4), noise(shape))


def test_refusals():
    check_refused("(4, 3) and (4, 2) on axis 0", "Concat", (4, 3), (4, 2))
    check_refused("(4, 3) and (3,)", "Concat", (4, 3), (3,))
    check_refused("int8", "Concat", (4,), np.zeros(4, np.int8))
    check_refused("(4,) at [3, 6]", "Slice", (4,), outputs=2, slices=(3, 3))
    check_refused("1 parts, but has 2", "Slice", (4,), outputs=2, slices=(3,))
    check_refused("past the limit", "Tile", (4,), tiles=10**9)
    check_refused("undefined", "Packing", (3,), out_elempack=4, use_padding=1)
