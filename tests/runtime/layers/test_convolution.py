"""Convolution, ConvolutionDepthWise and InnerProduct against the wheel, in float and in int8."""

import math
import platform

import numpy as np
import pytest

from ncnnq.runtime import Graph, ModelError, Net, read_ncnn
from ncnnq.runtime.execution.reference import evaluate
from ncnnq.runtime.layers.convolution import Convolution, ConvolutionDepthWise, InnerProduct
from ncnnq.runtime.layers.primitives import quantize
from ncnnq.runtime.layers.weighted import Quantizable
from ncnnq.runtime.layers.wiring import Input
from support.corpus import CORPUS, about, model_path, needs_corpus
from support.graphs import check_against_wheel, fill_weights, graph_of, noise
from support.wheel import assert_close, run_wheel

ACTIVATIONS = [(0, []), (1, []), (2, [0.1]), (3, [-0.5, 1.0]), (4, []), (5, []), (6, [0.2, 0.5])]


def random_layer(seed):
    """A seeded layer of one of the three types, and an input for it."""
    rng = np.random.default_rng(seed)

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    activation, values = ACTIVATIONS[seed % len(ACTIVATIONS)]
    shared = {
        "activation_type": activation,
        "activation_params": values,
        "bias_term": pick(0, 1, 1),
    }
    channels, outputs = pick(1, 3, 8, 20, 32), pick(1, 5, 16, 24, 72)
    if seed % 4 == 3:
        shape = pick((channels * 6,), (channels, 2, 3), (5, channels * 6))
        sizes = {"num_output": outputs, "weight_data_size": outputs * channels * 6}
        return InnerProduct("fc", ["x"], ["y"], **shared, **sizes), noise(shape, seed)
    kernel = pick((1, 1), (3, 3), (3, 3), (5, 5), (1, 3), (4, 2))
    shared |= dict(zip(("kernel_h", "kernel_w"), kernel, strict=True))
    shared |= pick({}, {}, {"stride_w": 2}, {"stride_w": 1, "stride_h": 3}, {"dilation_w": 2})
    uneven = {"pad_left": 2, "pad_top": 0, "pad_bottom": 1, "pad_value": 3.0}
    shared |= pick({}, {"pad_left": 1}, {"pad_left": -233}, {"pad_left": -234}, uneven)
    kind, groups = Convolution, 1
    if seed % 4:
        kind, groups = ConvolutionDepthWise, pick(2, 3) if seed % 4 == 2 else pick(4, 19, 48)
        channels, outputs = (channels, outputs) if seed % 4 == 2 else (1, 1)
        shared["group"] = groups
    count = groups * outputs * channels * math.prod(kernel)
    layer = kind(
        "conv", ["x"], ["y"], num_output=groups * outputs, weight_data_size=count, **shared
    )
    return layer, noise((groups * channels, pick(9, 14), pick(9, 23)), seed)


def make_int8(layer, term, input_scale=40.0):
    fill_weights([layer])
    layer.int8_scale_term = term
    weight = layer.weights["weight"]
    rows = weight.reshape(layer.weight_scale_count, -1)
    scales = 127 / np.abs(rows).max(axis=1)
    layer.weights |= {
        "weight": quantize(rows, scales[:, None]).reshape(weight.shape),
        "weight_scales": scales,
        "input_scale": np.float32([input_scale]),
    }
    if layer.requantizes:
        layer.weights["output_scale"] = np.float32([50])
    return layer


def in_wheel(layer, x):
    """The wheel cannot hand int8 to Python, so an identity layer widens it to float."""
    # On x86 the packed form of this type rescales with a 12-bit approximate reciprocal, and
    # overruns its output for some groups. The unpacked form does the stated arithmetic.
    options = {"packing": not isinstance(layer, ConvolutionDepthWise)}
    if not layer.requantizes:
        return run_wheel(graph_of(layer), {layer.inputs[0]: x}, **options)[layer.outputs[0]]
    count = layer.num_output
    weights = {"weight": np.eye(count, dtype=np.int8), "weight_scales": np.ones(count, np.float32)}
    widen = Convolution(
        "widen",
        layer.outputs,
        ["widened"],
        weights | {"input_scale": np.float32([1])},
        num_output=count,
        kernel_w=1,
        weight_data_size=count**2,
        int8_scale_term=2,
    )
    widened = run_wheel(graph_of(layer, widen), {layer.inputs[0]: x}, **options)["widened"]
    # On ARM, ncnn's 3x3 depthwise kernel clamps at -128.
    return widened.clip(-127) if platform.machine() in ("aarch64", "arm64") else widened


