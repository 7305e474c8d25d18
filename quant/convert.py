"""Rewriting a float graph as the int8 graph that a plan describes."""

from collections.abc import Container

import numpy as np

from ..runtime.compatibility.limits import clamps_at_minus_128
from ..runtime.compatibility.remedies import check_release, mend, oldest_release
from ..runtime.graph import Graph
from ..runtime.layers.activations import Activation
from ..runtime.layers.primitives import INT8_MAX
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
                int8 = _requantizing(int8, plan.output_scales[layer.name])
            graph.replace(layer, int8)
    graph = mend(graph, plan.shapes, plan.release)
    rename_blobs(graph, plan.rescaled, "rescaled")
    return graph


def rename_blobs(graph: Graph, blobs: Container[str], suffix: str) -> None:
    """Rename blobs and their copies, so that an app cannot extract them for what they were."""
    changed = [x for x in graph.blob_names if x in blobs or graph.origin(x) in blobs]
    for blob in changed:
        name = f"{blob}_{suffix}"
        graph.rename_blob(blob, graph.unused_name(name) if graph.has_blob(name) else name)


def _requantizing(layer: Quantizable, scale: float) -> Quantizable:
    layer.int8_scale_term += REQUANTIZE
    layer.weights["output_scale"] = np.array([scale], np.float32)
    if layer.activation != Activation.CLIP:
        return layer
    # The clamp to ±127 may do the Clip's work, and ncnn's quick depthwise kernels take no Clip.
    low, high = np.multiply(layer.activation_params[:2], scale)
    bare = layer.copy()
    del bare.activation_type, bare.activation_params
    is_idle = min(-low, high) > INT8_MAX - 0.5
    return bare if is_idle and not clamps_at_minus_128(layer) else layer


def for_release(graph: Graph, release: int | None = None) -> tuple[Graph, int]:
    """A model that is written without samples, clear of ncnn's faults; and its oldest release."""
    shapes = stated_shapes(graph)
    check_release(graph, release, shapes)
    mended = mend(graph, shapes, release)
    return mended, oldest_release(mended, shapes)
