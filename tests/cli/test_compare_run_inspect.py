import json
import re
import shlex
from pathlib import Path

import numpy as np
import onnx
import pytest

from ncnnq.cli.main import app
from ncnnq.quant.tasks.detection import decoders
from ncnnq.runtime import Net, load_graph, write_ncnn
from ncnnq.runtime.formats.load import import_model
from ncnnq.runtime.preprocess import Preprocessing
from support.comparing import to_int8
from support.corpus import ROOT
from support.graphs import noise
from support.onnx_models import parse
from support.pipeline import RAW, arrays, invoke, layer_named, save_pictures, small_model

MODEL = small_model()
COMPARE = ("compare", "model.param", "int8.param", "--data", "val")
MANUAL = "".join((ROOT / "docs" / x).read_text("utf-8") for x in ("compare.md", "tasks.md"))


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(decoders, "_registered", {})
    files = save_pictures(Path("val"), 5)
    write_ncnn(MODEL, "model.param")
    write_ncnn(to_int8(MODEL, files, RAW), "int8.param")
    # Raw pixels, as version 0.1.0 recorded them.
    record = {"version": 1, "preprocessing": {"data": {"mean": [], "norm": []}}}
    for name in ("model", "int8"):
        Path(f"{name}.ncnnq.json").write_text(json.dumps(record))
    Path("labels.txt").write_text("".join(f"{file.name} 1\n" for file in files))


def block(language, start=""):
    return re.search(f"```{language}\n({re.escape(start)}.*?)```", MANUAL, re.S)[1]


def test_json_is_alone_on_stdout_and_has_the_documented_fields():
    result = invoke(app, *COMPARE, "--labels", "labels.txt", "--json", "--html", "report.html")
    content = json.loads(result.stdout)
    assert (content["version"], content["samples"], content["task"]) == (1, 5, "classification")
    parts = [content[key] for key in ("verdict", "float_model", "metrics", "analysis")]
    parts += [content, content["outputs"][0], content["worst"][0], content["analysis"]["layers"][0]]
    assert [key for part in parts for key in part if f"`{key}`" not in MANUAL] == []
    assert content["verdict"]["grade"] in Path("report.html").read_text(encoding="utf-8")


def test_the_gate_sets_the_exit_status():
    assert invoke(app, *COMPARE, "--fail-under", "cosine=0.5").exit_code == 0
    result = invoke(app, *COMPARE, "--fail-under", "cosine=0.5", "--fail-under", "sqnr_db=99")
    assert result.exit_code == 3
    assert "failed: sqnr_db is" in result.stderr
    assert "verdict:" in result.stdout


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--fail-under", "top1_int8=50"), "no metric top1_int8"),
        (("--fail-under", "cosine"), "METRIC=VALUE"),
        (("--fail-under", "cosine=nan"), "finite"),
        (("--html", "labels.txt"), "must end in .html"),
        (("--html", "missing/report.html"), "cannot write it"),
        (("--task", "clasification"), "did you mean classification"),
        (("--labels", "missing.txt"), "missing.txt: cannot read it"),
        (("--shape", "8,8,3", "--engine", "ncnn"), "layer fc"),
        (("--confidence", "25"), "between 0 and 1"),
    ],
)
def test_mistakes_get_a_message(options, message):
    result = invoke(app, *COMPARE, *options)
    assert (result.exit_code, result.stdout) == (1, "")
    assert message in result.stderr


def test_the_ranked_list_goes_into_quantize_whose_preprocessing_comes_back():
    named = MODEL.copy()
    layer_named(named, "last").name = "it's[0]"
    int8 = to_int8(named, "val", RAW)
    layer_named(int8, "it's[0]").weights["weight_scales"] = np.ones(4, np.float32)
    write_ncnn(named, "model.param")
    write_ncnn(int8, "int8.param")
    line = re.search(r"^ +(.*--keep-float.*)$", invoke(app, *COMPARE, "--layers").stdout, re.M)[1]
    options = ("--data", "val", "--norm", "0.25", "-o", "int8.param", "--html", "report.html")
    assert invoke(app, "quantize", "model.param", *options, *shlex.split(line)).exit_code == 0
    assert not layer_named(load_graph("int8.param"), "it's[0]").int8_scale_term
    assert "Error along the network" in Path("report.html").read_text(encoding="utf-8")
    for command in (COMPARE, ("run", "int8.param", "val/0.png")):
        assert "norm 0.25" in invoke(app, *command).stderr


def test_the_manuals_python_example(capsys):
    exec(block("python", "from ncnnq.quant import compare"), {})
    assert "verdict:" in capsys.readouterr().out


