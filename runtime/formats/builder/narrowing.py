"""Computing only the tokens that are kept.

A classifier reads one token of its last block. All that works token by token there, and the
queries of its attention, need no other.
"""

from collections import Counter

from ...layer import Layer
from ...layers.arithmetic import BinaryOp
from ...layers.attention import MultiHeadAttention
from ...layers.elementwise import Elementwise
from ...layers.matrix import Gemm
from ...layers.normalization import LayerNorm, RMSNorm
from ...layers.regions import Crop
from .axes import crop
from .core import Builder, Value
from .sizes import is_fixed


def narrow_tokens(builder: Builder, last: Layer) -> Value | None:
    """For a Crop of some rows: the layers before it, on those rows alone."""
    if not isinstance(last, Crop) or len(last.inputs) > 1 or last.axes != (0,):
        return None
    shape = builder.stored[last.outputs[0]]
    if len(shape) != 2 or not is_fixed(*shape):
        return None
    layers = _only_for(builder, last)
    if not any(isinstance(layer, Gemm) for layer in layers):
        return None
    narrow: dict[str, Value] = {}

    def rows_of(blob: str) -> Value:
        if blob not in narrow:
            narrow[blob] = crop(builder.whole(blob), 0, last.starts[0], last.ends[0])
        return narrow[blob]

    for layer in layers:
        builder.scope = layer.name
        twin = layer.copy()
        if isinstance(layer, MultiHeadAttention):
            sources, masks = layer.inputs[: layer.source_count], layer.inputs[layer.source_count :]
            query, *masks = (rows_of(blob).blob for blob in (sources[0], *masks))
            twin.inputs = [query, *(sources[1:] or sources), *masks]
        else:
            twin.inputs = [rows_of(blob).blob for blob in layer.inputs]
        twin.outputs = [blob := builder.next_blob()]
        builder.graph.append(twin)
        stored = (shape[0], builder.stored[layer.outputs[0]][1])
        narrow[layer.outputs[0]] = builder.view(blob, stored, stored, [(0,), (1,)])
    return narrow[last.inputs[0]]


def _only_for(builder: Builder, last: Layer) -> list[Layer]:
    """The layers that work row by row, and whose results go to `last` alone, in running order."""
    reads = Counter(last.inputs)
    found: list[Layer] = []
    for layer in reversed(list(builder.graph)):
        blob = layer.outputs[0]
        if 0 < reads[blob] == builder.readers[blob] and _is_by_row(builder, layer):
            found.insert(0, layer)
            # Attention needs all of its keys.
            reads.update([] if isinstance(layer, MultiHeadAttention) else layer.inputs)
    return found


def _is_by_row(builder: Builder, layer: Layer) -> bool:
    if isinstance(layer, MultiHeadAttention):
        return all(len(builder.stored[blob]) == 2 for blob in layer.inputs)
    if isinstance(layer, BinaryOp):
        return len({builder.stored[blob] for blob in layer.inputs}) == 1
    return isinstance(layer, Gemm | LayerNorm | RMSNorm | Elementwise)
