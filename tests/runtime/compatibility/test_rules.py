"""Each rule fires on its construct and not on a near miss, and each remedy changes no result."""

import runpy
from typing import NamedTuple

import numpy as np
import pytest

from ncnnq.quant.plan.decisions import Int8Layer
from ncnnq.runtime import ModelError, Net
from ncnnq.runtime.compatibility.releases import OLDEST_RELEASE
from ncnnq.runtime.compatibility.remedies import check_release, mend, oldest_release
from ncnnq.runtime.compatibility.rule import Context, Mask, Needs, Rewrite
from ncnnq.runtime.compatibility.rules import RULES
from ncnnq.runtime.formats.ncnn import encode_ncnn
from ncnnq.runtime.formats.param import read_param
from ncnnq.runtime.layer import layer_type
from ncnnq.runtime.layers.convolution import Convolution, ConvolutionDepthWise
from support.corpus import ROOT
from support.graphs import fill_weights, graph_of, noise
from support.pipeline import conv
from support.wheel import assert_close, run_wheel

SHAPE = (16, 8, 12)


def layer(kind, *inputs, output="y", **params):
    return layer_type(kind)(output, list(inputs or ["x"]), [output], **params)


def dense(kernel=3, source="x", channels=16, **params):
    return conv("y", source, channels, 16, kernel, Convolution, **params)


def grouped(group=16, channels=16, **params):
    return conv("y", "x", channels, channels, 3, ConvolutionDepthWise, group=group, **params)


def int8(float_layer, input_scale=30.0, weight=None, requantizes=False):
    graph_of(float_layer)
    count = float_layer.group if type(float_layer) is ConvolutionDepthWise else 16
    result = Int8Layer((np.full(count, 50, np.float32),), input_scale).apply(float_layer)
    if weight:
        result.weights["weight"] = np.full_like(result.weights["weight"], weight)
    result.int8_scale_term += 100 * requantizes
    return result


def linear(is_int8):
    result = layer("Gemm", constantB=1, transB=1, constantN=8, constantK=16)
    graph_of(result)
    return result.to_int8(result.weight_scales()) if is_int8 else result


def flat_same(**params):
    result = dense(1, kernel_h=3, pad_left=-233, **params)
    result.weight_data_size *= 3
    return result


class Case(NamedTuple):
    """The first layer of `faulty` meets the rule, and no layer of `near_miss` does."""

    words: str
    faulty: list
    near_miss: list
    inputs: dict = {"x": SHAPE}  # noqa: RUF012
    knows_shapes: bool = True
    release: int = OLDEST_RELEASE


EMBED = {"num_output": 4, "input_dim": 9, "weight_data_size": 36}
CASES = [
    Case(
        "weights arrive at run time",
        [layer("Convolution", "x", "w", dynamic_weight=1, int8_scale_term=2)],
        [layer("Convolution", "x", "w", dynamic_weight=1)],
        knows_shapes=False,
    ),
    Case("a pad value", [int8(dense(pad_value=1.0))], [int8(dense(1, pad_value=1.0))]),
    Case("1-D blob", [int8(dense(1))], [dense(1)], {"x": (16,)}),
    Case("int8 grouped", [int8(grouped(2))], [int8(grouped(4))]),
    Case("input scale above", [int8(dense(), 7e4)], [int8(dense(), 6e4)]),
    Case(
        "576 x 127",
        [int8(dense(channels=32), weight=102)],
        [int8(dense(channels=32), weight=101)],
        knows_shapes=False,
    ),
    Case(
        "requantizing depthwise",
        [int8(grouped(12, 12), requantizes=True)],
        [int8(grouped(), requantizes=True)],
        knows_shapes=False,
    ),
    Case("SAME padding", [flat_same(stride_w=2)], [flat_same(stride_w=1, stride_h=2)]),
    Case(
        "SAME padding",
        [layer("Pooling", kernel_w=2, kernel_h=5, stride_w=4, pad_mode=2)],
        [layer("Pooling", kernel_w=4, kernel_h=5, stride_w=4, pad_mode=2)],
    ),
    Case(
        "between an input and an int8 layer",
        [layer("Scale", output="s", scale_data_size=16), int8(dense(source="s"))],
        [layer("Scale", output="s", scale_data_size=16), dense(source="s")],
    ),
    Case(
        "Scale with stored factors",
        [layer("Scale", scale_data_size=16, bias_term=1)],
        [layer("Scale", "other", scale_data_size=12)],
    ),
    Case("int8 3x3 depthwise", [int8(grouped())], [int8(grouped(dilation_w=2))]),
    Case(
        "int8 3x3 depthwise", [int8(grouped(activation_type=1))], [int8(grouped(activation_type=4))]
    ),
    Case(
        "factors are an input",
        [layer("Scale", "x", "factors", scale_data_size=-233)],
        [layer("Scale", scale_data_size=16)],
        {"x": SHAPE, "factors": (16,)},
    ),
    Case("4n + 2", [grouped(stride_w=2)], [grouped(stride_w=2, pad_left=0)]),
    Case("width that is not known", [grouped(stride_w=2)], [grouped()], knows_shapes=False),
    Case(
        "token ids",
        [layer("Flatten", output="ids"), layer("Embed", "ids", **EMBED)],
        [layer("Flatten", output="other"), layer("Embed", "ids", **EMBED)],
        {"x": (5,)},
    ),
    Case(
        "beyond fp16",
        [layer("BinaryOp", op_type=2, with_scalar=1, b=7e4)],
        [layer("BinaryOp", op_type=2, with_scalar=1, b=6e4)],
    ),
    Case("Gemm on the GPU", [linear(True)], [linear(False)], {"x": (4, 16)}, release=20241226),
    Case(
        "a GPU layer",
        [layer("TanH", output="t"), int8(dense(source="t"))],
        [int8(dense()), layer("TanH", "y", output="t")],
    ),
]


