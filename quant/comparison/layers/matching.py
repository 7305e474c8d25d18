"""Finding the float model's blob for each int8 layer, though a quantizer may fuse and rename."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain

import numpy as np

from ....runtime.graph import Graph
from ....runtime.layer import Array, Layer, Shape
from ....runtime.layers.wiring import Input, Split
from ....runtime.net import Net
from ...optimize import KERNEL_REWRITES, Options, optimize
from ..pair import Pair
from .stepping import Stepper

# Under this correlation, a blob of another name is not taken for the same one.
_LEAST_CORRELATION = 0.5
_MOST_CHANNELS, _MOST_PIXELS = 16, 4096
# How many blobs of the same shape are tried, before and after the likeliest place.
_REACH = 48
# What `quantize` adds to the name of a blob whose values it scales or shifts.
_RENAMED = re.compile(r"_(rescaled|int8)(_[0-9]+)?$")
_RESCALED = re.compile(r"_rescaled(_[0-9]+)?$")


def is_rescaled(blob: str, float_graph: Graph) -> bool:
    return bool(_RESCALED.search(blob)) and not float_graph.has_blob(blob)


def as_rewritten(pair: Pair, inputs: Mapping[str, Array]) -> Pair:
    """The pair with its float model as `quantize` rewrites it, if the int8 one is more like that.

    Padded, merged and split layers have no counterpart in the model as it was read.
    """

    def outline(graph: Graph) -> set[tuple[str, str, Shape]]:
        weighted = (x for x in graph if x.has_int8_form)
        return {(x.name, x.type_name, np.shape(x.weights.get("weight", ()))) for x in weighted}

    def missing(graph: Graph) -> int:
        return len(outline(pair.int8_graph) - outline(graph))

    def optimized(options: Options) -> Graph:
        shapes = {name: x.shape for name, x in inputs.items()}
        return optimize(pair.float_graph, [*pair.outputs, *pair.measured], shapes, options)

    if not missing(pair.float_graph):
        return pair
    best = optimized(Options(for_int8=True))
    # Other optimizers only simplify, which the matching sees through.
    others = (pair.float_graph, optimized(Options(without=KERNEL_REWRITES)))
    return replace(pair, float_graph=best) if missing(best) < min(map(missing, others)) else pair


def name_as_read(name: str | None, graph: Graph) -> str | None:
    """The layers that the optimizer splits off another have its name, and a suffix."""
    names = {x.name for x in graph}
    while name and name not in names:
        name = name.rpartition("_")[0]
    return name or None


def match_blobs(
    pair: Pair, dequantized: Graph, blobs: Sequence[str], inputs: Mapping[str, Array]
) -> dict[str, str]:
    """For each of the int8 model's `blobs`, the float model's with the same meaning, if any.

    Optimizers keep the names of blobs. Two converters do not, and then the values decide.
    """
    graph, theirs = pair.float_graph, pair.int8_inputs(inputs)
    shapes, their_shapes = _squeezed_shapes(graph, inputs), _squeezed_shapes(dequantized, theirs)
    names = {x: x if graph.has_blob(x) else _RENAMED.sub("", x) for x in blobs}
    namesakes = {x: name for x, name in names.items() if shapes.get(name) == their_shapes[x]}
    # A name can be a coincidence, as both converters may number their blobs.
    matches = {
        blob: name
        for blob, name in namesakes.items()
        if len(namesakes) == len(blobs)
        or blob != name
        or graph.producer(name).name == dequantized.producer(blob).name
    }
    made = [x.outputs[0] for x in graph if not isinstance(x, Input | Split)]
    candidates = _candidates(blobs, their_shapes, [x for x in made if x in shapes], shapes)
    candidates = {blob: found for blob, found in candidates.items() if blob not in matches}
    wanted = {*chain(*candidates.values()), *(namesakes.get(blob) for blob in candidates)}
    expected = _excerpts(graph, inputs, [name for name in shapes if name in wanted])
    for blob, excerpt in _excerpts(dequantized, theirs, list(candidates)).items():
        own = [namesakes[blob]] if blob in namesakes else []
        scores = {name: _correlation(expected[name], excerpt) for name in own + candidates[blob]}
        best = max(scores, key=scores.__getitem__, default="")
        is_alike = scores.get(best, 0) >= _LEAST_CORRELATION
        if own and (not is_alike or scores[own[0]] >= scores[best] - 1e-3):
            matches[blob] = own[0]
        elif is_alike:
            matches[blob] = best
    return matches


def _candidates(
    blobs: Sequence[str],
    their_shapes: Mapping[str, Shape],
    made: Sequence[str],
    shapes: Mapping[str, Shape],
) -> dict[str, list[str]]:
    """For each blob, the float model's of its shape that lie at about the same depth."""
    theirs, mine, candidates = defaultdict(list), defaultdict(list), {}
    for blob in blobs:
        theirs[their_shapes[blob]].append(blob)
    for blob in made:
        mine[shapes[blob]].append(blob)
    for shape, alike in theirs.items():
        for index, blob in enumerate(alike):
            middle = index * len(mine[shape]) // len(alike)
            candidates[blob] = mine[shape][max(middle - _REACH, 0) : middle + _REACH]
    return {blob: candidates[blob] for blob in blobs}


def _excerpts(graph: Graph, inputs: Mapping[str, Array], blobs: Sequence[str]) -> dict[str, Array]:
    """Enough of each blob to know it by: some channels, each with a mean of 0 and a norm of 1."""
    stepper, excerpts = Stepper(graph, [inputs], blobs, threads=1), {}
    for blob in blobs:
        values = np.nan_to_num(stepper.take([blob])[0][blob]).squeeze()
        rows = thinned(values.reshape(len(values) if values.ndim > 1 else 1, -1)[:_MOST_CHANNELS])
        rows -= rows.mean(axis=1, keepdims=True)
        norms = np.linalg.norm(rows, axis=1, keepdims=True)
        excerpts[blob] = (rows / np.where(norms > 0, norms, np.inf)).astype(np.float32)
    return excerpts


def thinned(rows: Array) -> Array:
    """Enough of each row for its statistics. An odd step avoids a picture's same columns."""
    step = rows.shape[1] // _MOST_PIXELS
    return rows[:, :: step if step % 2 else step + 1].astype(float)


def _squeezed_shapes(graph: Graph, inputs: Mapping[str, Array]) -> dict[str, Shape]:
    shapes = Net(graph, 1).shapes({name: x.shape for name, x in inputs.items()})
    return {name: tuple(size for size in shape if size != 1) for name, shape in shapes.items()}


def _correlation(expected: Array, found: Array) -> float:
    """The mean over the channels that vary, as each may have its own gain."""
    by_channel = np.abs(np.einsum("ij,ij->i", expected, found))
    return float(by_channel.sum() / max(np.count_nonzero(by_channel), 1))


def float_name(graph: Graph, layer: Layer, blob: str | None) -> str | None:
    """The float model's layer that `layer` was made from, looking up through what it fused."""
    if blob is None:
        return next((x.name for x in graph if x.name == layer.name and x.has_int8_form), None)
    pending = [graph.producer(blob)]
    for source in pending:
        if source.has_int8_form:
            return source.name
        pending += [x for x in map(graph.producer, source.inputs) if x not in pending]
    return None