def assert_same_int8_result(actual, expected):
    if actual.dtype == np.int8:
        difference = np.abs(actual - expected)
        assert difference.max() <= 1
        assert np.count_nonzero(difference) <= 0.001 * difference.size
    else:
        assert_close(actual, expected, 1e-5)


@pytest.mark.parametrize("seed", range(56))
def test_float(seed):
    check_against_wheel(*random_layer(seed))


@pytest.mark.parametrize("seed", range(84))
def test_int8(seed):
    layer, x = random_layer(seed)
    term = 1 if isinstance(layer, ConvolutionDepthWise) and seed % 5 else 2
    make_int8(layer, term + (100 if seed % 3 and not isinstance(layer, InnerProduct) else 0))
    graph, expected = graph_of(layer), in_wheel(layer, x)
    for result in (Net(graph).run({"x": x}), evaluate(graph, {"x": x}, ["y"])):
        assert (result["y"].dtype == np.int8) == layer.requantizes
        assert_same_int8_result(result["y"], expected)


def test_float_weights_with_scales_are_quantized_at_load():
    layer, x = random_layer(0)
    floats = fill_weights([layer])[0].weights["weight"]
    make_int8(layer, 2).weights["weight"] = floats
    check_against_wheel(layer, x, tolerance=1e-5)


def test_a_weight_scale_of_zero_leaves_the_bias():
    layer = Convolution(
        "c", ["x"], ["y"], num_output=2, kernel_w=1, weight_data_size=6, bias_term=1
    )
    make_int8(layer, 2).weights["weight_scales"][0] = 0
    y = Net(graph_of(layer)).run({"x": noise((3, 2, 2))})["y"]
    assert (y[0] == layer.weights["bias"][0]).all()


def test_a_vector_input_makes_it_an_inner_product():
    layer = Convolution("c", ["x"], ["y"], num_output=5, kernel_w=1, weight_data_size=40)
    check_against_wheel(layer, noise((8,)))


def test_weights_from_blobs():
    layer = Convolution("c", ["x", "w", "b"], ["y"], dynamic_weight=1, bias_term=1, pad_left=1)
    check_against_wheel(layer, noise((3, 6, 7)), noise((4, 3, 3, 2)), noise((4,)))


@pytest.mark.parametrize(
    ("shape", "message"),
    [((4, 9, 9), r"takes 3 channels.*\(4, 9, 9\)"), ((3, 2, 9), "smaller than")],
)
def test_an_input_that_does_not_fit_names_the_layer(shape, message):
    layer = Convolution("stem", ["x"], ["y"], num_output=2, kernel_w=3, weight_data_size=54)
    with pytest.raises(ModelError, match=f"layer stem.*{message}"):
        Net(graph_of(layer)).run({"x": noise(shape)})


@needs_corpus
@pytest.mark.parametrize(
    "name", ["squeezenet", "mobilenetv3_small", "fastestdet", "yolov5_lite_int8"]
)
def test_each_layer_of_real_int8_models(name):
    param = model_path(name) if "int8" in name else CORPUS / "golden" / f"{name}.int8.param"
    graph, facts = read_ncnn(param, param.with_suffix(".bin")), about(name)
    pixels = np.random.default_rng(0).uniform(0, 255, (224, 224, 3))
    image = ((pixels - facts["mean"]) * facts["norm"]).transpose(2, 0, 1)
    blobs = Net(graph).run({facts["inputs"][0]: image}, graph.blob_names)
    layers = [layer for layer in graph if isinstance(layer, Quantizable) and layer.int8_scale_term]
    assert len(layers) > 20
    for layer in layers:
        x, alone = blobs[layer.inputs[0]], layer.copy()
        if x.dtype == np.int8:
            x = x / layer.weights["input_scale"]
        ours = Net(Graph([Input("x", [], alone.inputs), alone])).run({layer.inputs[0]: x})
        # Fusing it with its neighbours changes nothing.
        np.testing.assert_array_equal(ours[layer.outputs[0]], blobs[layer.outputs[0]])
        assert_same_int8_result(ours[layer.outputs[0]], in_wheel(layer, x))
