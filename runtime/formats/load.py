"""Opening a model by its file name."""

from collections.abc import Sequence
from pathlib import Path

from ..errors import ModelError
from ..files import StrPath
from ..graph import Graph
from .imported import Imported, Shapes, cut, input_layer, shapes_by_name
from .ncnn import read_ncnn


def _format_of(path: StrPath) -> str:
    for ending in (".pnnx.param", ".param", ".onnx"):
        if Path(path).name.lower().endswith(ending):
            return ending
    raise ModelError(
        f"{path}: a model must be an ncnn .param (with its .bin beside it), "
        "an .onnx or a .pnnx.param"
    )


def model_files(path: StrPath) -> list[Path]:
    """The files that make up the model at `path`."""
    if _format_of(path) == ".onnx":
        from .onnx import onnx_files

        return onnx_files(path)
    return [Path(path), Path(path).with_suffix(".bin")]


def import_model(
    path: StrPath, *, shapes: Shapes | None = None, outputs: Sequence[str] | None = None
) -> Imported:
    """Like `load_graph`, with the importer's notes and the scales of a quantized ONNX model."""
    kind = _format_of(path)
    if kind == ".onnx":
        from .onnx import read_onnx

        return read_onnx(path, shapes=shapes, outputs=outputs)
    param, weights = model_files(path)
    if kind == ".pnnx.param":
        from .pnnx import read_pnnx

        graph = read_pnnx(param, weights, shapes)
    else:
        graph = read_ncnn(param, weights)
    if outputs:
        graph = cut(graph, outputs)
    for name, shape in shapes_by_name(shapes, graph.input_names).items():
        old = graph.producer(name)
        graph.replace(old, input_layer(old.name, name, shape))
    return Imported(graph)


def load_graph(
    path: StrPath, *, shapes: Shapes | None = None, outputs: Sequence[str] | None = None
) -> Graph:
    """Read a .param with the .bin beside it, an .onnx or a .pnnx.param.

    `shapes` gives input sizes in ncnn's order, such as (c, h, w). `outputs` ends the graph at
    these blobs.
    """
    return import_model(path, shapes=shapes, outputs=outputs).graph
