"""Each method's model, and the choice between `auto`'s and the baselines'."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from ...runtime.formats.ncnn import encode_ncnn, read_ncnn
from ...runtime.graph import Graph
from ..analysis.check import Score, score_models
from ..analysis.scoring import Scorer, find_parts
from ..calibration.collect import blob_shapes, collect
from ..calibration.methods import OBSERVING_METHODS, decide
from ..convert import convert
from ..data.samples import Samples
from ..data.split import spread
from ..fitting.draft import Problem
from ..fitting.technique import Technique
from ..parallel.mapping import Progress
from ..plan.decisions import calibrated_layers
from ..plan.plan import Plan, make_plan
from .search import search

# What `auto` is never worse than.
BASELINES = ("kl", "minmax")
_MOST_RECHECKED = 64


class Converted(NamedTuple):
    """A method's plan, the files that it gives, and the model as read back from those."""

    method: str
    plan: Plan
    files: tuple[bytes, bytes]
    graph: Graph


def measure(
    graph: Graph,
    samples: Samples,
    method: str,
    keep_blobs: Iterable[str] = (),
    threads: int | None = None,
    progress: Progress | None = None,
    scheduler: Any = None,
) -> Problem:
    """Run the float model over `samples`."""
    kept = list(keep_blobs)
    shapes = blob_shapes(graph, samples)
    scorer = Scorer(find_parts(graph, dict.fromkeys([*graph.output_names, *kept]), shapes))
    layers = [layer for layer in calibrated_layers(graph) if layer.inputs[0] in shapes]
    windows = method in OBSERVING_METHODS
    statistics = collect(
        graph, layers, samples, threads, progress, scheduler, results=scorer.blobs, windows=windows
    )
    return Problem(graph, shapes, scorer, samples, statistics, threads, progress, kept)


def plan_with(problem: Problem, method: str, techniques: Sequence[Technique] = ()) -> Plan:
    if method == "auto":
        return search(problem, techniques)
    graph, statistics = problem.graph, problem.statistics
    decisions = {**decide(graph, statistics, method, problem.threads), **problem.settled}
    return make_plan(graph, decisions, problem.keep_blobs, statistics.histograms, problem.shapes)


def select(
    problem: Problem, method: str, techniques: Sequence[Technique], held_back: Samples
) -> dict[str, tuple[Converted, Score]]:
    """The method's model and, for `auto`, the baselines': from best to worst."""
    converted = {}
    for name in (method, *BASELINES) if method == "auto" else (method,):
        plan = plan_with(problem, name, techniques)
        files = encode_ncnn(convert(plan.graph, plan), fp16=True)
        converted[name] = Converted(name, plan, files, read_ncnn(*files))
    models = {name: item.graph for name, item in converted.items()}
    graph, scorer, threads = problem.graph, problem.scorer, problem.threads
    outputs = [x for x in (*graph.output_names, *problem.keep_blobs) if x in problem.shapes]
    scores = score_models(graph, models, scorer, held_back, outputs, threads, problem.progress)
    ranking = sorted(scores, key=lambda name: -scores[name].overall_db)
    if ranking[0] != method:
        # A few held-back samples can miss all that a baseline clips. It must win on others too.
        fitted = problem.samples.subset(spread(len(problem.samples), _MOST_RECHECKED))
        again = score_models(graph, models, scorer, fitted, [], threads, problem.progress)
        ranking.sort(key=lambda name: again[name].overall_db < again[method].overall_db)
    return {name: (converted[name], scores[name]) for name in ranking}
