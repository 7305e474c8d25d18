"""What a layer costs in multiply-adds, bytes and time, from its shapes alone."""

import math
from collections.abc import Mapping

from ...runtime.graph import Graph
from ...runtime.layer import Layer, Shape
from ...runtime.layers.products import SelfScaling
from ...runtime.layers.weighted import Weighted

# Times in stock ncnn, in units of one int8 multiply-add: for each value that a weighted layer
# reads or writes, and for each value that passes a Scale layer.
_TIME_PER_VALUE = 40
SCALE_TIME_PER_VALUE = 12


def multiply_adds(layer: Layer, shapes: Mapping[str, Shape]) -> int:
    """0 for a layer that cannot run."""
    if not all(blob in shapes for blob in layer.inputs + layer.outputs):
        return 0
    return layer.multiply_adds([shapes[blob] for blob in layer.inputs], shapes[layer.outputs[0]])


def int8_share(graph: Graph, shapes: Mapping[str, Shape]) -> float:
    """Of all multiply-adds, the share that runs in int8."""
    counts = {layer: multiply_adds(layer, shapes) for layer in graph}
    int8 = sum(count for layer, count in counts.items() if layer.is_quantized)
    return int8 / max(sum(counts.values()), 1)


def weight_count(layer: Layer) -> int:
    """How many of the layer's weights its int8 form stores in one byte rather than two."""
    if isinstance(layer, SelfScaling):
        return sum(math.prod(matrix.shape) for matrix in layer.matrices())
    return layer.weights["weight"].size if "weight" in layer.weights else 0


def stored_bytes(layer: Layer) -> int:
    """The layer's part of the .bin, with float weights in fp16."""
    return sum(
        math.prod(item.shape) * (min(layer.weights[item.name].itemsize, 2) if item.tagged else 4)
        for item in layer.weight_layout()
    )


def float_growth(layer: Layer) -> int:
    """The bytes that a float layer has over its int8 form."""
    return max(stored_bytes(layer) - stored_bytes(layer.to_int8(layer.weight_scales(), 1)), 0)


def float_delay(layer: Layer, shapes: Mapping[str, Shape]) -> int:
    """The time that float adds. A depthwise convolution waits for memory in either form."""
    depthwise = isinstance(layer, Weighted) and 1 < layer.groups == layer.num_output
    return 0 if depthwise else multiply_adds(layer, shapes)


def running_time(graph: Graph, shapes: Mapping[str, Shape]) -> int:
    time = 0
    for layer in graph:
        if count := multiply_adds(layer, shapes):
            values = sum(math.prod(shapes[blob]) for blob in layer.inputs + layer.outputs)
            time += count + _TIME_PER_VALUE * values
    return time
