import numpy as np
import pytest

from ncnnq.runtime.formats.onnx import import_onnx
from support.graphs import noise
from support.onnx_models import kinds, parse, qdq_model, run_onnxruntime
from support.wheel import assert_close, run_wheel


def test_symmetric_scales_carry_over():
    imported = import_onnx(qdq_model())
    assert imported.scales.keys() == {"c", "y"}
    assert imported.scales["c"].input == pytest.approx(1 / 0.03)
    np.testing.assert_allclose(imported.scales["c"].weight, 1 / np.linspace(1e-3, 2e-3, 8), 1e-5)
    assert "2 of 2" in imported.notes[0]


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"zero": np.int8(5)}, "input is not symmetric"),
        ({"zero": np.uint8(0)}, "input is not symmetric"),
        ({"step": 1e-6}, "fp16"),
        ({"channels": 64}, "Winograd"),
        ({"groups": 2}, "one scale per filter or group"),
    ],
)
def test_unsafe_scales_are_dropped_with_the_reason(options, reason):
    imported = import_onnx(qdq_model(**options))
    assert "c" not in imported.scales
    assert reason in imported.notes[0]
    assert "recalibrate" in imported.notes[0]


@pytest.mark.parametrize("step", [0.05, 6 / 255])
def test_an_activation_that_the_range_implied_comes_back(step):
    body = "q = QuantizeLinear(x, step, zero) y = DequantizeLinear(q, step, zero)"
    model = parse("(float[1,200] x) => (float y)", body, step=step, zero=np.int8(-128))
    graph, x = import_onnx(model).graph, noise((1, 200)) * 3
    assert kinds(graph) == {"Clip": 1}
    assert_close(run_wheel(graph, {"x": x[0]})["y"], run_onnxruntime(model, {"x": x})["y"][0], 5e-3)


def test_pytorchs_form_with_a_norm_after_the_convolution():
    body = """
        step = Abs(signed_step) q = QuantizeLinear(x, step, zero) k = Cast<to=3>(q)
        d = DequantizeLinear(k, step, zero) wq = QuantizeLinear(w, step, zero)
        wd = DequantizeLinear(wq, step, zero) c = Conv(d, wd)
        y = BatchNormalization(c, g, g, g, v)"""
    gains = np.float32([0.5, -2, 1])
    constants = {"w": (3, 2, 3, 3), "g": gains, "v": np.ones(3, np.float32), "zero": np.int8(0)}
    model = parse("(float[1,2,5,5] x) => (float y)", body, signed_step=-0.02, **constants)
    np.testing.assert_allclose(import_onnx(model).scales["c"].weight, 50, 1e-4)
