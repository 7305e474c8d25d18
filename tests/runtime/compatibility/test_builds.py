"""What default settings write is right in old releases, on ARM and on Vulkan."""

import functools

import numpy as np
import pytest

from ncnnq.quant import quantize
from ncnnq.runtime import ModelError, Net
from ncnnq.runtime.compatibility.releases import OLDEST_RELEASE
from ncnnq.runtime.compatibility.remedies import mend
from ncnnq.runtime.layer import layer_type
from ncnnq.runtime.layers.convolution import ConvolutionDepthWise
from ncnnq.runtime.layers.geometry import SAME_UPPER
from support.builds import installed_builds, load_in
from support.graphs import graph_of, noise
from support.pipeline import conv, gemm_model, sqnr
from support.uneven import RELU, make_uneven, smooth_images

OLD_ARM, OLD_X86 = "a76-20240410", "x86-20240820"
BUILDS = sorted({OLD_ARM, OLD_X86, "vulkan-20240820", "vulkan-20261020", *installed_builds()})
SHAPE = (3, 12, 20)


def depthwise(name, source, **params):
    return conv(name, source, 16, 16, 3, ConvolutionDepthWise, group=16, **params)


@functools.cache
def awkward_model(all_int8):
    """Float layers ahead of int8, a Scale, both faulty depthwise kernels and a negative SAME."""
    expand, wide = conv("expand", "scale", 16, 16), depthwise("wide", "swish", **RELU)
    narrow = conv("narrow", "sum", 16, 8, stride_w=2, kernel_h=3, pad_left=SAME_UPPER)
    narrow.weight_data_size *= 3
    graph = graph_of(
        conv("stem", "data", 3, 16, 3, **RELU),
        depthwise("strided", "stem", stride_w=2),
        layer_type("TanH")("tanh", ["strided"], ["tanh"]),
        layer_type("Scale")("scale", ["tanh"], ["scale"], scale_data_size=16, bias_term=1),
        expand,
        layer_type("Swish")("swish", ["expand"], ["swish"]),
        wide,
        layer_type("BinaryOp")("sum", ["wide", "scale"], ["sum"]),
        narrow,
        conv("head", "narrow", 8, 16, 3),
    )
    make_uneven(expand, wide)
    images = smooth_images(12, SHAPE)
    # By default, few layers of so small a model are int8.
    floats = ["stem", "strided"] if all_int8 else []
    return graph, quantize(graph, images, all_int8=all_int8, keep_float=floats, threads=1)


def score(graph, net, arrays):
    feeds, (name,) = [{graph.input_names[0]: x} for x in arrays], graph.output_names
    results = ([each.run(feed)[name] for feed in feeds] for each in (net, Net(graph, threads=1)))
    return sqnr(*(np.array(arrays, np.float64) for arrays in results))


@pytest.mark.parametrize("build", BUILDS)
@pytest.mark.parametrize("all_int8", [False, True], ids=["default", "all-int8"])
def test_a_quantized_model_is_right(build, all_int8):
    graph, result = awkward_model(all_int8)
    assert result.record.oldest_release == OLDEST_RELEASE
    assert result.record.int8_layers >= (4 if all_int8 else 1)
    net = load_in(build, result.graph, (result.param, result.weights))
    assert score(graph, net, smooth_images(2, SHAPE, seed=1)) > 25


@pytest.mark.parametrize(
    "layer",
    [layer_type("Scale")("y", ["x"], ["y"], scale_data_size=16), depthwise("y", "x", stride_w=2)],
    ids=["scale", "column"],
)
def test_the_old_arm_build_needs_the_remedy(layer):
    graph, arrays = graph_of(conv("x", "data", 16, 16), layer), [noise((16, 12, 20))]
    mended = mend(graph, Net(graph).shapes({"data": arrays[0].shape}))
    assert score(graph, load_in(OLD_ARM, mended), arrays) > 45
    assert not score(graph, load_in(OLD_ARM, graph), arrays) > 25


@pytest.mark.parametrize("build", [x for x in BUILDS if int(x[-8:]) >= 20241226])
@pytest.mark.parametrize("release", [None, "latest"])
def test_tokens_after_an_int8_convolution_are_right(build, release):
    """As in a vision transformer, where the layers after the patches may go to the GPU."""
    attention = {"embed_dim": 16, "num_heads": 2, "weight_data_size": 256}
    linear = {"constantB": 1, "transB": 1, "constantN": 24, "constantK": 16}
    graph = graph_of(
        conv("patches", "data", 3, 16, stride_w=4),
        layer_type("Reshape")("columns", ["patches"], ["columns"], w=-1, h=16),
        layer_type("Permute")("tokens", ["columns"], ["tokens"], order_type=1),
        layer_type("MultiHeadAttention")("mixed", ["tokens"], ["mixed"], **attention),
        layer_type("Gemm")("wide", ["mixed"], ["wide"], **linear),
        layer_type("GELU")("out", ["wide"], ["out"]),
    )
    result = quantize(graph, smooth_images(12, SHAPE), all_int8=True, ncnn=release, threads=1)
    assert {"Convolution", "Gemm"} <= {x.type_name for x in result.graph if x.is_int8}
    net = load_in(build, result.graph, (result.param, result.weights))
    assert score(graph, net, smooth_images(2, SHAPE, seed=1)) > 25


def test_an_older_release_stops_at_loading_an_int8_gemm():
    result = quantize(gemm_model(), [noise((8, 16), n) for n in range(6)], all_int8=True)
    assert result.record.oldest_release == 20241226
    with pytest.raises(ModelError, match="Spectrogram not exists"):
        load_in(OLD_X86, result.graph, (result.param, result.weights))
