"""Classifiers: agreement with the float model, and top-1 and top-5 against labels."""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from ...runtime.errors import DataError, suggestion
from ...runtime.layer import Array
from ..data.labels import Label, read_labels
from ..parallel.mapping import Sample
from .metrics import (
    Counts,
    Metric,
    Notice,
    Verdict,
    change_verdict,
    graded,
    paired_shares,
    share,
)
from .probes import Outputs
from .task import SampleScore, Task, TaskContext, are_shares

_TOP = 5
# Spreadsheets turn 7 into 7.0 or 7,00.
_WHOLE_NUMBER = re.compile(r"[-+]?[0-9]{1,9}([.]0{1,2})?")
_FEWEST_TO_DOUBT = 20


def is_vector(array: Array) -> bool:
    return array.size == max(array.shape) > 1


def probabilities(scores: Array) -> Array:
    """The scores themselves if they lie in [0, 1], and else their softmax."""
    scores = scores.ravel()
    if are_shares(scores):
        return scores
    powers = np.exp(scores - scores.max())
    return powers / powers.sum()


class Classification(Task):
    name = "classification"

    def __init__(self, context: TaskContext) -> None:
        super().__init__(context)
        self.output = context.first_output(is_vector, "a row of scores")
        self.classes = context.outputs[self.output].size
        self.details = f"{self.classes} classes in {self.output}"
        self.names = self.names or context.model_names
        self.truth = None if context.labels is None else self._read_truth(context)

    @classmethod
    def suits(cls, context: TaskContext) -> bool:
        return len(context.outputs) == 1 and all(map(is_vector, context.outputs.values()))

    def _read_truth(self, context: TaskContext) -> list[int]:
        assert context.labels is not None
        labels = read_labels(context.labels, context.samples)
        names, stated = self.options.names, _indices_by_name(self.names)
        if all(label.text in stated for label in labels):
            names = self.names
        is_folder = isinstance(context.labels, str | Path) and Path(context.labels).is_dir()
        if is_folder and not names and not all(_WHOLE_NUMBER.fullmatch(x.text) for x in labels):
            names = self._folder_names(Path(context.labels_path))
        indices = _indices_by_name(names)
        return [self._class_of(label, indices) for label in labels]

    def _folder_names(self, root: Path) -> list[str]:
        """The order in which training tools number class folders."""
        names = sorted(folder.name for folder in root.glob("[!.]*") if folder.is_dir())
        if len(names) != self.classes:
            raise DataError(
                f"{root}: its {len(names)} class folders do not tell which of the model's "
                f"{self.classes} classes they are. List all class names in order with --names."
            )
        return names

    def _class_of(self, label: Label, indices: Mapping[str, int]) -> int:
        if label.text in indices:
            index = indices[label.text]
        elif _WHOLE_NUMBER.fullmatch(label.text):
            index = int(float(label.text))
        elif indices:
            hint = suggestion(label.text, indices)
            raise DataError(f"{label.place}: no class is named {label.text!r}{hint}")
        else:
            raise DataError(
                f"{label.place}: the label {label.text!r} is not one class number. A line is "
                "FILE LABEL; for labels that are names, list the classes with --names."
            )
        if not 0 <= index < self.classes:
            raise DataError(
                f"{label.place}: there is no class {index}: the model's go from 0 to "
                f"{self.classes - 1}"
            )
        return index

    def observe(self, sample: Sample, expected: Outputs, actual: Outputs) -> SampleScore:
        before, after = expected[self.output].ravel(), actual[self.output].ravel()
        pick, other = int(before.argmax()), int(after.argmax())
        counts: Counts = {"samples": 1, "agreed": int(pick == other)}
        counts["agreed_top5"] = int(_rank(after, pick) < _TOP)
        note = f"float: {self.class_name(pick)}; int8: {self.class_name(other)}"
        if self.truth:
            truth = self.truth[sample.position]
            ranks = _rank(before, truth), _rank(after, truth)
            counts["ranks"] = [ranks]
            note += f"; label: {self.class_name(truth)}"
        moved = float(np.abs(probabilities(before) - probabilities(after)).max())
        return SampleScore(counts, (pick != other) + moved, note)

    def metrics(self, counts: Counts) -> list[Metric]:
        total, has_top5 = counts["samples"], self.classes > _TOP
        figures = [share("agreement", "same top class as float", counts["agreed"], total)]
        if has_top5:
            title = "float's class in int8's top 5"
            figures.append(share("agreement_top5", title, counts["agreed_top5"], total))
        if self.truth:
            ranks = np.array(counts["ranks"])
            top5 = paired_shares("top5", "top-5", ranks < _TOP) if has_top5 else []
            return [*paired_shares("top1", "top-1", ranks == 0), *top5, *figures]
        return figures

    def notices(self, counts: Counts) -> Iterator[Notice]:
        if self.truth and counts["samples"] >= _FEWEST_TO_DOUBT:
            right = np.mean([by_float == 0 for by_float, _ in counts["ranks"]])
            if right < 1 / self.classes + 0.05:
                yield Notice(
                    "float-at-chance",
                    f"even the float model is right on only {right:.1%} of the samples. Check the "
                    "preprocessing, and that the labels count classes from 0 in the model's order.",
                )

    def verdict(self, metrics: Mapping[str, Metric]) -> Verdict:
        sentence = "The int8 model picks the float model's class on {} of the samples."
        agreement = graded(metrics["agreement"], 95, 85, sentence)
        return change_verdict(metrics, "top1", "Top-1", agreement)

    def describe(self, sample: Sample, outputs: Outputs, count: int | None) -> list[str]:
        scores = outputs[self.output].ravel()
        shares, names = probabilities(scores), self.names
        return [
            f"{shares[index]:6.1%} "
            + (f"{names[index]} ({index})" if index < len(names) else f"class {index}")
            for index in np.argsort(-scores, kind="stable")[: count or _TOP]
        ]


def _rank(scores: Array, index: int) -> int:
    """How many classes come before this one. Of equal scores the first wins, as in `argmax`."""
    mine = scores[index]
    return int(np.count_nonzero(scores[:index] >= mine) + np.count_nonzero(scores[index:] > mine))


def _indices_by_name(names: Sequence[str]) -> dict[str, int]:
    """By the whole name, and by its WordNet id, as in `n01440764 tench, Tinca tinca`."""
    numbered = list(enumerate(names))
    ids = {name[:9]: index for index, name in numbered if re.match(r"n[0-9]{8}\b", name)}
    return ids | {name: index for index, name in reversed(numbered)}
