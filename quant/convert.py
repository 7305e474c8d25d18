"""Rewriting a float graph as the int8 graph that a plan describes."""

from collections.abc import Iterable

import numpy as np

from ..runtime.errors import DataError, suggestion
from ..runtime.graph import Graph
from ..runtime.layer import Layer
from ..runtime.layers.convolution import Convolution, ConvolutionDepthWise
from ..runtime.layers.primitives import quantize
from ..runtime.layers.weighted import REQUANTIZE, Quantizable, per_channel
from .plan.decisions import Int8Layer, Plan, plannable_layers
from .plan.safety import output_scales, safe_plan
from .plan.scales import check_finite
from .plan.weight_only import to_int8

# The values of `int8_scale_term`.
_SCALE_PER_GROUP = 1
_SCALE_PER_FILTER = 2


def convert(graph: Graph, plan: Plan, keep_blobs: Iterable[str] = ()) -> Graph:
    """An int8 copy of `graph`. The blobs in `keep_blobs` stay float, as its outputs do.

    It follows `safe_plan`, which tells why a layer that was planned as int8 may stay float.
    """
    graph = graph.copy()
    layers = {layer.name: layer for layer in plannable_layers(graph)}
    keep_blobs = list(keep_blobs)
    plan = safe_plan(graph, plan, keep_blobs)
    handed_on = output_scales(graph, plan, keep_blobs)
    for name, decision in plan.int8_layers.items():
        if name not in layers:
            raise DataError(f"the model has no layer {name} to quantize{suggestion(name, layers)}")
        layer = int8_layer(layers[name], decision)
        if isinstance(layer, Convolution) and name in handed_on:
            layer.int8_scale_term += REQUANTIZE
            layer.weights["output_scale"] = np.array([handed_on[name]], np.float32)
        graph.replace(layers[name], layer)
    return graph


def int8_layer(layer: Layer, decision: Int8Layer) -> Layer:
    """The int8 form of one layer. It takes and gives float blobs."""
    if not isinstance(layer, Quantizable):
        return to_int8(layer, decision.weight_scales)
    layer = layer.copy()
    grouped = isinstance(layer, ConvolutionDepthWise)
    layer.int8_scale_term = _SCALE_PER_GROUP if grouped else _SCALE_PER_FILTER
    scales = np.asarray(decision.weight_scales[0], np.float32)
    if scales.shape != (layer.weight_scale_count,) or decision.input_scale is None:
        raise layer.error(f"it needs an input scale and {layer.weight_scale_count} weight scales")
    layer.weights["weight_scales"] = scales
    layer.weights["input_scale"] = np.array([decision.input_scale], np.float32)
    weight = decision.weight
    if weight is None:
        check_finite(layer)
        weight = layer.weights["weight"]
        weight = quantize(weight, per_channel(layer.filter_scales(), weight.ndim))
    layer.weights["weight"] = weight.reshape(layer.weight_shape)
    if decision.bias is not None:
        layer.bias_term = 1
        layer.weights["bias"] = np.asarray(decision.bias, np.float32)
    return layer
