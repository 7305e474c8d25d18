"""From an ONNX model to a checked ncnn graph."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from onnx import ModelProto

from ...compatibility.releases import DEFAULT_RELEASE
from ...compatibility.remedies import oldest_release
from ...errors import ModelError, NcnnqError
from ...files import StrPath
from ..builder import ncnn_name
from ..imported import Constants, Imported, Shapes, input_layer
from .check import Mismatch, check_conversion, rounding_trials
from .convert import Unconvertible, convert
from .cutting import fix_inputs, start_at
from .feeds import Feed, plan_feeds, shape_advice
from .integers import as_qdq
from .qdq import carry_over, dequantize
from .source import MALFORMED, Source, load_model, read_source


def read_onnx(
    path: StrPath,
    *,
    shapes: Shapes | None = None,
    outputs: Sequence[str] | None = None,
    inputs: Sequence[str] | None = None,
    constants: Constants | None = None,
    release: int = DEFAULT_RELEASE,
    check: bool = True,
) -> Imported:
    """Convert an .onnx file, and unless told otherwise compare the result with it.

    The options are those of `load_graph`.
    """
    model = load_model(path)
    try:
        return import_onnx(
            model,
            shapes=shapes,
            outputs=outputs,
            inputs=inputs,
            constants=constants,
            release=release,
            check=check,
        )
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
    inputs: Sequence[str] | None = None,
    constants: Constants | None = None,
    release: int = DEFAULT_RELEASE,
    check: bool = True,
) -> Imported:
    """`read_onnx` for a model in memory."""
    stored = read_source(model, outputs)
    stored = start_at(stored, model, inputs) if inputs else stored
    stored = as_qdq(fix_inputs(stored, constants) if constants else stored)
    source, quantized = dequantize(stored)
    feeds = plan_feeds(source, shapes)
    imported, attempt = _first_that_works(source, feeds, release, check)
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
    if imported.scales and check:
        imported.trials = rounding_trials(stored, source, attempt.feeds, attempt.batch)
    return imported


class _Attempt(NamedTuple):
    feeds: list[Feed]
    # How many samples the ONNX model takes for each run of the graph.
    batch: int = 1
    note: str = ""


def _attempts(feeds: list[Feed]) -> Iterator[_Attempt]:
    """The model as it is, then at the given size, then one sample of a fixed batch."""
    yield _Attempt(feeds)
    if any(feed.varies and feed.given for feed in feeds):
        feeds = [feed.at_given_shape() for feed in feeds]
        yield _Attempt(feeds, 1, "ncnn cannot vary this model's input size: it is fixed as given")
    batches = {feed.shape[0] if len(feed.shape) > 1 else 1 for feed in feeds}
    if len(batches) == 1 and (batch := batches.pop() or 1) > 1:
        note = f"the ONNX model takes batches of {batch}; the ncnn model takes one sample"
        yield _Attempt([feed.one_sample() for feed in feeds], batch, note)


def _first_that_works(
    source: Source, feeds: list[Feed], release: int, check: bool
) -> tuple[Imported, _Attempt]:
    refusals = []
    for attempt in _attempts(feeds):
        try:
            imported = _checked(source, attempt, release, check)
        except Unconvertible as refusal:
            refusals += [refusal] if attempt.batch == 1 else []
            continue
        imported.notes += [attempt.note] if attempt.note else []
        return imported, attempt
    raise refusals[-1]


def _checked(source: Source, attempt: _Attempt, release: int, check: bool) -> Imported:
    feeds, batch, _ = attempt
    single = _unbatched(source, batch) if batch > 1 else source
    imported = convert(single, feeds, release)
    _settle_release(imported, feeds, release)
    # Only the check can tell that the samples of a batch are independent.
    if check or batch > 1:
        try:
            imported.difference = check_conversion(source, feeds, imported.graph, batch)
        except Mismatch:
            # Where a whole row is masked, the size of the mask's constant shows.
            imported.graph = convert(single, feeds, release, exact_masks=True).graph
            imported.difference = check_conversion(source, feeds, imported.graph, batch)
    return imported


def _settle_release(imported: Imported, feeds: list[Feed], release: int) -> None:
    """A free size may take layers that are newer than `release`. A fixed size is then preferred."""
    needed = oldest_release(imported.graph)
    if needed <= release or not (advice := shape_advice(feeds)):
        return
    message = f"at a size that varies, this model needs ncnn {needed}. {advice}"
    if release < DEFAULT_RELEASE or any(feed.varies and feed.given for feed in feeds):
        raise Unconvertible(message)
    imported.notes.append(message)


def _unbatched(source: Source, batch: int) -> Source:
    """`source` with 1 where its exporter wrote the batch size into a Reshape."""
    constants = dict(source.constants)
    for node in source.nodes:
        for name in node.input[1:] if node.op_type == "Reshape" else ():
            if name in constants and list(constants[name][:1]) == [batch]:
                constants[name] = np.array([1, *constants[name][1:]])
    return replace(source, constants=constants)
