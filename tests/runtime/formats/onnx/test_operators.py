"""What exporters write, against onnxruntime, and the layers that it should become."""

import numpy as np
import pytest

from ncnnq.quant.optimize import optimize
from ncnnq.runtime import ModelError
from ncnnq.runtime.formats.onnx import import_onnx
from support.graphs import noise
from support.onnx_models import check_import, kinds, parse, run_onnxruntime
from support.wheel import assert_close, run_wheel

IMAGE = "(float[1,8,10,12] x) => (float y)"
ANY_IMAGE = "(float[N,8,H,W] x) => (float y)"
SIZES = [(1, 8, 12, 16), (1, 8, 21, 13)]
END = 2**63 - 1
POSITIVE = np.linspace(0.5, 2, 8, dtype=np.float32)
NUMBERS = {"zero": 0.0, "half": 0.5, "one": 1.0, "two": 2.0, "three": 3.0, "six": 6.0}


@pytest.mark.parametrize("opset", [9, 12, 21])
def test_a_small_classifier_has_its_norms_and_biases_folded(opset):
    body = """
        a = Conv<pads=[1,1,1,1]>(x, w) b = BatchNormalization(a, g, s, m, g) c = Relu(b)
        d = MaxPool<kernel_shape=[2,2], strides=[2,2]>(c)
        e = Conv(d, w, s) f = BatchNormalization(e, g, s, m, g) h = Relu(f)
        i = GlobalAveragePool(h) j = Flatten(i) k = MatMul(j, v) y = Add(k, s)"""
    model = parse(ANY_IMAGE, body, opset, w=(8, 8, 3, 3), g=POSITIVE, s=(8,), m=(8,), v=(8, 8))
    graph = check_import(model, *SIZES)
    assert kinds(optimize(graph)) == {"Convolution": 2, "Pooling": 2, "InnerProduct": 1}
    assert graph.has_blob("d")


def test_a_linear_layer_on_tokens_is_one_gemm():
    body = "a = MatMul(x, w) b = Add(bias, a) y = Mul(b, gain)"
    model = parse("(float[1,T,8] x) => (float y)", body, w=(8, 6), bias=(6,), gain=(6,))
    assert kinds(check_import(model, (1, 1, 8), (1, 9, 8))) == {"Gemm": 1}


def test_nothing_is_folded_into_a_gemm_with_two_readers():
    body = "a = MatMul(x, w) b = Mul(a, k) y = Max(a, b)"
    model = parse("(float[1,5,8] x) => (float y)", body, w=(8, 6), k=(6,))
    assert kinds(check_import(model))["Gemm"] == 1


def test_the_layer_with_the_weights_has_its_nodes_name_and_type():
    body = "t = Transpose<perm=[0,2,1]>(x) f = Flatten(t) [fc] y = Gemm(f, w, bias)"
    imported = import_onnx(parse("(float[1,2,4] x) => (float y)", body, w=(8, 3), bias=(3,)))
    layer = imported.graph.producer("y")
    assert (layer.type_name, layer.name) == ("InnerProduct", "fc")
    assert imported.source_types["fc"] == "Gemm"


@pytest.mark.parametrize(
    ("kind", "body"),
    [
        ("Swish", "a = Sigmoid(x) y = Mul(a, x)"),
        ("HardSwish", "a = HardSigmoid<alpha=0.16666667>(x) y = Mul(x, a)"),
        ("HardSwish", "a = Add(x, three) b = Clip(a, zero, six) c = Mul(x, b) y = Div(c, six)"),
        ("HardSwish", "a = Add(three, x) b = Clip(a, zero, six) c = Div(b, six) y = Mul(c, x)"),
        ("Mish", "a = Softplus(x) b = Tanh(a) y = Mul(x, b)"),
        ("Mish", "a = Exp(x) b = Add(a, one) c = Log(b) d = Tanh(c) y = Mul(x, d)"),
        ("GELU", "a = Div(x, root) b = Erf(a) c = Add(b, one) d = Mul(x, c) y = Mul(d, half)"),
        (
            "GELU",
            """a = Pow(x, three) b = Mul(a, cubic) c = Add(x, b) d = Mul(c, gain) e = Tanh(d)
            f = Add(e, one) g = Mul(half, x) y = Mul(g, f)""",
        ),
        (
            "LayerNorm",
            """m = ReduceMean<axes=[-1]>(x) c = Sub(x, m) s = Pow(c, two)
            v = ReduceMean<axes=[-1]>(s) e = Add(v, cubic) d = Sqrt(e) n = Div(c, d)
            a = Mul(n, row) y = Add(a, row)""",
        ),
        ("PReLU", "a = Relu(x) b = Neg(x) c = Relu(b) d = Mul(slope, c) y = Add(a, d)"),
        (
            "ShuffleChannel",
            "a = Reshape(x, groups) b = Transpose<perm=[0,2,1,3,4]>(a) y = Reshape(b, image)",
        ),
        (
            "PixelShuffle",
            "a = Reshape(x, blocks) b = Transpose<perm=[0,1,4,2,5,3]>(a) y = Reshape(b, large)",
        ),
    ],
)
def test_a_spelled_out_layer_is_recognised(kind, body):
    constants = {"root": 2**0.5, "cubic": 0.044715, "gain": 0.7978846, "row": (12,)}
    constants |= {"slope": (8, 1, 1), "groups": [1, 2, 4, 10, 12], "image": [1, -1, 10, 12]}
    constants |= {"blocks": [1, 2, 2, 2, 10, 12], "large": [1, 2, 20, 24]}
    assert kinds(check_import(parse(IMAGE, body, **NUMBERS, **constants))) == {kind: 1}


