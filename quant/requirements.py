"""`--require`: the quickest point of the trade-off that meets the user's limits."""

import math
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import NamedTuple

from ..runtime.errors import NcnnqError, counted
from ..runtime.execution.remembering import RememberingNet
from ..runtime.graph import Graph
from .auto.curve import Point
from .auto.search import Search
from .auto.selection import Selection, build, curve_point, thinned, verify
from .comparison.judge import Judge
from .convert import convert
from .data.samples import Samples
from .data.split import Split
from .data.subset import spread
from .fitting import settings
from .reports.findings import failures
from .tasks.metrics import Metric
from .verification.check import Checker

# Of the fitted samples, at most this many are judged.
_MOST_FITTED = 128
_USUAL_TRIES = 5
# A share of the float model's time that no user would trade accuracy for.
_LEAST_GAIN = 0.005


class RequirementError(NcnnqError):
    """No model meets the limits. `metrics` are those of the one that came nearest."""

    def __init__(self, message: str, metrics: dict[str, float | None]) -> None:
        super().__init__(message)
        self.metrics = metrics


class _Attempt(NamedTuple):
    """A point's metrics on the part of the samples that it fails on, or else on the held-back."""

    figures: dict[str, Metric]
    samples: str
    failures: list[str]

    def values(self, names: Sequence[str]) -> dict[str, float | None]:
        return {name: self.figures[name].value for name in names}

    def margin(self, limits: Mapping[str, float]) -> float:
        values = self.values(list(limits)).items()
        return min(-math.inf if x is None else x - limits[name] for name, x in values)


def meet(
    limits: Mapping[str, float], search: Search, judge: Judge, checker: Checker, split: Split
) -> Selection:
    """Bisect the curve. A few held-back samples pass by luck, so fitted ones must pass too."""
    parts = {"held-back": split.held_back, "fitted": _fitted(judge.samples, split)}
    points = thinned(_worth_trying(search))
    attempts: dict[int, _Attempt] = {}

    @lru_cache(maxsize=2)
    def model(index: int) -> tuple[Graph, RememberingNet]:
        plan = search.plan(points[index])
        # The guard for fp16 is left out: it changes nothing while fp16 is off.
        return build(convert(plan.graph, plan), plan)[1:]

    def passes_on(name: str, index: int) -> bool:
        if not (part := parts[name]):
            return True
        figures = judge.score(*model(index), part)
        missed = failures(limits, figures.values())
        if missed or index not in attempts:
            attempts[index] = _Attempt(figures, counted(len(part), f"{name} sample"), missed)
        if checker.progress:
            checker.progress("trying plans", len(attempts), max(len(attempts), _USUAL_TRIES))
        return not missed

    indices = range(len(points))
    # The first search leaves out the fitted samples, which are more and seldom disagree.
    found = bisect_left(indices, True, key=partial(passes_on, "held-back"))
    if found < len(points) and not passes_on("fitted", found):
        found = bisect_left(
            indices, True, found + 1, key=lambda index: all(passes_on(x, index) for x in parts)
        )
    if found == len(points):
        best = max(attempts.values(), key=lambda attempt: attempt.margin(limits))
        raise RequirementError(
            f"no int8 model meets the requirement, so nothing is written. At best, on "
            f"{best.samples}, {'; '.join(best.failures)}",
            best.values(list(limits)),
        )
    curve = [curve_point(point, point is points[found]) for point in points]
    for index, attempt in attempts.items():
        measured = attempt.values(list(limits))
        curve[index] = replace(curve[index], metrics=measured, meets=not attempt.failures)
    verified = verify("auto", search.plan(points[found]), checker, split.checked)
    return Selection(verified, {"auto": verified.score.overall_db}, curve)


def _fitted(samples: Samples, split: Split) -> Samples:
    """The user's own, without the varied copies."""
    ordered = samples.canonical()
    if samples.carry:
        # Steps that are picked from a stream would not carry their errors on.
        return split.fitted[:_MOST_FITTED]
    others = sorted(set(range(len(ordered))) - set(ordered.positions_of(split.held_back)))
    return ordered.subset(others[index] for index in spread(len(others), _MOST_FITTED))


def _worth_trying(search: Search) -> list[Point]:
    """The points that are clearly cheaper than every more accurate one, from the quickest on."""

    def cost(point: Point) -> float:
        return point.time + settings.SIZE_PRICE * point.bytes / search.pricer.int8_bytes

    kept = [search.curve[-1]]
    for point in reversed(search.curve):
        if cost(point) < cost(kept[-1]) - _LEAST_GAIN:
            kept.append(point)
    return kept[::-1]
