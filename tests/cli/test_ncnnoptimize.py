import numpy as np
import pytest
from typer.testing import CliRunner

from ncnnq.cli.dropin.ncnnoptimize import app
from ncnnq.runtime import read_ncnn, write_ncnn
from support.graphs import noise
from support.optimizing import IMAGES, batch_norm, chain, conv, layer
from support.wheel import assert_close, extract, load_wheel

INPUTS = {"x": noise(IMAGES[0])}


@pytest.fixture(autouse=True)
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    layers = (conv(kernel_w=3), batch_norm(), layer("ReLU"), conv(output="out"))
    write_ncnn(chain(*layers), "in.param")


def run(line):
    return CliRunner().invoke(app, line.split())


def written():
    return read_ncnn("out.param", "out.bin")


@pytest.mark.parametrize("flag, is_fp16", [(0, False), (1, True), (65536, True)])
def test_it_writes_the_same_model_in_fewer_layers(flag, is_fp16):
    result = run(f"in.param in.bin out.param out.bin {flag}")
    assert result.exit_code == 0
    assert "1 activations fused" in result.output
    assert "3 layers, from 5" in result.output
    weight = written().producer("out").weights["weight"]
    assert np.array_equal(weight, weight.astype(np.float16)) == is_fp16
    old, new = (extract(load_wheel(p), INPUTS, ["out"])["out"] for p in ("in.param", "out.param"))
    assert_close(new, old, 2e-3 if is_fp16 else 1e-5)


def test_a_blob_can_be_kept():
    run("in.param in.bin out.param out.bin 0 --keep-blob blob0")
    assert written().has_blob("blob0")


def test_null_gives_random_weights():
    run("in.param null out.param out.bin 0")
    assert 0 < extract(load_wheel("out.param"), INPUTS, ["out"])["out"].std() < 100


def test_a_cut_is_a_model_of_its_own():
    run("in.param in.bin out.param out.bin 0 layer1 layer2")
    assert (written().input_names, written().output_names) == (["blob0"], ["blob2"])
    whole = extract(load_wheel("in.param"), INPUTS, ["blob0", "blob2"])
    part = extract(load_wheel("out.param"), {"blob0": whole["blob0"]}, ["blob2"])
    assert_close(part["blob2"], whole["blob2"])


@pytest.mark.parametrize(
    "line, message",
    [
        ("in.param in.bin out.param out.bin 2", "FLAG must be"),
        ("in.bin in.param out.param out.bin 0", "in.bin"),
        ("in.param in.bin out.bin out.param 0", "in order"),
        ("in.param in.bin in.param out.bin 0", "also an input"),
        ("in.param gone.bin out.param out.bin 0", "gone.bin"),
        ("in.param in.bin out.param out.bin 0 layer9", "no layer layer9"),
        ("in.param in.bin out.param out.bin 0 layer2 layer1", "comes before"),
        ("in.param in.bin out.param out.bin 0 --keep-blob nothing", "no blob nothing"),
    ],
)
def test_a_mistake_gets_a_message_and_writes_nothing(line, message, tmp_path):
    result = run(line)
    assert (result.exit_code, message in result.output) == (1, True)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.bin", "in.param"]