@pytest.mark.parametrize(
    "body",
    [
        "a = Mul(x, two) b = Sigmoid(a) y = Mul(x, b)",
        "a = Sigmoid(x) b = Mul(x, a) c = Mul(six, six) y = Min(b, c)",
        "a = Add(x, two) b = Clip(a, zero, six) c = Mul(x, b) y = Div(c, six)",
        """m = ReduceMean<axes=[-1]>(x) c = Sub(x, m) s = Mul(c, c) v = ReduceMean<axes=[2]>(s)
        e = Add(v, half) d = Sqrt(e) y = Div(c, d)""",
    ],
)
def test_a_near_miss_stays_as_it_is(body):
    found = kinds(check_import(parse(IMAGE, body, **NUMBERS)))
    assert "BinaryOp" in found
    assert found.keys().isdisjoint({"HardSwish", "LayerNorm"})


def test_focus_becomes_a_reorg():
    body = """
        e = Slice(x, n0, end, n2, n2) o = Slice(x, n1, end, n2, n2)
        a = Slice(e, n0, end, n3, n2) b = Slice(o, n0, end, n3, n2)
        c = Slice(e, n1, end, n3, n2) d = Slice(o, n1, end, n3, n2)
        y = Concat<axis=1>(a, b, c, d)"""
    model = parse(ANY_IMAGE, body, end=[END], **{f"n{n}": [n] for n in range(4)})
    graph = check_import(model, (1, 8, 12, 16), (1, 8, 6, 4))
    assert kinds(graph).keys() == {"Reorg", "Crop", "Concat"}


@pytest.mark.parametrize(
    "body",
    [
        'y = Conv<auto_pad="SAME_LOWER", strides=[2,3], group=2>(x, w)',
        "a = Pad(x, pads) y = Conv<group=2, dilations=[2,1], pads=[1,0,0,2]>(a, w)",
        "y = ConvTranspose<group=2, strides=[2,3], pads=[1,0,0,1], output_padding=[1,2]>(x, w)",
        'y = MaxPool<auto_pad="SAME_UPPER", kernel_shape=[3,2], strides=[2,2]>(x)',
        "y = MaxPool<kernel_shape=[3,3], strides=[2,2], ceil_mode=1>(x)",
        """y = AveragePool<kernel_shape=[3,3], strides=[2,2], ceil_mode=1, pads=[1,1,1,1],
            count_include_pad=1>(x)""",
        'y = AveragePool<auto_pad="SAME_UPPER", kernel_shape=[3,3]>(x)',
        "y = Slice(x, starts, ends, plane, steps)",
        "y = Gather<axis=3>(x, last)",
        "a = GlobalAveragePool(x) s = Shape(x) b = Expand(a, s) y = Mul(x, b)",
        'y = Resize<mode="linear">(x, "", double)',
        'y = Resize<mode="nearest">(x, "", double)',
        """a = MaxPool<kernel_shape=[2,2], strides=[2,2]>(x) s = Shape(x)
        b = Resize<mode="linear", coordinate_transformation_mode="align_corners">(a, "", "", s)
        y = Add(b, x)""",
        """s = Shape(x) f = Cast<to=1>(s) g = Mul(f, larger) h = Floor(g) i = Cast<to=7>(h)
        y = Resize<mode="cubic">(x, "", "", i)""",
        """s = Shape(x) a = Reshape(x, tokens) b = Softmax<axis=2>(a) y = Reshape(b, s)""",
        """s = Shape(x) w1 = Slice(s, n3, n4) half = Div(w1, n2) y = Slice(x, half, w1, n3)""",
        """a = Reshape(x, tokens) b = Transpose<perm=[0,2,1]>(a) c = MatMul(b, a)
        d = Softmax<axis=-1>(c) y = MatMul(d, b)""",
    ],
)
def test_height_and_width_stay_free(body):
    constants = {"w": (8, 4, 3, 3), "pads": [0, 0, 1, 2, 0, 0, 3, 0], "tokens": [0, 8, -1]}
    constants |= {"starts": [1, -9], "ends": [END, -1], "plane": [2, 3], "steps": [2, 3]}
    constants |= {"double": np.float32([1, 1, 2, 2]), "larger": np.float32([1, 1, 1.5, 2.5])}
    constants |= {"last": -1, "n2": [2], "n3": [3], "n4": [4]}
    check_import(parse(ANY_IMAGE, body, 19, **constants), *SIZES)


