"""Boxes as rows of (x1, y1, x2, y2, score, class): overlaps, suppression and matching."""

import numpy as np

from ...runtime.layer import Array

SCORE, CLASS = 4, 5
NO_BOXES = np.zeros((0, 6), np.float32)
# COCO scores this many for each image.
MOST_BOXES = 100

_SUPPRESSING_OVERLAP = 0.6
_MATCHING_OVERLAP = 0.5
_BLOCK = 128
_MOST_CANDIDATES = 24 * _BLOCK
_LATER = np.triu(np.ones((_BLOCK, _BLOCK), bool), 1)


def corners(centres: Array, sizes: Array) -> Array:
    return np.hstack([centres - sizes / 2, centres + sizes / 2])


def overlaps(first: Array, second: Array) -> Array:
    """The IoU of each box with each, and 0 between two classes."""
    a, b = np.ascontiguousarray(first.T)[:, :, None], np.ascontiguousarray(second.T)[:, None]
    sides = np.minimum(a[2:4], b[2:4])
    sides -= np.maximum(a[:2], b[:2])
    np.maximum(sides, 0, out=sides)
    common = sides[0] * sides[1] * (a[CLASS] == b[CLASS])
    areas = [(x[2] - x[0]) * (x[3] - x[1]) for x in (a, b)]
    return common / np.maximum(areas[0] + areas[1] - common, 1e-12)


def best_first(boxes: Array) -> Array:
    return boxes[np.argsort(-boxes[:, SCORE], kind="stable")]


def suppress(boxes: Array) -> Array:
    """The best boxes that no better one of their class overlaps, best first.

    It goes block by block, since the first candidates nearly always fill the result.
    """
    boxes, kept = best_first(boxes)[:_MOST_CANDIDATES], NO_BOXES
    for start in range(0, len(boxes), _BLOCK):
        block = boxes[start : start + _BLOCK]
        if len(kept):
            block = block[(overlaps(kept, block) <= _SUPPRESSING_OVERLAP).all(axis=0)]
        hides = (overlaps(block, block) > _SUPPRESSING_OVERLAP) & _LATER[: len(block), : len(block)]
        hidden = np.zeros(len(block), bool)
        for index in np.flatnonzero(hides.any(axis=1)).tolist():
            if not hidden[index]:
                hidden |= hides[index]
        kept = np.concatenate([kept, block[~hidden]])
        if len(kept) >= MOST_BOXES:
            break
    return kept[:MOST_BOXES]


def match(expected: Array, actual: Array) -> tuple[Array, Array]:
    """For each box of both lists, whether the other list has it too. `expected` is best first."""
    found, taken = np.zeros(len(expected), bool), np.zeros(len(actual), bool)
    if len(actual):
        for index, row in enumerate(overlaps(expected, actual)):
            best = np.where(taken, 0, row).argmax()
            if row[best] >= _MATCHING_OVERLAP and not taken[best]:
                found[index] = taken[best] = True
    return found, taken
