"""Turning one float matrix into levels and block scales: minmax, mseclip, AWQ and GPTQ."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ...runtime.errors import choose
from ...runtime.layer import Array
from ...runtime.layers.blocks import BITS, BLOCK_SIZES, BlockFormat, BlockMatrix, pack
from ..techniques.gptq import Compensation, compensation, round_in_order

# Rows are rounded in parts of about this many weights, so that a vocabulary's worth needs no more
# memory than any other matrix. Scales are searched in parts that fit a core's cache.
_WEIGHTS_AT_ONCE = 2**21
_WEIGHTS_IN_CACHE = 2**15
# The rows on which input factors are tried.
_TRIAL_ROWS = 128
# How many levels beyond the last one a block's peak is tried at.
_OVERSHOOTS = (-0.6, -0.3, 0.25, 0.5, 0.75, 1.0, 1.4, 1.8, 2.4)
# A block below this is all zeros, and its scale stays finite.
_SMALLEST_PEAK = 1e-30


@dataclass(frozen=True)
class Method:
    """Which of the techniques take part."""

    # Search each block's scale for the least error, rather than fit its peak.
    clips: bool = False
    # AWQ (Lin et al., 2023): how many strengths of input factors to try, and the largest factor.
    factor_steps: int = 0
    largest_factor: float = 16.0
    # GPTQ, and the share of the inputs' mean energy to damp it by. None goes by the token count.
    compensates: bool = False
    damping: float | None = None
    # Let each layer make up for the errors of those before it.
    follows_float: bool = False
    # Give a scale the sign that maps its block's peak to the level -2^(bits-1), which symmetric
    # rounding wastes. ncnn runs that, but upstream's tables cannot hold it.
    signed: bool = False
    # The most tokens that each layer's statistics are taken from.
    most_tokens: int | None = None

    @property
    def needs_data(self) -> bool:
        return self.compensates or self.factor_steps > 0


METHODS = {
    "auto": Method(clips=True, factor_steps=5, compensates=True, follows_float=True, signed=True),
    "minmax": Method(),
    "mseclip": Method(clips=True),
    "awq": Method(clips=True, factor_steps=20),
    "gptq": Method(clips=True, compensates=True),
}


def block_format(bits: int | str, block: int | str) -> BlockFormat:
    return BlockFormat(
        int(choose("bits", str(bits), map(str, BITS))),
        int(choose("block", str(block), map(str, BLOCK_SIZES))),
    )


def without_data(method: Method) -> Method:
    return replace(method, factor_steps=0, compensates=False, follows_float=False)


class InputMoments:
    """The second moments of the tokens that a matrix is multiplied with."""

    def __init__(self, pairs: Iterable[tuple[Array, Array]], width: int, method: Method) -> None:
        """Each pair is a sample's tokens in the quantized model and in the float one."""
        self.method, self.count = method, 0
        self.products = np.zeros((width, width), np.float32)
        self.magnitudes = np.zeros(width)
        # Of the inputs with what they lack to be the float model's.
        self.drift = np.zeros_like(self.products) if method.follows_float else None
        for seen, exact in pairs:
            room = None if method.most_tokens is None else method.most_tokens - self.count
            tokens = seen.reshape(-1, width)[:room]
            self.count += len(tokens)
            self.products += tokens.T @ tokens
            self.magnitudes += np.abs(tokens).sum(axis=0)
            if self.drift is not None and exact is not seen:
                self.drift += tokens.T @ (exact.reshape(-1, width)[:room] - tokens)

    @cached_property
    def damped(self) -> Array:
        matrix = self.products.astype(np.float64)
        energies = np.einsum("ii->i", matrix)
        if self.method.damping is None:
            # Few tokens show correlations that are not there. The median, because a few inputs of
            # a language model are thousands of times the others.
            doubt = 0.01 + 0.25 * len(matrix) / self.count
            energies += doubt * (energies + np.median(energies)) / 2
        else:
            energies += self.method.damping * energies.mean()
        # Sums in float32 are only this exact, and inputs may be all zeros.
        energies += 1e-5 * energies + 1e-9 * energies.max() + _SMALLEST_PEAK
        return matrix

    @cached_property
    def shares(self) -> Compensation:
        return compensation(self.damped[None])

    @cached_property
    def costs(self) -> Array:
        """What an error in each column adds to the outputs' squared error, at most 1."""
        costs = self.shares.costs[0] if self.method.compensates else self.damped.diagonal()
        return (costs / costs.max()).astype(np.float32)

    @cached_property
    def correction(self) -> Array | None:
        """weights @ correction is the change towards the float model's outputs."""
        if self.drift is None or not self.drift.any():
            return None
        # The drift is mostly noise that these tokens happen to explain, so the full step overfits.
        cautious = self.damped + np.diag(self.damped.diagonal()) / 3
        return (np.linalg.solve(cautious, self.drift).T / 2).astype(np.float32)