def test_a_size_that_ncnn_cannot_vary_asks_for_a_shape():
    body = """s = Shape(x) n = Gather(s, last) r = Range(first, n, step) f = Cast<to=1>(r)
        m = ReduceSum(f) y = Add(x, m)"""
    model = parse(ANY_IMAGE, body, last=3, first=0, step=2)
    with pytest.raises(ModelError, match=r"(?s)Range.*--shape"):
        import_onnx(model)
    graph = check_import(model, (1, 8, 5, 7), shapes=(8, 5, 7))
    assert graph.producer("x").shape == (8, 5, 7)


def test_a_given_shape_leaves_a_free_size_free():
    check_import(parse(ANY_IMAGE, "y = Flatten<axis=2>(x)"), *SIZES, shapes=(8, 4, 4))


@pytest.mark.parametrize(
    ("opset", "body"),
    [
        (9, 'y = Upsample<mode="linear">(x, double)'),
        (10, 'y = Resize<mode="nearest">(x, double)'),
        (9, "y = Slice<starts=[1], ends=[5], axes=[1]>(x)"),
        (9, 'y = Pad<pads=[0,0,1,2,0,0,2,1], mode="reflect">(x)'),
        (9, "y = Clip<min=-0.5, max=0.5>(x)"),
        (11, "y = Softmax<axis=1>(x)"),
        (11, "y = LogSoftmax<axis=2>(x)"),
        (11, "a, y = Split<axis=1, split=[3,5]>(x)"),
        (13, 'y = Resize<mode="linear", coordinate_transformation_mode="asymmetric">(x,"",double)'),
        (13, "a = Relu(x) y = Pow(a, fraction)"),
        (13, "y = Pow(x, five)"),
        (13, "a = ArgMax<axis=1>(x) b = Cast<to=6>(a) y = Cast<to=1>(b)"),
        (13, "a = Slice(x, from, to) b = Sigmoid(a) y = ScatterND(x, box, b)"),
        (13, "a = Mul(x, hundred) y = Softplus(a)"),
        (13, "a = Greater(x, fraction) b = Neg(x) y = Where(a, b, five)"),
        (13, "a = Reshape(x, line) y = Conv<strides=[2], pads=[1,0]>(a, taps)"),
        (13, "a = Reshape(x, volume) y = Conv<pads=[1,0,1,0,1,1]>(a, cube)"),
        (
            13,
            """s = Shape(x) n = Gather(s, first) c = Equal(n, unit) y = If(c) <
                then_branch = a () => (float t) { t = Relu(x) },
                else_branch = b () => (float e) { e = Neg(x) }>""",
        ),
    ],
)
def test_old_opsets_and_rare_forms(opset, body):
    constants = {"double": np.float32([1, 1, 2, 2]), "fraction": 0.45, "five": 5.0}
    constants |= {"hundred": 100.0, "line": [1, 8, -1], "taps": (4, 8, 3), "first": 0, "unit": 1}
    constants |= {"volume": [1, 8, 5, 4, 6], "cube": (4, 8, 2, 3, 2)}
    constants |= {"from": [0, 2, 0, 9], "to": [1, 5, 10, 12]}
    constants["box"] = np.stack(np.mgrid[:1, 2:5, :10, 9:12], axis=-1)
    check_import(parse(IMAGE, body, opset, **constants))


@pytest.mark.parametrize(("kind", "gates"), [("LSTM", 4), ("GRU", 3), ("RNN", 1)])
def test_a_recurrent_layer_takes_any_length(kind, gates):
    options = 'hidden_size=4, direction="bidirectional"' + ", linear_before_reset=1" * (gates == 3)
    body = f't = Transpose<perm=[1,0,2]>(x) y, h = {kind}<{options}>(t, w, r, b, "", start)'
    weights = {"w": (2, gates * 4, 6), "r": (2, gates * 4, 4), "b": (2, gates * 8)}
    model = parse("(float[N,T,6] x) => (float y, float h)", body, start=(2, 1, 4), **weights)
    check_import(model, (1, 5, 6), (1, 9, 6))


