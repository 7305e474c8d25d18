"""Objects as rows of (x1, y1, x2, y2, score, class, extras...): overlaps, NMS and matching.

The extras are a mask's coefficients, (x, y, visibility) for each keypoint, or the angle by which
the box turns about its centre.
"""

from collections.abc import Callable

import numpy as np

from ....runtime.layer import Array

SCORE, CLASS, EXTRAS = 4, 5, 6
# COCO scores this many for each image.
MOST_BOXES = 100
# Only the best of a picture's candidates go into the NMS.
MOST_CANDIDATES = 3072

# How alike each object of one list is to each of another, from 0 to 1, whatever their classes.
Overlap = Callable[[Array, Array], Array]

_SUPPRESSING_OVERLAP = 0.6
_MATCHING_OVERLAP = 0.5
_BLOCK = 128
_LATER = np.triu(np.ones((_BLOCK, _BLOCK), bool), 1)
_TINY = 1e-9


def corners(centres: Array, sizes: Array) -> Array:
    return np.hstack([centres - sizes / 2, centres + sizes / 2])


def centres(boxes: Array) -> Array:
    return (boxes[:, :2] + boxes[:, 2:4]) / 2


def sizes(boxes: Array) -> Array:
    return boxes[:, 2:4] - boxes[:, :2]


def areas(boxes: Array) -> Array:
    return (boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1])


def keypoints(boxes: Array) -> Array:
    return boxes[:, EXTRAS:].reshape(len(boxes), (boxes.shape[1] - EXTRAS) // 3, 3)


def outlines(boxes: Array, rotated: bool) -> Array:
    """The four corners of each box, clockwise."""
    offsets = sizes(boxes)[:, None] * ((-0.5, -0.5), (0.5, -0.5), (0.5, 0.5), (-0.5, 0.5))
    if rotated:
        cos, sin = np.cos(boxes[:, EXTRAS]), np.sin(boxes[:, EXTRAS])
        offsets = offsets @ np.moveaxis(np.array([[cos, sin], [-sin, cos]]), 2, 0)
    return centres(boxes)[:, None] + offsets


def intersections(first: Array, second: Array) -> Array:
    a, b = (np.ascontiguousarray(boxes[:, :4].T) for boxes in (first, second))
    sides = np.minimum(a[2:, :, None], b[2:, None])
    sides -= np.maximum(a[:2, :, None], b[:2, None])
    np.maximum(sides, 0, out=sides)
    return sides[0] * sides[1]


def box_iou(first: Array, second: Array) -> Array:
    common = intersections(first, second)
    return common / (areas(first)[:, None] + (areas(second) + _TINY) - common)


def rotated_iou(first: Array, second: Array) -> Array:
    """ProbIoU (Llerena et al., 2021), by which Ultralytics suppresses and scores rotated boxes.

    Each box stands for a Gaussian of its own covariance, and two overlap by 1 minus their
    Hellinger distance.
    """
    mine, theirs = _covariances(first)[:, :, None], _covariances(second)[:, None]
    xx, yy, xy = (mine + theirs) / 2
    dx, dy = np.moveaxis(centres(first)[:, None] - centres(second), 2, 0)
    determinant = np.maximum(xx * yy - xy**2, _TINY)
    apart = (yy * dx**2 + xx * dy**2 - 2 * xy * dx * dy) / (8 * determinant)
    # The root of a box's own determinant is its area over 12.
    unlike = np.abs(np.outer(areas(first), areas(second))) / (144 * determinant)
    return 1 - np.sqrt((1 - np.sqrt(unlike) * np.exp(-apart.clip(0))).clip(0))


def _covariances(boxes: Array) -> Array:
    along, across = np.square(sizes(boxes).T, dtype=float) / 12
    cos, sin = np.cos(boxes[:, EXTRAS], dtype=float), np.sin(boxes[:, EXTRAS], dtype=float)
    xx, yy = along * cos**2 + across * sin**2, along * sin**2 + across * cos**2
    return np.array([xx, yy, (along - across) * cos * sin])


def same_class(first: Array, second: Array) -> Array:
    return first[:, CLASS, None] == second[:, CLASS]


def best_first(boxes: Array) -> Array:
    return boxes[np.argsort(-boxes[:, SCORE], kind="stable")]


def suppress(boxes: Array, overlap: Overlap = box_iou) -> Array:
    """The best boxes that no better one of their class overlaps, best first.

    It goes block by block, since the first candidates nearly always fill the result.
    """

    def hiding(better: Array, worse: Array) -> Array:
        return (overlap(better, worse) > _SUPPRESSING_OVERLAP) & same_class(better, worse)

    waiting, kept = best_first(boxes)[:MOST_CANDIDATES], boxes[:0]
    while len(waiting) and len(kept) < MOST_BOXES:
        block, waiting = waiting[:_BLOCK], waiting[_BLOCK:]
        if len(kept):
            block = block[~hiding(kept, block).any(axis=0)]
        hides = hiding(block, block) & _LATER[: len(block), : len(block)]
        kept = np.concatenate([kept, block[_survivors(hides)]])
    return kept[:MOST_BOXES]


def _survivors(hides: Array) -> Array:
    """Only a box that survives hides others. A few rounds over all boxes at once settle that."""
    alive = np.ones(len(hides), bool)
    while not np.array_equal(alive, revised := np.logical_not(hides[alive].any(axis=0))):
        alive = revised
    return alive


def match(expected: Array, actual: Array, overlap: Overlap = box_iou) -> tuple[Array, Array]:
    """The indices of the boxes that both lists have, pair by pair. `expected` is best first."""
    pairs = []
    table = overlap(expected, actual) * same_class(expected, actual)
    for index in np.flatnonzero((table >= _MATCHING_OVERLAP).any(axis=1)):
        if table[index, best := table[index].argmax()] >= _MATCHING_OVERLAP:
            pairs.append((index, best))
            table[:, best] = 0
    mine, theirs = np.array(pairs, int).reshape(-1, 2).T
    return mine, theirs
