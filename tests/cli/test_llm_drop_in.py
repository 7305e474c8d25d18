"""ncnnllm2table, ncnnllm2int and the same in `ncnnq quantize`, as users call them."""

import re
from pathlib import Path

import numpy as np
import pytest

from ncnnq.cli import main
from ncnnq.cli.dropin import ncnnllm2int, ncnnllm2table
from ncnnq.quant.llm.layers import block_layers
from ncnnq.runtime import Net, load_graph, write_ncnn
from ncnnq.runtime.formats.weights import TAG_INT8
from support.corpus import ROOT
from support.graphs import graph_of
from support.language import language_model, linear, save_texts, texts
from support.pipeline import invoke, sqnr
from support.wheel import extract, load_wheel

MODEL, PAIRS = "m.param m.bin", "m.param m.bin q.param q.bin"
QUANTIZE = "quantize m.param --data texts -o q.param"


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_ncnn(language_model(), "m.param")
    save_texts(Path("texts"), 8)


def run(command, line, error=None):
    result = invoke(command.app, *line.split())
    assert result.exit_code == bool(error), result.output
    assert (error or "wrote") in result.output


def sqnr_in_ncnn():
    (text,) = texts(1, seed=1)
    logits = (extract(load_wheel(x), text, ["logits"])["logits"] for x in ("q.param", "m.param"))
    return sqnr(*logits)


def test_each_method_gains_in_stock_ncnn():
    db = []
    for lists, method in (("", "minmax"), ("", "mseclip"), ("texts", "awq"), ("texts", "gptq")):
        run(ncnnllm2table, f"{MODEL} {lists} m.table method={method} bits=4 block=32 thread=1")
        run(ncnnllm2int, f"{PAIRS} m.table")
        db.append(sqnr_in_ncnn())
    assert db == sorted(db)
    assert db[0] > 12 and db[-1] > db[0] + 4


@pytest.mark.parametrize("keys", ["", "method=mseclip bits=4 block=128"])
def test_a_table_gives_the_same_file_as_its_keys(keys):
    run(ncnnllm2int, f"{PAIRS} {keys}")
    direct = Path("q.bin").read_bytes()
    run(ncnnllm2table, f"{MODEL} m.table {keys}")
    run(ncnnllm2int, f"{PAIRS} m.table")
    assert Path("q.bin").read_bytes() == direct


def test_upstreams_arguments_for_calibration():
    for name in ("ids", "mask"):
        for number, text in enumerate(texts(3)):
            np.save(f"{name}{number}.npy", text[name])
        Path(f"{name}.list").write_text("".join(f"{name}{number}.npy\n" for number in range(3)))
    keys = "type=1 shape=[48],[48,48] awq_steps=4 awq_samples=60 awq_inner=minmax awq_max_scale=1.2"
    run(ncnnllm2table, f"{MODEL} ids.list,mask.list m.table method=awq {keys}")
    rows = {key: words for key, *words in map(str.split, Path("m.table").read_text().splitlines())}
    assert rows["attention_param_3"][:3] == ["bits=6", "block=64", "method=awq"]
    factors = np.array(rows["attention_param_0_input_scale"][1:], float)
    assert factors.min() == pytest.approx(1 / 1.2) and factors.max() <= 1.2001


def test_the_bytes_are_those_of_upstreams_layout():
    layer = linear("g", "x", 5, 1)
    layer.constantC = 0
    layer.weights["B"] = np.array([[7, -7, 2.5, -0.5, 1]], np.float32) / 2
    write_ncnn(graph_of(layer), "m.param")
    bare = bytes([0x97, 0xF3, 0x01, 0]) + np.float32(2).tobytes()
    for option, tag in (("", b""), ("--ncnn 20260720", TAG_INT8.to_bytes(4, "little"))):
        run(ncnnllm2int, f"{PAIRS} bits=4 {option}")
        assert Path("q.bin").read_bytes() == tag + bare
        assert "18=401" in Path("q.param").read_text()
        assert Net.load("q.param").run({"x": np.ones((1, 5))})["g"].item() == 1.5


