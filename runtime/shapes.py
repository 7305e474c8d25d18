"""What is known of each blob's shape and type, whatever the size of the input.

A rewrite that relied on the shapes of one run could be wrong at another size.
"""

from collections.abc import Mapping

from .graph import Graph
from .layer import PartialShape, Passes, Shape
from .layers.joining import Concat
from .layers.recurrent import Embed
from .layers.wiring import Input


def rank_taken(graph: Graph, blob: str) -> int | None:
    """The number of axes that the layers after `blob` need it to have, if they tell."""
    pending, seen = [blob], set()
    while pending:
        for layer in graph.readers(pending.pop()):
            if layer.input_rank:
                return layer.input_rank
            if (layer.keeps_shape or layer.keeps_rank) and layer not in seen:
                seen.add(layer)
                pending += layer.outputs
    return None


def partial_shapes(graph: Graph, input_shapes: Mapping[str, Shape]) -> dict[str, PartialShape]:
    """Of `input_shapes`, only the number of axes is relied on."""
    shapes: dict[str, PartialShape] = {}
    for layer in graph:
        if isinstance(layer, Input):
            for blob in layer.outputs:
                is_image = any(reader.input_rank == 3 for reader in graph.readers(blob))
                rank = len(input_shapes.get(blob) or layer.shape or ()) or (3 if is_image else 0)
                shapes[blob] = (None,) * rank
        else:
            shape = layer.partial_shape([shapes[blob] for blob in layer.inputs])
            shapes.update(dict.fromkeys(layer.outputs, shape))
    return shapes


def int8_blobs(graph: Graph) -> set[str]:
    """The blobs that hold int8 rather than floats."""
    blobs: set[str] = set()
    for layer in graph:
        if layer.gives_int8(takes_int8=not blobs.isdisjoint(layer.inputs)):
            blobs.update(layer.outputs)
    return blobs


def id_blobs(graph: Graph) -> set[str]:
    """The blobs that hold int32 ids on their way to an Embed."""
    blobs: set[str] = set()
    for layer in reversed(list(graph)):
        moves_values = layer.passes & (Passes.VALUES | Passes.MOVED_GAIN)
        if isinstance(layer, Embed) or (moves_values and not blobs.isdisjoint(layer.outputs)):
            blobs.update(layer.inputs if isinstance(layer, Concat) else layer.inputs[:1])
    return blobs
