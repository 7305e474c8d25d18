"""From a float model and samples to a plan that a table can hold."""

from collections.abc import Mapping
from typing import Any

from ...runtime.errors import DataError, choose
from ...runtime.graph import Graph
from ...runtime.layers.weighted import Quantizable
from ...runtime.net import Model, as_graph
from ...runtime.threads import ordered_map
from ..data.samples import Data, Preprocess, open_samples
from ..parallel.cluster import workers
from ..parallel.mapping import Progress
from ..plan.decisions import FloatLayer, Int8Layer, Plan, obstacle, plannable_layers
from ..plan.safety import safe_plan
from ..plan.scales import decide, input_scale, scale_groups, weight_limit, weight_scales
from ..plan.weight_only import weight_scale_rows
from .histogram import Histogram, collect_histograms
from .thresholds import THRESHOLDS, gaussian_clip_ratio

# These run the model many times; the others need only the histograms.
SEARCH_METHODS = ("auto", "eq")
METHODS = (*SEARCH_METHODS, *THRESHOLDS)


def calibrate(
    model: Model,
    data: Data = None,
    preprocessing: Preprocess = None,
    *,
    method: str = "auto",
    threads: int | None = None,
    skip_bad: bool = False,
    progress: Progress | None = None,
    scheduler: Any = None,
) -> Plan:
    """Choose scales for `model`. Without `data`, only the layers that need none are planned.

    With a `scheduler`, a Dask address or client, its workers collect the histograms.
    """
    method = choose("the method", method, METHODS)
    if scheduler and method in SEARCH_METHODS:
        raise DataError(
            f"the method {method} runs on one machine; with a scheduler, choose one of "
            + ", ".join(THRESHOLDS)
        )
    graph = as_graph(model)
    layers = plannable_layers(graph)
    if data is None:
        return plan_from_histograms(graph, {})
    samples = open_samples(data, graph, preprocessing, skip_bad=skip_bad, threads=threads)
    if method in SEARCH_METHODS:
        from ..auto.selection import plan_table

        return safe_plan(graph, plan_table(graph, samples.canonical(), method, threads, progress))
    measured = [x for x in layers if isinstance(x, Quantizable) and not obstacle(x)]
    with workers(scheduler, threads) as (executor, count):
        histograms = collect_histograms(graph, measured, samples, count, progress, executor)
    return plan_from_histograms(graph, histograms, method, threads)


def plan_from_histograms(
    graph: Graph,
    histograms: Mapping[str, Histogram],
    method: str = "kl",
    threads: int | None = None,
) -> Plan:
    """The plan that one of THRESHOLDS gives, from the histograms of the layers' inputs."""
    distinct = set(histograms.values())
    thresholds = dict(
        zip(distinct, ordered_map(THRESHOLDS[method], distinct, threads), strict=True)
    )
    plan = Plan(histograms=dict(histograms))
    for layer in plannable_layers(graph):
        decision: Int8Layer | FloatLayer
        if reason := obstacle(layer):
            decision = FloatLayer(reason)
        elif not isinstance(layer, Quantizable):
            decision = Int8Layer(tuple(weight_scale_rows(layer)))
        elif layer.name not in histograms:
            decision = FloatLayer("it needs calibration data")
        else:
            ratio = 1.0
            if method == "aciq":
                ratio = gaussian_clip_ratio(scale_groups(layer).shape[1], weight_limit(layer))
            threshold = thresholds[histograms[layer.name]]
            decision = decide(weight_scales(layer, ratio), input_scale(threshold))
        plan.layers[layer.name] = decision
    return safe_plan(graph, plan)