def test_quantize_keeps_to_a_size():
    run(main, f"{QUANTIZE} --max-size 40kB --html report.html")
    assert 38_000 < Path("q.bin").stat().st_size <= 40_000
    assert sqnr_in_ncnn() > 22
    run(main, "quantize --recipe q.ncnnq.json -o again.param")
    assert Path("again.bin").read_bytes() == Path("q.bin").read_bytes()


def test_the_manuals_commands():
    write_ncnn(language_model(), "model.param")
    save_texts(Path("other_texts"), 2, seed=1)
    page = (ROOT / "docs" / "language-models.md").read_text(encoding="utf-8")
    for line in re.findall("^ncnnq (.*)", page, re.M):
        result = invoke(main.app, *line.split())
        assert result.exit_code == 0, result.output
        assert "perplexity, rise" in result.output
    assert "verdict: good" in result.output


def test_a_layer_without_its_row_stays_float():
    run(ncnnllm2table, f"{MODEL} texts m.table method=awq")
    Path("m.table").write_text(Path("m.table").read_text().replace("up_param_1 ", "#up_param_1 "))
    run(ncnnllm2int, f"{PAIRS} m.table")
    assert [layer.name for layer in block_layers(load_graph("q.param"))] == ["up"]


@pytest.mark.parametrize(
    "old, new, error",
    [
        ("up_param_1", "upp_param_1", "m.table:5: the model has no layer that takes the row"),
        ("attention_param_2", "#", "m.table:1: this row needs attention_param_2 too"),
        ("up_param_1 bits=6", "up_param_1 bits=5", "m.table:5: bits must be one of"),
        ("up_param_1 bits=6 block=64", "up_param_1 bits=6 block=32", "272 scales, but"),
        ("up_param_1 bits=6", "up_param_1 bits=4", "7344 bytes, but the layer takes 4896"),
        ("up_param_1.qweight ", "up_param_1.qweight -", "must be positive"),
        ("up_param_1.qweight ", "up_param_1.qweight x", "m.table:5:"),
        ("up_param_1.qweight", "gone", "cannot read it"),
    ],
)
def test_a_bad_table_is_refused(old, new, error):
    run(ncnnllm2table, f"{MODEL} texts m.table method=gptq gptq_samples=9 gptq_damp=0")
    Path("m.table").write_text(Path("m.table").read_text().replace(old, new))
    run(ncnnllm2int, f"{PAIRS} m.table", error)
    assert not Path("q.param").exists()


@pytest.mark.parametrize(
    "command, line, error",
    [
        (ncnnllm2table, f"{MODEL} m.table method=gptq", "needs a LIST"),
        (ncnnllm2table, f"{MODEL} texts m.table", "takes no LIST"),
        (ncnnllm2table, f"{MODEL} m.table bitz=4", "did you mean bits"),
        (ncnnllm2table, f"{MODEL} m.bin", "in the place of OUT_TABLE"),
        (ncnnllm2int, f"{PAIRS} method=awq", "ncnnllm2table first"),
        (ncnnllm2int, f"{PAIRS} block=16", "block must be one of"),
        (ncnnllm2int, f"{PAIRS} --ncnn 20250503", "cannot run weights in blocks"),
        (main, f"{QUANTIZE} --max-size 6O", "a size such as 60MB"),
        (main, f"{QUANTIZE} --max-size 1kB", "at least 0.03 MB"),
        (main, f"{QUANTIZE} --block 32", "give the bits"),
        (main, f"{QUANTIZE} --weight-bits 4 --all-int8", "no --all-int8"),
        (ncnnllm2int, f"{MODEL} {MODEL}", "also an input"),
    ],
)
def test_bad_arguments_are_refused(command, line, error):
    run(command, line, error)
