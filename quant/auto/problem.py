"""Measuring all that the methods decide from."""

import math
from collections.abc import Iterable
from typing import Any

from ...runtime.graph import Graph
from ..analysis.scoring import Scorer, find_parts
from ..calibration.collect import blob_shapes, collect
from ..calibration.methods import OBSERVING_METHODS
from ..calibration.tokens import observe_tokens
from ..data.samples import Samples
from ..data.streams import without_states
from ..fitting.draft import Problem
from ..parallel.mapping import Progress
from ..plan.decisions import calibrated_layers


def measure(
    graph: Graph,
    samples: Samples,
    method: str,
    keep_blobs: Iterable[str] = (),
    threads: int | None = None,
    progress: Progress | None = None,
    scheduler: Any = None,
    original: Graph | None = None,
) -> Problem:
    """Run the float model over `samples`. It is scored on blobs that the `original` has too."""
    kept, shapes = list(keep_blobs), blob_shapes(graph, samples)
    sizes = (
        {blob: math.prod(x) for blob, x in blob_shapes(original, samples).items()}
        if original
        else {}
    )
    known = {blob for blob, x in shapes.items() if not original or sizes.get(blob) == math.prod(x)}
    results = without_states(dict.fromkeys([*graph.result_names, *kept]), samples.carry)
    scorer = Scorer(find_parts(graph, results, shapes, known))
    layers = [layer for layer in calibrated_layers(graph) if layer.inputs[0] in shapes]
    windows = method in OBSERVING_METHODS
    statistics = collect(
        graph, layers, samples, threads, progress, scheduler, results=scorer.blobs, windows=windows
    )
    if method == "auto":
        statistics.tokens = observe_tokens(graph, shapes, samples, threads, progress)
    return Problem(graph, shapes, scorer, samples, statistics, threads, progress, kept)
