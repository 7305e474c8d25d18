"""Attention masks that fp16 can hold.

Models hide a score by adding -1e9 or less, times a mask of 0 and 1. A phone computes that in
fp16, where the factor is infinite and its product with 0 is NaN.
"""

import numpy as np

from ...graph import Graph
from ...layer import Layer
from ...layers.arithmetic import Binary, BinaryOp
from ...layers.elementwise import Clip
from ...layers.joining import MemoryData

# The exponential of this is 0 in float32, and three of them still add up to an fp16 number.
MASKING = -16384.0
# A constant below this is taken for a mask, rather than a number that counts.
HIDING = -1e8
_MOVING = {"Reshape", "Flatten", "Permute", "Crop", "Tile", "Concat"}
_KEEPING = (Binary.ADD, Binary.MUL, Binary.MIN, Binary.MAX)
# A mask that is scaled by less than this might no longer hide.
_SMALLEST_GAIN = 1 / 32


def soften_masks(graph: Graph, outputs: set[str]) -> None:
    """Make `MASKING` of each huge negative constant that only a Softmax sees."""
    for layer in graph:
        if isinstance(layer, MemoryData):
            [(name, values)] = layer.weights.items()
            if values.min() <= HIDING and _only_masks(graph, layer, outputs):
                layer.weights[name] = np.where(values <= HIDING, np.float32(MASKING), values)
        elif isinstance(layer, BinaryOp) and _hides(layer) and _only_masks(graph, layer, outputs):
            layer.b = MASKING


def _hides(layer: BinaryOp) -> bool:
    return bool(layer.with_scalar) and layer.b <= HIDING and layer.op_type in _KEEPING


def _only_masks(graph: Graph, layer: Layer, outputs: set[str]) -> bool:
    pending, seen = [layer], set()
    while pending:
        [blob] = pending.pop().outputs
        if blob in outputs:
            return False
        for reader in graph.consumers(blob):
            # Further inputs of these layers only lend their shapes.
            lends_shape = reader.type_name in ("Crop", "Reshape") and reader.inputs[0] != blob
            if reader.type_name == "Softmax" or lends_shape or _clears(reader) or reader in seen:
                continue
            if not _keeps_hiding(reader):
                return False
            seen.add(reader)
            pending.append(reader)
    return True


def _clears(layer: Layer) -> bool:
    return isinstance(layer, Clip) and layer.min == layer.max


def _keeps_hiding(layer: Layer) -> bool:
    if not isinstance(layer, BinaryOp):
        return layer.type_name in _MOVING
    if layer.with_scalar and layer.op_type == Binary.MUL:
        return layer.b >= _SMALLEST_GAIN
    if layer.with_scalar and layer.op_type == Binary.DIV:
        return 0 < layer.b <= 1 / _SMALLEST_GAIN
    return layer.op_type in _KEEPING
