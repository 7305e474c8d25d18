import numpy as np
import pytest

from ncnnq.quant import quantize
from ncnnq.quant.optimize import Options
from support.graphs import noise
from support.optimizing import CHANNELS, batch_norm, binary, chain, checked, conv, layer, optimized
from support.wheel import run_wheel

LIFT = {"rewrite": "1-D convolutions made 2-D", "shapes": [(CHANNELS, 23), (CHANNELS, 12)]}


def conv1d(**params):
    return conv("Convolution1D", **{"kernel_w": 3, "pad_left": 1} | params)


@pytest.mark.parametrize(
    ("kind", "params"),
    [
        ("Convolution", {"kernel_w": 5, "dilation_w": 2, "pad_left": 3, "pad_right": 1}),
        ("Convolution", {"kernel_w": 3, "stride_w": 2, "pad_left": -233, "activation_type": 1}),
        ("Convolution", {"kernel_w": 2, "pad_left": 2, "pad_value": 0.5, "bias_term": 1}),
        ("ConvolutionDepthWise", {"kernel_w": 3, "pad_left": -234, "group": CHANNELS}),
        ("ConvolutionDepthWise", {"kernel_w": 3, "group": 2}),
        ("Deconvolution", {"kernel_w": 4, "stride_w": 2, "pad_left": 1, "output_pad_right": 1}),
        ("DeconvolutionDepthWise", {"kernel_w": 3, "stride_w": 2, "group": CHANNELS}),
    ],
)
def test_each_form_has_a_2d_one(kind, params):
    assert optimized(conv(f"{kind}1D", **params), **LIFT) == f"Reshape {kind} Reshape"


def test_all_between_two_convolutions_stays_2d():
    cut = layer("Slice", slices=[-233, -233], axis=-1)
    cut.outputs = ["left", "right"]
    steps = [
        *(conv1d(output="y"), layer("GELU"), batch_norm(), conv1d(), binary("ADD", ".", "y")),
        *(cut, layer("Concat", ["right", "left"], axis=1), layer("Padding", left=2, type=2)),
        *(layer("Crop", starts=[1], ends=[-1], axes=[1]), conv1d(num_output=8), layer("GLU")),
        conv1d(),
    ]
    result = optimized(*steps, **LIFT).split()
    assert result.count("Reshape") == 2
    assert result[0] == result[-1] == "Reshape"


def test_a_kept_sequence_keeps_its_shape():
    result = optimized(conv1d(output="y"), layer("TanH"), conv1d(), keep=["y"], **LIFT)
    assert result.count("Reshape") == 3


def test_a_layer_that_minds_the_rank_gets_a_sequence():
    result = optimized(conv1d(), layer("Softmax", axis=1, fixbug0=1), conv1d(), **LIFT)
    assert result == "Reshape Convolution Reshape Softmax Reshape Convolution Reshape"


def vocoder():
    wide = {"channels": 64, "num_output": 64, "bias_term": 1}
    up = conv("Deconvolution1D", kernel_w=8, stride_w=4, pad_left=2, **wide)
    return chain(conv1d(num_output=64), layer("ReLU", slope=0.1), up, conv1d(**wide))


def test_a_1d_deconvolution_becomes_a_convolution_for_int8():
    result = checked(vocoder(), [(CHANNELS, 9), (CHANNELS, 1)], options=Options(for_int8=True))
    names = [x.name for x in result if x.type_name == "Convolution"]
    assert names == ["layer0", "layer2", "layer3"]


def test_quantize_makes_1d_layers_int8():
    graph, samples = vocoder(), [noise((CHANNELS, 20), seed) for seed in range(8)]
    result = quantize(graph, samples, method="minmax", all_int8=True, threads=1).graph
    assert [x.name for x in result if x.is_int8] == ["layer0", "layer2", "layer3"]
    x = {"x": samples[0]}
    expected, actual = (run_wheel(model, x)["blob3"] for model in (graph, result))
    assert np.square(actual - expected).sum() < 2e-3 * np.square(expected).sum()
