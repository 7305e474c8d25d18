import subprocess

import numpy as np
import pytest
from PIL import Image

from ncnnq.cli.main import app
from ncnnq.quant.record import Record, record_path
from ncnnq.runtime import Net, write_ncnn
from ncnnq.runtime.kernels.target import current_target
from ncnnq.runtime.layer import layer_type
from ncnnq.runtime.preprocess import Preprocessing
from support.corpus import ROOT
from support.graphs import graph_of
from support.linking import require
from support.pipeline import invoke, pixels, small_model

SUM = graph_of(layer_type("BinaryOp")("sum", ["a", "b"], ["y"]))


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_ncnn(small_model(), "model.param")
    write_ncnn(SUM, "sum.param")


def compile_(*arguments):
    return invoke(app, "compile", *arguments, "--isa", current_target().name)


def test_the_example_classifies_a_picture_with_the_recorded_preprocessing(tmp_path):
    require("cc", "cmake")
    settings = Preprocessing((16, 12, 3), (100,), (0.02,), "BGR", "crop")
    record_path("model.param").write_text(Record(1, {"data": settings}).to_json())
    assert compile_("model.param", "-o", "net.o").exit_code == 0
    example = ROOT / "examples" / "classify"
    subprocess.run(["cmake", "-S", example, "-B", "build", f"-DNET_DIR={tmp_path}"], check=True)
    subprocess.run(["cmake", "--build", "build"], check=True)
    Image.fromarray(pixels()).save("picture.ppm")
    scores = Net(small_model()).run({"data": settings.apply(pixels())})["out"]
    printed = subprocess.check_output(["build/classify", "picture.ppm"], text=True)
    assert printed.splitlines() == [f"class {n}: {scores[n]:.4f}" for n in np.argsort(-scores)]
    assert "shape 0: median" in subprocess.check_output(["build/benchmark", "2", "3"], text=True)


def test_preprocessing_is_never_assumed(tmp_path):
    assert "no call for pixels" in compile_("model.param", "-o", "my-model.o").output
    assert "my_model_run(" in (tmp_path / "my-model.h").read_text()
    assert "pixels" not in (tmp_path / "my-model.h").read_text()
    compile_("model.param", "-o", "net.o", "--norm", "1/255")
    assert "net_run_pixels" in (tmp_path / "net.h").read_text()


def test_the_nth_shapes_of_the_inputs_go_together(tmp_path):
    shapes = "--shape", "4,2", "--shape", "4,7", "--shape", "b=4,1"
    assert compile_("sum.param", "-o", "net.o", *shapes).exit_code == 0
    header = (tmp_path / "net.h").read_text()
    assert header.count('{"b", 2, {1, 4}, 4}') == 2
    assert header.index('{"y", 2, {2, 4}, 8}') < header.index('{"y", 2, {7, 4}, 28}')


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("sum.param -o net.o --shape 4", "the input b needs a fixed size"),
        ("sum.param -o net.o --shape other=4", "other"),
        ("model.param -o net.o --shape 0,12,3", "the input data needs a fixed size"),
        ("model.param -o net.o --shape 17,12,3", "layer fc"),
        ("model.param -o net.o --platform andriod-arm64", "did you mean android-arm64"),
        ("model.param -o net.o --outputs nothing", "nothing"),
        ("model.param -o model.bin", "ends in .o"),
    ],
)
def test_mistakes_are_named_and_nothing_is_written(tmp_path, arguments, message):
    result = compile_(*arguments.split())
    assert result.exit_code == 1
    assert message in result.output
    assert not list(tmp_path.glob("net.*"))
