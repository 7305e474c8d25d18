"""Rewriting a float graph as the int8 graph that a plan describes."""

import numpy as np

from ..runtime.compatibility.remedies import check_release, mend, oldest_release
from ..runtime.graph import Graph
from ..runtime.layers.weighted import REQUANTIZE, Quantizable
from .analysis.shapes import stated_shapes
from .plan.decisions import plannable_layers
from .plan.plan import Plan


def convert(graph: Graph, plan: Plan) -> Graph:
    """An int8 copy of `graph`, ready to be written."""
    plan.check_is_for(graph)
    graph, decisions = graph.copy(), plan.int8_layers
    for layer in plannable_layers(graph):
        if layer.name in decisions:
            int8 = decisions[layer.name].apply(layer)
            if isinstance(int8, Quantizable) and layer.name in plan.output_scales:
                int8.int8_scale_term += REQUANTIZE
                int8.weights["output_scale"] = np.array(
                    [plan.output_scales[layer.name]], np.float32
                )
            graph.replace(layer, int8)
    return mend(graph, plan.shapes, plan.release)


def for_release(graph: Graph, release: int | None = None) -> tuple[Graph, int]:
    """A model that is written without samples, clear of ncnn's faults; and its oldest release."""
    shapes = stated_shapes(graph)
    check_release(graph, release, shapes)
    mended = mend(graph, shapes, release)
    return mended, oldest_release(mended, shapes)
