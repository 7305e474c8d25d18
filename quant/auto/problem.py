"""Measuring all that the methods decide from."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from ...runtime.graph import Graph
from ..analysis.scoring import Scorer, find_parts
from ..calibration.collect import Statistics, blob_shapes, collect
from ..calibration.methods import OBSERVING_METHODS
from ..calibration.tokens import observe_tokens
from ..data.samples import Samples
from ..data.streams import without_states
from ..fitting.draft import Problem
from ..fitting.technique import Technique
from ..parallel.mapping import Progress
from ..plan.decisions import calibrated_layers
from .screening import slow_in_int8


def pose(
    graph: Graph,
    samples: Samples,
    keep_blobs: Iterable[str] = (),
    threads: int | None = None,
    progress: Progress | None = None,
    original: Graph | None = None,
) -> Problem:
    """The problem, not yet measured. It is scored on blobs that the `original` has too."""
    kept, shapes = list(keep_blobs), blob_shapes(graph, samples)
    sizes = (
        {blob: math.prod(x) for blob, x in blob_shapes(original, samples).items()}
        if original
        else {}
    )
    known = {blob for blob, x in shapes.items() if not original or sizes.get(blob) == math.prod(x)}
    results = without_states(dict.fromkeys([*graph.result_names, *kept]), samples.carry)
    scorer = Scorer(find_parts(graph, results, shapes, known))
    return Problem(graph, shapes, scorer, samples, Statistics({}, {}, []), threads, progress, kept)


def measure(
    problem: Problem, method: str, techniques: Sequence[Technique] = (), scheduler: Any = None
) -> Problem:
    """The problem after its float model has run over the samples. `techniques` are `auto`'s."""
    graph, samples, shapes = problem.graph, problem.samples, problem.shapes
    screened = slow_in_int8(problem, techniques) if method == "auto" else {}
    layers = [layer for layer in calibrated_layers(graph) if layer.inputs[0] in shapes]
    observed = [x for x in layers if method in OBSERVING_METHODS and x.name not in screened]
    running = samples, problem.threads, problem.progress
    statistics = collect(
        graph, layers, *running, scheduler, results=problem.scorer.blobs, observed=observed
    )
    if method == "auto":
        statistics.tokens = observe_tokens(graph, shapes, *running)
    return replace(problem, statistics=statistics, screened=screened)
