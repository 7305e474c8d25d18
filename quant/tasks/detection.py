"""Detectors: the boxes that are kept, lost and gained, and mAP."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from ...runtime.errors import ModelError
from ...runtime.layer import Array
from ...runtime.preprocess.settings import Placement
from ..parallel.mapping import Sample
from .boxes import CLASS, SCORE, match
from .coco import as_truth, average_precision, read_truth
from .decoders import find_decoder
from .metrics import (
    Counts,
    Metric,
    Notice,
    Verdict,
    change_verdict,
    graded,
    paired_values,
    share,
)
from .pictures import GAINED, KEPT, LOST, with_boxes
from .task import Outputs, Panel, SampleScore, Task, TaskContext, input_size

# mAP follows precision down to these scores: against labels, and against the float model's boxes.
_FLOOR_WITH_LABELS, _FLOOR = 0.001, 0.02
_FEWEST_TO_DOUBT = 20


class Detection(Task):
    name = "detection"

    def __init__(self, context: TaskContext) -> None:
        super().__init__(context)
        if (decoder := find_decoder(context)) is None:
            reader = f"the decoder {self.options.decoder}" if self.options.decoder else "it"
            raise ModelError(
                f"{reader} cannot read boxes from {context.shapes} for an input of {context.size}. "
                "Register a decoder of your own with --plugin: see docs/compare.md."
            )
        self.decoder, self.details = decoder, decoder.details
        self.truth = None
        if context.labels is not None:
            self.truth = read_truth(context.labels_path, context.samples, self.options.names)
        self.floor = min(_FLOOR_WITH_LABELS if self.truth else _FLOOR, self.options.confidence)

    @classmethod
    def suits(cls, context: TaskContext) -> bool:
        return bool(context.options.decoder or context.options.anchors or find_decoder(context))

    def _confident(self, boxes: Array) -> Array:
        return boxes[boxes[:, SCORE] >= self.options.confidence]

    def observe(self, sample: Sample, expected: Outputs, actual: Outputs) -> SampleScore:
        size = input_size(sample.inputs)
        both = [self.decoder.boxes(outputs, size, self.floor) for outputs in (expected, actual)]
        before, after = map(self._confident, both)
        found, taken = match(before, after)
        kept, lost, gained = int(found.sum()), int((~found).sum()), int((~taken).sum())
        counts: Counts = {"kept": kept, "lost": lost, "gained": gained}
        if self.truth:
            place = self.placement(sample)
            truth = self.truth[sample.position].in_pixels(*place.source)
            counts["boxes"] = [(truth, *(_in_source(boxes, place) for boxes in both))]
        else:
            counts["boxes"] = [(as_truth(before), both[1])]
        harm = before[~found, SCORE].sum() + after[~taken, SCORE].sum()
        return SampleScore(counts, float(harm), f"boxes: {kept} kept, {lost} lost, {gained} gained")

    def metrics(self, counts: Counts) -> list[Metric]:
        kept, lost, gained = counts["kept"], counts["lost"], counts["gained"]
        title = f"boxes kept, at a score of {self.options.confidence:g}"
        return [
            *self._precisions(*zip(*counts["boxes"], strict=True)),
            share("box_recall", "float's boxes that int8 finds", kept, kept + lost),
            share("box_precision", "int8's boxes that float finds", kept, kept + gained),
            Metric("boxes_kept", title, kept, "count"),
            Metric("boxes_lost", "boxes lost", lost, "count"),
            Metric("boxes_gained", "boxes gained", gained, "count"),
        ]

    def _precisions(self, truths: Sequence[Array], *models: Sequence[Array]) -> Iterator[Metric]:
        results = [average_precision(truths, found) for found in models]
        for index, (key, title) in enumerate((("map", "mAP"), ("map50", "mAP at IoU 0.5"))):
            before, after = results[0][index], results[-1][index]
            if self.truth:
                yield from paired_values(key, title, before, after)
            else:
                yield Metric(f"{key}_to_float", f"{title} against float's boxes", after, "%")

    def notices(self, counts: Counts) -> Iterator[Notice]:
        if not counts["kept"] + counts["lost"]:
            yield Notice(
                "no-boxes",
                "the float model finds nothing in these samples. Check the preprocessing and the "
                "decoder, or use pictures that hold its objects.",
            )
        elif self.truth and counts["kept"] + counts["lost"] >= _FEWEST_TO_DOUBT:
            pairs = ((self._confident(found), truth) for truth, found, _ in counts["boxes"])
            right = np.concatenate([match(*pair)[0] for pair in pairs]).mean()
            if right < 0.2:
                yield Notice(
                    "float-at-chance",
                    f"only {right:.0%} of the float model's boxes are among the labels. Check the "
                    "anchors, and that the labels count classes in the model's order (--names).",
                )

    def verdict(self, metrics: Mapping[str, Metric]) -> Verdict:
        recall, precision = metrics["box_recall"], metrics["box_precision"]
        if recall.value is None:
            return super().verdict(metrics)
        verdict = graded(recall, 90, 75, "The int8 model finds {} of the float model's boxes.")
        if precision.value is not None and precision.value < recall.value:
            verdict = graded(precision, 90, 75, "Of the int8 model's boxes, float finds {} too.")
        return change_verdict(metrics, "map", "mAP", verdict)

    def _captions(self, boxes: Array) -> list[str]:
        return [f"{self.options.class_name(int(x[CLASS]))} ({x[SCORE]:.0%})" for x in boxes]

    def describe(self, sample: Sample, outputs: Outputs, count: int | None) -> list[str]:
        place = self.placement(sample)
        boxes = self.decoder.boxes(outputs, place.network, self.options.confidence)
        boxes = _in_source(boxes[:count], place)
        return [
            "{}: from ({:.0f}, {:.0f}) to ({:.0f}, {:.0f})".format(caption, *box[:4])
            for caption, box in zip(self._captions(boxes), boxes, strict=True)
        ] or [f"no box has a score of {self.options.confidence:g}"]

    def draw(self, sample: Sample, expected: Outputs, actual: Outputs) -> list[Panel]:
        picture, size = self.picture(sample), input_size(sample.inputs)
        both = [self.decoder.boxes(x, size, self.options.confidence) for x in (expected, actual)]
        panels = []
        sides = ("float", "lost", LOST), ("int8", "gained", GAINED)
        for (title, word, colour), boxes, matched in zip(sides, both, match(*both), strict=True):
            colours = [KEPT if is_kept else colour for is_kept in matched]
            captions = self._captions(boxes)
            changed = [text for text, is_kept in zip(captions, matched, strict=True) if not is_kept]
            corners = boxes[:, :4] / np.tile(size, 2)
            drawn = picture and with_boxes(picture, corners, captions, colours)
            panels.append(Panel(title, drawn, [f"{word}: {', '.join(changed)}"] if changed else []))
        return panels


def _in_source(boxes: Array, place: Placement) -> Array:
    corners = place.to_source(boxes[:, :4]).clip(0, np.tile(place.source, 2))
    return np.hstack([corners, boxes[:, 4:]], dtype=np.float32)
