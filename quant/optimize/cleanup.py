"""Passes that drop layers which do nothing."""

import math

from ...runtime.layer import FLOAT_MAX, Layer, PartialShape
from ...runtime.layers.arithmetic import Binary, BinaryOp
from ...runtime.layers.elementwise import Clip
from ...runtime.layers.joining import Concat, DeepCopy, Noop
from ...runtime.layers.pooling import Pooling
from ...runtime.layers.regions import Padding
from ...runtime.layers.shapes import Flatten, Permute, Reshape
from ...runtime.layers.wiring import Split
from .affine import as_affine
from .editor import Editor

# The operation that gives the same result from swapped operands.
_MIRRORED: dict[int, int] = {
    **{op: op for op in (Binary.ADD, Binary.MUL, Binary.MAX, Binary.MIN)},
    **{Binary.SUB: Binary.RSUB, Binary.DIV: Binary.RDIV, Binary.POW: Binary.RPOW},
    **{Binary.RSUB: Binary.SUB, Binary.RDIV: Binary.DIV, Binary.RPOW: Binary.POW},
}


def drop_no_op(editor: Editor, layer: Layer) -> bool:
    if not layer.inputs or len(layer.outputs) != 1:
        return False
    if affine := as_affine(editor, layer):
        return affine.is_identity and editor.bypass(layer, affine.source)
    source = layer.inputs[0]
    return _passes_through(layer, editor.shape(source)) and editor.bypass(layer, source)


def _passes_through(layer: Layer, x: PartialShape) -> bool:
    match layer:
        case Noop() | DeepCopy() | Split():
            return True
        case Concat():
            return len(layer.inputs) == 1
        case Permute():
            return layer.order_type == 0
        case Clip():
            return (layer.min, layer.max) == (-FLOAT_MAX, FLOAT_MAX)
        case Padding():
            return not any(map(any, layer.pads))
        case Pooling() if len(x) == 3 and not layer.global_pooling and not layer.adaptive_pooling:
            return layer.kernel == layer.stride == (1, 1) and not any(map(any, layer.pads))
        case Flatten():
            return len(x) == 1
        case Reshape():
            return len(x) == len(layer.stated_shape) == 1 and not layer.shape_expr
    return False


def inline_scalar(editor: Editor, layer: Layer) -> bool:
    """A BinaryOp with a MemoryData of one value takes that value as a parameter."""
    if not isinstance(layer, BinaryOp) or layer.with_scalar or layer.op_type not in _MIRRORED:
        return False
    for index, op_type in ((1, layer.op_type), (0, _MIRRORED[layer.op_type])):
        value, source = editor.constant(layer.inputs[index]), layer.inputs[1 - index]
        if value is None or value.size != 1 or not math.isfinite(value.item()):
            continue
        # A constant of a higher rank would give the result more axes.
        if value.ndim <= max(len(editor.shape(source)), 1):
            params = {"op_type": op_type, "with_scalar": 1, "b": value.item()}
            editor.replace(layer, BinaryOp(layer.name, [source], layer.outputs, None, **params))
            return True
    return False


def drop_unused(editor: Editor, layer: Layer) -> bool:
    unused = editor.is_unused(layer)
    if unused:
        editor.release(layer.outputs)
    return unused
