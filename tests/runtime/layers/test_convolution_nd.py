import math

import pytest

from ncnnq.runtime.errors import ModelError
from ncnnq.runtime.execution.reference import run_layer
from ncnnq.runtime.layer import layer_type
from ncnnq.runtime.layers.geometry import SAME_LOWER, SAME_UPPER
from support.graphs import check_against_wheel, fill_weights, noise
from support.layers import check

SHAPES = {1: (4, 11), 3: (4, 6, 7, 8)}
PLAIN = [
    {"kernel_w": 1},
    {"kernel_w": 3, "pad_left": 1, "bias_term": 1, "activation_type": 1},
    {"kernel_w": 2, "stride_w": 2, "dilation_w": 2, "pad_left": 1, "pad_right": 2},
]
UNEVEN = {"kernel_w": 3, "kernel_h": 2, "kernel_d": 1, "stride_h": 2, "dilation_h": 2}
UNEVEN |= {"pad_top": 1, "pad_bottom": 0, "pad_front": 2, "pad_behind": 1}


def make(stem, rank, group, params):
    kind = layer_type(f"{stem}{'DepthWise' * (group > 1)}{rank}D")
    layer = kind("conv", ["x"], ["out"], num_output=4 if group == 4 else 6, **params)
    if group > 1:
        layer.group = group
    layer.weight_data_size = layer.num_output * 4 // group * math.prod(layer.kernel)
    return layer


@pytest.mark.parametrize("group", [1, 2, 4])
@pytest.mark.parametrize("rank", [1, 3])
@pytest.mark.parametrize(
    "params",
    [
        *PLAIN,
        {"kernel_w": 3, "pad_left": 2, "pad_value": 0.7},
        {"kernel_w": 4, "stride_w": 2, "pad_left": SAME_UPPER},
        {"kernel_w": 4, "stride_w": 2, "pad_left": SAME_LOWER, "pad_value": 0.0},
    ],
)
def test_convolutions(rank, group, params):
    check_against_wheel(make("Convolution", rank, group, params), noise(SHAPES[rank]))


@pytest.mark.parametrize("group", [1, 2, 4])
@pytest.mark.parametrize("rank", [1, 3])
@pytest.mark.parametrize(
    "params",
    [
        *PLAIN,
        {"kernel_w": 3, "stride_w": 2, "output_pad_right": 1, "bias_term": 1},
        {"kernel_w": 3, "stride_w": 2, "pad_left": SAME_UPPER, "output_w": 12},
        {"kernel_w": 3, "stride_w": 2, "pad_left": SAME_LOWER, "output_w": 12},
    ],
)
def test_deconvolutions(rank, group, params):
    check_against_wheel(make("Deconvolution", rank, group, params), noise(SHAPES[rank]))


@pytest.mark.parametrize("stem", ["Convolution", "Deconvolution"])
def test_each_axis_has_its_own_geometry(stem):
    check_against_wheel(make(stem, 3, 1, UNEVEN), noise(SHAPES[3]))


@pytest.mark.parametrize("group", [1, 2])
@pytest.mark.parametrize("stem", ["Convolution", "Deconvolution"])
def test_weights_from_blobs(stem, group):
    layer = make(stem, 1, group, {"kernel_w": 3, "dynamic_weight": 1, "bias_term": 1})
    layer.inputs += ["weight", "bias"]
    shape = (6, 4 // group, 3) if stem == "Convolution" else (4, 6 // group, 3)
    check_against_wheel(layer, noise(SHAPES[1]), noise(shape, 1), noise(6, 2))


@pytest.mark.parametrize("shape", [(3, 11), (4, 11, 2)])
def test_a_wrong_input_is_refused(shape):
    [layer] = fill_weights([make("Convolution", 1, 1, {"kernel_w": 3})])
    with pytest.raises(ModelError, match="4 channels"):
        run_layer(layer, [noise(shape)])


def test_a_filter_as_long_as_an_audio_frame_is_compiled():
    check(
        "Convolution1D", (1, 640), num_output=6, kernel_w=256, stride_w=128, weight_data_size=1536
    )
