"""The many layers that compute `x * scale + shift`, seen as one kind."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ...runtime.layer import FLOAT_MAX, FP16_MAX, FP16_SMALLEST_NORMAL, Array, Layer, PartialShape
from ...runtime.layers.arithmetic import Bias, Binary, BinaryOp, Scale
from ...runtime.layers.axes import UNSET
from ...runtime.layers.elementwise import Dropout, Power, Unary, UnaryOp
from ...runtime.layers.normalization import BatchNorm
from .editor import Editor

# Dividing by 6 and multiplying by 1/6 in float32 differ by less than this.
_ROUNDING = 2e-7


class Affine(NamedTuple):
    """`source * scale + shift`. Both are float64, with one value or one per channel."""

    source: str
    scale: Array
    shift: Array

    @property
    def is_scalar(self) -> bool:
        return self.scale.size == 1

    @property
    def scales(self) -> bool:
        return bool(np.abs(self.scale - 1).max() > _ROUNDING)

    @property
    def shifts(self) -> bool:
        return bool(self.shift.any())

    @property
    def is_identity(self) -> bool:
        return not self.scales and not self.shifts

    def then(self, later: "Affine") -> "Affine":
        return Affine(self.source, self.scale * later.scale, self.shift * later.scale + later.shift)


def fits_fp16(factors: Array, *addends: Array) -> bool:
    """Whether phones hold these constants. Factors that are small beside others may vanish."""
    peak = np.abs(factors).max()
    if 0 < peak < FP16_SMALLEST_NORMAL:
        return False
    return bool(peak <= FP16_MAX) and all(np.abs(x).max() <= FP16_MAX for x in addends)


def as_affine(editor: Editor, layer: Layer) -> Affine | None:
    """The layer as a scale and a shift along the first axis, if that is what it is."""
    with np.errstate(all="ignore"):
        if isinstance(layer, BinaryOp):
            return _binary_affine(editor, layer)
        match layer:
            case BatchNorm():
                return _affine(layer.inputs[0], *layer.scale_and_shift())
            case Scale() if layer.scale_data_size != UNSET:
                return _affine(
                    layer.inputs[0], layer.weights["scale"], layer.weights.get("bias", 0)
                )
            # To Bias, a vector or a matrix is a single channel.
            case Bias() if len(editor.shape(layer.inputs[0])) > 2:
                return _affine(layer.inputs[0], 1, layer.weights["bias"])
            case Dropout():
                return _affine(layer.inputs[0], layer.scale, 0)
            case Power() if layer.power == 1:
                return _affine(layer.inputs[0], layer.scale, layer.shift)
            case UnaryOp() if layer.op_type == Unary.NEG:
                return _affine(layer.inputs[0], -1, 0)
    return None


def _affine(source: str, scale: ArrayLike, shift: ArrayLike) -> Affine | None:
    terms = np.broadcast_arrays(*(np.ravel(term).astype(np.float64) for term in (scale, shift)))
    return Affine(source, *terms) if (np.abs(terms) <= FLOAT_MAX).all() else None


def _binary_affine(editor: Editor, layer: BinaryOp) -> Affine | None:
    if layer.with_scalar:
        return _operation(layer.op_type, layer.inputs[0], np.array(layer.b), constant_first=False)
    for index in (1, 0):
        value, source = editor.constant(layer.inputs[index]), layer.inputs[1 - index]
        if value is not None and _lies_along_channels(value, editor.shape(source)):
            return _operation(layer.op_type, source, value, constant_first=index == 0)
    return None


def as_column_affine(editor: Editor, layer: Layer) -> Affine | None:
    """The layer as a scale and a shift along the last axis, as on the features of tokens."""
    if (affine := as_affine(editor, layer)) and affine.is_scalar:
        return affine
    if not isinstance(layer, BinaryOp) or layer.with_scalar:
        return None
    for index in (1, 0):
        value, source = editor.constant(layer.inputs[index]), layer.inputs[1 - index]
        if value is not None and _lies_along_columns(value, editor.shape(source)):
            with np.errstate(all="ignore"):
                return _operation(layer.op_type, source, value, constant_first=index == 0)
    return None


def _lies_along_columns(value: Array, x: PartialShape) -> bool:
    if len(x) < 2 or not value.size == value.shape[-1] == x[-1]:
        return False
    # ncnn lays a vector along the first axis whenever that happens to have its length.
    return value.ndim == len(x) or (value.ndim == 1 and x[0] not in (None, value.size))


def _lies_along_channels(value: Array, x: PartialShape) -> bool:
    return value.ndim <= len(x) and value.size == len(value) == x[0]


def _operation(op_type: int, source: str, value: Array, *, constant_first: bool) -> Affine | None:
    value = value.astype(np.float64)
    match op_type, constant_first:
        case Binary.ADD, _:
            return _affine(source, 1, value)
        case Binary.MUL, _:
            return _affine(source, value, 0)
        case (Binary.SUB, False) | (Binary.RSUB, True):
            return _affine(source, 1, -value)
        case (Binary.SUB, True) | (Binary.RSUB, False):
            return _affine(source, -1, value)
        case (Binary.DIV, False) | (Binary.RDIV, True):
            return _affine(source, 1 / value, 0)
    return None


def scalar_op(name: str, source: str, output: str, op_type: Binary, value: float) -> BinaryOp:
    return BinaryOp(name, [source], [output], op_type=op_type, with_scalar=1, b=value)


def affine_layers(editor: Editor, affine: Affine, last: Layer) -> list[Layer]:
    """The fewest layers that compute `affine`, to stand in the place of `last`."""
    name, source, output = last.name, affine.source, last.outputs[0]
    scale, shift = affine.scale[0], affine.shift[0]
    if affine.is_scalar and not affine.shifts:
        return [scalar_op(name, source, output, Binary.MUL, scale)]
    if affine.is_scalar and not affine.scales:
        return [scalar_op(name, source, output, Binary.ADD, shift)]
    channels = (*editor.shape(source), None)[0] if affine.is_scalar else affine.scale.size
    if channels is None:
        middle = editor.new_name(f"{output}_scaled")
        return [
            scalar_op(middle, source, middle, Binary.MUL, scale),
            scalar_op(name, middle, output, Binary.ADD, shift),
        ]
    weights = {
        key: np.full(channels, values, np.float32)
        for key, values in (("scale", affine.scale), ("bias", affine.shift))
    }
    return [Scale(name, [source], [output], weights, scale_data_size=channels, bias_term=1)]
