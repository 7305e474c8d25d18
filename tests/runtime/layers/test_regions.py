import numpy as np
import pytest

from support.layers import RANKS, check, check_refused, run


@pytest.mark.parametrize("kind", range(3))
@pytest.mark.parametrize("shape", RANKS)
def test_padding(shape, kind):
    check("Padding", shape, type=kind, value=-1.5, top=1, bottom=3, left=2)
    check("Padding", shape, type=kind, right=4, front=1, behind=1)
    check("Padding", shape, type=kind)


def test_padding_with_a_value_per_channel():
    check("Padding", (4, 3, 5), top=1, left=2, per_channel_pad_data_size=4)
    check("Padding", (3, 3, 5), top=1, front=2, per_channel_pad_data_size=5)
    check("Padding", (4, 2, 3, 5), right=1, behind=2, per_channel_pad_data_size=4)


def test_int8_stays_int8():
    x = np.array([[[1, -2, 3]]], np.int8)
    for y, expected in [
        (run("Padding", x, left=1, value=7.9), [7, 1, -2, 3]),
        (run("Padding", x, left=1, type=2), [-2, 1, -2, 3]),
        (run("Crop", x, starts=(1,), ends=(3,), axes=(2,)), [-2, 3]),
        (run("Flatten", x), [1, -2, 3]),
        (run("Reshape", x, w=1, h=-1), [1, -2, 3]),
    ]:
        assert y.dtype == np.int8
        assert y.ravel().tolist() == expected


@pytest.mark.parametrize("shape", RANKS)
def test_crop(shape):
    rest = {"outw": -233, "outh": -233, "outd": -233, "outc": -233}
    check("Crop", shape, woffset=1, hoffset=2, doffset=1, coffset=1, **rest)
    check("Crop", shape, woffset2=2, hoffset2=1, doffset2=1, coffset2=2, **rest)
    check("Crop", shape, woffset=2, outw=2, outh=99, outd=1, outc=2)
    check("Crop", shape, starts=(1,) * len(shape), ends=(2**31 - 1,) * len(shape))
    for axis in range(-1, len(shape)):
        for start, end in [(1, -233), (-233, -1), (-1, 0)]:
            check("Crop", shape, starts=(start,), ends=(end,), axes=(axis,))


@pytest.mark.parametrize(
    ("shape", "reference"),
    [
        ((9,), (4,)),
        ((8, 7), (4, 3)),
        ((8, 6, 7), (4, 3, 2)),
        ((8, 6, 7), (3, 2)),
        ((4,) * 4, (2,) * 4),
    ],
)
def test_crop_to_a_reference(shape, reference):
    check("Crop", shape, reference, woffset=2, hoffset=1)


def test_crop_by_expressions():
    check("Crop", (8, 6, 7), starts_expr="//(0c,2)", ends_expr="0c", axes_expr="0")
    check("Crop", (8, 6, 7), (3, 4), starts_expr="1,-(0w,1w)", ends_expr="1h,0w", axes_expr="1,-1")


@pytest.mark.parametrize("shape", RANKS)
def test_copy_to(shape):
    patch = tuple(size - 1 for size in shape)
    check("CopyTo", shape, shape)
    check("CopyTo", shape, patch, woffset=1, doffset=1, coffset=1)
    check("CopyTo", shape, patch, starts=(-patch[-1],), axes=(-1,))


def test_refusals():
    check_refused("has 2 inputs, but its parameters need 1", "Crop", (8,), (4,), outw=2)
    check_refused("has 1 inputs, but its parameters need 2", "Crop", (8,), woffset=2)
    check_refused("bounds (1,), (2, 3)", "Crop", (8, 8), starts_expr="1", ends_expr="2,3")
    check_refused("must not be negative", "Padding", (4,), left=-1)
    check_refused("cannot reflect its input (4,)", "Padding", (4,), left=4, type=2)
    check_refused("past the limit", "Padding", (4, 4), left=10**9)
    check_refused("(9,) at (0,) does not fit its input (4,)", "Crop", (4,), (9,))
    check_refused("does not fit", "Crop", (4,), starts=(3,), ends=(2,))
    check_refused("starts (1,) for the axes", "Crop", (4, 4), starts=(1,), ends=(2,), axes=(0, 1))
    check_refused("(3,) at (2,) does not fit its input (4,)", "CopyTo", (4,), (3,), woffset=2)
