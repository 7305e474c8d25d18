"""ncnn's .bin: the layers' arrays one after another, each padded to four bytes."""

import math

import numpy as np

from ..errors import ModelError
from ..files import Readable, read_bytes, source_name
from ..graph import Graph
from ..layer import FP16_MAX, FP16_SMALLEST_NORMAL, Array, Layer, Weight
from ..layers.blocks import BlockQuantizable

TAG_FP32 = 0
TAG_FP16 = 0x01306B47
TAG_INT8 = 0x000D4B38
TAG_FP32_ALTERNATIVE = 0x0002C056
# Any other tag means 256 floats followed by one index byte per weight.
_TAGGED_TYPES = {TAG_FP32: "<f4", TAG_FP32_ALTERNATIVE: "<f4", TAG_FP16: "<f2", TAG_INT8: "i1"}


class _Cursor:
    def __init__(self, content: bytes) -> None:
        self.content = content
        self.position = 0
        self.tags_blocks = False

    def take(self, dtype: str, count: int) -> Array:
        size = np.dtype(dtype).itemsize * count
        end = self.position + size + -size % 4
        if end > len(self.content):
            raise EOFError(end - len(self.content))
        array = np.frombuffer(self.content, dtype, count, self.position)
        self.position = end
        return array

    def take_weight(self, weight: Weight) -> Array:
        count = math.prod(weight.shape)
        if weight.packed:
            # Only the tag itself tells ncnn's two layouts apart.
            if self.content.startswith(TAG_INT8.to_bytes(4, "little"), self.position):
                self.position += 4
                self.tags_blocks = True
            return self.take("u1", count).reshape(weight.shape)
        tag = int(self.take("<u4", 1)[0]) if weight.tagged else TAG_FP32
        if tag in _TAGGED_TYPES:
            array = self.take(_TAGGED_TYPES[tag], count)
        else:
            array = self.take("<f4", 256)[self.take("u1", count)]
        if tag != TAG_INT8:
            array = array.astype(np.float32, copy=False)
        return array.reshape(weight.shape)


def read_weights(graph: Graph, source: Readable, whole: bool = True) -> None:
    """Give the graph's layers their arrays, as float32 or int8. A failure changes nothing.

    Unless the graph is `whole`, the file may go on after them.
    """
    name = source_name(source, "bin")
    cursor = _Cursor(read_bytes(source))
    loaded: dict[Layer, dict[str, Array]] = {}
    for layer in graph:
        for weight in layer.weight_layout():
            if min(weight.shape, default=1) < 1:
                raise layer.error(f"its parameters give {weight.name} the shape {weight.shape}")
            try:
                loaded.setdefault(layer, {})[weight.name] = cursor.take_weight(weight)
            except EOFError as missing:
                raise ModelError(
                    f"{name} is too short for its .param: it ends {missing} bytes before the end "
                    f"of the {weight.name} of layer {layer.name} ({layer.type_name})"
                ) from None
    if whole and (surplus := len(cursor.content) - cursor.position):
        last = next(reversed(loaded), None)
        place = f"after the last weights, those of layer {last.name}" if last else "unread"
        raise ModelError(f"{name} is too long for its .param: {surplus} bytes are left {place}")
    for layer, weights in loaded.items():
        layer.weights = weights
        if isinstance(layer, BlockQuantizable):
            layer.tags_blocks = cursor.tags_blocks


def survives_fp16(array: Array) -> bool:
    """Whether fp16 keeps this array's largest values: neither overflow nor underflow."""
    peak = float(max(array.max(), -array.min()))
    return peak == 0 or FP16_SMALLEST_NORMAL <= peak <= FP16_MAX


def encode_weights(graph: Graph, *, fp16: bool = False) -> bytes:
    """The .bin. With `fp16`, tagged float arrays are stored so wherever they survive it."""
    chunks: list[bytes] = []
    for layer in graph:
        for weight in layer.weight_layout():
            array = layer.weights.get(weight.name)
            if array is None or array.size != math.prod(weight.shape):
                raise layer.error(f"it needs a {weight.name} array of shape {weight.shape}")
            tag = TAG_FP32
            if weight.tagged:
                if array.dtype == np.int8 or weight.packed:
                    tag = TAG_INT8
                elif fp16 and survives_fp16(array):
                    tag = TAG_FP16
                chunks.append(tag.to_bytes(4, "little"))
            stored_as = "u1" if weight.packed else _TAGGED_TYPES[tag]
            content = array.astype(stored_as, copy=False).tobytes()
            chunks += [content, bytes(-len(content) % 4)]
    return b"".join(chunks)
