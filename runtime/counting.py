"""The loops that calibration runs over every value of every blob."""

from collections.abc import Sequence

import numpy as np

from .kernels.calling import address_of, call
from .kernels.measuring import Measure
from .layer import Array


def peaks(blobs: Sequence[Array]) -> Array:
    """The largest |x| of each blob, of any layout: 0 if it is empty, NaN if it holds one."""
    return count_magnitudes(blobs, np.zeros(len(blobs)), np.zeros((len(blobs), 0), np.int64))


def peak(values: Array) -> float:
    return float(peaks([values])[0])


def count_magnitudes(blobs: Sequence[Array], bins_per_unit: Array, counts: Array) -> Array:
    """For each blob n, add one to `counts[n, int(|x| * bins_per_unit[n])]` for each x but zero.

    It returns the blobs' peaks. A blob whose peak lies past its bins is not counted. `counts` is
    int64, and its rows are contiguous and have either no bins or at least 16.
    """
    flat = [np.asarray(blob, np.float32).ravel(order="K") for blob in blobs]
    table = np.empty((len(flat), 4), np.int64)
    table[:, 0], table[:, 1] = list(map(address_of, flat)), list(map(len, flat))
    table[:, 2] = address_of(counts) + counts.strides[0] * np.arange(len(flat))
    table[:, 3] = counts.shape[1]
    found = np.zeros(len(flat), np.float32)
    if flat:
        call(Measure(), table, np.array(bins_per_unit, np.float32), found, len(flat))
    return found
