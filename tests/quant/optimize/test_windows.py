import numpy as np
import pytest

from support.optimizing import conv, optimized

WIDE = 64
WIDE_IMAGES = [(WIDE, 5, 6), (WIDE, 3, 3)]
DECONVOLVE = {"rewrite": "Deconvolution made Convolution", "shapes": WIDE_IMAGES}


def deconv(**params):
    return conv("Deconvolution", channels=WIDE, bias_term=1, **params)


@pytest.mark.parametrize("seed", range(40))
def test_any_deconvolution_is_a_convolution_and_a_shuffle(seed):
    rng = np.random.default_rng(seed)
    stride = rng.integers(1, 4)
    params = {name: rng.integers(3, 7) for name in ("kernel_w", "kernel_h")}
    params |= {f"pad_{side}": rng.integers(3) for side in ("left", "right", "top", "bottom")}
    params |= {f"output_pad_{side}": rng.integers(stride) for side in ("right", "bottom")}
    step = deconv(stride_w=stride, activation_type=seed % 2, **params)
    result = optimized(step, for_int8=True, **DECONVOLVE).split()
    assert result[0] == "Convolution"
    assert ("PixelShuffle" in result) == (stride > 1)


def test_a_deconvolution_without_overlap_needs_no_crop():
    result = optimized(deconv(kernel_w=2, stride_w=2), for_int8=True, **DECONVOLVE)
    assert result == "Convolution PixelShuffle"


@pytest.mark.parametrize(
    ("params", "options"),
    [
        ({}, {"for_int8": False}),
        ({}, {"whole": ["layer0"]}),
        ({"dilation_w": 2}, {}),
        ({"stride_h": 3}, {}),
        ({"stride_h": 1, "kernel_h": 1}, {}),
    ],
)
def test_other_deconvolutions_stay(params, options):
    step = deconv(**{"kernel_w": 4, "stride_w": 2} | params)
    assert optimized(step, **{"for_int8": True} | options, **DECONVOLVE) == "Deconvolution"


def stem(**params):
    step = conv(**{"channels": 3, "kernel_w": 6, "stride_w": 2, "bias_term": 1} | params)
    shapes = [(step.num_input, *size) for size in [(12, 15), (9, 8)]]
    return optimized(step, shapes=shapes, rewrite="stem made 3x3")


@pytest.mark.parametrize(
    "params",
    [
        {"pad_left": 2, "activation_type": 1},
        {"kernel_w": 5, "pad_left": 2},
        {"kernel_h": 5, "pad_left": 1, "pad_right": 2, "pad_top": 0, "pad_bottom": 3},
    ],
)
def test_a_wide_stem_is_a_3x3_convolution_at_odd_and_even_sizes(params):
    assert stem(**params) == "Padding Reorg Convolution"


@pytest.mark.parametrize(
    "params",
    [
        {"pad_left": -233},
        {"pad_left": 2, "pad_value": 1},
        {"kernel_w": 7},
        {"stride_h": 1},
        {"channels": 8},
    ],
)
def test_other_stems_stay(params):
    assert stem(**params) == "Convolution"


def ending(**params):
    step = conv(**{"channels": 32, "num_output": 3, "kernel_w": 7, "bias_term": 1} | params)
    shapes = [(step.num_input, 14, 17)]
    return optimized(step, shapes=shapes, rewrite="large kernel separated").count("Convolution")


def test_a_large_kernel_with_few_outputs_is_separated():
    assert ending(pad_left=3, activation_type=4) == 2
    assert ending(kernel_h=5, stride_w=2, dilation_w=2, pad_left=1, pad_bottom=2) == 2
    assert ending(num_output=8) == ending(kernel_w=3) == ending(channels=8) == 1
    assert ending(pad_left=-233) == ending(pad_left=3, pad_value=1) == 1
