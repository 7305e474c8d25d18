"""Histograms of blobs, collected in one pass. Counts are integers, so any order merges alike."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from ...runtime.errors import ModelError
from ...runtime.graph import Graph
from ...runtime.kernels.counting import Counters, peaks
from ...runtime.layer import Array, Layer
from ...runtime.net import Net
from ..data.samples import Samples
from ..parallel.mapping import Progress, Sample, map_merge

BINS = 32768
# The narrowest range. Below it, the bins per unit would overflow float32.
_LEAST_EXPONENT = -100
# With few samples, the KL search reacts even to which side of a bin's edge one spike lies on. Such
# a set is cheap to run twice: first for the peaks, so that the edges fall where upstream's do.
MOST_SAMPLES_RUN_TWICE = 50


@dataclass(eq=False)
class Histogram:
    """Counts of the non-zero |x| in equal bins over [0, 2**exponent / gain).

    The range doubles when a value needs it. Bins then join in pairs, which loses nothing that the
    wider range would have kept: so the counts do not depend on the order of the samples.
    """

    counts: Array = field(default_factory=lambda: np.zeros(BINS, np.int64), repr=False)
    exponent: int = _LEAST_EXPONENT
    # A float32 in (0.5, 1] that stretches the bins.
    gain: float = 1.0
    peak: float = 0.0
    # The number of values seen, zeros included, and the most that one sample had.
    total: int = 0
    sample_size: int = 0

    @classmethod
    def aligned_to(cls, peak: float) -> "Histogram":
        """An empty histogram with a power of two of bins under `peak`: rebinning is then exact."""
        return cls(gain=float(np.float32(0.5 / math.frexp(peak or 1)[0])))

    @property
    def bin_width(self) -> float:
        return 1 / self.bins_per_unit

    @property
    def bins_per_unit(self) -> float:
        return self.gain * BINS / 2.0**self.exponent

    def add(self, values: Array) -> None:
        """Count one sample's float32 blob. NaN or infinity raises FloatingPointError."""
        counters = Counters(self.counts[None])
        _add([self], counters, [values])
        counters.flush()

    def merge(self, other: "Histogram") -> None:
        self._cover(other.peak)
        joined = _joined(other.counts, self.exponent - other.exponent)
        self.counts[: len(joined)] += joined
        self.total += other.total
        self.sample_size = max(self.sample_size, other.sample_size)

    def _cover(self, value: float) -> None:
        if value <= self.peak:
            return
        # Rounded as in the counting loop, so that no index can pass the last bin.
        stretched = float(np.float32(value * self.gain))
        exponent = max(math.frexp(stretched)[1], _LEAST_EXPONENT)
        if exponent > self.exponent:
            joined = _joined(self.counts, exponent - self.exponent)
            self.counts[: len(joined)] = joined
            self.counts[len(joined) :] = 0
        self.peak, self.exponent = value, exponent

    def count_below(self, limits: Array) -> Array:
        """How many non-zero |x| lie under each limit, taking them as even within a bin."""
        # A peak that lies on an edge belongs to the bin below it.
        used = max(math.ceil(self.peak / self.bin_width - 0.01), 1)
        edges = np.append(np.arange(used) * self.bin_width, self.peak)
        below = np.concatenate([[0], np.cumsum(self.counts[: used - 1]), [self.counts.sum()]])
        return np.interp(limits, edges, below)

    def rebinned(self, bins: int) -> Array:
        """The counts in `bins` equal bins over [0, peak], as floats."""
        return np.diff(self.count_below(np.linspace(0, self.peak, bins + 1)))

    def share_above(self, threshold: float) -> float:
        """The share of all values that clipping at `threshold` changes."""
        below, nonzero = self.count_below(np.array([threshold, self.peak]))
        return float(nonzero - below) / max(self.total, 1)


def _add(histograms: Sequence[Histogram], counters: Counters, blobs: Sequence[Array]) -> None:
    """Count a blob into each histogram. A FloatingPointError has the index of one with a NaN."""

    def count() -> Array:
        return counters.count(np.array([histogram.bins_per_unit for histogram in histograms]))

    counters.take(blobs)
    found, unfinished = count(), counters.unfinished
    for index, (histogram, largest) in enumerate(zip(histograms, found.tolist(), strict=True)):
        if not math.isfinite(largest):
            raise FloatingPointError(index)
        if unfinished[index]:
            counters.flush(index)
        histogram._cover(largest)
        histogram.total += blobs[index].size
        histogram.sample_size = max(histogram.sample_size, blobs[index].size)
    if unfinished.any():
        count()


