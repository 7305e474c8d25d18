"""Rounding weights so that their errors cancel on the inputs that the layer really sees.

This is GPTQ (Frantar et al., 2022) in the form that needs one Cholesky factor and no inverse.
"""

import math
from functools import partial

import numpy as np

from ...runtime.layer import Array
from ...runtime.layers.primitives import INT8_MAX
from ..fitting import settings
from ..fitting.layer_fit import LayerFit
from ..fitting.technique import Technique

_PANEL = 32


class Gptq(Technique):
    name = "rounding"

    def fit(self, fit: LayerFit) -> None:
        fit.round = partial(round_compensated, input_covariance=covariance(fit.input_levels))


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
    """The damped covariance of each block of `inputs`, which are (groups, rows, width) levels."""
    blocks = split_blocks(inputs - inputs.mean(axis=1, keepdims=True))
    rows, width = blocks.shape[1:]
    matrix = blocks.swapaxes(1, 2) @ blocks / rows
    diagonal = np.einsum("gii->gi", matrix)
    damping = settings.DAMPING_PER_COLUMN * width / rows
    shared = settings.SHARED_DAMPING * diagonal.mean(axis=1, keepdims=True)
    # The last term is the variance of the input's own rounding.
    diagonal += damping * (diagonal + shared) + 1 / 12
    return matrix


def round_compensated(weights: Array, input_covariance: Array) -> Array:
    """Round `weights` (groups, filters, width), which are scaled to levels, to int8.

    Columns are rounded one by one, the most active first. Each takes over as much of the error
    so far as its correlation with the earlier columns allows.
    """
    order = np.argsort(np.einsum("gii->gi", input_covariance), axis=1, kind="stable")
    block = np.arange(len(order))[:, None]
    factor = np.linalg.cholesky(
        input_covariance[block[:, :, None], order[:, :, None], order[:, None, :]]
    )
    # feedback[g, j, k] is the share of column k's error that goes to column j, for k > j.
    feedback = np.ascontiguousarray((factor / np.einsum("gii->gi", factor)[:, None]).swapaxes(1, 2))
    exact = split_blocks(weights).swapaxes(1, 2)[block, order].astype(np.float32)
    errors = np.zeros_like(exact)
    for end in range(exact.shape[1], 0, -_PANEL):
        start = max(end - _PANEL, 0)
        targets = exact[:, start:end] + feedback[:, start:end, end:] @ errors[:, end:]
        for column in reversed(range(start, end)):
            carried = feedback[:, column, None, column + 1 : end] @ errors[:, column + 1 : end]
            level = np.rint(targets[:, column - start] + carried[:, 0])
            errors[:, column] = exact[:, column] - level.clip(-INT8_MAX, INT8_MAX)
    levels = np.empty_like(exact)
    levels[block, order] = np.rint(exact - errors)
    return join_blocks(levels.swapaxes(1, 2), weights.shape).astype(np.int8)
