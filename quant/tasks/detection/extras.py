"""Detectors that say more of each object: its keypoints, its mask, or how its box is turned."""

from collections.abc import Mapping, Sequence

import numpy as np
from PIL.Image import Image

from ....runtime.errors import DataError
from ....runtime.layer import Array
from ....runtime.preprocess.settings import Placement
from ..metrics import Counts, Metric, Verdict, change_verdict, graded
from ..pictures import with_instances, with_keypoints
from ..task import SampleScore, TaskContext
from .annotations import Annotation, Truth
from .boxes import EXTRAS, areas, corners, keypoints, outlines, rotated_iou, sizes
from .masks import instance_masks, labelled_masks, mask_likeness, paired_iou
from .objects import Detection, Objects, box_likeness, spell_point
from .precision import match_labels

_VISIBLE = 0.5
# How far COCO's labellers disagree on each of a person's keypoints, in the person's size.
_COCO_SIGMAS = (
    np.array([26, 25, 25, 35, 35, 79, 79, 72, 72, 62, 62, 107, 107, 87, 87, 89, 89]) / 1e3
)
# The share of its box that a person fills, as Ultralytics takes it.
_FILLED = 0.53


def keypoint_similarity(boxes: Array, expected: Array, actual: Array) -> Array:
    """COCO's OKS, over the visible ones of `expected`. The last two axes are point and value."""
    count = expected.shape[-2]
    sigmas = _COCO_SIGMAS if count == len(_COCO_SIGMAS) else np.full(count, 1 / count)
    squares = np.square(actual[..., :2] - expected[..., :2]).sum(axis=-1)
    spreads = 8 * np.square(sigmas) * (_FILLED * areas(boxes).clip(1e-9))[:, None]
    visible = expected[..., 2] >= _VISIBLE
    return (np.exp(-squares / spreads) * visible).sum(axis=-1) / visible.sum(axis=-1).clip(1)


def _mean_percent(values: Sequence[float]) -> float | None:
    return 100 * float(np.mean(values)) if values else None


def _joined(by_boxes: Verdict, more: Verdict) -> Verdict:
    grade = more.grade if more.is_worse_than(by_boxes) else by_boxes.grade
    return Verdict(grade, f"{by_boxes.reason.removesuffix('.')}, and {more.reason}")


def _by_labels(metrics: Mapping[str, Metric], key: str, title: str, verdict: Verdict) -> Verdict:
    """By the task's own mAP, or else by that of the boxes, if that is all that the labels have."""
    if f"{key}_change" in metrics:
        return change_verdict(metrics, key, title, verdict)
    return change_verdict(metrics, "map", "mAP", verdict)


class Pose(Detection):
    name = "pose"

    def __init__(self, context: TaskContext) -> None:
        super().__init__(context)
        counts = {len(x.keypoints) / 3 for truth in self.truth or () for x in truth.objects} - {0}
        if other := counts - {self.decoder.keypoints}:
            raise DataError(
                f"{context.labels}: its objects have {other.pop():g} keypoints, and the model's "
                f"{self.decoder.keypoints}. To score only the boxes, give --task detection."
            )
        self.has_labels = bool(counts)

    def compare_kept(self, before: Objects, after: Objects) -> SampleScore:
        expected, actual = keypoints(before.boxes), keypoints(after.boxes)
        visible = expected[..., 2] >= _VISIBLE
        distances = np.linalg.norm(actual[..., :2] - expected[..., :2], axis=2)
        shifts = (distances / sizes(before.boxes).max(axis=1, keepdims=True).clip(1))[visible]
        similarity = keypoint_similarity(before.boxes, expected, actual)[visible.any(axis=1)]
        counts = {"shifts": shifts.tolist(), "oks": similarity.tolist()}
        note = f"; keypoints move by {shifts.mean():.1%} of the box" if len(shifts) else ""
        return SampleScore(counts, float(np.sum(1 - similarity)), note)

    def against_labels(self, truth: Truth, place: Placement, both: Sequence[Objects]) -> Counts:
        counts = super().against_labels(truth, place, both)
        if not self.has_labels:
            return counts
        labels, unlabelled = truth.boxes(place), [0] * 3 * self.decoder.keypoints
        rows = [item.keypoints or unlabelled for item in truth.objects]
        points = np.array(rows, float).reshape(len(rows), self.decoder.keypoints, 3)
        points[..., :2] = truth.to_network(points[..., :2], place).reshape(points[..., :2].shape)
        # As in a crowd, nothing counts that is found in an object without keypoints.
        ignored = truth.crowds | ~(points[..., 2] >= _VISIBLE).any(axis=1)
        matches = []
        for found in both:
            likeness = keypoint_similarity(labels, points, keypoints(found.boxes)[:, None]).T
            likeness[ignored] = box_likeness(labels, ignored, found.boxes)[ignored]
            matches.append(match_labels(labels, ignored, found.boxes, likeness))
        return counts | {"keypoint_map": [matches]}

    def metrics(self, counts: Counts) -> list[Metric]:
        shift, similarity = _mean_percent(counts["shifts"]), _mean_percent(counts["oks"])
        return [
            *self.precisions("keypoint_map", "keypoint mAP", counts),
            Metric("keypoint_shift", "keypoints' move, of the box's size", shift, "% off"),
            Metric("keypoint_oks", "keypoint similarity (OKS) to float", similarity, "%"),
            *super().metrics(counts),
        ]

    def finish_verdict(self, metrics: Mapping[str, Metric], by_boxes: Verdict) -> Verdict:
        if (shift := metrics["keypoint_shift"]).value is not None:
            sentence = "their keypoints move by {} of the box's size."
            by_boxes = _joined(by_boxes, graded(shift, 2, 5, sentence))
        return _by_labels(metrics, "keypoint_map", "Keypoint mAP", by_boxes)

    def locate(self, found: Objects, place: Placement) -> list[str]:
        def spell(point: Array) -> str:
            return spell_point(place.to_source(point[:2])) if point[2] >= _VISIBLE else "-"

        points = (" ".join(map(spell, item)) for item in keypoints(found.boxes))
        return list(map("{}; keypoints {}".format, super().locate(found, place), points))

    def paint(self, picture: Image, found: Objects) -> Image:
        points = keypoints(found.boxes)
        return with_keypoints(picture, points[..., :2] / found.size, points[..., 2] >= _VISIBLE)


