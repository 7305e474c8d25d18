"""Measuring, at the model's outputs, the noise that each layer gives when it alone is int8."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from ...runtime.graph import Graph
from ...runtime.layer import Array, Layer, Shape
from ...runtime.net import Net
from ..convert import int8_layer
from ..parallel import map_samples
from ..samples import Samples
from .forms import Form
from .judge import Judge
from .survey import spread

# All probes together run about half this many float passes for each calibration sample.
_PROBES_PER_SAMPLE = 8
_FEWEST_SAMPLES, _MOST_SAMPLES = 4, 32
_MOST_SHAPES = 3
_MOST_VALUES = 2**28


def probe_samples(
    samples: Samples,
    sample_shapes: Sequence[tuple[Shape, ...]],
    shapes: Mapping[str, Shape],
    probes: int,
) -> Samples:
    """The samples to probe with. They have few shapes, since each shape is compiled anew."""
    count = int(_PROBES_PER_SAMPLE * len(samples) / max(probes, 1))
    count = min(max(count, _FEWEST_SAMPLES), _MOST_SAMPLES)
    count = min(count, _MOST_VALUES // sum(map(math.prod, shapes.values())) + 1)
    positions: list[int] = []
    for shape, _ in Counter(sample_shapes).most_common(_MOST_SHAPES):
        if len(positions) < count:
            positions += [index for index, other in enumerate(sample_shapes) if other == shape]
    return samples.subset(positions[index] for index in spread(len(positions), count))


class Prober:
    """Holds the float model's blobs, so that a probe runs only the layers after its own."""

    def __init__(
        self,
        graph: Graph,
        layers: Sequence[Layer],
        judge: Judge,
        samples: Samples,
        threads: int | None,
    ) -> None:
        self.graph = Graph(layer.copy() for layer in graph.needed_for(judge.blobs))
        self.judge = judge
        entries = (blob for layer in layers for blob in self.downstream(layer)[0])
        blobs = list(dict.fromkeys([*judge.blobs, *map(graph.origin, entries)]))
        net = Net(graph, threads=1)
        self.blobs: list[dict[str, Array]] = list(
            map_samples(lambda sample: net.run(sample.inputs, blobs), samples, threads)
        )
        self.expected = [judge.prepare(blobs) for blobs in self.blobs]
        self.signal = np.sum([judge.signal(item) for item in self.expected], axis=0)

    def downstream(self, layer: Layer) -> tuple[list[str], list[str]]:
        """The unchanged blobs that `layer` and the layers after it read, and the parts it moves."""
        moved: set[str] = set()
        entries: dict[str, None] = {}
        for other in self.graph:
            if other.outputs == layer.outputs or moved.intersection(other.inputs):
                entries |= dict.fromkeys(blob for blob in other.inputs if blob not in moved)
                moved.update(other.outputs)
        return list(entries), [blob for blob in self.judge.blobs if blob in moved]

    def noise(self, layer: Layer, form: Form) -> float:
        entries, parts = self.downstream(layer)
        if not parts:
            return 0
        graph = self.graph.copy()
        layer = form.install(graph)
        graph.replace(layer, int8_layer(layer, form.decision))
        net = Net(graph, threads=1)
        noise = np.zeros_like(self.signal)
        for blobs, expected in zip(self.blobs, self.expected, strict=True):
            inputs = {blob: blobs[graph.origin(blob)] for blob in entries}
            noise += self.judge.noise(expected, net.peek(inputs, parts))
        return self.judge.ratio(noise, self.signal)
