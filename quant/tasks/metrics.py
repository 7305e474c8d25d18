"""What a task reports: its figures, a verdict and warnings."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple, get_args

import numpy as np
from msgspec import Struct

from ...runtime.layer import Array

# Numbers, arrays and lists. Those of several samples are joined with `+`.
Counts = dict[str, Any]
Grade = Literal["good", "fair", "poor"]
Unit = Literal["%", "% off", "points", "dB", "cosine", "count", "nats", "perplexity", "rise"]

# A 95% interval reaches this many standard errors to each side.
_Z = 1.959964


class Metric(NamedTuple):
    name: str
    title: str
    # None where the samples do not define it, such as the share kept of no boxes.
    value: float | None
    unit: Unit
    # The 95% confidence interval.
    interval: tuple[float, float] | None = None

    def spell(self, value: float | None) -> str:
        forms = {"%": "{:.2f}%", "points": "{:+.2f} points", "dB": "{:.2f} dB", "cosine": "{:.5f}"}
        forms |= {"nats": "{:.4f}", "perplexity": "{:.3f}", "rise": "{:+.2f}%", "% off": "{:.2f}%"}
        return "n/a" if value is None else forms.get(self.unit, "{:,.0f}").format(value)

    @property
    def text(self) -> str:
        return self.spell(self.value)

    @property
    def interval_text(self) -> str:
        return "{:.1f} to {:.1f}".format(*self.interval) if self.interval else ""


class Verdict(Struct, frozen=True):
    grade: Grade
    reason: str

    def is_worse_than(self, other: "Verdict") -> bool:
        return get_args(Grade).index(self.grade) > get_args(Grade).index(other.grade)


class Notice(Struct, frozen=True):
    """A warning. Its name is stable, so that scripts can look for it."""

    name: str
    message: str


def share(name: str, title: str, hits: float, total: float) -> Metric:
    """A percentage with Wilson's interval, which stays right near 0 and 100.

    scipy.stats has it too, but takes longer to import than a small comparison takes to run.
    """
    if not total:
        return Metric(name, title, None, "%")
    middle = (hits + _Z**2 / 2) / (total + _Z**2)
    reach = _Z * math.sqrt(hits * (total - hits) / total + _Z**2 / 4) / (total + _Z**2)
    interval = (100 * max(middle - reach, 0), 100 * min(middle + reach, 1))
    return Metric(name, title, 100 * hits / total, "%", interval)


def paired_shares(key: str, title: str, right: Array | Sequence[Sequence[bool]]) -> list[Metric]:
    """How often each model is right, and the change. `right` has a pair for each sample.

    Both saw the same samples, so the change has a much narrower interval than either share. It is
    that of Agresti and Min, from the samples that only one model gets right.
    """
    total, (by_float, by_int8) = len(right), np.sum(right, axis=0).tolist()
    differing = np.count_nonzero(np.diff(right))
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


def graded(metric: Metric, good: float, fair: float, sentence: str) -> Verdict:
    """A verdict from the worst values that are good and fair. `{}` stands for the metric."""
    sign = 1 if good > fair else -1
    value = -math.inf if metric.value is None else sign * metric.value
    grade: Grade = "good" if value >= sign * good else "fair" if value >= sign * fair else "poor"
    text = (
        f"{round(metric.value, 1):g}%"
        if "%" in metric.unit and metric.value is not None
        else metric.text
    )
    return Verdict(grade, sentence.format(text))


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
        return Verdict(verdict.grade, f"{verdict.reason} On so few samples, that may be chance.")
    return verdict
