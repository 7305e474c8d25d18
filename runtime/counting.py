"""The loops that calibration runs over every value of every blob."""

import operator
from collections.abc import Sequence

import numpy as np

from .kernels.calling import address_of, call
from .kernels.measuring import Measure
from .layer import Array


def peaks(blobs: Sequence[Array]) -> Array:
    """The largest |x| of each blob, of any layout: 0 if it is empty, NaN if it holds one."""
    return Counters(np.zeros((len(blobs), 0), np.int64)).add(blobs, np.zeros(len(blobs)))


def peak(values: Array) -> float:
    return float(peaks([values])[0])


class Counters:
    """Adds to `counts`, which has a contiguous int64 row for each blob, of 0 or at least 16 bins.

    A row is up to date only after `flush`.
    """

    def __init__(self, counts: Array) -> None:
        self._counts, self._low = counts, np.zeros(counts.shape, np.uint8)
        self._blobs: Sequence[Array] = ()
        self._table = np.empty((len(counts), 5), np.int64)
        self._table[:, 2] = counts.shape[1]
        for column, array in ((3, counts), (4, self._low)):
            self._table[:, column] = address_of(array) + array.strides[0] * np.arange(len(array))

    def add(self, blobs: Sequence[Array], bins_per_unit: Array) -> Array:
        """Count each x but zero of blob n in bin `int(|x| * bins_per_unit[n])` of row n.

        It returns the blobs' peaks. A blob whose peak lies past its bins is not counted.
        """
        # `Net.peek` gives the same views for every sample of a size.
        if len(blobs) != len(self._blobs) or not all(map(operator.is_, blobs, self._blobs)):
            self._flat = [np.asarray(blob, np.float32).ravel(order="K") for blob in blobs]
            are_views = all(map(np.may_share_memory, blobs, self._flat))
            self._blobs = list(blobs) if are_views else ()
            self._table[:, :2] = np.reshape([(address_of(x), len(x)) for x in self._flat], (-1, 2))
        found = np.zeros(len(blobs), np.float32)
        if blobs:
            call(Measure(), self._table, np.array(bins_per_unit, np.float32), found, len(blobs))
        return found

    def flush(self, rows: int | slice = slice(None)) -> None:
        self._counts[rows] += self._low[rows]
        self._low[rows] = 0
