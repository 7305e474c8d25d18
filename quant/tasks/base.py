"""What a task is: how one kind of model's outputs are read, scored and drawn."""

import math
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from PIL.Image import Image

from ...runtime.errors import DataError, ModelError
from ...runtime.files import StrPath
from ...runtime.graph import Graph
from ...runtime.layer import Array
from ..data.labels import read_names
from ..data.samples import Samples
from .metrics import Grade, Metric, Notice, Unit, Verdict

Outputs = dict[str, Array]
# The width and the height of a network's input.
Size = tuple[int, int]
# Numbers, arrays and lists. Those of several samples are joined with `+`.
Counts = dict[str, Any]
Labels = StrPath | Sequence[Any] | None

# A 95% interval reaches this many standard errors to each side.
_Z = 1.959964


@dataclass(frozen=True)
class Reading:
    """What the user says about a model's outputs."""

    task: str = "auto"
    names: Sequence[str] = ()
    # A decoder's name or function, YOLOv5's anchors, and the score from which a box counts.
    decoder: Any = None
    anchors: Sequence[float] = ()
    confidence: float = 0.25

    @classmethod
    def of(
        cls,
        task: str,
        names: StrPath | Sequence[str] | None,
        decoder: Any,
        anchors: Sequence[float] | None,
        confidence: float,
    ) -> Self:
        if not 0 < confidence < 1:
            raise DataError(f"the confidence must be between 0 and 1, not {confidence}")
        listed = read_names(names) if isinstance(names, str | os.PathLike) else list(names or ())
        sizes = [] if anchors is None else np.ravel(anchors).tolist()
        return cls(task, listed, decoder, sizes, confidence)

    def class_name(self, index: int) -> str:
        return self.names[index] if 0 <= index < len(self.names) else f"class {index}"


class Setup(NamedTuple):
    """What a task is made from. The inputs and the outputs are those of the first sample."""

    graph: Graph
    samples: Samples
    inputs: Mapping[str, Array]
    outputs: Outputs
    reading: Reading
    labels: Labels = None

    @property
    def size(self) -> Size:
        return input_size(self.inputs)

    @property
    def shapes(self) -> str:
        return ", ".join(f"{name} {array.shape}" for name, array in self.outputs.items())

    @property
    def labels_path(self) -> StrPath:
        if not isinstance(self.labels, str | os.PathLike):
            raise DataError("for this task, the labels must be given as a path")
        return self.labels


class Finding(NamedTuple):
    """What one sample showed. The report draws those with the most harm."""

    counts: Counts
    harm: float = 0
    note: str = ""


class Panel(NamedTuple):
    title: str
    picture: Image | None = None
    lines: Sequence[str] = ()


class Task:
    """Any model: only the outputs' values are compared. Subclasses know what they mean."""

    name: ClassVar[str] = "outputs"
    details = ""

    def __init__(self, setup: Setup) -> None:
        self.reading = setup.reading

    @classmethod
    def suits(cls, setup: Setup) -> bool:
        """Whether to choose this task for a model when the user names none."""
        return True

    def observe(self, position: int, size: Size, expected: Outputs, actual: Outputs) -> Finding:
        return Finding({})

    def metrics(self, counts: Counts) -> list[Metric]:
        return []

    def notices(self, counts: Counts) -> Iterable[Notice]:
        return ()

    def verdict(self, metrics: Mapping[str, Metric]) -> Verdict:
        return graded(metrics["sqnr_db"], 20, 12, "The worst output has an SQNR of {}.")

    def describe(self, size: Size, outputs: Outputs, count: int | None) -> list[str]:
        """One model's result in words, with at most `count` entries or the usual number."""
        return []

    def describe_source(
        self, position: int, size: Size, outputs: Outputs, count: int | None
    ) -> list[str]:
        """Like `describe`, with places in the pixels of the sample's file."""
        return self.describe(size, outputs, count)

    def draw(
        self, picture: Image | None, size: Size, expected: Outputs, actual: Outputs
    ) -> list[Panel]:
        return [
            Panel("input", picture),
            Panel("float", None, self.describe(size, expected, 5) or describe_arrays(expected)),
            Panel("int8", None, self.describe(size, actual, 5) or describe_arrays(actual)),
        ]


