"""An ncnn model: a .param and a .bin together."""

import itertools
from collections.abc import Sequence
from pathlib import Path

from ..errors import DataError, ModelError, NcnnqError
from ..files import Readable, StrPath, check_outputs, is_stream, write_atomically
from ..graph import Graph
from .cutting import cut
from .param import Unknown, format_param, read_param
from .weights import encode_weights, read_weights


def read_ncnn(param: Readable, weights: Readable) -> Graph:
    """Read a model from paths, bytes or file objects."""
    graph = read_param(param)
    read_weights(graph, weights)
    return graph


def read_part(
    param: Readable, weights: Readable, outputs: Sequence[str], inputs: Sequence[str]
) -> Graph:
    """The layers between these blobs, or all. The others may be of types that are not known."""
    if not outputs and not inputs:
        return read_ncnn(param, weights)
    graph = read_param(param, keep_unknown=True)
    outputs = outputs or graph.output_names
    needed = graph.needed_for(outputs, known=inputs)
    for layer in needed:
        if isinstance(layer, Unknown):
            raise ModelError(layer.complaint)
    # Nothing says how many bytes an unknown layer has. Before needed weights, it must have none.
    known = Graph(itertools.takewhile(lambda layer: not isinstance(layer, Unknown), graph))
    if len(known) < len(graph) and all(x in known or not x.weight_layout() for x in needed):
        read_weights(known, weights, whole=False)
    else:
        read_weights(graph, weights)
    return cut(graph, outputs, inputs)


def encode_ncnn(graph: Graph, *, fp16: bool = False) -> tuple[bytes, bytes]:
    """The contents of the .param and the .bin. With `fp16`, float weights are halved in size."""
    graph = graph.with_splits()
    return format_param(graph).encode(), encode_weights(graph, fp16=fp16)


def write_ncnn(
    graph: Graph, param: StrPath, weights: StrPath | None = None, *, fp16: bool = False
) -> None:
    """Write both files, or neither. The .bin goes beside the .param unless it is named."""
    paths = [Path(param), Path(weights or Path(param).with_suffix(".bin"))]
    check_destination(param, weights)
    write_atomically(dict(zip(paths, encode_ncnn(graph, fp16=fp16), strict=True)))


def check_destination(param: StrPath, weights: StrPath | None = None) -> None:
    """Refuse to write where that would split a pair, or replace a .bin that nobody named."""
    param = Path(param)
    bin_file = Path(weights or param.with_suffix(".bin"))
    check_outputs([param, bin_file])
    if is_stream(param) and not weights:
        raise DataError(f"{param}: no .bin can go beside a pipe or a device; name a plain file")
    links = [path for path in (param, bin_file) if path.is_symlink() and path.is_file()]
    if links and not any(map(is_stream, (param, bin_file))):
        targets = [path.resolve().with_suffix("") for path in (param, bin_file)]
        if targets[0] != targets[1]:
            raise DataError(
                f"{links[0]} is a link to {links[0].resolve()}, whose model would get only one "
                "new file of two. Name that file, or remove the link."
            )
    if not weights and bin_file.is_file():
        try:
            read_ncnn(param, bin_file)
        except NcnnqError:
            raise DataError(
                f"{bin_file} would be replaced, but it is not the weights of an earlier {param}. "
                "Choose another name, or remove it."
            ) from None
