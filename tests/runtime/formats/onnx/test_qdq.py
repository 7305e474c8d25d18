from types import SimpleNamespace

import numpy as np
import onnx
import pytest

from ncnnq.quant.convert import convert
from ncnnq.quant.plan.imported_scales import stored_decisions
from ncnnq.quant.plan.plan import make_plan
from ncnnq.runtime import ModelError
from ncnnq.runtime.formats.onnx import check_rounding, import_onnx
from support.graphs import noise
from support.onnx_models import check_feeds, check_import, kinds, parse, qdq_model, run_onnxruntime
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


def test_the_saturation_that_a_model_was_trained_with_stays():
    body = "r = Relu(x) q = QuantizeLinear(r, step, zero) y = DequantizeLinear(q, step, zero)"
    model = parse("(float[1,200] x) => (float y)", body, step=0.0021, zero=np.uint8(0))
    assert kinds(check_import(model, tolerance=3e-3)) == {"Clip": 1}


def test_a_rounding_that_cannot_saturate_leaves_no_layer():
    body = "s = Sigmoid(x) q = QuantizeLinear(s, step, zero) y = DequantizeLinear(q, step, zero)"
    model = parse("(float[1,200] x) => (float y)", body, step=1 / 256, zero=np.uint8(0))
    assert kinds(check_import(model, tolerance=5e-3)) == {"Sigmoid": 1}


def test_the_check_of_stored_scales_finds_one_that_is_misplaced():
    imported = import_onnx(qdq_model())
    plan = make_plan(imported.graph, stored_decisions(*[imported.graph] * 2, imported.scales))
    graph = convert(imported.graph, plan)
    assert check_rounding(graph, imported.trials) < 1e-2
    layer = next(layer for layer in graph if layer.name == "c")
    layer.weights["input_scale"] = layer.weights["input_scale"] * 4
    with pytest.raises(ModelError, match="stored int8 scales"):
        check_rounding(graph, imported.trials)


@pytest.fixture(scope="module")
def float_model():
    body = """a = Conv<pads=[1,1,1,1]>(x, w, b) r = Relu(a) s = Sigmoid(r) m = Mul(r, s)
        t = Add(m, r) c = Concat<axis=1>(t, m) p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(c)
        g = GlobalAveragePool(p) f = Flatten(g) h = Gemm<transB=1>(f, v, bias) y = MatMul(h, u)"""
    weights = {"w": (4, 3, 3, 3), "b": (4,), "v": (6, 8), "bias": (6,), "u": (6, 5)}
    model = parse("(float[1,3,8,8] x) => (float y)", body, **weights)
    return onnx.shape_inference.infer_shapes(model)


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("form", ["QLinearConv", "ConvInteger"])
def test_what_onnxruntime_quantized_in_operator_form(float_model, tmp_path, form, per_channel):
    quantization = pytest.importorskip("onnxruntime.quantization")
    source, target = tmp_path / "float.onnx", tmp_path / "int8.onnx"
    onnx.save(float_model, source)
    options = {"per_channel": per_channel, "weight_type": quantization.QuantType.QUInt8}
    if form == "ConvInteger":
        quantization.quantize_dynamic(source, target, **options)
    else:
        samples = iter([{"x": noise((1, 3, 8, 8), seed)} for seed in range(4)])
        reader = SimpleNamespace(get_next=lambda: next(samples, None))
        options["activation_type"] = quantization.QuantType.QUInt8
        quantization.quantize_static(
            source, target, reader, quantization.QuantFormat.QOperator, **options
        )
    model = onnx.load(target)
    assert form in {node.op_type for node in model.graph.node}
    # The activations' rounding is left out: up to half of one of 255 steps, after each node.
    assert kinds(check_import(model, tolerance=0.02))["Convolution"] == 1


def test_a_quantized_table_is_looked_up_as_floats():
    table = np.arange(200, dtype=np.uint8).reshape(50, 4)
    body = "q = Gather(table, ids) y = DequantizeLinear(q, step, zero)"
    model = parse("(int64[1,T] ids) => (float y)", body, table=table, step=0.1, zero=np.uint8(90))
    assert kinds(check_feeds(model, {"ids": np.int64([[3, 49, 0]])})) == {"Embed": 1}


def test_an_activation_in_rounded_parts_is_still_one_layer():
    def rounded(name, zero):
        return f"""{name}q = QuantizeLinear({name}0, step, {zero})
            {name} = DequantizeLinear({name}q, step, {zero}) """

    body = f"p0 = Relu(x) {rounded('p', 'low')} n0 = Neg(x) {rounded('n', 'low')}"
    body += f"m0 = Mul(n, slope) {rounded('m', 'mid')} y0 = Add(p, m) {rounded('y', 'mid')}"
    constants = {"step": 0.031, "low": np.int8(-128), "mid": np.int8(3)}
    slope = np.float32([-0.2, 0.3]).reshape(2, 1, 1)
    model = parse("(float[1,2,5,5] x) => (float y)", body, slope=slope, **constants)
    assert kinds(check_import(model, tolerance=0.02)) == {"PReLU": 1, "Clip": 1}
