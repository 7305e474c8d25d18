import numpy as np
import pytest

from ncnnq.runtime.layers.arithmetic import Binary
from support.graphs import noise
from support.layers import RANKS, check, check_refused


@pytest.mark.parametrize("op", Binary, ids=lambda op: op.name)
def test_binary_op(op):
    a, b = noise((4, 3, 5), 1), noise((4, 1, 5), 2)
    a, b = a + np.copysign(0.2, a), b + np.copysign(0.2, b)
    if op in (Binary.POW, Binary.RPOW):
        a, b = np.abs(a), np.abs(b)
    check("BinaryOp", a, b, op_type=op)
    check("BinaryOp", a, op_type=op, with_scalar=1, b=0.7)


@pytest.mark.parametrize(
    ("large", "small"),
    [
        ((8,), (1,)),
        ((8, 5), (8,)),
        ((8, 5), (5,)),
        ((5, 5), (5,)),
        ((8, 1), (1, 5)),
        ((4, 3, 5), (1,)),
        ((4, 3, 5), (4,)),
        ((4, 3, 5), (5,)),
        ((4, 4, 4), (4,)),
        ((4, 3, 5), (4, 3)),
        ((4, 3, 5), (1, 3)),
        ((4, 3, 5), (1, 3, 5)),
        ((4, 1, 5), (1, 3, 1)),
        ((4, 2, 3, 5), (4,)),
        ((4, 2, 3, 5), (5,)),
        ((4, 2, 3, 5), (4, 2)),
        ((4, 2, 3, 5), (4, 2, 3)),
        ((4, 2, 3, 5), (1, 2, 1, 5)),
    ],
)
def test_broadcasting(large, small):
    check("BinaryOp", large, small, op_type=Binary.SUB)
    check("BinaryOp", small, large, op_type=Binary.SUB)


@pytest.mark.parametrize("shape", RANKS)
def test_eltwise(shape):
    check("Eltwise", shape, shape)
    check("Eltwise", shape, shape, op_type=1)
    check("Eltwise", shape, shape, shape, op_type=1, coeffs=(1.0, -2.0, 0.5))
    check("Eltwise", shape, shape, shape, op_type=2)


@pytest.mark.parametrize("shape", RANKS)
def test_per_channel_layers(shape):
    check("Scale", shape, scale_data_size=shape[0])
    check("Scale", shape, scale_data_size=shape[0], bias_term=1)
    check("Scale", shape, shape[:1], scale_data_size=-233)
    check("Bias", shape, bias_data_size=shape[0] if len(shape) > 2 else 1)
    check("PReLU", shape, num_slope=1)
    check("PReLU", shape, num_slope=shape[0])


@pytest.mark.parametrize("shape", RANKS)
def test_glu(shape):
    for axis in range(-1, len(shape)):
        check("GLU", shape, axis=axis)


def test_refusals():
    check_refused("(16, 3, 3) and (64, 3, 3)", "BinaryOp", (16, 3, 3), (64, 3, 3))
    check_refused("(4, 3, 5) and (3,)", "BinaryOp", (4, 3, 5), (3,))
    check_refused("need 2", "BinaryOp", (4,))
    check_refused("(4, 3) and (3, 4)", "Eltwise", (4, 3), (3, 4))
    check_refused("2 coeffs for 3", "Eltwise", (4,), (4,), (4,), op_type=1, coeffs=(1.0, 2.0))
    check_refused("(3,) channels, but its input is (4, 2, 2)", "PReLU", (4, 2, 2), num_slope=3)
    check_refused("cannot halve", "GLU", (1, 4))
