"""Detectors: the boxes that are kept, lost and gained, and mAP."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from PIL.Image import Image

from ....runtime.errors import ModelError, counted
from ....runtime.layer import Array
from ....runtime.preprocess.settings import Placement
from ...data.yolo_dataset import is_yolo_dataset, read_yolo_dataset
from ...parallel.mapping import Sample
from ..metrics import Counts, Metric, Notice, Verdict, change_verdict, graded, paired_values, share
from ..pictures import GAINED, KEPT, LOST, with_boxes
from ..probes import Outputs, Size, input_size
from ..task import Panel, SampleScore, Task, TaskContext
from .annotations import Truth, read_truth
from .boxes import CLASS, SCORE, areas, box_iou, intersections, match, outlines
from .decoders import describe_decoder, find_decoder
from .precision import HIT, Matches, average_precision, match_labels

# mAP follows precision down to these scores: against labels, and against the float model's boxes.
_FLOOR_WITH_LABELS, _FLOOR = 0.001, 0.02
# A box near the user's confidence is lost to any noise. One with this score should never be.
_SURE = 0.5
_FEWEST_TO_DOUBT = 20
# A percentage of fewer boxes would hide how little it rests on.
_FEWEST_FOR_A_SHARE = 50


class Objects(NamedTuple):
    """What one model found in one sample, best first."""

    boxes: Array
    outputs: Outputs
    size: Size

    def chosen(self, which: Array) -> "Objects":
        return self._replace(boxes=self.boxes[which])


class Detection(Task):
    """Subclasses add what else a model says of each object, in the methods at the end."""

    name = "detection"

    def __init__(self, context: TaskContext) -> None:
        super().__init__(context)
        options, (width, height) = self.options, context.size
        if (decoder := find_decoder(context)) is None:
            reader = f"the decoder {options.decoder}" if options.decoder else "it"
            raise ModelError(
                f"{reader} cannot read boxes from {context.shapes} for an input of {width}x"
                f"{height}. Register a decoder of your own with --plugin: see docs/tasks.md."
            )
        self.decoder, self.details = decoder, describe_decoder(decoder)
        if self.name not in (Detection.name, decoder.extra):
            raise ModelError(
                f"the task {self.name} does not fit {context.shapes}, which are {self.details}: "
                f"give --task {decoder.extra or Detection.name}"
            )
        self.names = self.names or list(_stated_names(context) or decoder.class_names)
        self.truth = None
        if context.labels is not None:
            self.truth = read_truth(context, decoder.keypoints)
        self.floor = min(_FLOOR_WITH_LABELS if self.truth else _FLOOR, options.confidence)

    def _objects(self, sample: Sample, outputs: Outputs, floor: float) -> Objects:
        size = input_size(sample.inputs)
        return Objects(self.decoder.boxes(outputs, size, floor), outputs, size)

    def observe(self, sample: Sample, expected: Outputs, actual: Outputs) -> SampleScore:
        # Without labels, only the float model's confident boxes are needed: they are the truth.
        floors = self.floor if self.truth else self.options.confidence, self.floor
        both = [self._objects(sample, *x) for x in zip((expected, actual), floors, strict=True)]
        before, after = (x.chosen(x.boxes[:, SCORE] >= self.options.confidence) for x in both)
        mine, theirs = match(before.boxes, after.boxes, self.overlap)
        lost, gained = np.delete(before.boxes, mine, 0), np.delete(after.boxes, theirs, 0)
        counts: Counts = {"kept": len(mine), "lost": len(lost), "gained": len(gained)}
        counts["sure"] = np.array([np.sum(x[:, SCORE] >= _SURE) for x in (before.boxes, lost)])
        extras = self.compare_kept(before.chosen(mine), after.chosen(theirs))
        if self.truth:
            counts |= self.against_labels(self.truth[sample.position], self.placement(sample), both)
        else:
            labels, found = before.boxes, both[1].boxes
            no_crowds = np.zeros(len(labels), bool)
            counts["map"] = [[match_labels(labels, no_crowds, found, self.overlap(labels, found))]]
        harm = float(lost[:, SCORE].sum() + gained[:, SCORE].sum()) + extras.harm
        note = f"boxes: {len(mine)} kept, {len(lost)} lost, {len(gained)} gained"
        return SampleScore(counts | extras.counts, harm, note + extras.note)

    def metrics(self, counts: Counts) -> list[Metric]:
        kept, lost, gained = counts["kept"], counts["lost"], counts["gained"]
        sure, sure_lost = counts["sure"].tolist()
        sure_title = f"the same, from a score of {_SURE:g}"
        kept_title = f"boxes kept, from a score of {self.options.confidence:g}"
        return [
            *self.precisions("map", "mAP", counts),
            share("box_recall", "float's boxes that int8 finds", kept, kept + lost),
            share("confident_box_recall", sure_title, sure - sure_lost, sure),
            share("box_precision", "int8's boxes that float finds", kept, kept + gained),
            Metric("boxes_kept", kept_title, kept, "count"),
            Metric("boxes_lost", "boxes lost", lost, "count"),
            Metric("boxes_gained", "boxes gained", gained, "count"),
        ]

    def precisions(self, key: str, title: str, counts: Counts) -> Iterator[Metric]:
        """From `counts[key]`, which has for each sample the `Matches` of each model."""
        by_model = map(average_precision, zip(*counts.get(key, ()), strict=True))
        names = (key, title), (f"{key}50", f"{title} at IoU 0.5")
        for (name, words), values in zip(names, zip(*by_model, strict=True), strict=False):
            if self.truth:
                yield from paired_values(name, words, *values)
            else:
                yield Metric(f"{name}_to_float", f"{words} against float", values[0], "%")

    def notices(self, counts: Counts) -> Iterator[Notice]:
        if not counts["kept"] + counts["lost"]:
            yield Notice(
                "no-boxes",
                "the float model finds nothing in these samples. Check the preprocessing and the "
                "decoder, or use pictures that hold its objects.",
            )
        elif self.truth and counts["kept"] + counts["lost"] >= _FEWEST_TO_DOUBT:
            floats = [by_model[0] for by_model in counts["map"]]
            outcomes = [x.outcomes[x.scores >= self.options.confidence, 0] for x in floats]
            if (right := np.mean(np.concatenate(outcomes) == HIT)) < 0.2:
                yield Notice(
                    "float-at-chance",
                    f"only {right:.0%} of the float model's boxes are among the labels. Check the "
                    "anchors, and that the labels count classes in the model's order (--names).",
                )

    def verdict(self, metrics: Mapping[str, Metric]) -> Verdict:
        recall, precision = metrics["box_recall"], metrics["box_precision"]
        if recall.value is None:
            by_values = super().verdict(metrics)
            return Verdict(
                by_values.grade, f"The float model finds nothing here. {by_values.reason}"
            )
        kept, lost = (int(metrics[f"boxes_{word}"].value or 0) for word in ("kept", "lost"))
        sentence = "The int8 model finds {} of the float model's boxes."
        if kept + lost < _FEWEST_FOR_A_SHARE:
            boxes = counted(kept + lost, "box", "boxes")
            sentence = f"The int8 model finds {kept} of the float model's {boxes}."
        verdict = graded(recall, 90, 75, sentence)
        if precision.value is not None:
            sentence = "Only {} of the int8 model's boxes are the float model's too."
            if (by_gained := graded(precision, 90, 75, sentence)).is_worse_than(verdict):
                verdict = by_gained
        return self.finish_verdict(metrics, verdict)

    def describe(self, sample: Sample, outputs: Outputs, count: int | None) -> list[str]:
        found = self._objects(sample, outputs, self.options.confidence)
        found = found._replace(boxes=found.boxes[:count])
        places = self.locate(found, self.placement(sample))
        lines = map("{}: {}".format, self._captions(found.boxes), places)
        return list(lines) or [f"no box has a score of {self.options.confidence:g}"]

    def _captions(self, boxes: Array) -> list[str]:
        return [f"{self.class_name(int(x[CLASS]))} ({x[SCORE]:.0%})" for x in boxes]

    def draw(self, sample: Sample, expected: Outputs, actual: Outputs) -> list[Panel]:
        before, after = (
            self._objects(sample, x, self.options.confidence) for x in (expected, actual)
        )
        mine, theirs = match(before.boxes, after.boxes, self.overlap)
        picture = self.picture(sample)
        return [
            self._panel("float", picture, before, mine, "lost", LOST),
            self._panel("int8", picture, after, theirs, "gained", GAINED),
        ]

    def _panel(
        self, title: str, picture: Image | None, found: Objects, kept: Array, word: str, colour: str
    ) -> Panel:
        captions = self._captions(found.boxes)
        changed = [text for index, text in enumerate(captions) if index not in kept]
        if picture:
            # Objects that both models have come first, so each has the same colour in both.
            order = np.concatenate([kept, np.delete(np.arange(len(captions)), kept)])
            picture = self.paint(picture, found.chosen(order))
            colours = [KEPT if index in kept else colour for index in range(len(captions))]
            shapes = outlines(found.boxes, self.decoder.extra == "obb") / found.size
            picture = with_boxes(picture, shapes, captions, colours)
        return Panel(title, picture, [f"{word}: {', '.join(changed)}"] if changed else [])

    def overlap(self, first: Array, second: Array) -> Array:
        return box_iou(first, second)

    def compare_kept(self, before: Objects, after: Objects) -> SampleScore:
        """Both hold the objects that both models find, in the same order."""
        return SampleScore({})

    def against_labels(self, truth: Truth, place: Placement, both: Sequence[Objects]) -> Counts:
        labels, crowds = truth.boxes(place), truth.crowds
        matches: list[Matches] = []
        for found in both:
            boxes = within_picture(found.boxes, place)
            likeness = box_likeness(labels, crowds, boxes)
            matches.append(match_labels(labels, crowds, boxes, likeness))
        return {"map": [matches]}

    def finish_verdict(self, metrics: Mapping[str, Metric], by_boxes: Verdict) -> Verdict:
        return change_verdict(metrics, "map", "mAP", by_boxes)

    def locate(self, found: Objects, place: Placement) -> list[str]:
        """Where each object is, in the pixels of the sample's file."""
        corners = place.to_source(within_picture(found.boxes, place)[:, :4])
        return [f"from {spell_point(box[:2])} to {spell_point(box[2:])}" for box in corners]

    def paint(self, picture: Image, found: Objects) -> Image:
        """What lies under the boxes in the report."""
        return picture


def _stated_names(context: TaskContext) -> Sequence[str]:
    """By the model, or else by the data.yaml of its labels."""
    if context.metadata.names or context.labels is None or not is_yolo_dataset(context.labels_path):
        return context.metadata.names
    return read_yolo_dataset(context.labels_path).names


def box_likeness(labels: Array, is_crowd: Array, found: Array) -> Array:
    """The IoU. For a crowd, it is the share of the found box that the crowd holds."""
    likeness = box_iou(labels, found)
    if is_crowd.any():
        likeness[is_crowd] = intersections(labels[is_crowd], found) / areas(found).clip(1e-9)
    return likeness


def within_picture(boxes: Array, place: Placement) -> Array:
    low, high = np.tile(place.offset, 2), np.tile(np.add(place.offset, place.resized), 2)
    return np.hstack([boxes[:, :4].clip(low, high), boxes[:, 4:]])


def spell_point(point: Array) -> str:
    return f"({round(float(point[0]))}, {round(float(point[1]))})"
