"""The manual's examples run as they are printed, and its links lead somewhere."""

import re
import shlex
import shutil
import sys
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

from ncnnq.cli.main import app
from ncnnq.runtime import load_graph, write_ncnn
from ncnnq.runtime.formats.metadata.ultralytics import metadata_yaml
from support.corpus import ROOT
from support.exports import save_ultralytics_onnx
from support.graphs import noise
from support.onnx_models import parse
from support.pipeline import invoke
from support.streams import FRAME, recurrent_model
from support.text_encoder import text_encoder
from support.wheel import assert_close

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(f"```{language}\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.S)


@pytest.fixture
def workplace(tmp_path, monkeypatch):
    """A small classifier and two folders of photos, under the names that the manual uses."""
    monkeypatch.chdir(tmp_path)
    model = parse(
        "(float[1,3,H,W] input) => (float[1,10] logits)",
        """a = Conv<strides=[8,8]>(input, w1) b = Relu(a) c = Conv(b, w2) d = Relu(c)
           e = GlobalAveragePool(d) f = Flatten(e) logits = Gemm<transB=1>(f, w3)""",
        w1=noise((8, 3, 3, 3)),
        w2=noise((16, 8, 1, 1)),
        w3=noise((10, 16)),
    )
    onnx.save(model, "model.onnx")
    write_ncnn(load_graph("model.onnx"), "model.param")
    for folder in ("photos", "test_photos"):
        shutil.copytree(ROOT / "calibration_data", folder)
    return tmp_path


@pytest.mark.parametrize(
    "page", ["README.md", "docs/walkthrough.md", "docs/commands.md", "docs/compile.md"]
)
def test_commands(workplace, page):
    lines = [line for block in blocks(page, "sh") for line in block.splitlines()]
    commands = [shlex.split(line, comments=True) for line in lines if line.startswith("ncnnq ")]
    for _, *arguments in commands:
        result = invoke(app, *arguments)
        assert result.exit_code == 0, result.output
    assert load_graph("int8.param").output_names == ["logits"]


def test_the_yolo_page(workplace):
    (workplace / "best_ncnn_model").mkdir()
    export = save_ultralytics_onnx(workplace / "best.onnx")
    write_ncnn(load_graph(export), "best_ncnn_model/model.ncnn.param")
    (workplace / "best_ncnn_model/metadata.yaml").write_bytes(metadata_yaml(export))
    for split in ("train", "val"):
        shutil.copytree("photos", f"datasets/mine/images/{split}")
    (workplace / "datasets/mine/labels/val").mkdir(parents=True)
    (workplace / "datasets/mine/labels/val/coffee.txt").write_text("2 0.5 0.5 0.2 0.2")
    (workplace / "data.yaml").write_text("path: mine\ntrain: images/train\nval: images/val")
    for line in "".join(blocks("docs/yolo.md", "sh")).splitlines():
        result = invoke(app, *shlex.split(line)[1:])
        assert result.exit_code == 0, result.output
    assert "from (" in result.stdout
    assert "mAP" in (workplace / "report.html").read_text(encoding="utf-8")


def test_the_preprocessing_page(workplace):
    (line,) = blocks("docs/preprocessing.md", "sh")
    assert "values from -1 to 1" in invoke(app, *shlex.split(line)[1:]).stderr
    names = {}
    exec(*blocks("docs/preprocessing.md", "python"), names)
    assert names["plan"].int8_layers


def test_the_text_model_page(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(text_encoder(), "model.onnx")

    def encode(line):
        ids = [ord(letter) for letter in line]
        return SimpleNamespace(ids=ids, attention_mask=[1] * len(ids), type_ids=[0] * len(ids))

    letters = SimpleNamespace(encode=encode, no_padding=lambda: None)
    library = SimpleNamespace(Tokenizer=SimpleNamespace(from_file=lambda _: letters))
    monkeypatch.setitem(sys.modules, "tokenizers", library)
    lines = [f"{n} quick brown foxes jump over {n * 7:02} lazy dogs" for n in range(2, 10)]
    (tmp_path / "sentences.txt").write_text("\n".join(lines))
    (tmp_path / "test_sentences.txt").write_text("Pack my box with five dozen jugs.")
    exec(*blocks("docs/text-model.md", "python"), {})
    for line in blocks("docs/text-model.md", "sh")[0].splitlines():
        result = invoke(app, *shlex.split(line)[1:])
        assert result.exit_code == 0, result.output
    assert any(layer.is_int8 for layer in load_graph("int8.param"))


def test_the_streaming_page(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_ncnn(recurrent_model(), "denoiser.param")
    for number, folder in enumerate(("recordings", "test_recordings")):
        (tmp_path / folder).mkdir()
        np.save(f"{folder}/take.npy", noise((60, *FRAME), number))
    for line in "".join(blocks("docs/streaming.md", "sh")).splitlines():
        result = invoke(app, *shlex.split(line)[1:])
        assert result.exit_code == 0, result.output
    assert len(list(tmp_path.glob("cleaned/*.clean.npy"))) == 60
    names = {}
    exec("\n".join(blocks("docs/streaming.md", "python")), names)
    assert names["comparison"].metrics["sqnr_db"] > 30
    expected = np.load(next(tmp_path.glob("cleaned/59-*")))
    assert_close(names["clean"], expected, 1e-2)


def test_the_python_page(workplace):
    names = {}
    exec("\n".join(blocks("docs/python.md", "python")), names)
    assert names["stacked"]["logits"].shape == (2, 10)
    assert names["comparison"].metrics["sqnr_db"] > 25
    assert (workplace / "kl.bin").exists()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            titles = re.findall("^#+ (.*)", path.read_text("utf-8").lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]
