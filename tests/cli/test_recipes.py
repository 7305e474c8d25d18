"""`quantize --recipe`, `--json` and `--quiet`."""

import hashlib
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from ncnnq.cli.main import app
from ncnnq.quant import quantize
from ncnnq.quant.record import read_record
from ncnnq.runtime import load_graph, write_ncnn
from ncnnq.runtime.preprocess import Preprocessing
from support.corpus import DATA, ROOT
from support.graphs import noise
from support.pipeline import invoke, save_pictures, small_model
from support.streams import CARRY, FRAME, recurrent_model

BY_HAND = {"model": "model.param", "data": "images", "preprocessing": {"mean": 128, "norm": 0.02}}


@pytest.fixture
def project(tmp_path, monkeypatch):
    (folder := tmp_path / "project").mkdir()
    monkeypatch.chdir(folder)
    write_ncnn(small_model(), "model.param")
    save_pictures(folder / "images", 8)
    return folder


def run(*arguments):
    result = invoke(app, "quantize", "--quiet", *arguments)
    assert (result.exit_code, result.stdout) == (0, ""), result.output
    return result.stderr


def written(stem):
    return [Path(f"{stem}.{x}").read_bytes() for x in ("param", "bin", "ncnnq.json")]


def test_a_moved_project_gives_the_same_files_from_another_folder(project, monkeypatch):
    Path("lists").mkdir()
    Path("lists/all.txt").write_text("".join(f"images/{n}.png\n" for n in range(8)))
    options = ["--preset=imagenet", "--mean=100", "--outputs=last", "--target=x86", "--all-int8"]
    run("model.param", "--data=data=lists/all.txt", *options, "-o", "q.param")
    record = read_record("q.ncnnq.json")
    digest = hashlib.sha256(Path("model.bin").read_bytes()).hexdigest()
    assert record.source_sha256["model.bin"] == digest and record.tool_version

    monkeypatch.chdir(project.parent)
    project.rename("moved")
    assert "differ" not in run("--recipe=moved/q.ncnnq.json", "-o", "moved/again.param")
    assert written("moved/again") == written("moved/q")


def test_a_record_from_python_repeats_and_notices_changes(project):
    quantize("model.param", "images", Preprocessing(norm=(0.01,)), output="q.param", method="kl")
    run("--recipe=q.ncnnq.json", "-o", "again.param")
    assert written("again") == written("q")

    for number in range(6):
        Path(f"images/{number}.png").unlink()
    assert "the samples have changed" in run("--recipe=q.ncnnq.json", "-o", "again.param")
    write_ncnn(load_graph("model.param"), "model.param", fp16=True)
    assert "float model has changed" in run("--recipe=q.ncnnq.json", "-o", "again.param")


def test_a_streaming_run_repeats_with_its_states_and_its_requirement(project):
    write_ncnn(recurrent_model(), "stream.param")
    np.save("frames.npy", noise((40, *FRAME)))
    carry = [f"--carry={state}={blob}" for state, blob in CARRY.items()]
    run("stream.param", "--data=frames.npy", *carry, "--require=sqnr_db=10", "-o", "q.param")
    record = read_record("q.ncnnq.json")
    assert record.recipe.carry == CARRY and record.metrics["sqnr_db"] >= 10
    run("--recipe=q.ncnnq.json", "-o", "again.param")
    assert written("again") == written("q")


def test_options_override_a_recipe_written_by_hand(project):
    Path("r.json").write_text(json.dumps(BY_HAND | {"method": "kl", "keep_float": "fc"}))
    options = ["--recipe=r.json", "--method=minmax", "--mean=90", "--json"]
    found = json.loads(invoke(app, "quantize", *options, "-o", "q.param").stdout)
    assert (found["chosen"], list(found["float_layers"])) == ("minmax", ["fc"])
    assert [found["preprocessing"]["data"][key] for key in ("mean", "norm")] == [[90], [0.02]]
    assert found["files"] == ["q.param", "q.bin", "q.ncnnq.json"]
    assert found["speed"]["threads"] == 1
    assert "milliseconds" not in Path("q.ncnnq.json").read_text()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"keep_flaot": []}, "no key keep_flaot (did you mean keep_float?)"),
        ({"preprocessing": {"maen": 1}}, "did you mean mean"),
        ({"preprocessing": {"x": {"mean": 1}}}, "no input x"),
        ({"all_int8": "yes"}, "all_int8"),
        ({"preset": "yolo"}, "not both"),
    ],
)
def test_a_faulty_recipe_is_named(project, change, message):
    Path("r.json").write_text(json.dumps(BY_HAND | change))
    result = invoke(app, "quantize", "--recipe=r.json", "-o", "q.param")
    assert result.exit_code == 1
    assert "r.json" in result.stderr and message in result.stderr


def test_a_record_of_the_first_release_gives_its_preprocessing(project):
    shutil.copy(DATA / "0.1.0/small.int8.ncnnq.json", "old.json")
    data = ROOT / "calibration_data"
    run(DATA / "small.param", "--data", data, "--recipe=old.json", "--method=kl", "-o", "q.param")
    assert read_record("q.ncnnq.json").preprocessing == read_record("old.json").preprocessing