def quantize_matrix(
    weights: Array, form: BlockFormat, method: Method, inputs: InputMoments | None = None
) -> BlockMatrix:
    """`weights` is (outputs, inputs). Without `inputs`, every column counts alike."""
    width = weights.shape[1]
    costs = inputs.costs if inputs else np.ones(width, np.float32)
    factors = (
        _input_factors(weights, form, method, inputs) if inputs and method.factor_steps else None
    )
    unit = np.ones(width, np.float32) if factors is None else factors
    lowest = _lowest_level(form, method)
    packed, scales = [], []
    for rows in _parts(weights, _WEIGHTS_AT_ONCE):
        if inputs and inputs.correction is not None:
            rows = rows + rows @ inputs.correction
        scales.append(_scales(rows / unit, form, method, costs * unit**2))
        if inputs and method.compensates:
            steps = unit / form.spread(scales[-1], width)
            levels = round_in_order(rows[None], inputs.shares, steps, lowest, form.top_level)[0]
        else:
            levels = nearest_levels(rows / unit, scales[-1], form, lowest)
        packed.append(pack(levels, form.bits))
    return BlockMatrix(form, width, np.concatenate(packed), np.concatenate(scales), factors)


def nearest_levels(weights: Array, scales: Array, form: BlockFormat, lowest: int) -> Array:
    """Halves go away from zero, as upstream's converter rounds them."""
    scaled = (weights * form.spread(scales, weights.shape[1])).clip(lowest, form.top_level)
    whole = np.trunc(scaled)
    return (whole + np.trunc(2 * (scaled - whole))).astype(np.int8)


def _lowest_level(form: BlockFormat, method: Method) -> int:
    # At 8 bits the extra level gains nothing, and int8 kernels count on its absence.
    return -form.top_level - (method.signed and form.bits < 8)


def _parts(weights: Array, size: int) -> list[Array]:
    return np.array_split(weights, min(len(weights), math.ceil(weights.size / size)))


def _in_blocks(values: Array, block: int) -> Array:
    """(rows, width) as (block, rows, blocks), in which sums over a block are sums of vectors."""
    padded = np.pad(values, ((0, 0), (0, -values.shape[1] % block)))
    return np.ascontiguousarray(padded.reshape(len(values), -1, block).transpose(2, 0, 1))


def block_peaks(weights: Array, block: int) -> Array:
    """The largest magnitude in each block of some of the rows."""
    return np.abs(_in_blocks(_trial_rows(weights), block)).max(axis=0)


def _trial_rows(weights: Array) -> Array:
    return weights[:: math.ceil(len(weights) / _TRIAL_ROWS)]


def _scales(weights: Array, form: BlockFormat, method: Method, costs: Array) -> Array:
    block_costs, lowest = _in_blocks(costs[None], form.block), _lowest_level(form, method)
    found = []
    for rows in _parts(weights, _WEIGHTS_IN_CACHE):
        blocks = _in_blocks(rows, form.block)
        high, low = blocks.max(axis=0), blocks.min(axis=0)
        peaks = np.maximum(high, -low)
        peaks[peaks < _SMALLEST_PEAK] = -lowest
        if lowest < -form.top_level:
            peaks[high > -low] *= -1
        best = -lowest / peaks
        if method.clips:
            tried = np.stack([best, *((extra - lowest) / peaks for extra in _OVERSHOOTS)])
            errors = [_errors(blocks, scales, block_costs, lowest, form) for scales in tried]
            best = np.take_along_axis(tried, np.argmin(errors, axis=0)[None], axis=0)[0]
        found.append(best)
    return np.concatenate(found)


def _errors(blocks: Array, scales: Array, costs: Array, lowest: int, form: BlockFormat) -> Array:
    """The cost of rounding each block to the nearest levels."""
    scaled = blocks * scales
    scaled -= np.rint(scaled).clip(lowest, form.top_level)
    scaled *= scaled
    scaled *= costs
    return scaled.sum(axis=0) / scales / scales


def _input_factors(
    weights: Array, form: BlockFormat, method: Method, inputs: InputMoments
) -> Array:
    """Shrink the inputs that cost most, so that their weights grow and are rounded more finely."""
    rows, costs = _trial_rows(weights), inputs.costs
    sizes = np.einsum("ij,ij->j", weights, weights)
    sizes += 1e-4 * sizes.mean() + _SMALLEST_PEAK
    # Without GPTQ, mean magnitudes: a few tokens of a language model would decide the energies.
    floor = 1e-3 * np.median(inputs.magnitudes) + _SMALLEST_PEAK
    energies = costs.astype(np.float64) if method.compensates else (inputs.magnitudes + floor) ** 2
    imbalance = np.log(sizes / energies) / 2
    imbalance -= imbalance.mean()
    reach, lowest = math.log(method.largest_factor), _lowest_level(form, method)

    def error(factors: Array) -> float:
        scaled, weighted = rows / factors, costs * factors**2
        scales = _scales(scaled, form, method, weighted)
        if not method.compensates:
            # Nothing will undo the errors that add up over inputs which move together.
            steps = factors / form.spread(scales, len(factors))
            errors = nearest_levels(scaled, scales, form, lowest) * steps - rows
            errors /= np.abs(rows).max() + _SMALLEST_PEAK
            return float(np.vdot(errors @ inputs.products, errors))
        blocks, block_costs = _in_blocks(scaled, form.block), _in_blocks(weighted[None], form.block)
        return float(_errors(blocks, scales, block_costs, lowest, form).sum())

    # A half balances the two exactly. Outliers call for less, and little is gained by much more.
    strengths = np.linspace(0, 0.75, method.factor_steps + 1)
    tried = (np.exp((x * imbalance).clip(-reach, reach)).astype(np.float32) for x in strengths)
    return min(tried, key=error)
