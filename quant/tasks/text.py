"""Text recognition with CTC: whether the two models read the same string."""

from collections.abc import Mapping
from difflib import SequenceMatcher

import numpy as np

from ...runtime.errors import DataError
from ...runtime.layer import Array
from ..data.labels import read_labels
from ..parallel.mapping import Sample
from .metrics import (
    Counts,
    Metric,
    Verdict,
    change_verdict,
    graded,
    paired_shares,
    share,
)
from .probes import Outputs
from .task import SampleScore, Task, TaskContext


def _is_sequence(array: Array) -> bool:
    return array.squeeze().ndim == 2


def _picks(context: TaskContext, output: str) -> tuple[Array, int]:
    """The best class of each step of the probed samples, and the last class."""
    classes = context.outputs[output].squeeze().shape[1]
    steps = np.concatenate([x.reshape(-1, classes) for x in context.values(output)])
    return steps.argmax(axis=1), classes - 1


def _names_blank(entry: str) -> bool:
    return len(entry) != 1 or entry in " -_#█"


class Text(Task):
    name = "text"

    def __init__(self, context: TaskContext) -> None:
        super().__init__(context)
        self.output = context.first_output(_is_sequence, "a row of scores for each step")
        picks, last = _picks(context, self.output)
        # PyTorch and Paddle put the blank first, TensorFlow last. It fills most steps.
        self.blank = last if (picks == last).sum() > (picks == 0).sum() else 0
        self.characters = self._characters(last + 1)
        self.details = f"CTC over {last + 1} classes in {self.output}, blank {self.blank}"
        self.truth = None
        if context.labels is not None:
            if not self.options.names:
                raise DataError("labels of text need the model's characters: give --names")
            self.truth = [
                x.text for x in read_labels(context.labels, context.samples, free_text=True)
            ]

    @classmethod
    def suits(cls, context: TaskContext) -> bool:
        first, *others = context.outputs.values()
        if others or not _is_sequence(first) or context.size[0] <= context.size[1]:
            return False
        picks, last = _picks(context, next(iter(context.outputs)))
        return bool(np.isin(picks, (0, last)).mean() > 0.2)

    def _characters(self, classes: int) -> list[str]:
        if not (characters := list(self.options.names)):
            return [f"[{index}]" for index in range(classes)]
        if len(characters) == classes - 2:
            # PP-OCR's dictionaries leave out the space, which is its last class.
            characters.append(" ")
        elif len(characters) == classes and not _names_blank(characters[self.blank]):
            # Some dictionaries have no line for the blank, and one too many at their end.
            characters.pop()
        if len(characters) == classes - 1:
            characters.insert(self.blank, "")
        if len(characters) != classes:
            raise DataError(
                f"{len(self.options.names)} characters do not fit the model's {classes} classes"
            )
        return characters

    def _read(self, outputs: Outputs) -> list[str]:
        scores = outputs[self.output]
        picks = scores.reshape(-1, len(self.characters)).argmax(axis=1)
        starts = picks[(np.diff(picks, prepend=-1) != 0) & (picks != self.blank)]
        return [self.characters[index] for index in starts]

    def observe(self, sample: Sample, expected: Outputs, actual: Outputs) -> SampleScore:
        before, after = self._read(expected), self._read(actual)
        blocks = SequenceMatcher(None, before, after, autojunk=False).get_matching_blocks()
        common, length = sum(block.size for block in blocks), max(len(before), len(after))
        counts: Counts = {"samples": 1, "agreed": int(before == after)}
        counts |= {"common": common, "characters": length}
        texts = "".join(before).strip(), "".join(after).strip()
        note = f"float: {texts[0]!r}; int8: {texts[1]!r}"
        if self.truth:
            truth = self.truth[sample.position]
            counts["right"] = [[text == truth for text in texts]]
            note += f"; label: {truth!r}"
        return SampleScore(counts, length - common, note)

    def metrics(self, counts: Counts) -> list[Metric]:
        title = "characters in common with float"
        return [
            *(paired_shares("accuracy", "right strings", counts["right"]) if self.truth else []),
            share("agreement", "same string as float", counts["agreed"], counts["samples"]),
            share("character_agreement", title, counts["common"], counts["characters"]),
        ]

    def verdict(self, metrics: Mapping[str, Metric]) -> Verdict:
        if metrics["character_agreement"].value is None:
            return super().verdict(metrics)
        sentence = "The two models read the same string on {} of the samples."
        verdict = graded(metrics["agreement"], 95, 85, sentence)
        return change_verdict(metrics, "accuracy", "The share of right strings", verdict)

    def describe(self, sample: Sample, outputs: Outputs, count: int | None) -> list[str]:
        return ["".join(self._read(outputs)) or "(no text)"]
