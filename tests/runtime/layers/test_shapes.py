import itertools
import math

import pytest

from support.layers import RANKS, check, check_refused

SAME_SIZE = [(120,), (8, 15), (4, 5, 6), (3, 2, 4, 5)]


@pytest.mark.parametrize("shape", SAME_SIZE)
def test_reshape(shape):
    check("Flatten", shape)
    for sizes in [
        {"w": -1},
        {"w": 0, "h": -1},
        {"w": -1, "h": 0},
        {"w": 5, "h": -1, "c": 8},
        {"w": -1, "h": 1, "c": 0},
        {"w": 3, "h": 2, "d": -1, "c": 4},
        {"w": -1, "h": 0, "d": 0, "c": 1},
        {"shape_expr": "-1,*(0h,0c)"},
        {"shape_expr": "0w,0h,0d,0c"},
    ]:
        check("Reshape", shape, **sizes)


def test_reshape_like_another_input():
    check("Reshape", (120,), (4, 5, 6), shape_expr="1h,1w,-1")


def test_reshape_with_a_batch_of_one():
    check("Reshape", (4, 5, 6), w=-1, h=0, c=0, input_batch_axis=0, output_batch_axis=0)
    check("Reshape", (4, 5, 6), w=30, h=1, c=4, input_batch_axis=0, output_batch_axis=1)
    check("Reshape", (4, 5, 6), w=-1, h=0, c=0, input_batch_axis=1)


@pytest.mark.parametrize("shape", [(1,), (1, 4), (4, 1, 1), (1, 1, 1), (1, 3, 1, 5), (4, 1, 3, 1)])
def test_squeeze(shape):
    for letters in ("w", "hc", "d", "whdc"):
        check("Squeeze", shape, **{f"squeeze_{letter}": 1 for letter in letters})
    for axes in [(0,), (-1, 1)]:
        check("Squeeze", shape, axes=axes)


@pytest.mark.parametrize("shape", RANKS[:3])
def test_expand_dims(shape):
    check("ExpandDims", shape, axes=(-1,))
    for rank in range(len(shape) + 1, 5):
        for axes in itertools.combinations(range(rank), rank - len(shape)):
            check("ExpandDims", shape, axes=axes)


@pytest.mark.parametrize("shape", RANKS)
def test_permute(shape):
    for order_type in range(math.factorial(len(shape))):
        check("Permute", shape, order_type=order_type)


@pytest.mark.parametrize("shape", RANKS)
def test_flip(shape):
    for axes in [(0,), (-1,), tuple(range(len(shape)))]:
        check("Flip", shape, axes=axes)


@pytest.mark.parametrize("diagonal", [-2, 0, 3])
def test_diag(diagonal):
    for shape in [(5,), (8, 5), (3, 7)]:
        check("Diag", shape, diagonal=diagonal)


def test_refusals():
    check_refused("has 2 inputs, but its parameters need 1", "Reshape", (4,), (4,), shape_expr="0w")
    check_refused("no blob has the axes (4,)", "Squeeze", (4, 1), axes=(4,))
    check_refused("(4, 6) has no diagonal", "Diag", (4, 6), diagonal=-(2**31))
    check_refused("past the limit", "Diag", (4,), diagonal=10**6)
    check_refused("(4, 6) to (5, -1)", "Reshape", (4, 6), w=-1, h=5)
    check_refused("(4, 6) to (-1, -1)", "Reshape", (4, 6), w=-1, h=-1)
    check_refused("1 to 4 axes", "Reshape", (4, 6))
    check_refused("makes a batch", "Reshape", (4, 6), w=6, h=4, output_batch_axis=0)
    check_refused("more than 4", "ExpandDims", (1, 1, 1, 1), axes=(0,))
    check_refused("more axes than (4, 6)", "Permute", (4, 6), order_type=2)
