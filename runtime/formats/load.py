"""Opening a model by its file name."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from ..compatibility.releases import DEFAULT_RELEASE
from ..errors import ModelError, NcnnqError
from ..files import StrPath
from ..graph import Graph
from .cutting import cut, fix_inputs
from .imported import Constants, Imported, Shapes, input_layer, shapes_by_name
from .ncnn import read_part


@dataclass(frozen=True)
class _Options:
    shapes: Shapes | None
    outputs: Sequence[str] | None
    inputs: Sequence[str] | None
    constants: Constants | None
    release: int


def _format_of(path: StrPath) -> str:
    for ending in (".pnnx.param", ".param", ".onnx"):
        if Path(path).name.lower().endswith(ending):
            return ending
    raise ModelError(
        f"{path}: a model must be an ncnn .param (with its .bin beside it), "
        "an .onnx, a .pnnx.param or a folder that holds one .param"
    )


def model_path(path: StrPath) -> Path:
    """The model's file. A folder, as Ultralytics exports one, stands for its one ncnn .param."""
    if not Path(path).is_dir():
        return Path(path)
    params = sorted(Path(path).glob("[!.]*.param"))
    found = [file for file in params if _format_of(file) == ".param"]
    if len(found) != 1:
        names = ", ".join(file.name for file in found) or "none"
        raise ModelError(f"{path}: a model's folder must hold one ncnn .param, but it has {names}")
    return found[0]


def model_files(path: StrPath) -> list[Path]:
    """The files that make up the model at `path`."""
    path = model_path(path)
    if _format_of(path) == ".onnx":
        from .onnx import onnx_files

        return onnx_files(path)
    return [Path(path), Path(path).with_suffix(".bin")]


def import_model(
    path: StrPath,
    *,
    shapes: Shapes | None = None,
    outputs: Sequence[str] | None = None,
    inputs: Sequence[str] | None = None,
    constants: Constants | None = None,
    release: int = DEFAULT_RELEASE,
) -> Imported:
    """Like `load_graph`, with the importer's notes and the scales of a quantized ONNX model."""
    path = model_path(path)
    reader = _import_onnx if _format_of(path) == ".onnx" else _import_param
    imported = reader(path, _Options(shapes, outputs, inputs, constants, release))
    imported.graph.path = path
    return imported


def _import_onnx(path: Path, options: _Options) -> Imported:
    from .metadata import read_metadata
    from .onnx import read_onnx, table_before_top_k

    try:
        return read_onnx(path, **vars(options))
    except NcnnqError as error:
        metadata = read_metadata(path)
        retry, notes = options, []
        # Where ncnn cannot leave the size free, the model's metadata may tell it.
        if not options.shapes and metadata.preprocessing and metadata.preprocessing.shape:
            retry = replace(retry, shapes=(metadata.preprocessing.for_images().shape or ())[::-1])
        if metadata.end_to_end and not options.outputs and (table := table_before_top_k(path)):
            retry = replace(retry, outputs=[table])
            notes.append(f"ncnn has no TopK, so the model ends at {table}: all boxes and scores")
        if retry is not options:
            with suppress(NcnnqError):
                imported = read_onnx(path, **vars(retry))
                return replace(imported, notes=notes + imported.notes)
        raise error from None


def _import_param(path: Path, options: _Options) -> Imported:
    param, weights = model_files(path)
    outputs, inputs = options.outputs or (), options.inputs or ()
    if _format_of(path) == ".pnnx.param":
        from .pnnx import read_pnnx

        # Shapes of inner tensors mean nothing to it.
        graph = read_pnnx(param, weights, None if inputs else options.shapes, options.release)
        if outputs or inputs:
            graph = cut(graph, outputs or graph.output_names, inputs)
    else:
        graph = read_part(param, weights, outputs, inputs)
    for name, shape in shapes_by_name(options.shapes, graph.input_names).items():
        old = graph.producer(name)
        graph.replace(old, input_layer(old.name, name, shape))
    fix_inputs(graph, options.constants or {})
    return Imported(graph)


def load_graph(
    path: StrPath,
    *,
    shapes: Shapes | None = None,
    outputs: Sequence[str] | None = None,
    inputs: Sequence[str] | None = None,
    constants: Constants | None = None,
    release: int = DEFAULT_RELEASE,
) -> Graph:
    """Read a .param with the .bin beside it, an .onnx or a .pnnx.param.

    `shapes` gives input sizes in ncnn's order, such as (c, h, w). `outputs` ends the graph at
    these blobs, and `inputs` starts it at these. `constants` fixes inputs to values. `release` is
    the ncnn release whose layers an importer may use.
    """
    return import_model(
        path, shapes=shapes, outputs=outputs, inputs=inputs, constants=constants, release=release
    ).graph
