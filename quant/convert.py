"""Rewriting a float graph as the int8 graph that a plan describes."""

import numpy as np

from ..runtime.compatibility.rules import CLAMPS_AT_MINUS_128
from ..runtime.graph import Graph
from ..runtime.layers.activations import Activation
from ..runtime.layers.primitives import INT8_MAX
from ..runtime.layers.weighted import REQUANTIZE, Quantizable
from .plan.decisions import plannable_layers
from .plan.plan import Plan


def convert(graph: Graph, plan: Plan) -> Graph:
    """An int8 copy of `graph`."""
    plan.check_is_for(graph)
    graph, decisions = graph.copy(), plan.int8_layers
    for layer in plannable_layers(graph):
        if layer.name in decisions:
            int8 = decisions[layer.name].apply(layer)
            if isinstance(int8, Quantizable) and layer.name in plan.output_scales:
                int8 = _requantizing(int8, plan.output_scales[layer.name])
            graph.replace(layer, int8)
    return graph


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
    return bare if is_idle and not CLAMPS_AT_MINUS_128.applies(bare, {}) else layer
