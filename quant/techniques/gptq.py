"""Rounding weights so that their errors cancel on the inputs that the layer really sees.

This is GPTQ (Frantar et al., 2022) in the form that needs one Cholesky factor and no inverse.
"""

import math
from functools import partial
from typing import NamedTuple

import numpy as np

from ...runtime.compiler.constants import derived
from ...runtime.compiler.steps import vector_width
from ...runtime.kernels.calling import call
from ...runtime.kernels.rounding import RoundPanel
from ...runtime.layer import Array
from ...runtime.layers.primitives import INT8_MAX
from ..fitting import settings
from ..fitting.layer_fit import LayerFit
from ..fitting.technique import Technique

_PANEL, _WIDEST_VECTOR = 32, 32
_SMALLEST_PEAK = 1e-30


class Gptq(Technique):
    name = "rounding"

    def fit(self, fit: LayerFit) -> None:
        seen, groups = fit.seen, fit.layer.groups
        # A layer's candidates differ in their gains, so one covariance serves them all. It is
        # taken in units of each channel's peak, whose squares float32 can hold.
        peaks = np.maximum(seen.highs, -seen.lows).max(axis=0).clip(_SMALLEST_PEAK)
        relative = derived(
            seen.windows, "covariance", lambda: covariance(seen.mapped(1 / peaks, 0).rows(groups))
        )
        levels = np.repeat(peaks * seen.gain * fit.input_scale, seen.windows.shape[1])
        factors = split_blocks(levels.astype(np.float32).reshape(groups, 1, -1))
        in_levels = damped(relative * factors * factors.swapaxes(1, 2), len(seen.windows))
        fit.round = partial(round_compensated, input_covariance=in_levels)


def split_blocks(values: Array) -> Array:
    """(groups, rows, width) as (groups x blocks, rows, block width), filled up with zeros."""
    groups, rows, width = values.shape
    count = math.ceil(width / settings.MAX_BLOCK)
    if surplus := -width % count:
        values = np.pad(values, ((0, 0), (0, 0), (0, surplus)))
    return values.reshape(groups, rows, count, -1).swapaxes(1, 2).reshape(groups * count, rows, -1)


def join_blocks(blocks: Array, shape: tuple[int, ...]) -> Array:
    groups, rows, width = shape
    joined = blocks.reshape(groups, -1, rows, blocks.shape[2]).swapaxes(1, 2)
    return joined.reshape(groups, rows, -1)[:, :, :width]


def covariance(inputs: Array) -> Array:
    """Of each block of `inputs`, which are (groups, rows, width). It centres them in place."""
    inputs -= inputs.mean(axis=1, keepdims=True)
    blocks = split_blocks(inputs)
    return blocks.swapaxes(1, 2) @ blocks / blocks.shape[1]


def damped(matrix: Array, rows: int) -> Array:
    """The `covariance` of so many rows of levels, changed in place to serve for others too."""
    width = matrix.shape[2]
    diagonal = np.einsum("gii->gi", matrix)
    damping = settings.DAMPING_PER_COLUMN * width / rows
    shared = settings.SHARED_DAMPING * diagonal.mean(axis=1, keepdims=True)
    # The last term is the variance of the input's own rounding.
    diagonal += damping * (diagonal + shared) + 1 / 12
    return matrix


class Compensation(NamedTuple):
    """How the columns of each group take over each other's errors."""

    # From the least active input to the most.
    order: Array
    # feedback[g, j, k] is the share of column k's error that goes to column j, for k > j in order.
    feedback: Array
    # What a unit of each column's error still costs once it is compensated, in the columns' order.
    costs: Array


def compensation(input_covariance: Array) -> Compensation:
    order = np.argsort(np.einsum("gii->gi", input_covariance), axis=1, kind="stable")
    group = np.arange(len(order))[:, None]
    factor = np.linalg.cholesky(
        input_covariance[group[:, :, None], order[:, :, None], order[:, None, :]]
    )
    pivots = np.einsum("gii->gi", factor)
    costs = np.empty_like(pivots)
    costs[group, order] = pivots**2
    feedback = np.ascontiguousarray((factor / pivots[:, None]).swapaxes(1, 2), np.float32)
    return Compensation(order, feedback, costs)


def round_in_order(
    weights: Array, shares: Compensation, steps: Array | float, lowest: int, highest: int
) -> Array:
    """The levels of `weights` (groups, filters, width), of which each is worth its one of `steps`.

    Columns are rounded one by one, the most active first. Each takes over as much of the error
    so far as its correlation with the earlier columns allows.
    """
    order, feedback, _ = shares
    group = np.arange(len(order))[:, None]
    exact, step = (
        np.broadcast_to(x, weights.shape).swapaxes(1, 2)[group, order].astype(np.float32, "C")
        for x in (weights, steps)
    )
    errors, (groups, width, filters) = np.zeros_like(exact), exact.shape
    kernel = RoundPanel(vector_width(filters, _WIDEST_VECTOR))
    for end in range(width, 0, -_PANEL):
        start = max(end - _PANEL, 0)
        targets = exact[:, start:end] + feedback[:, start:end, end:] @ errors[:, end:]
        arrays = exact, step, errors, np.ascontiguousarray(targets), feedback
        call(
            kernel, *arrays, width, filters, start, end, float(lowest), float(highest), units=groups
        )
    levels = np.empty(exact.shape, np.int8)
    levels[group, order] = np.rint((exact - errors) / step)
    return levels.swapaxes(1, 2)


def round_compensated(weights: Array, input_covariance: Array) -> Array:
    """Round `weights` (groups, filters, width), which are scaled to levels, to int8."""
    shares = compensation(input_covariance)
    levels = round_in_order(split_blocks(weights), shares, 1.0, -INT8_MAX, INT8_MAX)
    return join_blocks(levels, weights.shape)
