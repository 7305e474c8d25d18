"""The trade-off between the outputs' noise and the model's time and size."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ...runtime.errors import DataError
from ...runtime.layers.convolution import Convolution
from ..analysis.costs import multiply_adds
from ..analysis.metrics import decibels
from ..fitting import settings
from ..fitting.draft import Candidate, Problem
from ..plan.decisions import Int8Layer, plannable_layers
from .allocation import Option, trade_offs
from .pricing import Pricer


class Trial(NamedTuple):
    """One of a layer's candidates, and the noise that it alone gives the model's outputs."""

    candidate: Candidate
    noise: float = 0


class Point(NamedTuple):
    """A choice of trials, with what is expected of it."""

    picks: list[int]
    noise: float
    # As a share of the float model's time on the target.
    time: float
    bytes: int


def most_growth(problem: Problem) -> float:
    """By how much float layers may make the .bin grow."""
    is_stream = problem.samples.carry.keys() - problem.graph.cache_names
    convolutions = [x for x in problem.graph if isinstance(x, Convolution)]
    is_along_time = any(x.kernel_w > 1 for x in convolutions) and all(
        x.kernel_h == 1 for x in convolutions
    )
    if is_stream or is_along_time:
        return settings.MOST_GROWTH_OF_SOUND
    return settings.MOST_GROWTH[problem.target.name]


class Choices:
    """The trials of each open layer. The first of each is plain int8."""

    def __init__(self, problem: Problem, pricer: Pricer, trials: Mapping[str, Sequence[Trial]]):
        self.problem, self.pricer, self.trials = problem, pricer, trials
        self.all_int8 = [0] * len(trials)
        self._layers = plannable_layers(problem.graph)

    def curve(self) -> tuple[list[Point], Point]:
        """From the quickest point to the most accurate, and the one that is written by default."""
        growth = most_growth(self.problem)
        # Prices depend on the neighbours' choices, so a first pass settles those.
        first = min(self._points(self.all_int8, growth), key=self._loss)
        small = self._points(first.picks, growth)
        if self.problem.int8_share is not None:
            return small, min(small, key=lambda point: point.noise)
        curve = list(small)
        for growth in settings.RESCUE_GROWTHS:
            least = min(point.noise for point in curve)
            curve += [point for point in self._points(first.picks, growth) if point.noise < least]
        return sorted(curve, key=lambda point: -point.noise), min(small, key=self._loss)

    def chosen(self, picks: Sequence[int]) -> dict[str, Candidate]:
        """With the layers whose scales came with the model."""
        settled = self.problem.settled
        stored = (x for x in self._layers if isinstance(settled.get(x.name), Int8Layer))
        rows = zip(self.trials.items(), picks, strict=True)
        picked = {name: row[pick].candidate for (name, row), pick in rows}
        return {x.name: Candidate.unfitted(x) for x in stored} | picked

    def trade_offs(self, start: Sequence[int], growth: float) -> list[list[int]]:
        """Each layer is priced beside its neighbours' picks in `start`."""
        pricer, share, choice = self.pricer, self.problem.int8_share, self.chosen(start)
        work = {x.name: multiply_adds(x, self.problem.shapes) for x in self._layers}
        options = []
        for name, row in self.trials.items():
            candidates = [trial.candidate for trial in row]
            times = np.divide(pricer.alternatives(name, candidates, choice), pricer.float_seconds)
            sizes = np.divide(list(map(pricer.candidate_bytes, candidates)), pricer.int8_bytes)
            sizes -= sizes[0]
            usages = (
                sizes if share is None else [0 if x.is_int8 else work[name] for x in candidates]
            )
            costs = times + settings.SIZE_PRICE * sizes
            options.append(list(map(Option, (trial.noise for trial in row), costs, usages)))
        plain = self.chosen(self.all_int8)
        if share is None:
            # What the user keeps float does not count against the limit.
            forced = (x for x in self._layers if x.name in self.problem.settled)
            base = {x.name: Candidate.unfitted(x) for x in forced} | plain
            spent = pricer.bytes(base) / pricer.int8_bytes - 1
            return trade_offs(options, max(growth - spent, 0))
        total = sum(multiply_adds(x, self.problem.shapes) for x in self.problem.graph) or 1
        int8 = sum(work[name] for name in plain)
        if share > int8 / total + 1e-9:
            raise DataError(
                f"an int8 share of {share} is out of reach: {1 - int8 / total:.1%} of the "
                "multiply-adds are in layers that are kept float, or cannot be int8"
            )
        return trade_offs(options, max(int8 - share * total, 0))

    def _points(self, start: Sequence[int], growth: float) -> list[Point]:
        found = [x for x in self.trade_offs(start, growth) if self._has_int8(x)]
        return [self._point(picks) for picks in found or [self.all_int8]]

    def _has_int8(self, picks: Sequence[int]) -> bool:
        return any(candidate.is_int8 for candidate in self.chosen(picks).values())

    def _point(self, picks: list[int]) -> Point:
        choice, pricer = self.chosen(picks), self.pricer
        noise = sum(row[pick].noise for row, pick in zip(self.trials.values(), picks, strict=True))
        time = pricer.seconds(choice) / pricer.float_seconds
        return Point(picks, noise, time, pricer.bytes(choice))

    def _loss(self, point: Point) -> float:
        cost = point.time + settings.SIZE_PRICE * point.bytes / self.pricer.int8_bytes
        return settings.PRICE_DB * cost - decibels(1, point.noise + settings.ENOUGH)
