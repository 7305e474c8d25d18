"""The methods that decide each layer from what was measured at its own input."""

from ...runtime.compatibility.limits import MAX_INPUT_SCALE, upstream_weight_limit
from ...runtime.graph import Graph
from ...runtime.layers.weighted import Quantizable
from ...runtime.threads import ordered_map
from ..plan.decisions import (
    Decision,
    FloatLayer,
    Int8Layer,
    calibrated_layers,
    input_scale,
    plannable_layers,
)
from .collect import Statistics
from .easyquant import tune_scales
from .thresholds import THRESHOLDS, gaussian_clip_ratio

METHODS = ("auto", "eq", *THRESHOLDS)
# These need the layers' windows as well as their histograms.
OBSERVING_METHODS = ("auto", "eq")


def decide(
    graph: Graph, statistics: Statistics, method: str, threads: int | None = None
) -> dict[str, Decision]:
    """By `eq`, or by one of THRESHOLDS."""
    histograms = statistics.histograms
    distinct = set(histograms.values())
    found = ordered_map(THRESHOLDS["kl" if method == "eq" else method], distinct, threads)
    thresholds = dict(zip(distinct, found, strict=True))

    def calibrate(layer: Quantizable) -> Decision:
        if layer.name not in histograms:
            return FloatLayer("it needs calibration data")
        limit = upstream_weight_limit(layer)
        clip = gaussian_clip_ratio(layer.scale_groups().shape[1], limit) if method == "aciq" else 1
        scale = input_scale(thresholds[histograms[layer.name]])
        start = Int8Layer(tuple(layer.weight_scales(limit / clip)), scale)
        # A layer whose scale is too large will stay float.
        if method == "eq" and scale <= MAX_INPUT_SCALE:
            return tune_scales(layer, statistics.observations[layer.name], start)
        return start

    calibrated = calibrated_layers(graph)
    decisions = dict(zip(calibrated, ordered_map(calibrate, calibrated, threads), strict=True))
    return {x.name: item for x, item in decisions.items()} | {
        x.name: Int8Layer(() if x.needs_calibration else tuple(x.weight_scales()))
        for x in plannable_layers(graph)
        if x not in decisions
    }
