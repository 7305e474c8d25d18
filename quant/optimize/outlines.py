"""What is known of a blob's shape whatever the size of the input.

A rewrite that relied on the shapes of one run could be wrong at another size, so the passes ask
here instead. Where in doubt, the answer is "unknown", and the pass does not fire.
"""

from collections.abc import Mapping, Sequence

from ...runtime.graph import Graph
from ...runtime.layer import Layer, Shape
from ...runtime.layers.arithmetic import Bias, BinaryOp, Eltwise, PReLU, Scale
from ...runtime.layers.attention import MultiHeadAttention
from ...runtime.layers.convolution import Convolution, InnerProduct
from ...runtime.layers.elementwise import Elementwise
from ...runtime.layers.interp import Interp
from ...runtime.layers.joining import Concat, DeepCopy, MemoryData, Slice
from ...runtime.layers.matrix import Gemm
from ...runtime.layers.normalization import BatchNorm, GroupNorm, InstanceNorm, LayerNorm
from ...runtime.layers.pooling import Pooling
from ...runtime.layers.reduction import Reduction, Softmax
from ...runtime.layers.regions import Crop, Padding
from ...runtime.layers.shapes import NO_BATCH_AXIS, Flatten, Permute, Reshape
from ...runtime.layers.shuffles import ShuffleChannel
from ...runtime.layers.weighted import Weighted
from ...runtime.layers.wiring import Input, Split

# A shape with None for each size that may vary. It is empty where even the rank is unknown.
Outline = tuple[int | None, ...]

_KEEP_SHAPE = (
    *(Elementwise, Split, DeepCopy, Scale, Bias, PReLU, Eltwise, Softmax, ShuffleChannel),
    *(BatchNorm, GroupNorm, InstanceNorm, LayerNorm),
)


def input_outlines(graph: Graph, input_shapes: Mapping[str, Shape]) -> dict[str, Outline]:
    """An input of no stated shape is taken for an image if a convolution reads it."""
    outlines: dict[str, Outline] = {}
    for layer in graph:
        if isinstance(layer, Input):
            blob = layer.outputs[0]
            is_image = any(isinstance(reader, Convolution) for reader in graph.readers(blob))
            rank = len(input_shapes.get(blob) or layer.shape or ()) or 3 * is_image
            outlines[blob] = (None,) * rank
    return outlines


def is_pointwise(layer: Layer) -> bool:
    """Whether ncnn runs this layer as an InnerProduct when it gets a vector."""
    return type(layer) is Convolution and layer.has_stored_weight and layer.kernel == (1, 1)


def reduced_axes(layer: Reduction, rank: int) -> set[int]:
    everything = layer.reduce_all or rank == 1
    return set(range(rank)) if everything else {axis % rank for axis in layer.axes}


def infer_outline(layer: Layer, inputs: Sequence[Outline]) -> Outline:
    """The outline of each of the layer's outputs."""
    x = inputs[0] if inputs else ()
    rank = len(x)
    match layer:
        case MemoryData():
            return layer.forward().shape
        case Weighted() if layer.has_stored_weight:
            return _weighted_outline(layer, x)
        case Flatten():
            return (x[0] if rank == 1 else None,)
        case Reshape() if not layer.shape_expr and layer.output_batch_axis == NO_BATCH_AXIS:
            return tuple(size if size > 0 else None for size in layer.stated_shape)
        case Gemm():
            return (None,) * (3 if layer.output_N1M else 2)
        case MultiHeadAttention() if not layer.kv_cache:
            return (None, layer.qdim)
        case Pooling():
            channels = x[0] if rank == 3 else None
            return (channels,) if layer.global_pooling else (channels, None, None)
        case _ if not all(inputs):
            return ()
        case BinaryOp() if not layer.with_scalar:
            return _broadcast_outline(*inputs)
        case _ if isinstance(layer, (BinaryOp, *_KEEP_SHAPE)):
            return x
        case Reduction():
            axes = reduced_axes(layer, rank)
            kept = [
                (axis, size) for axis, size in enumerate(x) if layer.keepdims or axis not in axes
            ]
            return tuple(1 if axis in axes else size for axis, size in kept) or (1,)
        case Concat() if layer.axis % rank == 0:
            counts = [outline[0] or 0 for outline in inputs]
            return (sum(counts) if all(counts) else None, *[None] * (rank - 1))
        case Interp() if rank != 2:
            return (x[0], None, None)
        case Padding() if rank == 3 and not layer.front and not layer.behind:
            return (x[0], None, None)
        case Concat() | Slice() | Crop() | Padding() | Permute():
            return (None,) * rank
    return ()


def _weighted_outline(layer: Weighted, x: Outline) -> Outline:
    if isinstance(layer, InnerProduct):
        # It maps each row of a matrix whose width fits, and flattens anything else.
        if len(x) == 2 and x[1] == layer.num_input:
            return (x[0], layer.num_output)
        return () if len(x) in (0, 2) else (layer.num_output,)
    if is_pointwise(layer) and len(x) < 2:
        return (layer.num_output,) if x and x[0] in (None, layer.num_input) else ()
    return (layer.num_output, *[None] * len(layer.kernel))


def _broadcast_outline(a: Outline, b: Outline) -> Outline:
    if len(a) < len(b):
        a, b = b, a
    # A size above 1 on the longer side cannot grow. The other side may be lined up either way.
    return tuple(size if size != 1 else None for size in a)