def _joined(counts: Array, doublings: int) -> Array:
    """The occupied start of `counts` after its range has doubled that often."""
    if not doublings:
        return counts
    return np.add.reduceat(counts, np.arange(0, BINS, min(2**doublings, BINS)))


@dataclass
class HistogramJob:
    """Counts `blobs` over a chunk of samples. Threads share one; other machines get a copy."""

    graph: Graph
    blobs: list[str]
    # No histogram needs these, and they can be half of the work. They are computed for the first
    # sample only, so that a wrong shape or a NaN in the last layers does not go unseen.
    checked: list[str]
    # From an earlier pass, if there was one.
    peaks: Array | None = None

    def __post_init__(self) -> None:
        self.net = Net(self.graph, threads=1)

    def __reduce__(self) -> tuple[Any, ...]:
        return HistogramJob, (self.graph, self.blobs, self.checked, self.peaks)

    def find_peaks(self, chunk: Iterator[Sample]) -> Array:
        found = np.zeros(len(self.blobs))
        for sample in chunk:
            found = np.maximum(found, peaks(self._run(sample)))
        # The counting pass reports NaN and infinity.
        return np.where(np.isfinite(found), found, 0)

    def _run(self, sample: Sample) -> list[Array]:
        return list(self.net.peek(sample.inputs, self.blobs).values())

    def _check_last_layers(self, values: list[Array]) -> None:
        known = {blob: x.copy(order="K") for blob, x in zip(self.blobs, values, strict=True)}
        finite = np.isfinite(peaks(list(self.net.run(known, self.checked).values())))
        if not finite.all():
            raise FloatingPointError(len(self.blobs) + finite.argmin())

    def count(self, chunk: Iterator[Sample]) -> dict[str, Histogram]:
        count = len(self.blobs)
        counts = np.zeros((count, BINS), np.int64)
        known = np.zeros(count) if self.peaks is None else self.peaks
        histograms = [
            replace(Histogram.aligned_to(known[n]), counts=counts[n]) for n in range(count)
        ]
        counters = Counters(counts)
        for sample in chunk:
            values = self._run(sample)
            try:
                _add(histograms, counters, values)
                if sample.position == 0 and self.checked:
                    self._check_last_layers(values)
            except FloatingPointError as error:
                blob = (self.blobs + self.checked)[error.args[0]]
                raise non_finite_error(self.graph, sample.inputs, blob) from None
        counters.flush()
        return dict(zip(self.blobs, histograms, strict=True))


def non_finite_error(graph: Graph, inputs: Mapping[str, Array], blob: str) -> ModelError:
    """An error that names the layer where the NaN or infinity in `blob` began."""
    blobs = [name for layer in graph.needed_for([blob]) for name in layer.outputs]
    values = Net(graph, threads=1).run(inputs, blobs)
    # Masks hold infinities by design, so follow the bad values back from where they did harm.
    while bad := [name for name in graph.producer(blob).inputs if not _finite(values[name])]:
        blob = bad[0]
    what = "NaN" if np.isnan(values[blob]).any() else "infinity"
    if blob in inputs:
        return ModelError(f"the data for input {blob} holds {what}")
    return graph.producer(blob).error(f"it gives {what} in the float model")


def _finite(values: Array) -> bool:
    return bool(np.isfinite(values).all())


def _merge(first: dict[str, Histogram], second: dict[str, Histogram]) -> dict[str, Histogram]:
    for blob, histogram in first.items():
        histogram.merge(second[blob])
    return first


def collect_histograms(
    graph: Graph,
    layers: Sequence[Layer],
    samples: Samples,
    threads: int | None = None,
    progress: Progress | None = None,
    executor: Executor | None = None,
) -> dict[str, Histogram]:
    """The histogram of each layer's first input, by layer name.

    Layers that read one blob, through Splits or not, get the same Histogram object.
    """
    origins = {layer.name: graph.origin(layer.inputs[0]) for layer in layers}
    if not origins:
        return {}
    run: Callable[..., Any] = partial(
        map_merge, threads=threads, progress=progress, chunk_size=None, executor=executor
    )
    blobs = list(dict.fromkeys(origins.values()))
    run_anyway = set(graph.needed_for(blobs))
    job = HistogramJob(graph, blobs, [x.outputs[0] for x in layers if x not in run_anyway])
    if len(samples) <= MOST_SAMPLES_RUN_TWICE:
        job.peaks = run(job.find_peaks, np.maximum, samples, stage="peaks")
    by_blob = run(job.count, _merge, samples, stage="histograms")
    return {name: by_blob[blob] for name, blob in origins.items()}
