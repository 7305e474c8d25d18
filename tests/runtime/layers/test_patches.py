import pytest

from support.layers import check, check_refused, run

WINDOWS = [
    {"kernel_w": 3},
    {"kernel_w": 2, "kernel_h": 3, "stride_w": 2, "pad_left": 1, "pad_bottom": 2},
    {"kernel_w": 3, "dilation_w": 2, "dilation_h": 1, "stride_h": 3, "pad_right": 2},
]


@pytest.mark.parametrize("window", WINDOWS)
def test_unfold_and_fold(window):
    check("Unfold", (4, 7, 8), pad_value=2.0, **window)
    check("Fold", run("Unfold", (4, 7, 8), **window).shape, output_w=8, output_h=7, **window)


@pytest.mark.parametrize("pad", [-233, -234])
def test_unfold_with_same_pads(pad):
    check("Unfold", (3, 7, 8), kernel_w=3, stride_w=2, pad_left=pad)


def test_refusals():
    check_refused("must be positive", "Unfold", (3, 7, 8))
    check_refused(
        "(channels * 4, 9), but its input is (8, 5)", "Fold", (8, 5), kernel_w=2, output_w=4
    )
