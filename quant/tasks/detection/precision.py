"""Mean average precision by COCO's rules, for any measure of how alike two objects are.

COCO's own evaluators know no rotated boxes, and need all pictures' objects at once. Here each
picture is matched as it comes, and leaves one short row for each object found.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ....runtime.layer import Array
from .boxes import CLASS, MOST_BOXES, SCORE, same_class

THRESHOLDS = np.linspace(0.5, 0.95, 10)
_RECALLS = np.linspace(0, 1, 101)
HIT, MISS, IGNORED = 1, 0, -1


class Matches(NamedTuple):
    """One picture's objects, held against its labels."""

    # Of the labels that count.
    label_classes: Array
    classes: Array
    scores: Array
    # HIT, MISS or IGNORED, for each object found and each of the thresholds.
    outcomes: Array


def match_labels(labels: Array, is_crowd: Array, found: Array, likeness: Array) -> Matches:
    """Each object, best first, takes the free label that it is most like.

    `likeness` has a row for each label. An object that only fits a crowd does not count.
    """
    found = found[:MOST_BOXES]
    likeness = (likeness[:, :MOST_BOXES] * same_class(labels, found)).T
    in_crowd = likeness[:, is_crowd].max(axis=1, initial=0)[:, None] >= THRESHOLDS
    outcomes = np.where(in_crowd, IGNORED, MISS).astype(np.int8)
    likeness = likeness[:, ~is_crowd]
    is_free = np.ones((len(THRESHOLDS), likeness.shape[1]), bool)
    for index in np.flatnonzero((likeness >= THRESHOLDS[0]).any(axis=1)).tolist():
        offers = likeness[index] * is_free
        hits = offers.max(axis=1) >= THRESHOLDS
        is_free[hits, offers[hits].argmax(axis=1)] = False
        outcomes[index, hits] = HIT
    return Matches(
        labels[~is_crowd, CLASS], found[:, CLASS].copy(), found[:, SCORE].copy(), outcomes
    )


def average_precision(pictures: Sequence[Matches]) -> tuple[float, float] | tuple[None, None]:
    """In percent: the mean over the thresholds from 0.5 to 0.95, and at 0.5."""
    label_classes, classes, scores, outcomes = map(np.concatenate, zip(*pictures, strict=True))
    if not len(label_classes):
        return None, None
    by_class = [
        _class_precision(scores[classes == label], outcomes[classes == label], count)
        for label, count in zip(*np.unique(label_classes, return_counts=True), strict=True)
    ]
    by_threshold = 100 * np.mean(by_class, axis=0)
    return float(by_threshold.mean()), float(by_threshold[0])


def _class_precision(scores: Array, outcomes: Array, labels: int) -> list[float]:
    order = np.argsort(-scores)
    # Equal scores are passed all at once, or the order of the pictures would decide between them.
    ends = np.diff(scores[order], append=-1) != 0
    hits, misses = (np.cumsum(outcomes[order] == kind, axis=0)[ends] for kind in (HIT, MISS))
    precision = np.vstack([hits / np.maximum(hits + misses, 1), np.zeros(len(THRESHOLDS))])
    best_from_here = np.maximum.accumulate(precision[::-1])[::-1]
    return [
        best[np.searchsorted(found / labels, _RECALLS)].mean()
        for best, found in zip(best_from_here.T, hits.T, strict=True)
    ]
