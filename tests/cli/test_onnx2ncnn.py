import re

import numpy as np
import onnx
import pytest
from PIL import Image
from typer.testing import CliRunner

from ncnnq.cli.dropin.onnx2ncnn import app
from ncnnq.runtime import load_graph
from support.corpus import CORPUS, about, needs_corpus
from support.graphs import noise
from support.onnx_models import parse, qdq_model, run_onnxruntime
from support.wheel import assert_close, extract, load_wheel

ANY_IMAGE = "(float[N,3,H,W] x) => (float y)"


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(model, *arguments):
    onnx.save(model, "model.onnx")
    return CliRunner().invoke(app, ["model.onnx", *arguments], catch_exceptions=False)


def in_ncnn(inputs, name, param="ncnn.param"):
    return extract(load_wheel(param, winograd=True), inputs, [name])[name]


def test_the_default_names_are_upstreams_and_the_result_is_optimized(tmp_path):
    model = parse(ANY_IMAGE, "a = Conv(x, w) y = Relu(a)", w=(16, 3, 3, 3))
    assert "checked against ONNX" in run(model).output
    assert len(load_graph("ncnn.param")) == 2
    assert run(model, "half.param", "--fp16").exit_code == 0
    assert (tmp_path / "half.bin").stat().st_size < 0.6 * (tmp_path / "ncnn.bin").stat().st_size
    x = noise((1, 3, 7, 9))
    for param in ("ncnn.param", "half.param"):
        assert_close(in_ncnn({"x": x[0]}, "y", param), run_onnxruntime(model, {"x": x})["y"][0])


@pytest.mark.parametrize("shape", ["9,7,3", "x=[9, 7, 3]"])
def test_shape_and_outputs(shape):
    model = parse(ANY_IMAGE, "a = Relu(x) b = Neg(x) c = Add(a, b) y = Hardmax(c)")
    assert run(model, "--shape", shape, "--outputs", "a,b").exit_code == 0
    graph = load_graph("ncnn.param")
    assert (graph.producer("x").shape, graph.output_names) == ((3, 7, 9), ["a", "b"])


@pytest.mark.parametrize(
    ("body", "arguments", "message"),
    [
        ("[top] y = Hardmax(x)", [], "Hardmax: ncnn has no such operator: top"),
        ("y = Relu(x)", ["out.bin", "out.param"], "in order"),
        ("y = Relu(x)", ["model.onnx"], "model.onnx"),
        ("y = Relu(x)", ["missing/out.param"], "cannot write"),
        ("y = Relu(x)", ["--shape", "8,8,1"], "any,any,3"),
    ],
)
def test_a_failure_writes_nothing(tmp_path, body, arguments, message):
    result = run(parse(ANY_IMAGE, body), *arguments)
    assert result.exit_code == 1
    assert message in result.output
    assert [path.name for path in tmp_path.iterdir()] == ["model.onnx"]


def test_a_symmetric_qdq_model_becomes_the_same_int8_model():
    assert "2 of 2" in run(qdq_model()).output
    assert sum(getattr(layer, "int8_scale_term", 0) > 0 for layer in load_graph("ncnn.param")) == 2
    x = noise((1, 4, 5, 5))
    assert_close(in_ncnn({"x": x[0]}, "y"), run_onnxruntime(qdq_model(), {"x": x})["y"][0], 1e-5)


