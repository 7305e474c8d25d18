"""Opening a model by its file name."""

from pathlib import Path

from ..files import StrPath
from ..graph import Graph
from .ncnn import read_ncnn


def model_files(path: StrPath) -> list[Path]:
    """The files that make up the model at `path`."""
    return [Path(path), Path(path).with_suffix(".bin")]


def load_graph(path: StrPath) -> Graph:
    """Read a .param with the .bin beside it."""
    return read_ncnn(*model_files(path))