class Instances(Detection):
    name = "instances"

    def __init__(self, context: TaskContext) -> None:
        super().__init__(context)
        self.has_labels = any(x.outline for truth in self.truth or () for x in truth.objects)

    def _masks(self, found: Objects, enlarge: bool = True) -> Array:
        prototypes = found.outputs[self.decoder.prototypes]
        return instance_masks(found.boxes, prototypes, found.size, enlarge)

    def compare_kept(self, before: Objects, after: Objects) -> SampleScore:
        overlaps = paired_iou(self._masks(before), self._masks(after))
        note = f"; masks overlap by {np.mean(overlaps):.1%}" if overlaps else ""
        return SampleScore({"mask_ious": overlaps}, len(overlaps) - sum(overlaps), note)

    def against_labels(self, truth: Truth, place: Placement, both: Sequence[Objects]) -> Counts:
        counts = super().against_labels(truth, place, both)
        if not self.has_labels:
            return counts
        labels, crowds = truth.boxes(place), truth.crowds
        masks = labelled_masks(truth, place, both[0].outputs[self.decoder.prototypes].shape[1:])
        matches = []
        for found in both:
            likeness = mask_likeness(masks, crowds, self._masks(found, enlarge=False))
            matches.append(match_labels(labels, crowds, found.boxes, likeness))
        return counts | {"mask_map": [matches]}

    def metrics(self, counts: Counts) -> list[Metric]:
        overlap = _mean_percent(counts["mask_ious"])
        return [
            *self.precisions("mask_map", "mask mAP", counts),
            Metric("mask_iou", "overlap (IoU) with float's masks", overlap, "%"),
            *super().metrics(counts),
        ]

    def finish_verdict(self, metrics: Mapping[str, Metric], by_boxes: Verdict) -> Verdict:
        if (overlap := metrics["mask_iou"]).value is not None:
            by_boxes = _joined(by_boxes, graded(overlap, 90, 75, "their masks overlap by {}."))
        return _by_labels(metrics, "mask_map", "Mask mAP", by_boxes)

    def locate(self, found: Objects, place: Placement) -> list[str]:
        scale = np.prod(np.divide(place.source, place.resized))
        pixels = self._masks(found).sum(axis=(1, 2)) * scale
        return list(
            map("{}; a mask of {:,.0f} pixels".format, super().locate(found, place), pixels)
        )

    def paint(self, picture: Image, found: Objects) -> Image:
        return with_instances(picture, self._masks(found))


class RotatedBoxes(Detection):
    name = "obb"

    def overlap(self, first: Array, second: Array) -> Array:
        return rotated_iou(first, second)

    def compare_kept(self, before: Objects, after: Objects) -> SampleScore:
        overlaps = rotated_iou(before.boxes, after.boxes).diagonal()
        return SampleScore({"rotated_ious": overlaps.tolist()}, float(np.sum(1 - overlaps)))

    def against_labels(self, truth: Truth, place: Placement, both: Sequence[Objects]) -> Counts:
        rows = [_rotated_box(item, truth, place) for item in truth.objects]
        labels = np.reshape(rows, (-1, EXTRAS + 1))
        pairs = ((found.boxes, rotated_iou(labels, found.boxes)) for found in both)
        return {"map": [[match_labels(labels, truth.crowds, *pair) for pair in pairs]]}

    def metrics(self, counts: Counts) -> list[Metric]:
        overlap = _mean_percent(counts["rotated_ious"])
        title = "overlap (ProbIoU) with float's boxes"
        return [*super().metrics(counts), Metric("rotated_iou", title, overlap, "%")]

    def finish_verdict(self, metrics: Mapping[str, Metric], by_boxes: Verdict) -> Verdict:
        if (overlap := metrics["rotated_iou"]).value is not None:
            by_boxes = _joined(by_boxes, graded(overlap, 90, 75, "they overlap by {}."))
        return super().finish_verdict(metrics, by_boxes)

    def locate(self, found: Objects, place: Placement) -> list[str]:
        shapes = place.to_source(outlines(found.boxes, rotated=True))
        return [f"corners {' '.join(map(spell_point, shape))}" for shape in shapes]


def _rotated_box(item: Annotation, truth: Truth, place: Placement) -> Array:
    """From an outline of four corners. Any other label is its upright box."""
    polygons = [] if isinstance(item.outline, dict) else item.outline
    outline = next((x for x in polygons if len(x) == 8), item.box_outline)
    points = truth.to_network(outline, place)
    along, across = points[1] - points[0], points[2] - points[1]
    box = corners(points.mean(axis=0), np.linalg.norm([along, across], axis=1))
    return np.array([*box, 1, item.label, np.arctan2(along[1], along[0])])
