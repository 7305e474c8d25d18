"""The loops that calibration runs over every value of every blob."""

from collections.abc import Sequence

import numpy as np

from ..layer import Array
from . import measuring
from .calling import address_of, call


def peaks(blobs: Sequence[Array]) -> Array:
    """The largest |x| of each blob, of any layout: 0 if it is empty, NaN if it holds one."""
    counters = Counters(np.zeros((len(blobs), 0), np.int64))
    counters.take(blobs)
    return counters.count(np.zeros(len(blobs)))


def peak(values: Array) -> float:
    return float(peaks([values])[0])


class Counters:
    """Adds to `counts`, which has a contiguous int64 row for each blob, of 0 or at least 16 bins.

    A row is up to date only after `flush`.
    """

    def __init__(self, counts: Array) -> None:
        self._counts, self._low = counts, np.zeros(counts.shape, np.uint8)
        self._viewed: list[Array | None] = [None] * len(counts)
        self._flat: dict[int, Array] = {}
        self._table = np.zeros((len(counts), measuring.ROW_WORDS), np.int64)
        self._table[:, measuring.BIN_COUNT] = counts.shape[1]
        for word, array in ((measuring.COUNTS, counts), (measuring.LOW_BYTES, self._low)):
            self._table[:, word] = address_of(array) + array.strides[0] * np.arange(len(array))

    def take(self, blobs: Sequence[Array]) -> None:
        """Start on new values, a blob for each row."""
        self._table[:, measuring.COUNTED] = 0
        for row, blob in enumerate(blobs):
            # `Net.peek` gives the same views for every sample of a size.
            if blob is not self._viewed[row]:
                flat = self._flat[row] = np.asarray(blob, np.float32).ravel(order="K")
                self._viewed[row] = blob if np.may_share_memory(blob, flat) else None
                self._table[row, [measuring.VALUES, measuring.SIZE]] = address_of(flat), len(flat)

    def count(self, bins_per_unit: Array) -> Array:
        """Count each x but zero of blob n in bin `int(|x| * bins_per_unit[n])` of row n.

        A blob stops before a value that lies past its bins, and the next call goes on from there.
        It returns the peaks of all the values that were still to count.
        """
        found = np.zeros(len(self._table), np.float32)
        if found.size:
            scales = np.array(bins_per_unit, np.float32)
            call(measuring.Measure(), self._table, scales, found, len(found))
        return found

    @property
    def unfinished(self) -> Array:
        return self._table[:, measuring.COUNTED] < self._table[:, measuring.SIZE]

    def flush(self, rows: int | slice = slice(None)) -> None:
        self._counts[rows] += self._low[rows]
        self._low[rows] = 0
