"""Segmentation: how well the masks overlap."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from PIL import Image

from ...runtime.errors import DataError
from ...runtime.images import IMAGE_SUFFIXES
from ...runtime.layer import Array
from ...runtime.preprocess.settings import Placement
from ..data.labels import files_by_sample, one_each, only_file
from .base import (
    Counts,
    Finding,
    Outputs,
    Panel,
    Setup,
    Size,
    Task,
    change_verdict,
    first_output,
    graded,
    paired_values,
)
from .frames import Frames
from .metrics import Metric, Verdict
from .pictures import difference_picture, with_mask

# In masks of labels, the pixels that do not count.
_IGNORED = 255
_COARSEST_STRIDE = 4


def is_map(array: Array) -> bool:
    return array.ndim in (2, 3) and min(array.shape[-2:]) > 1


def covers_input(array: Array, size: Size) -> bool:
    """Whether this is a map with nearly the detail of the input."""
    least = np.array(size[::-1]) // _COARSEST_STRIDE
    return array.ndim == 3 and is_map(array) and bool((array.shape[1:] >= least).all())


def label_images(setup: Setup) -> list[Path]:
    """For each sample, the image of its name in the folder of labels."""
    index = files_by_sample(setup.labels_path, IMAGE_SUFFIXES)
    return [only_file(files) for files in one_each(index, setup.samples, setup.labels_path)]


class Segmentation(Task):
    name = "segmentation"

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.output = first_output(setup, map(is_map, setup.outputs.values()), "a map of scores")
        scores = _planes(setup.outputs[self.output])
        self.classes = len(scores)
        # A single plane is the score of the foreground, as a probability or as a logit.
        self.cut = 0.5 if scores.min() >= 0 and scores.max() <= 1 else 0
        kind = f"{self.classes} classes" if self.classes > 1 else f"a mask above {self.cut}"
        self.details = f"{kind} in {self.output}"
        self.frames = Frames(setup.samples)
        self.truth = None if setup.labels is None else label_images(setup)

    @classmethod
    def suits(cls, setup: Setup) -> bool:
        first, *others = setup.outputs.values()
        if not covers_input(first, setup.size) or any(x.shape != first.shape for x in others):
            return False
        return len(first) not in (1, 3) or _is_probability(setup)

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
        common, either = areas[:, self.classes == 1 :]
        return (
            100 * float(np.mean(common[either > 0] / either[either > 0])) if either.any() else None
        )

    def observe(self, position: int, size: Size, expected: Outputs, actual: Outputs) -> Finding:
        before, after = self._mask(expected), self._mask(actual)
        counts: Counts = {"areas": self._areas(before, after), "pixels": before.size}
        changed = 1 - float(counts["areas"][0].sum()) / before.size
        if self.truth:
            place = self.frames.placement(position, size)
            truth = self._read_mask(self.truth[position], place, before.shape)
            counted = truth >= 0
            counts["float"] = self._areas(truth[counted], before[counted])
            counts["int8"] = self._areas(truth[counted], after[counted])
        return Finding(counts, changed, f"{changed:.2%} of the pixels change their class")

    def _read_mask(self, path: Path, place: Placement, shape: tuple[int, ...]) -> Array:
        """The label under each pixel of the output, and -1 where there is none."""
        try:
            with Image.open(path) as image:
                pixels = np.asarray(image).astype(int)
        except (OSError, ValueError, Image.DecompressionBombError) as error:
            raise DataError(f"{path}: cannot read this mask: {error}") from None
        if pixels.ndim == 3:
            if pixels.shape[2] > 2 and np.ptp(pixels[..., :3], axis=2).any():
                raise DataError(f"{path}: a mask must hold class numbers, not colours")
            pixels = pixels[..., 0]
        if self.classes <= 2 and not (pixels == 1).any():
            pixels = (pixels > _IGNORED // 2).astype(int)
        elif self.classes <= _IGNORED:
            pixels[pixels == _IGNORED] = -1
        if pixels.max() >= max(self.classes, 2):
            raise DataError(f"{path}: it holds the class {pixels.max()}, which the model lacks")
        centres = (np.indices(shape)[::-1].transpose(1, 2, 0) + 0.5) / shape[::-1]
        shares = place.to_source(centres * place.network) / place.source
        x, y = (shares.clip(0, 1 - 1e-9) * pixels.shape[::-1]).astype(int).transpose(2, 0, 1)
        return np.where(((shares >= 0) & (shares < 1)).all(axis=2), pixels[y, x], -1)

    def metrics(self, counts: Counts) -> list[Metric]:
        same = 100 * float(counts["areas"][0].sum()) / counts["pixels"]
        figures = [
            Metric("mask_iou", "IoU with float's masks", self._iou(counts["areas"]), "%"),
            Metric("pixel_agreement", "pixels with float's class", same, "%"),
        ]
        if self.truth:
            before, after = self._iou(counts["float"]), self._iou(counts["int8"])
            return [*paired_values("miou", "mean IoU", before, after), *figures]
        return figures

    def verdict(self, metrics: Mapping[str, Metric]) -> Verdict:
        if metrics["mask_iou"].value is None:
            return super().verdict(metrics)
        verdict = graded(metrics["mask_iou"], 90, 75, "The two models' masks have an IoU of {}.")
        return change_verdict(metrics, "miou", "Mean IoU", verdict)

    def describe(self, size: Size, outputs: Outputs, count: int | None) -> list[str]:
        mask = self._mask(outputs)
        shares = np.bincount(mask.ravel()) / mask.size
        return [
            f"{shares[index]:6.1%} of the pixels: {self.reading.class_name(index)}"
            for index in np.argsort(-shares, kind="stable")[: count or 5]
            if shares[index]
        ]

    def draw(
        self, picture: Image.Image | None, size: Size, expected: Outputs, actual: Outputs
    ) -> list[Panel]:
        before, after = self._mask(expected), self._mask(actual)
        return [
            Panel("float", with_mask(picture, before)),
            Panel("int8", with_mask(picture, after)),
            Panel("pixels that differ", difference_picture(before != after)),
        ]


def _planes(scores: Array) -> Array:
    return scores.reshape(-1, *scores.shape[-2:])


def _is_probability(setup: Setup) -> bool:
    """Whether the map comes out of a sigmoid or a softmax, and is not three planes of colour."""
    from ..analysis.scoring import find_parts

    name, scores = next(iter(setup.outputs.items()))
    parts = find_parts(setup.graph, [name], dict.fromkeys(setup.graph.blob_names))
    is_one = len(scores) == 1 or np.allclose(scores.sum(axis=0), 1, atol=1e-3)
    return is_one and all(part.is_probability for part in parts)
