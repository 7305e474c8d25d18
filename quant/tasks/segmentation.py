"""Segmentation: how well the masks overlap."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from ...runtime.errors import DataError
from ...runtime.layer import Array
from ...runtime.preprocess.settings import Placement
from ..analysis.scoring import find_parts
from ..data.labels import label_images
from ..parallel.mapping import Sample
from .metrics import (
    Counts,
    Metric,
    Verdict,
    change_verdict,
    graded,
    paired_values,
)
from .pictures import difference_picture, with_mask
from .probes import Outputs, Size
from .task import Panel, SampleScore, Task, TaskContext, are_shares

# In masks of labels, the pixels that do not count.
_IGNORED = 255
_COARSEST_STRIDE = 4


def is_map(array: Array) -> bool:
    return array.ndim in (2, 3) and min(array.shape[-2:]) > 1


def covers_input(array: Array, size: Size) -> bool:
    """Whether this is a map with nearly the detail of the input."""
    least = np.array(size[::-1]) // _COARSEST_STRIDE
    return array.ndim == 3 and is_map(array) and bool((array.shape[1:] >= least).all())


def under_pixels(mask: Array, place: Placement, shape: tuple[int, ...], outside: int) -> Array:
    """What a picture's mask holds under each pixel of a grid over the network's input."""
    indices = []
    for axis, count in enumerate(shape):
        centres = (np.arange(count) + 0.5) * place.network[1 - axis] / count
        shares = (centres - place.offset[1 - axis]) / place.resized[1 - axis]
        indices.append(np.floor(shares * mask.shape[axis]).astype(int))
    rows, columns = indices
    values = mask.take(rows, 0, mode="clip").take(columns, 1, mode="clip")
    values[(rows < 0) | (rows >= mask.shape[0])] = outside
    values[:, (columns < 0) | (columns >= mask.shape[1])] = outside
    return values


class Segmentation(Task):
    name = "segmentation"

    def __init__(self, context: TaskContext) -> None:
        super().__init__(context)
        self.output = context.first_output(is_map, "a map of scores")
        self.classes = len(_planes(context.outputs[self.output]))
        self.names = self.names or context.model_names
        # A single plane is the score of the foreground, as a probability or as a logit.
        self.cut = 0.5 if all(map(are_shares, context.values(self.output))) else 0
        kind = f"{self.classes} classes" if self.classes > 1 else f"a mask above {self.cut}"
        self.details = f"{kind} in {self.output}"
        self.truth = None
        if context.labels is not None:
            self.truth = label_images(context.labels_path, context.samples)
            self.is_black_and_white = self.classes <= 2 and _are_black_and_white(self.truth)

    @classmethod
    def suits(cls, context: TaskContext) -> bool:
        first, *others = context.outputs.values()
        if not covers_input(first, context.size) or any(x.shape != first.shape for x in others):
            return False
        return len(first) not in (1, 3) or _is_probability(context)

    def _mask(self, outputs: Outputs) -> Array:
        scores = _planes(outputs[self.output])
        return scores.argmax(axis=0) if self.classes > 1 else (scores[0] > self.cut).astype(int)

    def _areas(self, truth: Array, mask: Array) -> Array:
        """For each class, the pixels that both masks give it, and those that either does."""
        common, *each = (
            np.bincount(x.ravel(), minlength=max(self.classes, 2))
            for x in (truth[truth == mask], truth, mask)
        )
        return np.array([common, each[0] + each[1] - common])

    def _iou(self, areas: Array) -> float | None:
        # With one plane, only the foreground counts.
        common, either = areas[:, 1:] if self.classes == 1 else areas
        present = either > 0
        return 100 * float(np.mean(common[present] / either[present])) if present.any() else None

    def observe(self, sample: Sample, expected: Outputs, actual: Outputs) -> SampleScore:
        before, after = self._mask(expected), self._mask(actual)
        counts: Counts = {"areas": self._areas(before, after), "pixels": before.size}
        changed = 1 - float(counts["areas"][0].sum()) / before.size
        if self.truth:
            truth = self._read_mask(
                self.truth[sample.position], self.placement(sample), before.shape
            )
            counted = truth >= 0
            counts["float"] = self._areas(truth[counted], before[counted])
            counts["int8"] = self._areas(truth[counted], after[counted])
        return SampleScore(counts, changed, f"{changed:.2%} of the pixels change their class")

    def _read_mask(self, path: Path, place: Placement, shape: tuple[int, ...]) -> Array:
        """The label under each pixel of the output, and -1 where there is none."""
        pixels = _read_pixels(path)
        if self.is_black_and_white:
            pixels = (pixels > _IGNORED // 2).astype(int)
        elif self.classes <= _IGNORED:
            pixels[pixels == _IGNORED] = -1
        if pixels.max() >= max(self.classes, 2):
            raise DataError(f"{path}: it holds the class {pixels.max()}, which the model lacks")
        return under_pixels(pixels, place, shape, outside=-1)

    def metrics(self, counts: Counts) -> list[Metric]:
        same = 100 * float(counts["areas"][0].sum()) / counts["pixels"]
        figures = [
            Metric("mask_iou", "overlap (IoU) with float's masks", self._iou(counts["areas"]), "%"),
            Metric("pixel_agreement", "pixels with float's class", same, "%"),
        ]
        if self.truth:
            before, after = self._iou(counts["float"]), self._iou(counts["int8"])
            return [*paired_values("miou", "mean IoU", before, after), *figures]
        return figures

    def verdict(self, metrics: Mapping[str, Metric]) -> Verdict:
        if metrics["mask_iou"].value is None:
            return super().verdict(metrics)
        verdict = graded(metrics["mask_iou"], 90, 75, "The two models' masks overlap by {}.")
        return change_verdict(metrics, "miou", "Mean IoU", verdict)

    def describe(self, sample: Sample, outputs: Outputs, count: int | None) -> list[str]:
        mask = self._mask(outputs)
        shares = np.bincount(mask.ravel()) / mask.size
        return [
            f"{shares[index]:6.1%} of the pixels: {self.class_name(index)}"
            for index in np.argsort(-shares, kind="stable")[: count or 5]
            if shares[index]
        ]

    def draw(self, sample: Sample, expected: Outputs, actual: Outputs) -> list[Panel]:
        before, after = self._mask(expected), self._mask(actual)
        return [
            Panel("float", with_mask(self.picture(sample), before)),
            Panel("int8", with_mask(self.picture(sample), after)),
            Panel("pixels that differ", difference_picture(before != after)),
        ]


def _read_pixels(path: Path) -> Array:
    try:
        with Image.open(path) as image:
            pixels = np.asarray(image).astype(int)
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise DataError(f"{path}: cannot read this mask: {error}") from None
    if pixels.ndim == 3:
        if pixels.shape[2] > 2 and np.ptp(pixels[..., :3], axis=2).any():
            raise DataError(f"{path}: a mask must hold class numbers, not colours")
        pixels = pixels[..., 0]
    return pixels


def _are_black_and_white(paths: Sequence[Path]) -> bool:
    """Whether white is the foreground in a set of masks. Beside a class 1, it means "ignore"."""
    levels = {level for path in paths for level in np.unique(_read_pixels(path)).tolist()}
    has_light_greys = any(_IGNORED // 2 < level != _IGNORED for level in levels)
    return has_light_greys or levels <= {0, _IGNORED}


def _planes(scores: Array) -> Array:
    return scores.reshape(-1, *scores.shape[-2:])


def _is_probability(context: TaskContext) -> bool:
    """Whether the map comes out of a sigmoid or a softmax, and is not three planes of colour."""
    name, scores = next(iter(context.outputs.items()))
    parts = find_parts(context.graph, [name], dict.fromkeys(context.graph.blob_names))
    is_one = len(scores) == 1 or np.allclose(scores.sum(axis=0), 1, atol=1e-3)
    return is_one and all(part.is_probability for part in parts)
