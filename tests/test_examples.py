"""The calibration photos, and the examples on the pages about data and the drop-in commands."""

import re
import shutil

import pytest

from ncnnq.cli.dropin import ncnn2int8, ncnn2table
from ncnnq.quant import open_samples
from ncnnq.runtime import load_graph, write_ncnn
from support.corpus import ROOT
from support.graphs import graph_of
from support.pipeline import conv, invoke

PHOTOS = ROOT / "calibration_data"
MODEL = graph_of(conv("only", "data", 3, 2))


@pytest.fixture
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_ncnn(MODEL, "model.param")
    shutil.copytree(PHOTOS, "photos")
    (tmp_path / "images.txt").write_text("photos/coffee.jpg\n")


def first_block(page, language):
    text = (ROOT / "docs" / page).read_text(encoding="utf-8")
    return re.search(f"```{language}\n(.*?)```", text, re.S)[1]


def test_each_calibration_photo_is_listed_and_credited():
    listed = open_samples(PHOTOS / "images.txt", MODEL, "imagenet")
    assert listed.names == open_samples(PHOTOS, MODEL, "imagenet").names
    credits = (PHOTOS / "README.md").read_text(encoding="utf-8")
    assert all(f"| {path.name} |" in credits for path in listed.files)


def test_the_python_example_of_the_preprocessing_page(workplace):
    names = {}
    exec(first_block("preprocessing.md", "python"), names)
    assert names["plan"].histograms["only"].peak == pytest.approx(1)


def test_the_drop_in_commands_of_their_page(workplace):
    lines = first_block("from-ncnn-tools.md", "sh").splitlines()
    for command, line in zip((ncnn2table, ncnn2int8), lines, strict=True):
        assert invoke(command.app, *line.split()[1:]).exit_code == 0
    assert load_graph("int8.param").output_names == ["only"]
