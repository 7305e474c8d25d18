"""The one pass of the float model over the samples, and all that is kept of it."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ...runtime.graph import Graph
from ...runtime.kernels.counting import peak
from ...runtime.layer import Shape
from ...runtime.layers.weighted import Quantizable
from ...runtime.net import Net
from ...runtime.threads import thread_count
from ..data.samples import Samples
from ..data.split import spread
from ..parallel.mapping import Progress, Sample, map_merge, map_samples
from ..plan.decisions import obstacle
from .histogram import Histogram, non_finite_error
from .observer import Glimpse, Observation, glimpse, rows_wanted

# Beyond this many, samples only add to the histograms.
_MOST_OBSERVED = 1024


@dataclass
class Survey:
    """By layer name, what the layers that need calibration see."""

    histograms: dict[str, Histogram]
    observations: dict[str, Observation]
    # The shapes of each sample's inputs.
    sample_shapes: list[tuple[Shape, ...]]


@dataclass
class _Share:
    histograms: dict[str, Histogram]
    glimpses: list[list[Glimpse]]
    sample_shapes: list[tuple[Shape, ...]]

    def merge(self, other: "_Share") -> "_Share":
        for blob, histogram in self.histograms.items():
            histogram.merge(other.histograms[blob])
        self.glimpses += other.glimpses
        self.sample_shapes += other.sample_shapes
        return self


def first_shapes(samples: Samples) -> dict[str, Shape]:
    (inputs,) = map_samples(lambda sample: sample.inputs, samples[:1], 1)
    return {name: x.shape for name, x in inputs.items()}


def blob_shapes(graph: Graph, samples: Samples) -> dict[str, Shape]:
    """The shapes that the first sample gives the blobs that can be computed."""

    def shapes(sample: Sample) -> dict[str, Shape]:
        return Net(graph, threads=1).shapes({name: x.shape for name, x in sample.inputs.items()})

    (result,) = map_samples(shapes, samples[:1], 1)
    return result


def survey(
    graph: Graph,
    shapes: dict[str, Shape],
    samples: Samples,
    results: Sequence[str],
    threads: int | None,
    progress: Progress | None,
) -> Survey:
    """`results` are computed only so that a NaN in the last layers does not go unseen."""
    layers = [
        layer
        for layer in graph
        if isinstance(layer, Quantizable) and not obstacle(layer) and layer.inputs[0] in shapes
    ]
    origins = [graph.origin(layer.inputs[0]) for layer in layers]
    blobs = list(dict.fromkeys(origins))
    wanted = list(dict.fromkeys([*blobs, *results]))
    observed = set(spread(len(samples), _MOST_OBSERVED))
    counts = [math.ceil(rows / len(observed)) for rows in rows_wanted(layers)]
    net = Net(graph, threads=1)

    def job(chunk: Iterator[Sample]) -> _Share:
        share = _Share({blob: Histogram() for blob in blobs}, [], [])
        for position, _, inputs in chunk:
            share.sample_shapes.append(tuple(x.shape for x in inputs.values()))
            values = net.peek(inputs, wanted)
            for blob in wanted:
                try:
                    if blob in share.histograms:
                        share.histograms[blob].add(values[blob])
                    elif not math.isfinite(peak(values[blob])):
                        raise FloatingPointError
                except FloatingPointError:
                    raise non_finite_error(graph, inputs, blob) from None
            if position in observed:
                rng = np.random.default_rng(position)
                sites = zip(layers, origins, counts, strict=True)
                share.glimpses.append([glimpse(x, values[b], n, rng) for x, b, n in sites])
        return share

    # Histograms and lists merge alike however the samples are cut into chunks.
    size = min(math.ceil(len(samples) / thread_count(threads)), 256)
    whole = map_merge(job, _Share.merge, samples, threads, progress, "measuring", chunk_size=size)
    observations = {
        layer.name: Observation.of([glimpses.pop() for glimpses in whole.glimpses])
        for layer in reversed(layers)
    }
    histograms = {x.name: whole.histograms[b] for x, b in zip(layers, origins, strict=True)}
    return Survey(histograms, observations, whole.sample_shapes)