def rule_of(case):
    (rule,) = (x for x in RULES if case.words in x.construct)
    return rule


def build(layers):
    graph = graph_of(*(x.copy() for x in layers))
    for original in layers:
        if original.weights:
            graph.producer(original.outputs[0]).weights = dict(original.weights)
    return graph


def shapes_of(graph, case):
    if case.knows_shapes and set(graph.input_names) == set(case.inputs):
        return Net(graph, threads=1).shapes(case.inputs)
    return None


def meeting(rule, graph, case, release=None):
    context = Context(graph, shapes_of(graph, case), release)
    return [x.name for x in graph if rule.applies(x, context)]


def words(case):
    return case.words


@pytest.mark.parametrize("case", CASES, ids=words)
def test_a_rule_fires_on_its_construct_alone(case):
    rule, graph = rule_of(case), build(case.faulty)
    assert meeting(rule, graph, case) == [case.faulty[0].name]
    assert not meeting(rule, build(case.near_miss), case)
    if rule.fixed_in:
        assert meeting(rule, graph, case, rule.fixed_in - 1)
        assert not meeting(rule, graph, case, rule.fixed_in)


@pytest.mark.parametrize(
    "case", [x for x in CASES if isinstance(rule_of(x).remedy, Mask | Rewrite)], ids=words
)
def test_a_remedy_removes_the_fault_and_changes_no_result(case):
    graph = build(case.faulty)
    mended = mend(graph, shapes_of(graph, case))
    assert not meeting(rule_of(case), mended, case)
    assert oldest_release(mended, shapes_of(mended, case)) == case.release
    assert encode_ncnn(mend(mended, shapes_of(mended, case))) == encode_ncnn(mended)
    inputs = {name: noise(shape) for name, shape in case.inputs.items()}
    if case.words == "token ids":
        inputs = {"x": np.int32([3, 0, 8, 1, 1])}
    # With a negative pad, the wheel is no oracle.
    expected = Net(graph).run(inputs) if "SAME" in case.words else run_wheel(graph, inputs)
    assert_close(run_wheel(mended, inputs)["y"], expected["y"])


