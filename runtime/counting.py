"""The two loops that calibration runs over every value of every blob."""

import numpy as np

from .kernels.calling import call
from .kernels.measuring import CountMagnitudes, Peak
from .layer import Array

_WIDTH = 16


def _flat(values: Array) -> Array:
    return np.asarray(values, np.float32).ravel(order="K")


def peak(values: Array) -> float:
    """The largest |x| of a float32 array of any layout: 0 if it is empty, NaN if it holds one."""
    flat, result = _flat(values), np.zeros(1, np.float32)
    if flat.size:
        call(Peak(_WIDTH if flat.size >= _WIDTH else 1), flat, result, flat.size)
    return float(result[0])


def count_magnitudes(values: Array, bins_per_unit: float, counts: Array) -> None:
    """Add one to the int64 `counts[int(|x| * bins_per_unit)]` for each x that is not zero.

    Every index must be in range, and `counts` is contiguous with at least 16 bins.
    """
    flat = _flat(values)
    whole = flat.size - flat.size % _WIDTH
    for width, part in ((_WIDTH, flat[:whole]), (1, flat[whole:])):
        if part.size:
            call(CountMagnitudes(width), part, counts, part.size, float(bins_per_unit))