def test_the_manuals_decoder():
    Path("decoder.py").write_text(block("python", "from ncnnq.quant.comparison import"))
    Path("rows.param").write_text(
        "7767517\n3 3\nInput x 0 1 x 0=2 1=1 2=3\nSigmoid s 1 1 x s\nReshape r 1 1 s out 0=6 1=1\n"
    )
    Path("rows.bin").touch()
    np.save("x.npy", -np.log(1 / np.array([0.1, 0.1, 0.8, 0.8, 0.9, 0.01]) - 1).reshape(3, 1, 2))
    result = invoke(app, "run", "rows.param", "x.npy", "--plugin", "decoder.py")
    assert "class 0 (90%): from (0, 0) to (2, 1)" in result.stdout


def test_run_shows_the_top_classes_and_saves_the_outputs():
    Path("names.txt").write_text("a\nb\nc\nd\ne\n")
    expected = Net(MODEL, 1).run({"data": Preprocessing((16, 12)).load("val/1.png")})["out"]
    options = ("--names", "names.txt", "--top", 2)
    result = invoke(app, "run", "model.param", "val/1.png", *options, "-o", "one.npy")
    assert re.findall(r"% (\w) ", result.stdout) == ["abcde"[i] for i in np.argsort(-expected)[:2]]
    np.testing.assert_allclose(np.load("one.npy"), expected, rtol=1e-5)

    assert invoke(app, "run", "model.param", "val", "-o", "one.npy").exit_code == 1
    assert invoke(app, "run", "model.param", "val", "-o", "all").exit_code == 0
    np.testing.assert_allclose(np.load("all/1.out.npy"), expected, rtol=1e-5)


def test_run_keeps_the_results_of_equally_named_files_apart():
    save_pictures(Path("other"), 1)
    invoke(app, "run", "model.param", "val/0.png", "other/0.png", "--blob", "last", "-o", "all")
    assert [np.load(file).shape for file in Path("all").iterdir()] == [(4, 12, 16)] * 2


def test_run_does_not_replace_its_input_or_write_part_of_a_bad_set():
    np.save("x.npy", np.ones((3, 12, 16)))
    assert "also an input" in invoke(app, "run", "model.param", "x.npy", "-o", "x.npy").stderr
    Path("val/4.png").write_bytes(b"broken")
    assert invoke(app, "run", "model.param", "val", "-o", "all").exit_code == 1
    assert not Path("all").exists()


@pytest.mark.parametrize(
    "arguments",
    [
        (*COMPARE, "--labels", "mine.html", "--html", "mine.html"),
        (*COMPARE, "--names", "mine.html", "--html", "val/../mine.html"),
        (*COMPARE[:-1], "data=mine.html", "--html", "mine.html"),
        ("run", "model.param", "val/0.png", "--names", "mine.html", "-o", "link.npy"),
        ("run", "model.param", "mine.html", "-o", "link.npy"),
        ("run", "model.param", "val/0.png", "-o", "mine.html"),
    ],
)
def test_an_output_never_replaces_what_is_read(arguments):
    Path("mine.html").write_text("val/0.png\n")
    Path("link.npy").symlink_to("mine.html")
    result = invoke(app, *arguments, "--norm", "1")
    assert re.search("also an input|it is a file", result.stderr)
    assert (result.exit_code, Path("mine.html").read_text()) == (1, "val/0.png\n")


def test_the_float_model_is_cut_where_ncnn_cannot_go_on():
    model = parse(
        "(float[1,3,12,16] data) => (float[1,2,12,16] best)",
        """scores = Conv(data, w) k = Constant<value_ints=[2]>()
           best, places = TopK<axis=1>(scores, k)""",
        w=noise((4, 3, 1, 1)),
    )
    onnx.save(model, "top.onnx")
    write_ncnn(to_int8(import_model("top.onnx", outputs=["scores"]).graph, arrays(2)), "int8.param")
    np.save("x.npy", arrays(2))
    result = invoke(app, "compare", "top.onnx", "int8.param", "--data", "x.npy", "--json")
    assert json.loads(result.stdout)["outputs"][0]["sqnr_db"] > 30
    assert "TopK" in invoke(app, "compare", "top.onnx", "model.param", "--data", "x.npy").stderr


def test_inspect():
    text = invoke(app, "inspect", "int8.param").stdout
    assert re.search(r"first +Convolution +8x12x16 +41,472 +288 +float > int8\n", text)
    content = json.loads(invoke(app, "inspect", "model.param", "--json").stdout)
    assert (content["version"], content["outputs"]) == (1, {"out": [5]})
    assert "layer fc" in invoke(app, "inspect", "model.param", "--shape", "8,8,3").stderr
