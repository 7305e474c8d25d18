"""The corpus of real models and images, which lies outside the repository."""

import json
import os
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
DATA = ROOT / "tests" / "data"
CORPUS = Path(os.environ.get("NCNNQ_CORPUS", ROOT.parent / "shared" / "corpus"))

needs_corpus = pytest.mark.skipif(
    not CORPUS.is_dir(), reason="no corpus of real models (set NCNNQ_CORPUS)"
)


def model_path(name):
    return CORPUS / "models" / name / "model.param"


def about(name):
    return json.loads((CORPUS / "models" / name / "about.json").read_text())


def ncnn_model_names():
    return sorted(path.parent.name for path in CORPUS.glob("models/*/model.param"))
