"""Choosing a few samples that stand for many."""

from collections.abc import Sequence

import numpy as np

from ...runtime.images import UnreadableError
from ...runtime.layer import Array
from ...runtime.threads import ordered_map
from .sources import Row, first_picture

# `quantize` takes no more: further samples cost time, and change the scales little.
MOST_SAMPLES = 500
# Enough to tell scenes, colours and exposures apart.
_THUMBNAIL_SIDE = 8


def spread(total: int, count: int) -> list[int]:
    """At most `count` positions, evenly spread over `total`."""
    count = min(count, total)
    return [(2 * index + 1) * total // (2 * count) for index in range(count)]


def varied_subset(rows: Sequence[Row], count: int, threads: int | None = None) -> list[int]:
    """The positions of `count` rows. Arrays are spread evenly, and pictures are looked at.

    Half of the pictures are spread evenly, so that what is common stays common. Each of the others
    is the least like any chosen so far, so that rare scenes get in and near-copies stay out.
    """
    if not any(map(first_picture, rows)):
        return spread(len(rows), count)
    candidates = spread(len(rows), 3 * count)
    looks = np.stack(list(ordered_map(_look, [rows[n] for n in candidates], threads)))
    chosen = spread(len(candidates), (count + 1) // 2)
    nearest = np.full(len(candidates), np.iinfo(np.int64).max)
    for turn in range(count):
        if turn == len(chosen):
            chosen.append(int(nearest.argmax()))
        nearest = np.minimum(nearest, np.square(looks - looks[chosen[turn]]).sum(axis=1))
        nearest[chosen] = -1
    return sorted(candidates[index] for index in chosen)


def _look(row: Row) -> Array:
    try:
        if picture := first_picture(row):
            return picture.thumbnail(_THUMBNAIL_SIDE).ravel().astype(np.int32)
    except UnreadableError:
        # If it is chosen, loading it will report it.
        pass
    return np.zeros(3 * _THUMBNAIL_SIDE**2, np.int32)
