"""An ncnn model: a .param and a .bin together."""

from pathlib import Path

from ..files import Readable, StrPath, check_outputs, write_atomically
from ..graph import Graph
from .param import format_param, read_param
from .weights import encode_weights, read_weights


def read_ncnn(param: Readable, weights: Readable) -> Graph:
    """Read a model from paths, bytes or file objects."""
    graph = read_param(param)
    read_weights(graph, weights)
    return graph


def encode_ncnn(graph: Graph, *, fp16: bool = False) -> tuple[bytes, bytes]:
    """The contents of the .param and the .bin. With `fp16`, float weights are halved in size."""
    graph = graph.with_splits()
    return format_param(graph).encode(), encode_weights(graph, fp16=fp16)


def write_ncnn(
    graph: Graph, param: StrPath, weights: StrPath | None = None, *, fp16: bool = False
) -> None:
    """Write both files, or neither. The .bin goes beside the .param unless it is named."""
    paths = [Path(param), Path(weights or Path(param).with_suffix(".bin"))]
    check_outputs(paths)
    write_atomically(dict(zip(paths, encode_ncnn(graph, fp16=fp16), strict=True)))
