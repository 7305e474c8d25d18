"""From an ONNX model to a checked ncnn graph."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from onnx import ModelProto

from ...compatibility.releases import DEFAULT_RELEASE
from ...errors import ModelError, NcnnqError
from ...files import StrPath
from ..builder import ncnn_name
from ..imported import Imported, Shapes, input_layer
from .check import check_conversion
from .convert import Unconvertible, convert
from .feeds import Feed, plan_feeds
from .qdq import carry_over, dequantize
from .source import MALFORMED, Source, load_model, read_source


def read_onnx(
    path: StrPath,
    *,
    shapes: Shapes | None = None,
    outputs: Sequence[str] | None = None,
    release: int = DEFAULT_RELEASE,
    check: bool = True,
) -> Imported:
    """Convert an .onnx file, and unless told otherwise compare the result with it.

    `shapes` gives input sizes in ncnn's order. `outputs` ends the model at these tensors.
    """
    model = load_model(path)
    try:
        return import_onnx(model, shapes=shapes, outputs=outputs, release=release, check=check)
    except NcnnqError as error:
        error.args = (f"{path}: {error}",)
        raise
    except MALFORMED as error:
        raise ModelError(f"{path}: the model is damaged: {error!r}") from error


def import_onnx(
    model: ModelProto,
    *,
    shapes: Shapes | None = None,
    outputs: Sequence[str] | None = None,
    release: int = DEFAULT_RELEASE,
    check: bool = True,
) -> Imported:
    """`read_onnx` for a model in memory."""
    source, quantized = dequantize(read_source(model, outputs))
    feeds = plan_feeds(source, shapes)
    imported = _first_that_works(source, feeds, release, check)
    for feed in feeds:
        name = ncnn_name(feed.name)
        if feed.channels_last:
            imported.notes.append(f"input {name} is NHWC in ONNX, and (c, h, w) in ncnn")
        if feed.given and imported.graph.has_blob(name) and feed.varies:
            stated = input_layer(name, name, feed.given)
            imported.graph.replace(imported.graph.producer(name), stated)
    if quantized is not None:
        imported.scales, note = carry_over(imported.graph, quantized)
        imported.notes.append(note)
    return imported


def _first_that_works(source: Source, feeds: list[Feed], release: int, check: bool) -> Imported:
    """Try the model as it is, then at the given size, then one sample of a fixed batch."""
    attempts = [(feeds, 1, "")]
    if any(feed.varies and feed.given for feed in feeds):
        feeds = [feed.at_given_shape() for feed in feeds]
        attempts.append(
            (feeds, 1, "ncnn cannot vary this model's input size: it is fixed as given")
        )
    batches = {feed.shape[0] if len(feed.shape) > 1 else 1 for feed in feeds}
    if len(batches) == 1 and (batch := batches.pop() or 1) > 1:
        note = f"the ONNX model takes batches of {batch}; the ncnn model takes one sample"
        attempts.append(([feed.one_sample() for feed in feeds], batch, note))
    refusals = []
    for candidates, batch, note in attempts:
        try:
            single = _unbatched(source, batch) if batch > 1 else source
            imported = convert(single, candidates, release)
            imported.notes += [note] if note else []
            # Only the check can tell that the samples of a batch are independent.
            if check or batch > 1:
                imported.difference = check_conversion(source, candidates, imported.graph, batch)
            return imported
        except Unconvertible as refusal:
            refusals += [refusal] if batch == 1 else []
    raise refusals[-1]


def _unbatched(source: Source, batch: int) -> Source:
    """`source` with 1 where its exporter wrote the batch size into a Reshape."""
    constants = dict(source.constants)
    for node in source.nodes:
        for name in node.input[1:] if node.op_type == "Reshape" else ():
            if name in constants and list(constants[name][:1]) == [batch]:
                constants[name] = np.array([1, *constants[name][1:]])
    return replace(source, constants=constants)
