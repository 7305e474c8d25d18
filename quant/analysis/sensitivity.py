"""Each layer's sensitivity: the noise at the model's outputs when that layer alone is wrong."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from ...runtime.graph import Graph
from ...runtime.layer import Array, Layer, Shape
from ...runtime.net import Net
from ..data.samples import Samples
from ..data.subset import spread
from ..parallel.mapping import map_samples
from .scoring import Scorer

# All layers together cost about half this many float passes for each sample of the whole set.
_TRIALS_PER_SAMPLE = 8
_FEWEST_SAMPLES, _MOST_SAMPLES = 4, 32
_MOST_SHAPES = 3
_MOST_VALUES = 2**28


def sensitivity_samples(
    samples: Samples,
    shapes: Mapping[str, Shape],
    layer_count: int,
    sample_shapes: Sequence[tuple[Shape, ...]] = (),
    most_values: int = _MOST_VALUES,
) -> Samples:
    """The samples to measure on. They have few `sample_shapes`, since each is compiled anew."""
    count = _TRIALS_PER_SAMPLE * len(samples) // max(layer_count, 1)
    count = min(max(count, _FEWEST_SAMPLES), _MOST_SAMPLES)
    count = min(count, most_values // sum(map(math.prod, shapes.values())) + 1)
    positions = [] if sample_shapes else list(range(len(samples)))
    for shape, _ in Counter(sample_shapes).most_common(_MOST_SHAPES):
        if len(positions) < count:
            positions += [index for index, other in enumerate(sample_shapes) if other == shape]
    return samples.subset(positions[index] for index in spread(len(positions), count))


class Sensitivity:
    """Holds the float model's blobs, so that a trial runs only the layers after its own."""

    def __init__(
        self,
        graph: Graph,
        layers: Sequence[Layer],
        scorer: Scorer,
        samples: Samples,
        threads: int | None,
    ) -> None:
        self.graph = Graph(layer.copy() for layer in graph.needed_for(scorer.blobs))
        self.scorer, self._origin = scorer, graph.origin
        entries = (blob for x in layers for blob in (*x.inputs, *self._downstream(x.outputs)[0]))
        blobs = list(dict.fromkeys([*scorer.blobs, *map(graph.origin, entries)]))
        net = Net(graph, threads=1)
        self._blobs = list(map_samples(lambda x: net.run(x.inputs, blobs), samples, threads))
        self._expected = [scorer.prepare(blobs) for blobs in self._blobs]
        self._signal = np.sum([scorer.signal(item) for item in self._expected], axis=0)

    def inputs(self, layer: Layer) -> list[dict[str, Array]]:
        """What the layer reads in each sample."""
        return [{x: blobs[self._origin(x)] for x in layer.inputs} for blobs in self._blobs]

    def noise(self, blobs: Sequence[str], values: Iterable[Mapping[str, Array]]) -> float:
        """The ratio of noise to signal at the outputs, if `blobs` had these values instead."""
        entries, parts = self._downstream(blobs)
        if not parts:
            return 0
        net, noise = Net(self.graph, threads=1), np.zeros_like(self._signal)
        for exact, expected, changed in zip(self._blobs, self._expected, values, strict=True):
            inputs = {blob: exact[self._origin(blob)] for blob in entries}
            inputs |= {blob: changed[blob] for blob in blobs if self.graph.has_blob(blob)}
            noise += self.scorer.noise(expected, net.peek(inputs, parts))
        return self.scorer.ratio(noise, self._signal)

    def _downstream(self, blobs: Sequence[str]) -> tuple[list[str], list[str]]:
        """The other blobs that the layers after `blobs` read, and the scored ones that change."""
        changed = set(blobs)
        entries: dict[str, None] = {}
        for layer in self.graph:
            if changed.intersection(layer.inputs):
                entries |= dict.fromkeys(blob for blob in layer.inputs if blob not in changed)
                changed.update(layer.outputs)
        return list(entries), [blob for blob in self.scorer.blobs if blob in changed]
