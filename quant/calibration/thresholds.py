"""Ways to choose, from a blob's histogram, the |x| that becomes 127."""

import math
from collections.abc import Callable

import numpy as np

from ...runtime.layer import Array
from ...runtime.layers.primitives import INT8_MAX
from ..analysis.histogram import Histogram

_BINS = 2048
_LEVELS = 128
# What upstream adds to each bin of both distributions, so that no logarithm is infinite.
_KL_FLOOR = 1e-4
# Values that occur this often on average are constants rather than draws.
_REPEATS = 8
_PERCENTILE = 99.99
# ACIQ's best clip for a Gaussian, in standard deviations, by the largest integer: 6 and 8 bits.
_GAUSSIAN_CLIP = {31: 3.28691474, INT8_MAX: 3.92403714}


def minmax(histogram: Histogram) -> float:
    return histogram.peak


def percentile(histogram: Histogram) -> float:
    """The 99.99th percentile of the non-zero |x|."""
    below = np.cumsum(histogram.counts)
    bins = int(np.searchsorted(below, below[-1] * _PERCENTILE / 100)) + 1
    return min(bins * histogram.bin_width, histogram.peak)


def mse(histogram: Histogram) -> float:
    """The threshold with the least squared error from rounding and clipping together."""
    counts = histogram.rebinned(_BINS)
    centres, cuts = np.arange(_BINS) + 0.5, np.arange(1, _BINS + 1)
    count, first, second = (np.append(0, np.cumsum(counts * centres**power)) for power in range(3))
    clipping = (
        (second[-1] - second[cuts])
        - 2 * cuts * (first[-1] - first[cuts])
        + cuts**2 * (count[-1] - count[cuts])
    )
    # Values under half a step become zero; the others are off by an even share of a step.
    step = cuts / INT8_MAX
    vanishing = np.round(step / 2).astype(int)
    rounding = second[vanishing] + (count[cuts] - count[vanishing]) * step**2 / 12
    return float(cuts[np.argmin(clipping + rounding)]) * histogram.peak / _BINS


def gaussian_clip_ratio(count: int, limit: int = INT8_MAX) -> float:
    """ACIQ's threshold over the peak, for `count` values that are taken to be Gaussian."""
    if count < 2:
        return 1.0
    deviation = 0.35 * (1 + math.sqrt(math.pi * math.log(4))) / math.sqrt(2 * math.log(count))
    return _GAUSSIAN_CLIP[limit] * deviation


def aciq(histogram: Histogram) -> float:
    return histogram.peak * gaussian_clip_ratio(histogram.sample_size)


def kl(histogram: Histogram) -> float:
    """Upstream's choice: the cut whose 128 levels keep the distribution best, by KL divergence."""
    # A few repeated values, such as the biases after a dead layer, are no distribution. The
    # search would clip nearly all of them, since spikes fit no cut.
    if np.count_nonzero(histogram.counts) <= min(_LEVELS, histogram.counts.sum() / _REPEATS):
        return histogram.peak
    counts = histogram.rebinned(_BINS)
    divergence = _Divergence(counts / counts.sum())
    cuts = np.arange(_LEVELS, _BINS)
    # Each level adds a term that is never negative. So a few levels rule most cuts out, once a
    # rough search has shown what can be reached.
    reachable = divergence(cuts[::48], _LEVELS).min() + 1e-9
    for levels in (0, 4, 24):
        cuts = cuts[divergence(cuts, levels) <= reachable]
    best = cuts[np.argmin(divergence(cuts, _LEVELS))]
    return float(best + 0.5) * histogram.peak / _BINS


class _Divergence:
    """KL(P, Q) for many cuts at once, from cumulative sums.

    P is the bins under the cut, with the tail added to the last. Q is those bins without the tail,
    averaged over 128 equal levels; a bin that straddles two levels gets a share of each. The sum
    of p log(p / q) is taken as the tail plus the sum of p log(p / q) - p + q, which is the same.
    """

    def __init__(self, shares: Array) -> None:
        self.shares = shares
        self.p = shares + _KL_FLOOR
        self.below = np.append(0, np.cumsum(shares))
        self.p_below = np.append(0, np.cumsum(self.p))
        self.entropy_below = np.append(0, np.cumsum(self.p * np.log(self.p) - self.p))

    def __call__(self, cuts: Array, levels: int) -> Array:
        """The terms of the last bin and of the first `levels` levels: with all, the divergence."""
        width = cuts / _LEVELS
        tail = self.below[-1] - self.below[cuts]
        p, q = self.p[cuts - 1] + tail, (self.below[cuts] - self._at(cuts - width)[0]) / width
        q += _KL_FLOOR
        total = tail + p * np.log(p / q) - p + q
        if not levels:
            return total
        below, bins, fraction = self._at(np.arange(levels + 1)[:, None] * width)
        q = np.diff(below, axis=0) / width + _KL_FLOOR
        # The bins that lie wholly in one level, but for the last, which is counted above.
        first, end = bins[:-1] + (fraction[:-1] > 0), np.minimum(bins[1:], cuts - 1)
        whole = self.entropy_below[end] - self.entropy_below[first] + q * (end - first)
        whole -= (self.p_below[end] - self.p_below[first]) * np.log(q)
        fraction, p = fraction[1:-1], self.p[bins[1:-1]]
        q = q[1:] + fraction * (q[:-1] - q[1:])
        straddling = (p * np.log(p / q) - p + q) * (fraction > 0)
        return total + whole.sum(axis=0) + straddling.sum(axis=0)

    def _at(self, edges: Array) -> tuple[Array, Array, Array]:
        """The share under each edge, the bin that the edge is in, and how far into it."""
        bins = edges.astype(np.intp)
        fraction = edges - bins
        return self.below[bins] + fraction * self.shares[bins], bins, fraction


# Each gives 0 for a blob that was always zero.
THRESHOLDS: dict[str, Callable[[Histogram], float]] = {
    "kl": kl,
    "aciq": aciq,
    "minmax": minmax,
    "percentile": percentile,
    "mse": mse,
}
