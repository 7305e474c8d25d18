"""Histograms of blobs, collected in one pass. Counts are integers, so any order merges alike."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from ...runtime.kernels.counting import Counters
from ...runtime.layer import Array

BINS = 32768
# The narrowest range. Below it, the bins per unit would overflow float32.
_LEAST_EXPONENT = -100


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
        count_into([self], counters, [values])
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


def count_into(histograms: Sequence[Histogram], counters: Counters, blobs: Sequence[Array]) -> None:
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
