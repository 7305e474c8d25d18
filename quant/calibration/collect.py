"""The pass of the float model over the samples, and all that is kept of it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from ...runtime.graph import Graph
from ...runtime.kernels.counting import Counters, peaks
from ...runtime.layer import Array, Shape
from ...runtime.layers.weighted import Quantizable
from ...runtime.net import Net
from ..analysis.errors import non_finite_error
from ..analysis.histogram import BINS, Histogram, count_into
from ..data.samples import Samples
from ..data.subset import spread
from ..parallel.cluster import workers
from ..parallel.mapping import Progress, Sample, map_merge, map_samples
from .observer import Glimpse, Observation, Observer
from .tokens import Tokens

# With few samples, the KL search reacts even to which side of a bin's edge one spike lies on. Such
# a set is cheap to run twice: first for the peaks, so that the edges fall where upstream's do.
MOST_SAMPLES_RUN_TWICE = 50
# Beyond this many, samples only add to the histograms.
_MOST_OBSERVED = 1024
# Each thread has its own histograms, so a very deep model gets fewer threads.
_MOST_COUNTERS = 2**26 - 2**23


@dataclass
class Statistics:
    """By layer name, what the layers that need calibration see."""

    # Layers that read one blob, through Splits or not, have the same Histogram object.
    histograms: dict[str, Histogram]
    observations: dict[str, Observation]
    # The shapes of each sample's inputs.
    sample_shapes: list[tuple[Shape, ...]]
    # For the layers that scale their inputs as they run.
    tokens: dict[str, Tokens] = field(default_factory=dict)


@dataclass
class _Part:
    """Of some samples. All but the histograms go by position, so any order merges alike."""

    histograms: list[Histogram]
    glimpses: dict[int, Glimpse] = field(default_factory=dict)
    shapes: dict[int, tuple[Shape, ...]] = field(default_factory=dict)

    def merge(self, other: "_Part") -> "_Part":
        for mine, theirs in zip(self.histograms, other.histograms, strict=True):
            mine.merge(theirs)
        self.glimpses |= other.glimpses
        self.shapes |= other.shapes
        return self


@dataclass
class _Collector:
    """Threads share one; other machines get a copy."""

    graph: Graph
    layers: list[Quantizable]
    # Blobs that are computed only so that a wrong shape or a NaN in the last layers is seen. They
    # can be half of the work, so that is done for the first sample and the observed ones.
    checked: list[str]
    observed_layers: list[Quantizable]
    # By position, the numbers of the samples whose windows are kept.
    observed: dict[int, int]
    # From an earlier pass, if there was one.
    peaks: Array | None = None

    def __post_init__(self) -> None:
        self.net = Net(self.graph, threads=1)
        self.origins = [self.graph.origin(layer.inputs[0]) for layer in self.layers]
        self.blobs = list(dict.fromkeys(self.origins))
        self.observer = Observer(self.observed_layers, len(self.observed))
        self.observed_blobs = [self.graph.origin(x.inputs[0]) for x in self.observed_layers]

    def find_peaks(self, chunk: Iterator[Sample]) -> Array:
        found = np.zeros(len(self.blobs))
        for sample in chunk:
            values = self.net.peek(sample.inputs, self.blobs)
            found = np.maximum(found, peaks(list(values.values())))
        # The counting pass reports NaN and infinity.
        return np.where(np.isfinite(found), found, 0)

    def count(self, chunk: Iterator[Sample]) -> _Part:
        counts = np.zeros((len(self.blobs), BINS), np.int64)
        known = np.zeros(len(counts)) if self.peaks is None else self.peaks
        rows = zip(known, counts, strict=True)
        part = _Part([replace(Histogram.aligned_to(peak), counts=row) for peak, row in rows])
        counters = Counters(counts)
        for position, _, inputs in chunk:
            checked = self.checked if position == 0 or position in self.observed else []
            values = self.net.peek(inputs, dict.fromkeys(self.blobs + checked))
            try:
                count_into(part.histograms, counters, [values[blob] for blob in self.blobs])
            except FloatingPointError as error:
                raise non_finite_error(self.graph, inputs, self.blobs[error.args[0]]) from None
            for blob in checked:
                if not np.isfinite(values[blob]).all():
                    raise non_finite_error(self.graph, inputs, blob)
            part.shapes[position] = tuple(x.shape for x in inputs.values())
            if position in self.observed:
                seen = [values[blob] for blob in self.observed_blobs]
                part.glimpses[position] = self.observer.observe(self.observed[position], seen)
        counters.flush()
        return part


def _input_shapes(sample: Sample) -> tuple[Shape, ...]:
    return tuple(x.shape for x in sample.inputs.values())


def blob_shapes(graph: Graph, samples: Samples) -> dict[str, Shape]:
    """The shapes that the first sample gives the blobs that can be computed."""

    def shapes(sample: Sample) -> dict[str, Shape]:
        return Net(graph, threads=1).shapes({name: x.shape for name, x in sample.inputs.items()})

    (result,) = map_samples(shapes, samples[:1], 1)
    return result


def collect(
    graph: Graph,
    layers: Sequence[Quantizable],
    samples: Samples,
    threads: int | None = None,
    progress: Progress | None = None,
    scheduler: Any = None,
    *,
    results: Sequence[str] = (),
    observed: Sequence[Quantizable] = (),
) -> Statistics:
    """The histogram of each layer's input, and an Observation for the `observed` ones."""
    if not layers:
        return Statistics({}, {}, list(map_samples(_input_shapes, samples, threads)))
    positions = spread(len(samples), _MOST_OBSERVED) if observed else []
    computed = set(graph.needed_for(layer.inputs[0] for layer in layers))
    checked = [*results, *(x.outputs[0] for x in layers if x not in computed)]
    collector = _Collector(
        graph, list(layers), checked, list(observed), {x: n for n, x in enumerate(positions)}
    )
    with workers(scheduler, threads) as (executor, count):
        if not executor:
            count = min(count, max(_MOST_COUNTERS // (len(collector.blobs) * BINS), 1))
        run: Callable[..., Any] = partial(
            map_merge, threads=count, progress=progress, chunk_size=None, executor=executor
        )
        if len(samples) <= MOST_SAMPLES_RUN_TWICE:
            collector.peaks = run(collector.find_peaks, np.maximum, samples, stage="peaks")
        whole: _Part = run(collector.count, _Part.merge, samples, stage="measuring")
    by_blob = dict(zip(collector.blobs, whole.histograms, strict=True))
    histograms = {x.name: by_blob[blob] for x, blob in zip(layers, collector.origins, strict=True)}
    seen = collector.observer.joined([whole.glimpses[n] for n in positions]) if observed else []
    observations = {layer.name: item for layer, item in zip(observed, seen, strict=True)}
    return Statistics(histograms, observations, [whole.shapes[n] for n in range(len(samples))])
