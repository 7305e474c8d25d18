"""Passes that drop needless changes of shape and order. In ncnn, each copies and repacks a blob."""

from typing import NamedTuple, TypeGuard

from ...runtime.layer import Layer
from ...runtime.layers.arithmetic import BinaryOp
from ...runtime.layers.axes import UNSET
from ...runtime.layers.elementwise import Elementwise
from ...runtime.layers.joining import Concat, Slice
from ...runtime.layers.reduction import Softmax
from ...runtime.layers.regions import Crop
from ...runtime.layers.shapes import (
    NO_BATCH_AXIS,
    ExpandDims,
    Flatten,
    Permute,
    Reshape,
    Squeeze,
    axis_orders,
)
from .editor import Editor

# With this key set, a Reshape also permutes in releases up to 20241226.
_PERMUTE_KEY = 3


def _is_plain_reshape(layer: Layer) -> TypeGuard[Reshape]:
    if not isinstance(layer, Reshape) or layer.shape_expr or layer.params.get(_PERMUTE_KEY):
        return False
    return layer.input_batch_axis == layer.output_batch_axis == NO_BATCH_AXIS


def has_fixed_shape(layer: Layer) -> TypeGuard[Reshape]:
    """Whether it is a Reshape whose result does not depend on the shape of its input."""
    return _is_plain_reshape(layer) and 0 not in layer.stated_shape


def merge_reshapes(editor: Editor, layer: Layer) -> bool:
    """Of two in a row only the last counts, and one to the shape that a blob has does nothing."""
    if not has_fixed_shape(layer) and not isinstance(layer, Flatten):
        return False
    source = layer.inputs[0]
    first = editor.private_producer(source)
    if first and (isinstance(first, Flatten | Squeeze | ExpandDims) or _is_plain_reshape(first)):
        editor.replace(layer, editor.rewired(layer, first.inputs[:1], layer.outputs[0]))
        return True
    if not isinstance(layer, Reshape) or len(x := editor.shape(source)) != len(layer.stated_shape):
        return False
    same = all(stated in (-1, size) for stated, size in zip(layer.stated_shape, x, strict=True))
    return same and editor.bypass(layer, source)


def merge_permutes(editor: Editor, layer: Layer) -> bool:
    """Two Permutes become one or none, across a Softmax or a function of each value."""
    if not isinstance(layer, Permute):
        return False
    first, middle = editor.private_producer(layer.inputs[0]), None
    if isinstance(first, Elementwise | Softmax | BinaryOp) and len(first.inputs) == 1:
        first, middle = editor.private_producer(first.inputs[0]), first
    if not isinstance(first, Permute):
        return False
    source = first.inputs[0]
    orders = axis_orders(rank := len(editor.shape(source)))
    if rank < 2 or max(first.order_type, layer.order_type) >= len(orders):
        return False
    before, after = orders[first.order_type], orders[layer.order_type]
    layers = []
    if middle:
        moved = editor.rewired(middle, [source], editor.new_name(middle.outputs[0]))
        if isinstance(moved, Softmax):
            # Old releases pass over a Softmax of four axes, and misrun one along the packed axis.
            if rank > 3 or not -rank <= moved.axis < rank or before[moved.axis] == 0:
                return False
            moved.axis, moved.fixbug0 = before[moved.axis], 1
        layers, source = [moved], moved.outputs[0]
    order_type = orders.index(tuple(before[axis] for axis in after))
    editor.replace(
        layer, *layers, Permute(layer.name, [source], layer.outputs, order_type=order_type)
    )
    return True


class ChannelRange(NamedTuple):
    source: str
    start: int
    stop: int


def channel_ranges(layer: Layer, channels: int) -> list[ChannelRange]:
    """What each output of a Slice or a Crop is of an image. Nothing, if it cuts another axis."""
    if isinstance(layer, Slice) and layer.axis in (0, -3):
        bounds = layer.bounds(channels)
    elif isinstance(layer, Crop) and layer.axes in ((0,), (-3,)) and len(layer.ends) == 1:
        if len(layer.inputs) > 1 or any(layer.expressions) or UNSET in layer.starts + layer.ends:
            return []
        bounds = [slice(layer.starts[0], layer.ends[0] or None).indices(channels)[:2]]
    else:
        return []
    if not all(start < stop <= channels for start, stop in bounds):
        return []
    return [ChannelRange(layer.inputs[0], *pair) for pair in bounds]


def joins_channels(editor: Editor, layer: Layer) -> bool:
    is_image = len(editor.shape(layer.outputs[0])) == 3
    return is_image and isinstance(layer, Concat) and layer.axis in (0, -3)


def rejoin_slices(editor: Editor, layer: Layer) -> bool:
    """A Concat of all the parts of a blob in their order, as in YOLO's C2f, reads it whole."""
    if not joins_channels(editor, layer):
        return False
    parts = [_as_range(editor, blob) for blob in layer.inputs]
    for first, head in enumerate(parts):
        last, stop = first, 0
        for part in parts[first:]:
            if not head or not part or (part.source, part.start) != (head.source, stop):
                break
            last, stop = last + 1, part.stop
        if head and stop == editor.channels(head.source):
            inputs = [*layer.inputs[:first], head.source, *layer.inputs[last:]]
            cuts = dict.fromkeys(map(editor.graph.producer, layer.inputs[first:last]))
            editor.replace(layer, editor.rewired(layer, inputs, layer.outputs[0]))
            for cut in cuts:
                if isinstance(cut, Slice) and cut in editor.graph:
                    _crop_used_parts(editor, cut, channel_ranges(cut, stop))
            return True
    return False


def _as_range(editor: Editor, blob: str) -> ChannelRange | None:
    layer = editor.graph.producer(blob)
    if not isinstance(layer, Slice | Crop) or not (channels := editor.channels(layer.inputs[0])):
        return None
    ranges = channel_ranges(layer, channels)
    return ranges[layer.outputs.index(blob)] if ranges else None


def channel_crop(name: str, part: ChannelRange, output: str) -> Crop:
    return Crop(name, [part.source], [output], starts=[part.start], ends=[part.stop], axes=[0])


def _crop_used_parts(editor: Editor, cut: Slice, parts: list[ChannelRange]) -> None:
    """A part that nothing reads would be copied in vain, and count as an output of the model."""
    used = {blob: x for blob, x in zip(cut.outputs, parts, strict=True) if editor.is_used(blob)}
    if len(used) < len(parts):
        editor.replace(cut, *(channel_crop(editor.new_name(b), x, b) for b, x in used.items()))