def test_an_nhwc_model_loses_its_transposes():
    body = """
        n = Mul(x, scale) a = Transpose<perm=[0,3,1,2]>(n) b = Conv(a, w)
        c = Transpose<perm=[0,2,3,1]>(b) d = Add(c, bias) e = Relu(d) f = Concat<axis=3>(e, n)
        g = ReduceMean<axes=[1,2], keepdims=0>(f) y = MatMul(g, v)"""
    weights = {"scale": (3,), "w": (5, 3, 1, 1), "bias": (5,), "v": (8, 2)}
    model = parse("(float[N,H,W,3] x) => (float y)", body, **weights)
    imported = import_onnx(model)
    assert "NHWC" in imported.notes[0]
    assert kinds(imported.graph).keys().isdisjoint({"Permute", "Reshape"})
    x = noise((1, 6, 7, 3))
    actual = run_wheel(imported.graph, {"x": x[0].transpose(2, 0, 1)})["y"]
    assert_close(actual, run_onnxruntime(model, {"x": x})["y"][0])


def test_a_fixed_batch_becomes_one_sample():
    signature, weights = "(float[4,3,5,5] x) => (float y)", {"w": (2, 3, 3, 3), "rows": [4, 18]}
    model = parse(signature, "a = Conv(x, w) y = Reshape(a, rows)", **weights)
    x = noise((4, 3, 5, 5))
    actual = run_wheel(import_onnx(model).graph, {"x": x[2]})["y"]
    assert_close(actual, run_onnxruntime(model, {"x": x})["y"][2])
    with pytest.raises(ModelError, match="batch of 4"):
        import_onnx(parse(signature, "a = Conv(x, w) y = Softmax<axis=0>(a)", **weights))


def test_outputs_keep_their_order_and_may_feed_each_other():
    signature = "(float[1,4,3,3] x) => (float c, float a, float b, float same)"
    check_import(parse(signature, "a = Relu(x) b = Neg(a) c = Exp(x) same = Identity(c)"))


def test_outputs_lose_only_the_batch_axis():
    signature = "(float[1,4,1,3] x) => (float a, float b, float c)"
    body = "a = Relu(x) b = GlobalMaxPool(x) c = Transpose<perm=[3,0,1,2]>(x)"
    results = run_wheel(check_import(parse(signature, body)), {"x": noise((4, 1, 3))})
    assert [y.shape for y in results.values()] == [(4, 1, 3), (4, 1, 1), (3, 4, 1)]


@pytest.mark.parametrize("kind", ["MaxPool", "AveragePool"])
def test_dilated_pooling(kind):
    body = f"y = {kind}<kernel_shape=[3,2], dilations=[2,3], strides=[2,1], pads=[2,1,0,1]>(x)"
    check_import(parse(IMAGE, body, 19))
    check_import(parse(ANY_IMAGE, body.replace("2,1,0,1", "0,0,0,0"), 19), *SIZES)


@pytest.mark.parametrize(("kind", "gates"), [("LSTM", 4), ("GRU", 3), ("RNN", 1)])
@pytest.mark.parametrize("rows", ["33", "N"])
def test_a_few_steps_over_many_rows(kind, gates, rows):
    options = 'hidden_size=4, direction="bidirectional"' + ", linear_before_reset=1" * (gates == 3)
    body = f"t = Squeeze(x, first) y, h = {kind}<{options}>(t, w, r, b)"
    weights = {"w": (2, gates * 4, 6), "r": (2, gates * 4, 4), "b": (2, gates * 8)}
    model = parse(f"(float[1,2,{rows},6] x) => (float y, float h)", body, first=[0], **weights)
    check_import(model, (1, 2, 33, 6))


@pytest.mark.parametrize("outputs", ["float h, float c", "float c", "float y, float c"])
def test_the_unused_results_of_an_lstm_are_no_outputs(outputs):
    body = "t = Transpose<perm=[1,0,2]>(x) y, h, c = LSTM<hidden_size=4>(t, w, r)"
    model = parse(f"(float[1,T,6] x) => ({outputs})", body, w=(1, 16, 6), r=(1, 16, 4))
    check_import(model, (1, 1, 6), (1, 5, 6))


@pytest.mark.parametrize("batch", ["N", "?"])
def test_a_recurrent_state_loses_its_batch_axis_as_the_next_one_does(batch):
    signature = f"(float[{batch},6] x, float[2,{batch},4] state) => (float next)"
    body = """t = Unsqueeze(x, first) h, c = Split(state)
        y, h2, c2 = LSTM<hidden_size=4>(t, w, r, "", "", h, c) next = Concat<axis=0>(h2, c2)"""
    model = parse(signature, body, first=[0], w=(1, 16, 6), r=(1, 16, 4))
    x, state = noise((1, 6)), noise((2, 1, 4))
    actual = run_wheel(import_onnx(model).graph, {"x": x[0], "state": state[:, 0]})["next"]
    assert_close(actual, run_onnxruntime(model, {"x": x, "state": state})["next"][:, 0])
