"""`ncnnq quantize`."""

import re

import numpy as np
import onnx
import pytest

from ncnnq.cli.main import app
from ncnnq.quant.record import saved_preprocessing
from ncnnq.runtime import load_graph, write_ncnn
from support.graphs import noise
from support.onnx_models import parse, run_onnxruntime
from support.pipeline import invoke, save_pictures, small_model, sqnr
from support.uneven import wheel_sqnr
from support.wheel import run_wheel

USUAL = ["model.param", "--data", "images", "--mean=128", "--norm=1/64"]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_ncnn(small_model(), "model.param")
    save_pictures(tmp_path / "images", 8)
    return tmp_path


def test_it_writes_and_reports(folder):
    result = invoke(app, "quantize", *USUAL, "-o", "q.param", "--keep-float=fc", "--html=q.html")
    assert result.exit_code == 0
    for text in ("verdict: ", "In stock ncnn on this CPU", "by an estimate", "MB", "open q.html"):
        assert text in result.stdout
    assert "1 (kept float on request)" in result.stdout
    page = (folder / "q.html").read_text(encoding="utf-8")
    int8 = {layer.name for layer in load_graph("q.param") if layer.is_int8}
    assert set(re.findall(r'href="#layer-\d+">(\w+)<', page)) == int8 != set()
    assert "In stock ncnn on this CPU" in page
    settings = saved_preprocessing("q.param")["data"]
    assert (settings.shape, settings.norm) == ((16, 12, 3), (1 / 64,))
    images = [settings.load(path) for path in save_pictures(folder / "others", 12)[8:]]
    assert wheel_sqnr(small_model(), load_graph("q.param"), images) > 30


def test_onnx_cut_at_a_blob(folder):
    body = "a = Conv(x, w, b) r = Relu(a) c = Conv(r, v) y = Sigmoid(c)"
    constants = {"w": (8, 3, 3, 3), "b": (8,), "v": (4, 8, 1, 1)}
    model = parse("(float[1,3,8,8] x) => (float y)", body, **constants)
    onnx.save(model, "m.onnx")
    np.save("data.npy", noise((16, 3, 8, 8)))
    arguments = ["m.onnx", "--data=data.npy", "-o", "q.param", "--all-int8", "--outputs=c"]
    assert invoke(app, "quantize", *arguments).exit_code == 0
    x = noise((3, 8, 8), 1)
    logits = run_wheel(load_graph("q.param"), {"x": x})["c"]
    (expected,) = run_onnxruntime(model, {"x": x[None]}).values()
    assert sqnr(1 / (1 + np.exp(-logits)), expected[0]) > 30


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-o", "model.param"], "also an input"),
        (["-o", "q.param", "--html", "images/0.png"], "must end in .html"),
        (["-o", "missing/q.param"], "cannot write"),
        (["-o", "q.bin"], "named like"),
        (["-o", "q.param", "--keep-blob", "lats"], "did you mean last"),
        (["-o", "q.param", "--shape", "9,9,3"], "layer fc"),
        (["-o", "q.param", "--data", "model.bin"], "model.bin"),
    ],
)
def test_a_failure_touches_nothing(folder, arguments, message):
    def contents():
        return {path: path.read_bytes() for path in folder.rglob("*.*")}

    before = contents()
    result = invoke(app, "quantize", *USUAL, *arguments)
    assert (result.exit_code, contents()) == (1, before)
    assert message in result.stderr


def test_corrupt_images_are_listed_at_once_or_skipped(folder):
    for name in ("0.png", "4.png"):
        (folder / "images" / name).write_bytes(b"not a picture")
    failed = invoke(app, "quantize", *USUAL, "-o", "q.param")
    assert failed.exit_code == 1
    assert "0.png" in failed.stderr and "4.png" in failed.stderr
    assert invoke(app, "quantize", *USUAL, "-o", "q.param", "--skip-bad").exit_code == 0