def describe_arrays(outputs: Outputs) -> list[str]:
    return [
        f"{name}: {'x'.join(map(str, y.shape))}"
        + (f", from {y.min():.4g} to {y.max():.4g}, mean {y.mean():.4g}" if y.size else "")
        for name, y in outputs.items()
    ]


def input_size(inputs: Mapping[str, Array]) -> Size:
    shape = next((array.shape for array in inputs.values() if array.ndim == 3), (1, 1, 1))
    return shape[2], shape[1]


def first_output(setup: Setup, fits: Iterable[bool], needs: str) -> str:
    """The name of the first output that fits a task."""
    for name, fit in zip(setup.outputs, fits, strict=True):
        if fit:
            return name
    raise ModelError(f"this task needs {needs}, but the model gives {setup.shapes}")


def graded(metric: Metric, good: float, fair: float, sentence: str) -> Verdict:
    """A verdict from the least values that are good and fair. `{}` stands for the metric."""
    value = -math.inf if metric.value is None else metric.value
    grade: Grade = "good" if value >= good else "fair" if value >= fair else "poor"
    return Verdict(grade, sentence.format(metric.text))


def share(name: str, title: str, hits: float, total: float) -> Metric:
    """A percentage with Wilson's interval, which stays right near 0 and 100."""
    if not total:
        return Metric(name, title, None, "%")
    middle = (hits + _Z**2 / 2) / (total + _Z**2)
    reach = _Z * math.sqrt(hits * (total - hits) / total + _Z**2 / 4) / (total + _Z**2)
    interval = (100 * max(middle - reach, 0), 100 * min(middle + reach, 1))
    return Metric(name, title, 100 * hits / total, "%", interval)


def paired_counts(key: str, by_float: bool, by_int8: bool) -> Counts:
    """One sample's part of `paired_shares`."""
    return {key: np.array([1, by_float, by_int8, by_float != by_int8])}


def paired_shares(key: str, title: str, counts: Counts) -> list[Metric]:
    """How often each model is right, and the change.

    Both saw the same samples, so the change has a much narrower interval than either share. It is
    that of Agresti and Min, from the samples that only one model gets right.
    """
    total, by_float, by_int8, differing = counts[key].tolist()
    middle = (by_int8 - by_float) / (total + 2)
    reach = _Z * math.sqrt(((differing + 1) / (total + 2) - middle**2) / (total + 2))
    interval = (100 * max(middle - reach, -1), 100 * min(middle + reach, 1))
    change = 100 * (by_int8 - by_float) / total
    return [
        share(f"{key}_float", f"{title}, float", by_float, total),
        share(f"{key}_int8", f"{title}, int8", by_int8, total),
        Metric(f"{key}_change", f"{title}, change", change, "points", interval),
    ]


def paired_values(
    key: str, title: str, before: float | None, after: float | None, unit: Unit = "%"
) -> list[Metric]:
    change = None if before is None or after is None else after - before
    return [
        Metric(f"{key}_float", f"{title}, float", before, unit),
        Metric(f"{key}_int8", f"{title}, int8", after, unit),
        Metric(f"{key}_change", f"{title}, change", change, "points" if unit == "%" else unit),
    ]


def change_verdict(
    metrics: Mapping[str, Metric],
    key: str,
    title: str,
    unlabelled: Verdict,
    good: float = -1,
    fair: float = -3,
) -> Verdict:
    """The verdict by a metric's change against labels, if there are any."""
    change = metrics.get(f"{key}_change")
    if change is None or change.value is None:
        return unlabelled
    before, after = metrics[f"{key}_float"].text, metrics[f"{key}_int8"].text
    verdict = graded(change, good, fair, f"{title} goes from {before} to {after}: {{}}.")
    if (verdict.grade, unlabelled.grade) == ("good", "poor"):
        # Labels that the float model fails on too leave nothing to lose.
        return Verdict("fair", f"{verdict.reason} But the results differ. {unlabelled.reason}")
    if verdict.grade != "good" and change.interval and change.interval[1] > 0:
        return verdict._replace(reason=f"{verdict.reason} On so few samples, that may be chance.")
    return verdict
