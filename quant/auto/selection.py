"""From plans to files, and the choice of the one that is written."""

from collections.abc import Container, Iterator, Sequence
from typing import NamedTuple

from ...runtime.compatibility.remedies import mend
from ...runtime.errors import ModelError
from ...runtime.execution.ncnn_wheel import StockNet, missing_layer
from ...runtime.execution.remembering import RememberingNet
from ...runtime.formats.ncnn import encode_ncnn, read_ncnn
from ...runtime.graph import Graph
from ...runtime.net import Net
from ...runtime.shapes import int8_blobs
from ..analysis.metrics import decibels
from ..calibration.methods import decide
from ..convert import convert
from ..data.samples import Samples
from ..data.subset import spread
from ..fitting import settings
from ..fitting.draft import Problem
from ..fitting.technique import Technique
from ..plan.plan import Plan
from ..record import CurvePoint
from ..verification.check import Checker, Score
from ..verification.fp16 import Guarded, guard_fp16
from .curve import Point
from .search import Search

# What `auto` is never clearly worse than.
BASELINES = ("kl", "minmax")
_MOST_RECHECKED = 64
# Bisection takes five steps for this many.
_MOST_POINTS = 31


class Verified(NamedTuple):
    """A plan, the bytes that it gives, and how those score in stock ncnn."""

    method: str
    plan: Plan
    files: tuple[bytes, bytes]
    graph: Graph
    score: Score
    fp16: Guarded
    net: RememberingNet


class Selection(NamedTuple):
    """The model to write, the score of each method that was tried, and `auto`'s trade-off."""

    verified: Verified
    scores: dict[str, float]
    curve: list[CurvePoint]


def plan_by(problem: Problem, method: str) -> Plan:
    """By any method but `auto`."""
    decisions = decide(problem.graph, problem.statistics, method, problem.threads)
    return problem.plan(problem.graph, {**decisions, **problem.settled})


def verify(method: str, plan: Plan, checker: Checker, samples: Samples) -> Verified:
    guarded = guard_fp16(convert(plan.graph, plan), checker, samples)
    files, graph, net = build(guarded.graph, plan)
    return Verified(method, plan, files, graph, checker.score(net, samples), guarded, net)


def build(converted: Graph, plan: Plan) -> tuple[tuple[bytes, bytes], Graph, RememberingNet]:
    """The files, the graph that is read back from them, and stock ncnn with them loaded."""
    graph = mend(converted, plan.shapes, plan.release)
    _rename_blobs(graph, plan.rescaled, "rescaled")
    _rename_blobs(graph, set(filter(plan.graph.has_blob, int8_blobs(graph))), "int8")
    files = encode_ncnn(graph, fp16=True)
    graph = read_ncnn(*files)
    # The wheel has no place for some custom layers.
    net = Net(graph, threads=1) if missing_layer(graph) else StockNet(graph, files=files)
    return files, graph, RememberingNet(net)


def _rename_blobs(graph: Graph, blobs: Container[str], suffix: str) -> None:
    """Rename blobs and their copies, so that an app cannot extract them for what they were."""
    changed = [x for x in graph.blob_names if x in blobs or graph.origin(x) in blobs]
    for blob in changed:
        name = f"{blob}_{suffix}"
        graph.rename_blob(blob, graph.unused_name(name) if graph.has_blob(name) else name)


def select(
    problem: Problem, techniques: Sequence[Technique], checker: Checker, held_back: Samples
) -> Selection:
    """The first of `auto`'s plans that is sound, or a clearly better baseline."""
    search = Search(problem, techniques)
    point, best = max(_until_sound(search, checker, held_back), key=lambda x: _overall(x[1]))
    plans = {name: plan_by(problem, name) for name in BASELINES}
    models = {name: convert(x.graph, x) for name, x in plans.items() if x.int8_layers}
    scores = {name: x.overall_db for name, x in checker.scores(models, held_back).items()}
    scores = {"auto": _overall(best), **scores}
    name = max(scores, key=scores.__getitem__)
    if scores[name] > scores["auto"] + settings.BASELINE_MARGIN_DB:
        fitted = problem.samples.subset(spread(len(problem.samples), _MOST_RECHECKED))
        again = checker.scores({"auto": best.graph, name: models[name]}, fitted)
        if again[name].overall_db > again["auto"].overall_db + settings.BASELINE_MARGIN_DB:
            best = verify(name, plans[name], checker, held_back)
    curve = [
        curve_point(x, x is point and best.method == "auto") for x in thinned(search.curve, point)
    ]
    return Selection(best, scores | {best.method: _overall(best)}, curve)


def thinned(curve: Sequence[Point], keep: Point | None = None) -> list[Point]:
    """Evenly spread points, with both ends."""
    steps = _MOST_POINTS - 1
    wanted = {step * (len(curve) - 1) // steps for step in range(_MOST_POINTS)}
    return [point for index, point in enumerate(curve) if index in wanted or point is keep]


def curve_point(point: Point, chosen: bool) -> CurvePoint:
    expected = round(float(decibels(1, point.noise)), 2)
    return CurvePoint(round(float(point.time), 4), int(point.bytes), expected, chosen)


def _until_sound(
    search: Search, checker: Checker, held_back: Samples
) -> Iterator[tuple[Point, Verified]]:
    for number, (point, plan) in enumerate(search.plans()):
        if number and not plan.int8_layers:
            return
        yield point, (verified := verify("auto", plan, checker, held_back))
        if _overall(verified) >= settings.SOUND_DB:
            return


def _overall(verified: Verified) -> float:
    return verified.score.overall_db


def refuse_if_useless(verified: Verified, is_forced: bool) -> Iterator[str]:
    """A user who chose the method or the layers gets a poor model too, with a warning."""
    plan, score = verified.plan, _overall(verified)
    if not plan.int8_layers:
        reasons = [f"{name}: {why}" for name, why in plan.float_reasons.items()]
        cause = "; ".join(reasons[:3]) or "no layer of this model has an int8 form"
        raise ModelError(f"nothing would be int8, so nothing is written. {cause}")
    if score >= settings.USABLE_DB:
        return
    finding = f"the int8 model's outputs are only {score:.1f} dB above its error"
    if is_forced:
        yield f"This model is POOR: {finding}. The default settings would keep more in float."
        return
    in_own_runtime = verified.fp16.fp32_db
    cause = "Are the samples like each other, and prepared as in training?"
    if in_own_runtime >= score + settings.USABLE_DB:
        cause = (
            f"By ncnn's own arithmetic it should be {in_own_runtime:.0f} dB, so stock ncnn gets a "
            "layer wrong. --outputs and --keep-float can find it."
        )
    raise ModelError(f"nothing is written: even with most layers in float, {finding}. {cause}")
