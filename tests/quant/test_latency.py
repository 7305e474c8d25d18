"""The cost models, against instruction counts of stock ncnn and what its source decides."""

import itertools
import runpy

import pytest

from ncnnq.quant.latency import TARGETS
from ncnnq.quant.latency.targets import SECONDS_PER_INSTRUCTION
from ncnnq.quant.latency.vulkan import falls_back
from ncnnq.runtime import Graph
from ncnnq.runtime.layer import LAYER_TYPES
from ncnnq.runtime.layers.activations import Activation
from ncnnq.runtime.layers.convolution import Convolution, ConvolutionDepthWise
from ncnnq.runtime.layers.wiring import Input
from support.corpus import ROOT

CLIP = {"activation_type": Activation.CLIP, "activation_params": (0, 6)}


def sketch(channels, filters, size=1, stride=1, side=28, depthwise=False, **params):
    """A convolution without weights, with its input's and output's shapes."""
    params = {"activation_type": Activation.RELU, **params}
    if depthwise:
        params["group"] = channels
    layer = (ConvolutionDepthWise if depthwise else Convolution)(
        "conv",
        ["x"],
        ["y"],
        num_output=filters,
        kernel_w=size,
        stride_w=stride,
        pad_left=size // 2,
        bias_term=1,
        weight_data_size=filters * size * size * (1 if depthwise else channels),
        **params,
    )
    return layer, [(channels, side * stride, side * stride)], (filters, side, side)


# Counted in the wheel 1.0.20261020 on an emulated Cortex-A76, and no part of the fit.
@pytest.mark.parametrize(
    ("case", "takes_int8", "millions"),
    [
        (sketch(16, 16, side=56), False, 0.18),
        (sketch(16, 16, side=56, int8_scale_term=2), False, 0.283),
        (sketch(96, 24, side=56), False, 1.20),
        (sketch(96, 24, side=56, int8_scale_term=2), False, 1.09),
        (sketch(96, 24, side=56, int8_scale_term=102), True, 0.79),
        (sketch(256, 256, side=14), False, 1.94),
        (sketch(256, 256, side=14, int8_scale_term=2), False, 1.13),
        (sketch(64, 64, 3), False, 1.56),
        (sketch(64, 64, 3, feature_mask=64), False, 4.38),
        (sketch(64, 64, 3, int8_scale_term=2), False, 2.59),
        (sketch(32, 64, 3, 2), False, 2.28),
        (sketch(32, 64, 3, 2, int8_scale_term=2), False, 1.48),
        (sketch(96, 96, 3, depthwise=True), False, 0.18),
        (sketch(96, 96, 3, depthwise=True, int8_scale_term=1), False, 0.493),
        (sketch(96, 96, 3, depthwise=True, int8_scale_term=1, **CLIP), False, 1.67),
        (sketch(116, 116, 3, depthwise=True), False, 2.47),
        (sketch(116, 116, 3, depthwise=True, int8_scale_term=1), False, 1.38),
    ],
)
def test_arm_follows_ncnns_instruction_counts(case, takes_int8, millions):
    seconds = TARGETS["arm"].layer_seconds(*case, takes_int8)
    assert seconds / SECONDS_PER_INSTRUCTION / 1e6 == pytest.approx(millions, rel=0.12)


