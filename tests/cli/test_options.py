from importlib.metadata import version

import pytest

from ncnnq.cli import main
from ncnnq.cli.app import make_app
from ncnnq.cli.options.inputs import DataOption, InputOptions
from ncnnq.runtime import Graph
from ncnnq.runtime.layers.wiring import Input
from ncnnq.runtime.preprocess import Preprocessing
from support.pipeline import invoke, save_pictures

PAIR = Graph([Input("left", [], ["left"], w=16, h=12, c=3), Input("right", [], ["right"])])


def opened(*arguments, saved=None):
    """The samples that a command gets for these arguments, and the command's result."""
    found = [None]

    def command(data: DataOption, inputs: InputOptions) -> None:
        found[0] = inputs.open_samples(PAIR, data, saved)

    result = invoke(make_app(command), *arguments)
    return found[0], result


@pytest.fixture
def folder(tmp_path):
    return save_pictures(tmp_path / "size=small")[0].parent


def test_a_presets_shape_gives_way_to_the_models(folder):
    samples, _ = opened("--data", folder, "--data", folder, "--preset", "yolo", "--pad-value", "0")
    left, right = samples.preprocessing.values()
    assert (left.shape, right.shape) == ((16, 12, 3), (640, 640, 3))
    assert (left.resize, left.pad_value, left.value_range) == ("letterbox", 0, (0, 1))


def test_options_override_saved_settings_one_by_one(folder):
    saved = {"left": Preprocessing((8, 8, 3), (1, 2, 3), pixel="BGR")}
    arguments = ["--data", "right=zeros", "--data", folder, "--shape", "right=5,2", "--norm", "1/4"]
    samples, result = opened(*arguments, saved=saved)
    assert samples.preprocessing == {"left": Preprocessing((8, 8, 3), (1, 2, 3), (0.25,), "BGR")}
    assert "input right: 4 arrays, used as they are; the first has shape (2, 5)" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "the model has 2 (left, right)"),
        (["--data", "rihgt=zeros"], "did you mean right?"),
        (["--data", "right=zeros"], "zeros need a shape"),
        (["--shape", "lefty=8,8"], "did you mean left?"),
        (["--preset", "yolov"], "did you mean yolo?"),
        (["--stride", "3.5"], "whole numbers"),
    ],
)
def test_mistakes(folder, arguments, message):
    _, result = opened("--data", folder, *arguments)
    assert result.exit_code == 1
    assert message in result.stderr


def test_version():
    assert invoke(main.app, "--version").stdout == f"ncnnq {version('ncnnq')}\n"
