"""Other forms of an int8 model's layers, with which each layer can be measured alone."""

from collections.abc import Mapping

import numpy as np

from ....runtime.graph import Graph
from ....runtime.layer import FLOAT_MAX, Array, Layer
from ....runtime.layers.activations import Activation
from ....runtime.layers.blocks import BlockQuantizable
from ....runtime.layers.convolution import Convolution
from ....runtime.layers.elementwise import Clip, ReLU
from ....runtime.layers.primitives import INT8_MAX
from ....runtime.layers.products import SelfScaling
from ....runtime.layers.weighted import REQUANTIZE, Quantizable, per_channel
from ....runtime.net import Net
from ....runtime.shapes import int8_blobs


def dequantized(graph: Graph) -> Graph:
    """The int8 model without the rounding of its blobs. Its weights stay as they were rounded."""
    scales = input_scales(graph)
    return Graph(
        _in_float(x, scales.get(x, 0)) if x.is_quantized else _passing_floats(x) for x in graph
    )


def with_float_outputs(graph: Graph) -> Graph:
    """The int8 model, but with each layer giving floats."""
    layers = [_passing_floats(layer) for layer in graph]
    for layer in layers:
        if isinstance(layer, Quantizable) and layer.requantizes:
            layer.int8_scale_term -= REQUANTIZE
    return Graph(layers)


def with_clips(
    graph: Graph, float_layers: Mapping[str, Layer], inputs: Mapping[str, Array]
) -> Graph:
    """The same model, with a Clip on each layer that leaves its ReLU to requantization's clamp.

    `float_layers` has, by an int8 layer's output, the float model's layer that makes that blob.
    """
    graph = graph.copy()
    bare = {
        layer: sides
        for layer in graph
        if isinstance(layer, Quantizable) and layer.requantizes and not layer.activation_type
        if (sides := _bounded_sides(float_layers.get(layer.outputs[0])))
    }
    if not bare:
        return graph
    levels = Net(graph, 1).run(inputs, [layer.outputs[0] for layer in bare])
    for layer, sides in bare.items():
        limit = INT8_MAX / float(layer.weights["output_scale"][0])
        bounds, values = [-limit, limit], levels[layer.outputs[0]]
        if sides == 1:
            # The blob may be negated. The ReLU's side is the one where values pile up.
            is_low = np.sum(values == -INT8_MAX) >= np.sum(values == INT8_MAX)
            bounds = [-limit, FLOAT_MAX] if is_low else [-FLOAT_MAX, limit]
        layer.activation_type, layer.activation_params = Activation.CLIP, bounds
    return graph


def _bounded_sides(layer: Layer | None) -> int:
    fused = layer.activation if layer else Activation.NONE
    if isinstance(layer, Clip) or fused == Activation.CLIP:
        return 2
    return int(isinstance(layer, ReLU) or fused == Activation.RELU)


def input_scales(graph: Graph) -> dict[Layer, float]:
    """For each layer with a fixed input scale, the scale at which its input is really rounded.

    Where an earlier layer hands it int8, that layer's scale counts, whether or not the two agree.
    """
    narrow = int8_blobs(graph)
    scales: dict[Layer, float] = {}
    for layer in graph:
        if isinstance(layer, Quantizable) and layer.is_int8:
            source = graph.producer(layer.inputs[0])
            while source.inputs and not source.is_int8 and source.inputs[0] in narrow:
                source = graph.producer(source.inputs[0])
            own = layer.weights["input_scale"]
            handed = source.weights.get("output_scale", own) if layer.inputs[0] in narrow else own
            scales[layer] = float(handed[0])
    return scales


def _passing_floats(layer: Layer) -> Layer:
    if layer.type_name in ("Quantize", "Dequantize", "Requantize"):
        raise layer.error("the per-layer analysis cannot take stand-alone int8 conversions")
    return layer.copy()


def _divided(values: Array, scales: Array) -> Array:
    """A scale of zero stands for an all-zero filter."""
    zeros = np.zeros(np.broadcast_shapes(values.shape, scales.shape), np.float32)
    return np.divide(values, scales, out=zeros, where=scales != 0)


def _in_float(layer: Layer, input_scale: float) -> Layer:
    layer = layer.copy()
    if isinstance(layer, BlockQuantizable) and layer.is_blocked:
        layer.weights |= {x.name: layer.block_matrix(x).effective() for x in layer.matrices()}
        layer.int8_scale_term = 0
    elif isinstance(layer, SelfScaling):
        for matrix in layer.matrices():
            scales = layer.weights.pop(matrix.scales.name)
            layer.weights[matrix.name] = _divided(layer.weights[matrix.name], scales)
        layer.int8_scale_term = 0
    elif isinstance(layer, Quantizable):
        if (weight := layer.weights["weight"]).dtype == np.int8:
            scales = per_channel(layer.filter_scales(), weight.ndim)
            layer.weights["weight"] = _divided(weight, scales)
        if isinstance(layer, Convolution):
            # On int8, the pad value is a level.
            layer.pad_value = int(layer.pad_value) / (input_scale or 1)
        layer.int8_scale_term = 0
    return layer
