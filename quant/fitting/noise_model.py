"""A model of the noise that quantizing a layer's input causes, and the scale that causes least.

Noise is counted at the layer's outputs, each relative to its own variance plus the average one. Raw
error would let a few loud channels decide, although the next layers need the quiet ones too.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...runtime.layer import Array
from ...runtime.layers.primitives import INT8_MAX
from ...runtime.layers.weighted import Quantizable
from ..calibration.observer import Observation
from . import settings

_BINS = 256
_VALUES = 2**16
# In units of the peak: the bounds for which clipping is worked out, and its error in each bin.
_GRID = np.concatenate([[0], settings.RANGES, [16]])
_SQUARED_OVERSHOOT = np.maximum(np.linspace(0, 1, _BINS + 1) - _GRID[:, None], 0) ** 2


class QParams(NamedTuple):
    """`x` becomes the level `x * scale + zero`. `noise` is the error that the model expects."""

    scale: float
    zero: int
    noise: float


class Tail:
    """How far the channels go on one side of zero, on new samples as well as those seen.

    A sample's peak exceeds a `level` with some `chance`, by an exponential amount with the mean
    `excess`. Each of the three has two rows. The first continues its own top three peaks.
    The second is for surprises: late in a network, a channel can be quiet on every sample but
    those of one class. So each may do what any channel did that had been no louder until then.
    """

    def __init__(self, peaks: Array) -> None:
        peaks = np.sort(np.maximum(peaks, 0), axis=0).astype(np.float64)
        if len(peaks) == 1:
            peaks = peaks * [[0.75], [1]]
        count = min(3, len(peaks) - 1)
        self.peak, runner_up, level = peaks[-1], peaks[-2], peaks[-1 - count]
        excess = (peaks[-count:] - level).mean(axis=0)
        active = self.peak > 0
        usual = np.median(excess[active] / self.peak[active]) if active.any() else 0
        order = np.argsort(runner_up, kind="stable")
        no_louder = np.searchsorted(runner_up[order], self.peak, side="right")
        surprise = np.maximum.accumulate(self.peak[order])[no_louder - 1] - self.peak
        self.level = np.stack([level, self.peak])
        self.chance = np.stack([np.full(len(level), count), 1 / no_louder]) / len(peaks)
        self.excess = np.stack([(excess + usual * self.peak) / 2, surprise])
        self.excess += 1e-3 * self.peak + 1e-60
        # A value that several samples reach exactly is a limit, such as ReLU6's or a pixel's.
        reached = (runner_up == self.peak.max()).sum() > 1
        self.limit = self.peak.max() if reached else math.inf

    def clipped(self, bounds: Array) -> Array:
        """The mean square by which a sample's peak exceeds `bounds`, which are (..., channels)."""
        gap = (self.level - bounds[..., None, :]) / self.excess
        below = np.maximum(gap, 0)
        error = self.chance * self.excess**2 * (below * (below + 2) + 2 * np.exp(gap - below))
        return np.where(bounds < self.limit, error.sum(axis=-2), 0)

    def reach(self, pixels: float) -> Array:
        """The bound of each channel at which more headroom would cost more than it saves."""
        rounding = pixels * (self.level + self.excess) / (12 * INT8_MAX**2)
        headroom = np.log(settings.CLIP_WEIGHT * self.chance * self.excess / rounding + 1)
        bounds = self.level + self.excess * headroom
        # Surprises count only for the headroom that they call for.
        bounds[1] *= 1 - np.exp(-4 * headroom[1])
        return np.minimum(bounds.max(axis=0), self.limit)


