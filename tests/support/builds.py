"""The other builds of ncnn that .ci/install_builds.py has fetched."""

import os
from pathlib import Path

import pytest

from ncnnq.runtime.execution.ncnn_wheel import Python, StockNet
from support.corpus import ROOT

LAUNCHERS = Path(os.environ.get("NCNNQ_BUILDS", ROOT / ".builds")).resolve() / "bin"


def installed_builds():
    return sorted(path.name for path in LAUNCHERS.glob("*"))


def load_in(build, graph, files=None):
    """With ncnn's default options, fp16 among them, as an app has them."""
    if build not in installed_builds():
        pytest.skip(f"no such ncnn here: python .ci/install_builds.py {build}")
    options = {"use_vulkan_compute": build.startswith("vulkan")}
    python = Python([str(LAUNCHERS / build)], {"OMP_THREAD_LIMIT": "1"})
    return StockNet(graph, options=options, files=files, python=python)
