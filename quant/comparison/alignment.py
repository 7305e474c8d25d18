"""Finding the float model's blob for each int8 layer, and the map between their values.

A quantizer may fuse layers, rename blobs, and scale, negate or shift each channel of an inner blob.
None of that is an error, so the analysis first learns it.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np

from ...runtime.graph import Graph
from ...runtime.layer import Array, Layer, Shape
from ...runtime.layers.convolution import Convolution
from ...runtime.layers.wiring import Input, Split
from ...runtime.net import Net
from ..inspection import is_int8
from ..plan import has_int8_form
from .pair import Pair

# Under this correlation, a blob of another name is not taken for the same one.
_LEAST_CORRELATION = 0.5
_MOST_PIXELS = 4096


class ChannelMap(NamedTuple):
    """`int8 model's value = gain * float model's value + offset`, for each channel."""

    gain: Array
    offset: Array
    # Bounds on the way back, for the nearly dead channels, whose gain is a guess.
    low: Array
    high: Array

    @classmethod
    def fit(cls, expected: Sequence[Array], found: Sequence[Array], last_axis: bool) -> Self:
        """It matches each channel's mean and spread. Least squares would shrink a noisy one."""
        x, y = (
            np.concatenate([_by_channel(blob, last_axis) for blob in blobs], axis=1, dtype=float)
            for blobs in (expected, found)
        )
        x_mean, y_mean = x.mean(axis=1), y.mean(axis=1)
        x, y = x - x_mean[:, None], y - y_mean[:, None]
        xx, yy, xy = (np.einsum("ij,ij->i", a, b) for a, b in ((x, x), (y, y), (x, y)))
        alive = (xx > 1e-12 * np.square(x_mean)) & (yy > 1e-12 * np.square(y_mean)) & (xy != 0)
        gain = np.ones(len(x))
        gain[alive] = np.sqrt(yy[alive] / xx[alive]) * np.sign(xy[alive])
        gain[~alive] = np.median(gain[alive]) if alive.any() else 1
        gain[gain == 0] = 1
        shape = (-1,) if last_axis else (-1, *[1] * (expected[0].ndim - 1))
        low, high = (
            extreme([extreme(_by_channel(blob, last_axis, True), axis=1) for blob in expected], 0)
            for extreme in (np.min, np.max)
        )
        rows = (gain, y_mean - gain * x_mean, 2 * low - high, 2 * high - low)
        return cls(*(row.astype(np.float32).reshape(shape) for row in rows))

    def forward(self, expected: Array) -> Array:
        return expected * self.gain + self.offset

    def back(self, found: Array) -> Array:
        return ((found - self.offset) / self.gain).clip(self.low, self.high)


def _by_channel(blob: Array, last_axis: bool, whole: bool = False) -> Array:
    rows = blob.reshape(-1, blob.shape[-1]).T if last_axis else blob.reshape(len(blob), -1)
    # An odd step does not fall on the same columns of every row.
    return rows if whole else rows[:, :: rows.shape[1] // _MOST_PIXELS | 1]


def has_channels_last(layer: Layer, shape: Shape) -> bool:
    return len(shape) == 2 and not isinstance(layer, Convolution)


def match_blobs(pair: Pair, twin: Graph, inputs: Mapping[str, Array]) -> dict[str, str]:
    """By each int8 layer's output, the float model's blob with the same meaning, if it has one.

    Optimizers keep the names of blobs. Two converters do not, and then the values decide.
    """
    graph, theirs = pair.float_graph, pair.int8_inputs(inputs)
    shapes = Net(graph, 1).shapes({name: x.shape for name, x in inputs.items()})
    twin_shapes = Net(twin, 1).shapes({name: x.shape for name, x in theirs.items()})
    blobs = [x.outputs[0] for x in pair.int8_graph if is_int8(x) and x.outputs[0] in twin_shapes]

    def alike(mine: str, blob: str) -> bool:
        return mine in shapes and _squeezed(shapes[mine]) == _squeezed(twin_shapes[blob])

    if all(alike(blob, blob) for blob in blobs):
        return {blob: blob for blob in blobs}
    named = {x.outputs[0] for x in graph if not isinstance(x, Input | Split)}
    candidates = {blob: [x for x in shapes if x in named and alike(x, blob)] for blob in blobs}
    wanted = dict.fromkeys(name for names in candidates.values() for name in names)
    expected, found = Net(graph, 1).run(inputs, wanted), Net(twin, 1).run(theirs, blobs)
    matches = {}
    for blob, names in candidates.items():
        scores = {name: _correlation(expected[name], found[blob]) for name in names}
        best = max(scores, key=scores.__getitem__, default=None)
        # A name can be a coincidence, as both converters may number their blobs.
        if blob in scores and graph.producer(blob).name == twin.producer(blob).name:
            matches[blob] = blob
        elif best and scores[best] >= _LEAST_CORRELATION:
            matches[blob] = blob if scores.get(blob, 0) >= scores[best] - 1e-3 else best
        elif blob in scores:
            matches[blob] = blob
    return matches


def _squeezed(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


def _correlation(expected: Array, found: Array) -> float:
    """The mean over channels, as each may have its own gain; or overall, if they are single."""
    rows = len(found) if found.ndim > 2 and found[0].size > 1 else 1
    x, y = (_by_channel(blob.reshape(rows, -1), False).astype(float) for blob in (expected, found))
    x, y = x - x.mean(axis=1, keepdims=True), y - y.mean(axis=1, keepdims=True)
    norms = np.linalg.norm(x, axis=1) * np.linalg.norm(y, axis=1)
    alive = norms > 0
    return float(np.mean(np.abs((x * y).sum(axis=1))[alive] / norms[alive])) if alive.any() else 0


def float_name(graph: Graph, layer: Layer, blob: str | None) -> str | None:
    """The float model's layer that `layer` was made from, looking up through what it fused."""
    if blob is None:
        return next((x.name for x in graph if x.name == layer.name and has_int8_form(x)), None)
    pending = [graph.producer(blob)]
    for source in pending:
        if has_int8_form(source):
            return source.name
        pending += [x for x in map(graph.producer, source.inputs) if x not in pending]
    return None
