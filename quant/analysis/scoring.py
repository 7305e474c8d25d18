"""How far a model's results are from the float model's."""

from collections.abc import Container, Iterable, Mapping
from typing import NamedTuple

import numpy as np

from ...runtime.graph import Graph
from ...runtime.layer import Array, Passes
from ...runtime.layers.activations import Activation
from ...runtime.layers.elementwise import Sigmoid
from ...runtime.layers.joining import Concat
from ...runtime.layers.reduction import ArgMax, Softmax
from .metrics import energy


class Part(NamedTuple):
    """A blob that is scored on its own scale. The shares of a model's results add up to 1."""

    blob: str
    share: float
    is_probability: bool


def find_parts(
    graph: Graph,
    results: Iterable[str],
    runnable: Container[str],
    known: Container[str] | None = None,
) -> list[Part]:
    """The blobs that make up `results`, such as the boxes and the scores that one output joins.

    In place of a list of detections, an index or a blob that is not `runnable` come the blobs
    that it is made from. Where there is a choice, it keeps to the `known` blobs.
    """
    varying = set(graph.input_names)
    for layer in graph:
        if varying.intersection(layer.inputs):
            varying.update(layer.outputs)
    shares: dict[str, float] = {}

    def is_known(blob: str) -> bool:
        return known is None or blob in known or _before(graph, blob, Passes.VALUES) in known

    def visit(blobs: Iterable[str], share: float) -> None:
        blobs = [blob for blob in blobs if blob in varying]
        for blob in blobs:
            source = _before(graph, blob, Passes.VALUES)
            layer = graph.producer(source)
            is_joined = isinstance(layer, Concat) and all(map(is_known, varying & {*layer.inputs}))
            if is_joined or source not in runnable or isinstance(layer, ArgMax):
                visit(layer.inputs, share / len(blobs))
                continue
            part = source if known is None or source in known else blob
            shares[part] = shares.get(part, 0) + share / len(blobs)

    visit(results, 1)
    return [Part(blob, share, _is_probability(graph, blob)) for blob, share in shares.items()]


def _before(graph: Graph, blob: str, passing: Passes) -> str:
    while (layer := graph.producer(blob)).passes & passing and not isinstance(layer, Concat):
        blob = layer.inputs[0]
    return blob


def _is_probability(graph: Graph, blob: str) -> bool:
    layer = graph.producer(_before(graph, blob, Passes.VALUES | Passes.MOVED_GAIN))
    return isinstance(layer, Softmax | Sigmoid) or layer.activation == Activation.SIGMOID


class Scorer:
    """Scores results against the float model's, as a mean noise-to-signal ratio of the parts.

    Probabilities are compared by their square roots, which is the Hellinger distance: an error
    counts by the confidence that it moves, and not only where a sample happens to be undecided.
    """

    def __init__(self, parts: list[Part]) -> None:
        self.parts = parts
        self.blobs = [part.blob for part in parts]

    def prepare(self, results: Mapping[str, Array]) -> dict[str, Array]:
        """The parts that `results` holds, copied into the form that is compared."""
        return {
            blob: np.sqrt(np.abs(results[blob])) if is_probability else np.array(results[blob])
            for blob, _, is_probability in self.parts
            if blob in results
        }

    def signal(self, expected: Mapping[str, Array]) -> Array:
        """Each part's energy about its mean, since a common offset carries no information.

        A part with very few values, such as one score, has only its size to be measured by.
        """
        arrays = [expected[blob] for blob in self.blobs]
        return np.array([energy(y - y.mean()) + energy(y) / min(y.size, 10_000) for y in arrays])

    def noise(self, expected: Mapping[str, Array], results: Mapping[str, Array]) -> Array:
        """Each part's squared error. A part that `results` lacks has none."""
        actual = self.prepare(results)
        return np.array(
            [energy(actual[b] - expected[b]) if b in actual else 0.0 for b in self.blobs]
        )

    def ratio(self, noise: Array, signal: Array) -> float:
        """The one figure, from sums of `noise` and `signal` over the same samples."""
        ratios = np.nan_to_num(noise / np.maximum(signal, 1e-200), nan=1e6).clip(0, 1e6)
        return float(ratios @ [part.share for part in self.parts])
