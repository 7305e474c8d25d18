"""What is written must be right in old releases and in fp16, wherever ncnn can express it so."""

import numpy as np
import pytest

from ncnnq.runtime import ModelError
from ncnnq.runtime.compatibility.releases import NEWEST_RELEASE, OLDEST_RELEASE
from ncnnq.runtime.compatibility.remedies import oldest_release
from ncnnq.runtime.execution.reference import run_layer
from ncnnq.runtime.formats.onnx import import_onnx
from ncnnq.runtime.layers.elementwise import Unary
from support.graphs import noise
from support.onnx_models import check_import, kinds, parse, run_onnxruntime
from support.wheel import assert_close, run_wheel

IMAGE = "(float[1,8,6,16] x) => (float y)"
ANY_IMAGE = "(float[1,8,H,W] x) => (float y)"
SIZES = [(1, 8, 12, 16), (1, 8, 22, 10)]


def in_fp16(graph, x):
    """The output as a phone gives it: constants and blobs in fp16, and Reduction's sums not."""

    def rounded(values):
        return np.float32(np.float16(values))

    blobs = {"x": x}
    with np.errstate(over="ignore"):
        for layer in (layer.copy() for layer in list(graph)[1:]):
            inputs = [blobs[name] for name in layer.inputs]
            if layer.type_name == "BinaryOp" and layer.with_scalar:
                layer.b = float(rounded(layer.b))
            [y] = run_layer(layer, inputs)
            blobs[layer.outputs[0]] = y if layer.type_name == "Reduction" else rounded(y)
    return blobs["y"]


@pytest.mark.parametrize(
    "body",
    [
        "r = Relu(x) y = Pow(r, gamma)",
        "r = Relu(x) e = Abs(x) y = Pow(r, e)",
        "a = Where(hidden, huge, x) y = Softmax<axis=-1>(a)",
        "c = Less(x, gamma) a = Where(c, x, huge) y = Softmax<axis=-1>(a)",
        "c = Greater(x, gamma) f = Cast<to=1>(c) m = Mul(f, huge) a = Add(x, m) y = Softmax(a)",
        "r = Relu(x) c = Greater(r, gamma) q = Div(gamma, r) y = Where(c, q, x)",
        "a = Sub(x, x) y = LpNormalization<axis=1>(a)",
    ],
)
def test_zeros_and_masks_are_finite_and_right_in_fp16(body):
    model = parse(IMAGE, body, gamma=0.45, huge=-1e9, hidden=np.arange(16) > 9)
    x = np.float32(np.float16(noise((1, 8, 6, 16))))
    expected = run_onnxruntime(model, {"x": x})["y"][0]
    graph = import_onnx(model, check=False).graph
    assert_close(run_wheel(graph, {"x": x[0]})["y"], expected, 1e-5)
    assert_close(in_fp16(graph, x[0]), expected, 4e-3)


@pytest.mark.parametrize("last", [0, 1])
def test_a_position_past_2048_is_exact_in_fp16(last):
    body = f"a = ArgMax<axis=2, keepdims=0, select_last_index={last}>(x) y = Cast<to=1>(a)"
    graph = import_onnx(parse("(float[1,3,7000] x) => (float y)", body)).graph
    x = np.zeros((3, 7000), np.float32)
    x[[0, 1, 1, 2], [6999, 2049, 4097, 3]] = 1
    expected = [6999, 4097 if last else 2049, 3]
    assert in_fp16(graph, x).ravel().tolist() == expected
    assert run_wheel(graph, {"x": x})["y"].ravel().tolist() == expected


@pytest.mark.parametrize(
    "operator",
    [
        *("Sign", "Sinh", "Cosh", "Asinh", "Erf", "Celu<alpha=2.0>", "Shrink<bias=0.2>", "Elu"),
        *(
            "Softplus",
            "HardSwish",
            "ThresholdedRelu",
            *(f"Softmax<axis={n}>" for n in (1, 2, 3, 4)),
        ),
    ],
)
def test_a_blob_of_four_axes_gets_only_layers_that_every_release_runs_on_it(operator):
    model = parse("(float[1,8,3,5,6] x) => (float y)", f"y = {operator}(x)", 17)
    graph = check_import(model, tolerance=1e-5)
    assert oldest_release(graph) == OLDEST_RELEASE
    blobs = run_wheel(graph, {"x": noise((8, 3, 5, 6))}, graph.blob_names[1:])
    for layer in graph:
        if layer.type_name in ("Softmax", "Threshold", "Softplus", "ELU", "HardSwish"):
            assert blobs[layer.outputs[0]].ndim == 3
        assert layer.type_name != "UnaryOp" or layer.op_type < Unary.SIGN
        assert layer.type_name != "Softmax" or layer.axis


