"""What gets installed, and what it imports."""

import os
import shutil
import subprocess
import sys
import zipfile

import pytest

from ncnnq.runtime import write_ncnn
from support.corpus import ROOT
from support.graphs import graph_of
from support.pipeline import conv

PACKAGES = ("runtime", "quant", "cli")


def test_the_wheel_holds_every_source_file(tmp_path):
    for package in PACKAGES:
        shutil.copytree(ROOT / package, tmp_path / package, ignore=lambda *_: ["__pycache__"])
    expected = {f"ncnnq/{p.relative_to(tmp_path).as_posix()}" for p in tmp_path.rglob("*.*")}
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path)
    build = "from setuptools.build_meta import build_wheel; build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=tmp_path, check=True, capture_output=True)
    (wheel,) = (tmp_path / "dist").iterdir()
    assert {n for n in zipfile.ZipFile(wheel).namelist() if ".dist-info" not in n} == expected


@pytest.mark.parametrize(
    "module",
    [
        "main",
        "dropin.ncnn2table",
        "dropin.ncnn2int8",
        "dropin.ncnnoptimize",
        "dropin.onnx2ncnn",
        "dropin.ncnnllm2table",
        "dropin.ncnnllm2int",
    ],
)
def test_help_imports_nothing_heavy(module):
    script = f"from ncnnq.cli.{module} import app; app(['--help'])"
    command = [sys.executable, "-X", "importtime", "-c", script]
    result = subprocess.run(command, check=True, capture_output=True, text=True)
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"onnx", "scipy", "llvmlite", "matplotlib", "ncnn", "dask"}


def test_names_that_the_console_cannot_encode(tmp_path):
    write_ncnn(graph_of(conv("卷积", "x", 3, 2)), tmp_path / "m.param")
    command = [sys.executable, "-c", "from ncnnq.cli.main import app; app()", "inspect", "m.param"]
    environment = os.environ | {"PYTHONIOENCODING": "cp1252"}
    output = subprocess.check_output([*command, "--shape", "4,4,3"], cwd=tmp_path, env=environment)
    assert rb"\u5377\u79ef" in output