@pytest.mark.parametrize(
    ("target", "case", "kernel"),
    [
        ("x86", sketch(32, 32, 3), "winograd_float_tile6"),
        ("x86", sketch(64, 64, 3), "winograd_float_tile4"),
        ("x86", sketch(64, 64, 3, int8_scale_term=2), "winograd_int8"),
        ("x86", sketch(64, 64, 3, int8_scale_term=2, feature_mask=64), "gemm_int8"),
        ("x86", sketch(64, 64, 3, int8_scale_term=2, feature_mask=96), "direct_int8"),
        ("x86", sketch(64, 64, feature_mask=32), "gemm_float"),
        ("x86", sketch(64, 64, 3, depthwise=True, int8_scale_term=1), "depthwise_int8_by8"),
        ("arm", sketch(64, 64, 3, int8_scale_term=2), "gemm_int8"),
        ("arm", sketch(3, 32, 3, 2), "tuned_1to8_stride2"),
        ("arm", sketch(64, 128, 3, 2), "gemm_float"),
        ("arm", sketch(64, 64, feature_mask=1), "direct_fp32"),
    ],
)
def test_it_names_the_kernel_that_ncnn_picks(target, case, kernel):
    counts = TARGETS[target].count_work(*case, False).counts
    assert kernel in {name.partition(".")[0] for name in counts}


@pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)
def test_every_random_layer_has_a_cost_and_int8_input_never_adds_to_it(target):
    random_cases = runpy.run_path(ROOT / "benchmarks/latency_cases.py")["random_cases"]
    for layer, inputs, output, _ in itertools.islice(random_cases(1e10, 1e8, seed=1), 3000):
        seconds = target.layer_seconds(layer, inputs, output)
        assert 0 < target.layer_seconds(layer, inputs, output, layer.is_int8) <= seconds < 100


@pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)
def test_every_type_without_products_has_a_cost(target):
    for kind in LAYER_TYPES.values():
        if kind.multiply_adds is Input.multiply_adds:
            for shape in [(3,), (4, 5), (8, 5, 5), (16, 2, 5, 5)]:
                assert 0 <= target.layer_seconds(kind("a", ["x"], ["y"]), [shape], shape) < 1


@pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)
def test_a_model_hands_int8_from_layer_to_layer(target):
    first, inputs, shape = sketch(64, 64, int8_scale_term=102)
    second = sketch(64, 64, int8_scale_term=2)[0]
    second.inputs, second.outputs = ["y"], ["z"]
    graph = Graph([Input("input", [], ["x"]), first, second])
    alone = target.layer_seconds(first, inputs, shape)
    handed = target.layer_seconds(second, inputs, shape, takes_int8=True)
    assert handed < target.layer_seconds(second, inputs, shape)
    assert target.model_seconds(graph, dict.fromkeys("xyz", shape)) == pytest.approx(alone + handed)
    assert target.model_seconds(graph, dict.fromkeys("xy", shape)) == pytest.approx(alone)


def test_vulkan_charges_much_for_a_layer_that_falls_back():
    plain = sketch(32, 32, 3, int8_scale_term=2)
    shifted = sketch(32, 32, 3, int8_scale_term=2, pad_value=127)
    assert falls_back(shifted[0])
    assert not falls_back(plain[0])
    assert not falls_back(sketch(32, 32, 3, pad_value=127)[0])
    assert falls_back(LAYER_TYPES["MultiHeadAttention"]("attention", int8_scale_term=2))
    assert falls_back(LAYER_TYPES["Gemm"]("gemm", int8_scale_term=2))
    assert not falls_back(LAYER_TYPES["Gemm"]("gemm"))
    assert TARGETS["vulkan"].layer_seconds(LAYER_TYPES["Squeeze"]("a"), [(1, 8)], (8,)) > 0
    assert TARGETS["vulkan"].layer_seconds(*shifted) > 5 * TARGETS["vulkan"].layer_seconds(*plain)


def test_vulkan_knows_the_types_that_the_wheel_has_shaders_for():
    ncnn = pytest.importorskip("ncnn")
    if ncnn.__version__ != "1.0.20261020" or not hasattr(ncnn, "get_gpu_count"):
        pytest.skip("the list is that of the wheel 1.0.20261020 with Vulkan")
    for name in LAYER_TYPES.keys() - {"Input"}:
        stock = ncnn.create_layer(name)
        has_shader = stock is not None and stock.support_vulkan
        assert falls_back(LAYER_TYPES[name]("layer")) != has_shader, name