# The release; the types; their keys, or their input's shape; and those of a near miss.
FOUR_AXES = (2, 3, 4, 5), (3, 4, 5)
NEWER = [
    (20231027, "CELU Diag Erf", "", None),
    (20231027, "Slice", "-23302=1,2", "-23300=1,-233"),
    (20231027, "GridSample", "3=1", "3=0"),
    (20231027, "MemoryData", "0=4 21=0", "0=4"),
    (20240102, "Deconvolution Deconvolution1D", "28=1", "0=1 1=1 6=1"),
    (20240102, "ELU SELU", *FOUR_AXES),
    (20240410, "Gemm", "5=1 8=4 9=4", "5=0"),
    (20240410, "Softmax", (8, 5), (7, 5)),
    (20240820, "RMSNorm", "2=0", None),
    (20240820, "RNN LSTM GRU", "0=1 1=12 8=2", "0=1 1=12"),
    (20240820, "MultiHeadAttention", "0=4 2=16 6=0.1", "0=4 2=16"),
    (20241226, "Gemm", "18=2", ""),
    (20241226, "Embed", "0=1 1=1 3=1 18=2", "0=1 1=1 3=1"),
    (20241226, "MultiHeadAttention", "0=4 2=16 18=2", "0=4 2=16"),
    (20241226, "Spectrogram InverseSpectrogram", "0=4", None),
    (20250428, "Reshape", "0=-1 3=1", "0=-1"),
    (20250503, "Softmax Tile HardSigmoid HardSwish", *FOUR_AXES),
    (20250503, "Reshape", '6="0w,-1"', "0=-1"),
    (20250503, "Interp", '0=1 9="0w,0h"', "0=1"),
    (20250503, "Crop", '19="0" 20="1" 21="0"', "3=1"),
    (20250916, "Flip", "", None),
    (20260113, "SDPA RotaryEmbed Shrink", "", None),
    (20260113, "MultiHeadAttention", "0=4 2=16 7=1", "0=4 2=16"),
    (20260113, "Softplus", *FOUR_AXES),
    (20260526, "Erf Threshold", *FOUR_AXES),
    (20260526, "UnaryOp", "0=20", "0=19"),
    (20260526, "BinaryOp", "0=12 1=1", "0=11 1=1"),
    (20261020, "Gemm", "3=1 5=1 8=4 9=64 18=801", "3=1 5=1 8=4 9=64 18=2"),
    (20261020, "Interp", "0=2 1=0.7 2=0.7", "0=2 1=1.5 2=1.5"),
    (20261020, "Reshape", "0=-1 12=0", "0=-1"),
]


def one_layer(kind, keys_or_shape):
    """A graph and its shapes. The rules read only keys, so most layers need no weights."""
    is_shape = isinstance(keys_or_shape, tuple)
    keys = "" if is_shape else keys_or_shape
    count = {"GridSample": 2, "SDPA": 3, "RotaryEmbed": 3, "MemoryData": 0}.get(kind, 1)
    count += ("28=1" in keys) + 2 * ("7=1" in keys) + (kind == "Gemm" and "5=1" not in keys)
    names, outputs = ["x", "a", "b"][:count], ["y", "k", "v"][: 3 if "7=1" in keys else 1]
    lines = [f"Input {name} 0 1 {name}" for name in names]
    lines.append(f"{kind} layer {count} {len(outputs)} {' '.join(names + outputs)} {keys}")
    text = "\n".join(["7767517", f"{len(lines)} {count + len(outputs)}", *lines])
    graph = read_param(text.encode())
    fill_weights([x for x in graph if not x.inputs])
    return mend(graph), {"x": keys_or_shape} if is_shape else None


@pytest.mark.parametrize(("release", "kinds", "newer", "near_miss"), NEWER)
def test_a_newer_construct_names_its_release(release, kinds, newer, near_miss):
    for kind in kinds.split():
        graph, shapes = one_layer(kind, newer)
        assert oldest_release(graph, shapes) == release
        check_release(graph, release, shapes)
        with pytest.raises(ModelError, match=f"layer.*needs --ncnn {release}"):
            check_release(graph, OLDEST_RELEASE, shapes)
        if near_miss is not None:
            assert oldest_release(*one_layer(kind, near_miss)) < release


@pytest.mark.parametrize(
    ("keys", "shape", "release"),
    [
        ("0=2 1=0.5 2=0.5", (3, 8, 9), 20261020),
        ("0=3 1=0.7 2=0.7", (3, None, None), 20261020),
        ("0=2 1=0.5 2=0.5", (3, 8, 10), OLDEST_RELEASE),
        ("0=1 1=0.5 2=0.5", (3, 8, 9), OLDEST_RELEASE),
        ("0=2 1=0.5 2=0.5 6=1", (3, 8, 9), OLDEST_RELEASE),
        ("0=2 3=5 4=5", (3, 8, 9), OLDEST_RELEASE),
    ],
)
def test_a_scale_that_leaves_part_of_a_pixel_needs_the_newer_interp(keys, shape, release):
    assert oldest_release(one_layer("Interp", keys)[0], {"x": shape}) == release


def test_every_rule_has_a_case():
    contexts = [Context(*one_layer(kinds.split()[0], newer)) for _, kinds, newer, _ in NEWER]
    covered = [rule_of(case) for case in CASES]
    for rule in RULES:
        if isinstance(rule.remedy, Needs):
            assert any(rule.applies(x, context) for context in contexts for x in context.graph)
        else:
            assert rule in covered


def test_the_manual_has_the_table():
    script = runpy.run_path(str(ROOT / "docs/rule_table.py"))
    assert script["PAGE"].read_text(encoding="utf-8") == script["current_page"]()
