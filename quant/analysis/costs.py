"""What a layer costs in multiply-adds and bytes. quant/latency has its time."""

import math
from collections.abc import Mapping

from ...runtime.graph import Graph
from ...runtime.layer import Layer, Shape
from ...runtime.layers.products import SelfScaling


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
    """The layer's part of the .bin, with float weights in fp16. It reads only parameters."""
    size = sum(math.prod(x.shape) * (2 if x.tagged else 4) for x in layer.weight_layout())
    return size - weight_count(layer) if layer.is_int8 else size
