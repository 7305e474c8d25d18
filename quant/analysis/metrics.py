"""Energies, and the figures that are made from them."""

import math

import numpy as np

from ...runtime.layer import Array

# Ratios of signal to noise stop here, so that an exact result and a ruined one have a number too.
MAX_DB = 150.0


def energy(values: Array) -> float:
    flat = values.ravel(order="K")
    with np.errstate(all="ignore"):
        total = float(np.vdot(flat, flat))
        # float32 is several times quicker, and holds all but extreme sums.
        return total if 1e-30 < total < 1e30 else float(np.square(flat, dtype=np.float64).sum())


def decibels(signal: float, noise: float) -> float:
    """The ratio of two energies, within ±MAX_DB. NaN counts as ruined."""
    if noise <= 0:
        return MAX_DB
    if not 0 < signal / noise < math.inf:
        return -MAX_DB
    return min(max(10 * math.log10(signal / noise), -MAX_DB), MAX_DB)


def cosine(first: float, second: float, difference: float) -> float:
    """The cosine between two vectors, from their energies and that of their difference."""
    if not first or not second:
        return float(first == second)
    return min(max((first + second - difference) / (2 * math.sqrt(first * second)), -1), 1)
