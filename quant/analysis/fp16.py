"""A model as ncnn on ARM runs it by default: with its blobs in fp16."""

import numpy as np

from ...runtime.graph import Graph
from ...runtime.layer import FP16_MAX, FP16_SMALLEST_NORMAL, Array, Layer
from ...runtime.layers.wiring import Split


class RoundToHalf(Layer):
    """What storing a float blob in fp16 does to it."""

    traced = True

    def forward(self, *inputs: Array) -> Array:
        x = inputs[0]
        if x.dtype == np.int8:
            return x
        # Veltkamp's split keeps 11 bits. Adding 0.75 leaves the steps of fp16's subnormals.
        spread_out = x * 8193.0
        normal, subnormal = spread_out - (spread_out - x), (x + 0.75) - 0.75
        size = np.abs(x)
        finite = np.where(size < FP16_SMALLEST_NORMAL, subnormal, normal)
        return np.where(size > FP16_MAX, x * 1e38, finite)


def as_on_phones(graph: Graph) -> Graph:
    """A copy that keeps its blobs and its input scales in fp16, as ncnn on ARM does by default."""
    layers: list[Layer] = []
    for original in graph:
        layers.append(layer := original.copy())
        if "input_scale" in layer.weights:
            scale = layer.weights["input_scale"]
            layer.weights["input_scale"] = scale.astype(np.float16).astype(np.float32)
        if layer.inputs and layer.traced and not isinstance(layer, Split):
            # No blob's name has a space in it.
            layer.outputs = [f"{blob} exact" for blob in original.outputs]
            layers += [RoundToHalf(blob, [f"{blob} exact"], [blob]) for blob in original.outputs]
    return Graph(layers)
