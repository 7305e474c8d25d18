"""Models that turn one image into another: PSNR."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from ...runtime.layer import Array
from ...runtime.preprocess import Preprocessing
from ..analysis.metrics import decibels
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
from .pictures import difference_picture, planes_picture
from .probes import Outputs
from .segmentation import covers_input, is_map
from .task import Panel, SampleScore, Task, TaskContext

# A difference of this share of the range is drawn at full strength.
_PLAIN_DIFFERENCE = 0.1


def _is_image(array: Array) -> bool:
    return is_map(array) and array.ndim == 3 and len(array) in (1, 3, 4)


class ImageToImage(Task):
    name = "image"

    def __init__(self, context: TaskContext) -> None:
        super().__init__(context)
        self.output = context.first_output(_is_image, "an output of 1, 3 or 4 planes")
        planes = context.outputs[self.output]
        self.black, self.white = _pixel_range(context.values(self.output))
        self.details = f"pixels from {self.black:.4g} to {self.white:.4g} in {self.output}"
        given = next(iter(context.samples.preprocessing.values()), Preprocessing())
        pixel = given.pixel if given.channels == len(planes) else None
        # What is done to a target, to line it up with the output.
        self.settings = replace(given, mean=(), norm=(1 / 255,), pixel=pixel, stride=0)
        self.truth = None
        if context.labels is not None:
            self.truth = label_images(context.labels_path, context.samples)

    @classmethod
    def suits(cls, context: TaskContext) -> bool:
        first, *others = context.outputs.values()
        return not others and _is_image(first) and covers_input(first, context.size)

    def _pixels(self, outputs: Outputs) -> Array:
        """From 0 to 1, cut off as a saved image would be."""
        return ((outputs[self.output] - self.black) / (self.white - self.black)).clip(0, 1)

    def observe(self, sample: Sample, expected: Outputs, actual: Outputs) -> SampleScore:
        before, after = self._pixels(expected), self._pixels(actual)
        psnr = _psnr(before, after)
        counts: Counts = {"psnr": [psnr]}
        if self.truth:
            target = replace(self.settings, shape=before.shape[::-1]).load(
                self.truth[sample.position]
            )
            counts["targets"] = [(_psnr(target, before), _psnr(target, after))]
        return SampleScore(counts, -psnr, f"PSNR {psnr:.1f} dB")

    def metrics(self, counts: Counts) -> list[Metric]:
        figures = [
            Metric("psnr_db", "mean PSNR against float", float(np.mean(counts["psnr"])), "dB"),
            Metric("psnr_min_db", "lowest PSNR against float", min(counts["psnr"]), "dB"),
        ]
        if self.truth:
            before, after = np.mean(counts["targets"], axis=0).tolist()
            return [*paired_values("psnr", "PSNR against targets", before, after, "dB"), *figures]
        return figures

    def verdict(self, metrics: Mapping[str, Metric]) -> Verdict:
        sentence = "The two models' pictures match with a PSNR of {} (35 dB is close)."
        verdict = graded(metrics["psnr_db"], 35, 28, sentence)
        return change_verdict(metrics, "psnr", "PSNR", verdict, good=-0.3, fair=-1)

    def draw(self, sample: Sample, expected: Outputs, actual: Outputs) -> list[Panel]:
        before, after = self._pixels(expected), self._pixels(actual)
        difference = np.abs(after - before).max(axis=0) / _PLAIN_DIFFERENCE
        return [
            Panel("input", self.picture(sample)),
            Panel("float", planes_picture(before, self.settings.pixel)),
            Panel("int8", planes_picture(after, self.settings.pixel)),
            Panel("difference", difference_picture(difference)),
        ]


def _pixel_range(images: Sequence[Array]) -> tuple[float, float]:
    """The usual range that the values fit, give or take an overshoot; or else their own."""
    ends = np.array([np.percentile(image, [0, 1, 99, 100]) for image in images])
    (least, low), (high, most) = ends[:, :2].min(axis=0).tolist(), ends[:, 2:].max(axis=0).tolist()
    for black, white in ((0, 1), (-1, 1), (0, 255)):
        margin = (white - black) / 4
        if black - margin <= low and high <= white + margin and (white == 1 or high > 16):
            return black, white
    return least, max(most, least + 1)


def _psnr(expected: Array, actual: Array) -> float:
    return decibels(1, float(np.square(actual - expected).mean()))
