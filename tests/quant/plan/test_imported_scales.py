import numpy as np
import onnx
import pytest
from typer.testing import CliRunner

from ncnnq.cli.dropin.onnx2ncnn import app
from ncnnq.quant import quantize
from ncnnq.runtime import load_graph
from support.onnx_models import kinds, parse, run_onnxruntime
from support.wheel import assert_close, run_wheel

STEP = 0.5


def model_around(before, after="y = Identity(c)", groups=1):
    """A QDQ convolution from the tensor a to the tensor c."""
    body = f"""{before}
        q = QuantizeLinear(a, step, zero) d = DequantizeLinear(q, step, zero)
        wd = DequantizeLinear(w, w_step, zero) c = Conv<group={groups}>(d, wd) {after}"""
    weight = np.random.default_rng(0).integers(-127, 128, (4, 4 // groups, 1, 1), np.int8)
    constants = {"w": weight, "w_step": 0.01, "step": STEP, "zero": np.int8(0), "two": 2.0}
    constants |= {"gamma": np.float32([3, -0.2, 0, 1]), "beta": (4,), "one": np.ones(4, "f")}
    return parse("(float[1,4,5,5] x) => (float y)", body, offset=32.0, **constants)


def pixels(low, high, seed=0):
    """Values that no rounding rule disagrees about."""
    return np.float32(np.random.default_rng(seed).integers(low, high, (4, 5, 5)) + 0.1)


def converted(model, folder):
    onnx.save(model, folder / "m.onnx")
    result = CliRunner().invoke(app, [str(folder / "m.onnx"), str(folder / "m.param")])
    assert result.exit_code == 0, result.output
    return load_graph(folder / "m.param")


def assert_int8_and_right(graph, model, x):
    assert [layer.name for layer in graph if layer.is_int8] == ["c"]
    expected = run_onnxruntime(model, {"x": x[None]})["y"][0]
    assert_close(run_wheel(graph, {"x": x})["y"], expected, 1e-5)


@pytest.mark.parametrize(
    ("before", "low", "high"), [("a = Sub(x, offset)", -28, 92), ("a = Div(x, two)", -120, 120)]
)
def test_a_shift_or_scale_before_a_stored_scale_stays(tmp_path, before, low, high):
    model = model_around(before)
    assert_int8_and_right(converted(model, tmp_path), model, pixels(low, high))
    samples = [pixels(low, high, seed) for seed in range(1, 5)]
    graph = quantize(tmp_path / "m.onnx", samples, method="minmax", threads=1).graph
    assert_int8_and_right(graph, model, pixels(low, high))


@pytest.mark.parametrize(("groups", "folds"), [(1, True), (4, True), (2, False)])
def test_weight_scales_follow_a_batch_norm_that_is_folded(tmp_path, groups, folds):
    after = "n = BatchNormalization(c, gamma, beta, beta, one) y = Relu(n)"
    model = model_around("a = Identity(x)", after, groups)
    if not folds:
        # Each group needs one peak for its scale to carry over.
        weight = next(item for item in model.graph.initializer if item.name == "w")
        weight.raw_data = np.int8([127, 3, -5, 127, 127, 9, 40, -127]).tobytes()
    graph = converted(model, tmp_path)
    assert_int8_and_right(graph, model, pixels(-60, 60))
    assert kinds(graph).keys().isdisjoint({"BatchNorm", "Scale"}) == folds
