"""The two loops that calibration runs over every value of every blob."""

import numpy as np

from .layer import Array


def peak(values: Array) -> float:
    """The largest |x| of a float32 array of any layout: 0 if it is empty, NaN if it holds one."""
    return float(np.maximum(values.max(initial=0), -values.min(initial=0)))


def count_magnitudes(values: Array, bins_per_unit: float, counts: Array) -> None:
    """Add one to the int64 `counts[int(|x| * bins_per_unit)]` for each x that is not zero.

    `bins_per_unit` is a power of two, so the product is exact; every index must be in range.
    """
    flat = values.ravel(order="K")
    found = np.bincount((np.abs(flat) * np.float32(bins_per_unit)).astype(np.intp), minlength=1)
    found[0] -= np.count_nonzero(flat == 0)
    counts[: len(found)] += found
