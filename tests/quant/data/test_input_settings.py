"""Where the preprocessing comes from, and that it is never assumed."""

from dataclasses import replace

import numpy as np
import pytest
import yaml

from ncnnq.cli import main
from ncnnq.cli.dropin import ncnn2table
from ncnnq.quant import calibrate, compare, open_samples, quantize
from ncnnq.runtime import DataError, load_graph, write_ncnn
from ncnnq.runtime.preprocess import Preprocessing
from support.exports import DETECT
from support.graphs import graph_of
from support.pipeline import conv, invoke, save_pictures, small_model

STATED = Preprocessing((48, 32, 3), (), (1 / 255,), "RGB", "letterbox")


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_pictures(tmp_path / "pictures")
    write_ncnn(small_model(), "m.param")
    (tmp_path / "export").mkdir()
    write_ncnn(graph_of(conv("only", "in0", 3, 4)), "export/model.ncnn.param")
    (tmp_path / "export/metadata.yaml").write_text(yaml.safe_dump(DETECT))


@pytest.mark.parametrize(
    ("app", "arguments"),
    [
        (main.app, "quantize m.param --data pictures -o q.param --pixel BGR"),
        (main.app, "compare m.param m.param --data pictures"),
        (main.app, "run m.param pictures --shape 16,12,3"),
        (ncnn2table.app, "m.param m.bin pictures m.table shape=[16,12,3]"),
    ],
)
def test_commands_refuse_pictures_without_a_preprocessing(app, arguments):
    result = invoke(app, *arguments.split())
    assert result.exit_code == 1
    assert "input data: nothing says how" in result.stderr
    assert "--preset imagenet" in result.stderr


@pytest.mark.parametrize("settings", [None, Preprocessing((16, 12, 3))])
@pytest.mark.parametrize("call", [calibrate, quantize, lambda *x: compare("m.param", *x)])
def test_so_do_python_calls(call, settings):
    with pytest.raises(DataError, match="nothing says how"):
        call("m.param", "pictures", settings)


def test_the_refusal_names_metadata_that_cannot_be_used(tmp_path):
    (tmp_path / "export/metadata.yaml").write_text("task: detect")
    with pytest.raises(DataError, match=r"metadata\.yaml: .*missing required field `names`"):
        calibrate("export", "pictures")


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (None, STATED),
        (Preprocessing((8, 8), pixel="BGR"), replace(STATED, shape=(8, 8, 3), pixel="BGR")),
        (Preprocessing(norm=(1,)), Preprocessing((48, 32, 3), (), (1,), "RGB")),
        ("caffe", Preprocessing((48, 32, 3), (104, 117, 123), (), "BGR")),
    ],
)
def test_the_metadata_fills_in_what_the_user_leaves_open(given, expected):
    assert open_samples("pictures", load_graph("export"), given).preprocessing == {"in0": expected}


def test_the_metadata_does_not_bind_arrays():
    assert open_samples([np.ones((3, 5, 7))], load_graph("export"))[0]["in0"].shape == (3, 5, 7)


def test_commands_say_where_each_setting_came_from():
    said = invoke(main.app, "run", "export", "pictures/0.png", "--resize", "stretch").stderr
    assert "input in0: 1 image, RGB, stretch to 48x32, mean 0, norm 0.00392157" in said
    assert "resize as given; the rest from export/metadata.yaml" in said
    said = invoke(main.app, "run", "m.param", "pictures", "--preset", "caffe").stderr
    assert "shape from the model's input; the rest from the preset caffe" in said
    assert "3x32x48" in invoke(main.app, "inspect", "export").stdout
