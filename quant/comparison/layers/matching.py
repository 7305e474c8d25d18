"""Finding the float model's blob for each int8 layer, though a quantizer may fuse and rename."""

from collections.abc import Mapping

import numpy as np

from ....runtime.graph import Graph
from ....runtime.layer import Array, Layer, Shape
from ....runtime.layers.wiring import Input, Split
from ....runtime.net import Net
from ..pair import Pair

# Under this correlation, a blob of another name is not taken for the same one.
_LEAST_CORRELATION = 0.5
_MOST_PIXELS = 4096


def match_blobs(pair: Pair, dequantized: Graph, inputs: Mapping[str, Array]) -> dict[str, str]:
    """By each int8 layer's output, the float model's blob with the same meaning, if it has one.

    Optimizers keep the names of blobs. Two converters do not, and then the values decide.
    """
    graph, theirs = pair.float_graph, pair.int8_inputs(inputs)
    shapes = Net(graph, 1).shapes({name: x.shape for name, x in inputs.items()})
    their_shapes = Net(dequantized, 1).shapes({name: x.shape for name, x in theirs.items()})
    blobs = [x.outputs[0] for x in pair.int8_graph if x.is_int8 and x.outputs[0] in their_shapes]

    def alike(mine: str, blob: str) -> bool:
        return mine in shapes and _squeezed(shapes[mine]) == _squeezed(their_shapes[blob])

    if all(alike(blob, blob) for blob in blobs):
        return {blob: blob for blob in blobs}
    named = {x.outputs[0] for x in graph if not isinstance(x, Input | Split)}
    candidates = {blob: [x for x in shapes if x in named and alike(x, blob)] for blob in blobs}
    wanted = dict.fromkeys(name for names in candidates.values() for name in names)
    expected, found = Net(graph, 1).run(inputs, wanted), Net(dequantized, 1).run(theirs, blobs)
    matches = {}
    for blob, names in candidates.items():
        scores = {name: _correlation(expected[name], found[blob]) for name in names}
        best = max(scores, key=scores.__getitem__, default=None)
        # A name can be a coincidence, as both converters may number their blobs.
        if blob in scores and graph.producer(blob).name == dequantized.producer(blob).name:
            matches[blob] = blob
        elif best and scores[best] >= _LEAST_CORRELATION:
            matches[blob] = blob if scores.get(blob, 0) >= scores[best] - 1e-3 else best
        elif blob in scores:
            matches[blob] = blob
    return matches


def thinned(rows: Array) -> Array:
    """Enough of each row for its statistics. An odd step avoids a picture's same columns."""
    return rows[:, :: rows.shape[1] // _MOST_PIXELS | 1].astype(float)


def _squeezed(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


def _correlation(expected: Array, found: Array) -> float:
    """The mean over channels, as each may have its own gain; or overall, if they are single."""
    rows = len(found) if found.ndim > 2 and found[0].size > 1 else 1
    x, y = (thinned(blob.reshape(rows, -1)) for blob in (expected, found))
    x, y = x - x.mean(axis=1, keepdims=True), y - y.mean(axis=1, keepdims=True)
    norms = np.linalg.norm(x, axis=1) * np.linalg.norm(y, axis=1)
    alive = norms > 0
    return float(np.mean(np.abs((x * y).sum(axis=1))[alive] / norms[alive])) if alive.any() else 0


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