@needs_corpus
@pytest.mark.parametrize("name", sorted(p.parent.name for p in CORPUS.glob("models/*/model.onnx")))
def test_a_corpus_model_matches_onnxruntime_in_stock_ncnn(name):
    model, settings = onnx.load(CORPUS / "models" / name / "model.onnx"), about(name)
    source, (width, height, _) = settings["inputs"][0], settings["shape"]
    cut = ["finalBoxes", "finalScores"] if name == "onnx_blazeface" else []
    result = run(model, *(f"--outputs={item}" for item in cut))
    assert result.exit_code == 0
    if cut:
        model = onnx.utils.Extractor(onnx.shape_inference.infer_shapes(model)).extract_model(
            [source], cut
        )
    is_free = load_graph("ncnn.param").producer(source).shape is None
    assert is_free == name.startswith("onnx_ppocr")
    photo = Image.open(min((CORPUS / "images" / "photos").glob("*.png"))).convert("RGB")
    for size in [(width, height), (width + 37, height)][: 1 + is_free]:
        pixels = np.float32((np.asarray(photo.resize(size)) - settings["mean"]) * settings["norm"])
        x = pixels.transpose(2, 0, 1)
        given = pixels if "NHWC" in result.output else x
        for output, expected in run_onnxruntime(model, {source: given[None]}).items():
            tolerance = 1e-3
            if name.endswith("qdq"):
                # The model's own noise: what an input shift of under one step does to it.
                shifted = run_onnxruntime(model, {source: given[None] + np.float32(0.003)})[output]
                tolerance = 2 * np.abs(shifted - expected).max() / np.abs(expected).max()
            assert_close(in_ncnn({source: x}, output), expected[0], tolerance)


@pytest.mark.parametrize(("front", "step"), [("Sub(x, mean)", 1.01), ("Div(x, top)", 1 / 127)])
def test_a_stored_scale_still_meets_the_values_that_it_was_made_for(front, step):
    body = f"""s = {front} q = QuantizeLinear(s, step, zero) d = DequantizeLinear(q, step, zero)
        wd = DequantizeLinear(w, step, zero) y = Conv(d, wd)"""
    weight = np.random.default_rng(0).integers(-127, 128, (8, 3, 1, 1), np.int8)
    constants = {"mean": 128.0, "top": 255.0, "step": step, "zero": np.int8(0), "w": weight}
    model = parse("(float[1,3,8,8] x) => (float y)", body, **constants)
    assert run(model).exit_code == 0
    assert load_graph("ncnn.param").producer("y").int8_scale_term
    x = np.float32(np.random.default_rng(1).integers(1, 256, (1, 3, 8, 8)))
    assert_close(in_ncnn({"x": x[0]}, "y"), run_onnxruntime(model, {"x": x})["y"][0], 1e-5)


def test_the_advice_of_each_refusal_works():
    body = """wide = Equal(rate, usual) s = Shape(x) n = Gather(s, last) r = Range(last, n, usual)
        f = Cast<to=1>(r) total = ReduceSum(f) a = Add(x, total) b = If(wide) <
            then_branch = a () => (float t) { t = Relu(a) },
            else_branch = b () => (float e) { e = Tanh(a) }>
        y = Hardmax(b)"""
    model = parse("(float[1,N] x, int64 rate) => (float y)", body, usual=16, last=-1)
    options = []
    for _ in range(3):
        advice = re.findall(r"(--[a-z]+) ([^\s.]+)", run(model, *options).output)
        options += [f"{k}={v.replace('VALUE', '16').replace('W', '20')}" for k, v in advice]
    assert sorted(options) == ["--constant=rate=16", "--outputs=b", "--shape=x=20"]
    assert run(model, *options).exit_code == 0
    x = noise((20,))
    assert_close(in_ncnn({"x": x}, "b"), np.maximum(x - 1 + 15, 0))


def test_inputs_that_all_saturate_do_not_fail_the_check_of_stored_scales():
    body = """s = Sub(x, mean) q = QuantizeLinear(s, step, zero) d = DequantizeLinear(q, step, zero)
        wd = DequantizeLinear(w, step, zero) y = Conv(d, wd)"""
    constants = {"mean": 128.0, "step": 0.5, "zero": np.int8(0), "w": np.int8([[[[127]], [[9]]]])}
    assert run(parse("(float[1,2,4,4] x) => (float y)", body, **constants)).exit_code == 0
    assert load_graph("ncnn.param").producer("y").int8_scale_term