def test_an_axis_is_reversed_without_flip_before_the_release_that_has_it():
    constants = {"last": [-1], "past": [-99], "one": [1]}
    model = parse(ANY_IMAGE, "y = Slice(x, last, past, one, last)", **constants)
    assert "Flip" not in kinds(check_import(model, *SIZES))
    assert kinds(check_import(model, *SIZES, release=NEWEST_RELEASE)) == {"Flip": 1}


@pytest.mark.parametrize(
    "body",
    [
        """a = MaxPool<kernel_shape=[2,2], strides=[2,2]>(x) s = Shape(x)
        b = Resize<mode="linear">(a, "", "", s) y = Add(b, x)""",
        """a = MaxPool<kernel_shape=[3,3]>(x) s = Shape(a) e = Slice(s, n2, n4)
        b = Slice(x, origin, e, plane) y = Add(a, b)""",
        # The anchors of a YOLOv8 that was exported with dynamic=True.
        """a = MaxPool<kernel_shape=[2,2], strides=[2,2]>(x) s = Shape(a)
        h = Gather(s, two) w = Gather(s, three) hf = Cast<to=1>(h) wf = Cast<to=1>(w)
        ys = Range(start, hf, step) xs = Range(start, wf, step) grid = Slice(s, n2, n4)
        yc = Unsqueeze(ys, n1) gy = Expand(yc, grid) gx = Expand(xs, grid)
        uy = Unsqueeze(gy, n2) ux = Unsqueeze(gx, n2) both = Concat<axis=2>(ux, uy)
        points = Reshape(both, pairs) t = Transpose(points) count = Mul(h, w)
        c = Unsqueeze(count, n0) strides = ConstantOfShape<value=float[1] {8}>(c)
        flat = Reshape(a, rows) box = Slice(flat, n0, n2, n1) d = Sub(t, box)
        y = Mul(d, strides)""",
    ],
)
def test_a_free_size_is_read_off_a_blob_without_a_shape_expression(body):
    constants = {f"n{n}": [n] for n in range(5)} | {"origin": [0, 0], "plane": [2, 3]}
    constants |= {"two": 2, "three": 3, "start": 0.0, "step": 1.0, "pairs": [-1, 2]}
    graph = check_import(parse(ANY_IMAGE, body, rows=[1, 8, -1], **constants), *SIZES)
    assert oldest_release(graph) == OLDEST_RELEASE


def test_a_shape_expression_is_the_last_resort():
    body = "s = Shape(x) a = Reshape(x, rows) b = Softmax<axis=2>(a) y = Reshape(b, s)"
    model = parse(ANY_IMAGE, body, rows=[1, 8, -1])
    assert "needs ncnn 20250503" in import_onnx(model).notes[0]
    assert oldest_release(check_import(model, SIZES[0], shapes=SIZES[0][1:])) == OLDEST_RELEASE
    check_import(model, *SIZES, shapes=(8, 4, 4), release=NEWEST_RELEASE)
    with pytest.raises(ModelError, match="--shape W,H,8"):
        import_onnx(model, release=OLDEST_RELEASE)


def test_a_check_with_nothing_to_compare_fails():
    model = parse(IMAGE, "a = Abs(x) b = Add(a, one) c = Neg(b) y = Sqrt(c)", one=1.0)
    with pytest.raises(ModelError, match="output y has no finite value"):
        import_onnx(model)


def test_the_check_finds_inputs_on_which_the_model_gives_numbers(monkeypatch):
    body = "c = Cast<to=1>(m) s = Sub(one, c) b = Mul(s, big) a = Add(x, b) y = Softmax(a)"
    model = parse("(float[1,32] x, int64[1,32] m) => (float y)", body, one=1.0, big=-3.4e38)
    assert import_onnx(model).difference < 1e-6
    monkeypatch.setattr("ncnnq.runtime.layers.reduction.Softmax.forward", lambda _, x: x * 0)
    with pytest.raises(ModelError, match="failed its check"):
        import_onnx(model)