class NoiseModel:
    """The noise of one layer, for any gains on the channels of its input as it was recorded."""

    def __init__(self, layer: Quantizable, seen: Observation) -> None:
        self.pixels = seen.pixels
        self.tails = Tail(seen.highs), Tail(-seen.lows)
        values = seen.windows.reshape(-1, seen.channels)
        step = len(values) // max(_VALUES // seen.channels, 64)
        # An even step could meet the same few taps of each window.
        self.values = values[:: step if step % 2 else step + 1]
        # Zeros are exact.
        busy = (np.count_nonzero(self.values, axis=0) + 1) / (len(self.values) + 1)
        self.importance = _importance(layer, seen)
        self.rounding_weights = self.importance * busy

    def reaches(self) -> tuple[Array, Array]:
        """The range worth covering in each channel, above and below zero."""
        above, below = (tail.reach(self.pixels) for tail in self.tails)
        extent = np.maximum(above, below)
        if not (active := extent > 1e-30).any():
            return np.ones_like(above), below
        # A quiet channel may wake up, unless large weights show that it is small by nature.
        usual, weight = np.median(extent[active]), np.sqrt(self.importance) + 1e-30
        natural = np.median((extent * weight)[active]) / weight
        return np.maximum(above, natural.clip(usual * settings.QUIET_RANGE, usual)), below

    def peak(self, gain: Array) -> float:
        return max(float((tail.peak * gain).max()) for tail in self.tails)

    def noise(self, gain: Array, scales: Array, zeros: Array) -> Array:
        """The noise of each choice, as (zeros, scales), after the channels took `gain`."""
        shrink = 1 / np.square(gain, dtype=np.float64)
        weights = self.importance * shrink
        noise = self.rounding_weights @ shrink / (12 * scales**2)
        for side, tail in zip((1, -1), self.tails, strict=True):
            bounds = (INT8_MAX - side * zeros)[:, None] / scales
            noise = noise + settings.CLIP_WEIGHT * self._clipped(side, tail, gain, weights, bounds)
        return noise

    def with_noise(self, gain: Array, shared: QParams) -> QParams:
        """What was chosen for several layers, with this layer's own noise."""
        noise = self.noise(gain, np.array([shared.scale]), np.array([shared.zero]))
        return shared._replace(noise=noise.item())

    def _clipped(self, side: int, tail: Tail, gain: Array, weights: Array, bounds: Array) -> Array:
        peak = float((tail.peak * gain).max())
        if not peak:
            return np.zeros_like(bounds)
        bins = np.clip(self.values * (side * gain * (_BINS / peak)) + 0.5, 0, _BINS).astype(int)
        mass = np.bincount(bins.ravel(), np.tile(weights, len(bins)), _BINS + 1) / len(bins)
        grid = _GRID * peak
        # The windows miss the rarest values, and the peaks miss all but those.
        rare = tail.clipped(grid[:, None] / gain) @ self.importance / self.pixels
        return np.interp(bounds, grid, np.maximum(peak**2 * (_SQUARED_OVERSHOOT @ mass), rare))


def best_qparams(
    members: Sequence[tuple[NoiseModel, Array]], zeros: Sequence[int] = (0,)
) -> QParams:
    """The best scale and zero for all these layers, each given with its channels' gains."""
    peak = max(model.peak(gain) for model, gain in members) or 1.0
    scales = np.minimum(INT8_MAX / (peak * settings.RANGES), settings.MAX_SCALE)
    noise = sum(model.noise(gain, scales, np.array(zeros)) for model, gain in members)
    row, column = np.unravel_index(np.argmin(noise), np.shape(noise))
    return QParams(float(scales[column]), zeros[int(row)], float(np.min(noise)))


def _importance(layer: Quantizable, seen: Observation) -> Array:
    """How much relative noise the outputs get from a unit of noise in each input channel."""
    weight = layer.filters(seen.channels)
    filters = weight.reshape(*weight.shape[:2], -1)
    outputs = (seen.rows(layer.groups, most=256) @ filters.swapaxes(1, 2)).astype(np.float64)
    variance = outputs.var(axis=1)
    variance += variance.mean()
    if not variance.all():
        variance = np.ones_like(variance)
    energy = np.square(weight, dtype=np.float64).sum(axis=3)
    return np.einsum("gfc,gf->gc", energy, 1 / variance).ravel() / layer.num_output
