"""Arithmetic between blobs, and between a blob and per-channel weights."""

import operator
from collections.abc import Callable, Sequence
from enum import IntEnum
from functools import reduce
from typing import Any

import numpy as np

from ..layer import Array, Float, Floats, Int, Layer, PartialShape, Passes, Shape, Weight, register
from .activations import leaky_relu, sigmoid
from .axes import (
    UNSET,
    along_channels,
    named_sizes,
    positive_axis,
    require_choice,
    require_inputs,
    span,
    with_channels,
)
from .elementwise import softplus


class Binary(IntEnum):
    """The values of BinaryOp's `op_type`. A leading R swaps the operands."""

    ADD, SUB, MUL, DIV, MAX, MIN, POW, RSUB, RDIV, RPOW, ATAN2, RATAN2, FMOD, RFMOD = range(14)
    LOGADDEXP, FLOOR_DIVIDE, RFLOOR_DIVIDE, REMAINDER, RREMAINDER = range(14, 19)


_BINARY: dict[int, Callable[[Any, Any], Array]] = {
    Binary.ADD: operator.add,
    Binary.SUB: operator.sub,
    Binary.MUL: operator.mul,
    Binary.DIV: operator.truediv,
    Binary.MAX: np.maximum,
    Binary.MIN: np.minimum,
    Binary.POW: operator.pow,
    Binary.ATAN2: np.arctan2,
    Binary.FMOD: np.fmod,
    Binary.LOGADDEXP: lambda a, b: np.maximum(a, b) + softplus(-np.abs(a - b)),
    Binary.FLOOR_DIVIDE: lambda a, b: np.floor(a / b),
    # C's remainder, which rounds the quotient to the nearest; not Python's.
    Binary.REMAINDER: lambda a, b: a - np.rint(a / b) * b,
}
_SWAPPED: dict[int, int] = {
    Binary[f"R{op.name}"]: op for op in Binary if f"R{op.name}" in Binary.__members__
}


def aligned_shape(shape: Shape, other: Shape) -> Shape:
    """`shape` at the rank of `other`. Unlike NumPy, ncnn lines up the outer axes.

    The exception is a vector that does not match the outermost axis: it lies along the innermost.
    """
    ones = (1,) * (len(other) - len(shape))
    return ones + shape if len(shape) == 1 and shape[0] != other[0] else shape + ones


@register
class BinaryOp(Layer):
    input_count = (1, 2)
    keeps_rank = True

    op_type = Int(0)
    with_scalar = Int(1)
    b = Float(2)

    @property
    def traced(self) -> bool:  # type: ignore[override]
        if self.op_type == Binary.POW:
            return bool(self.with_scalar)
        return _SWAPPED.get(self.op_type, self.op_type) not in (
            Binary.POW,
            Binary.ATAN2,
            Binary.FMOD,
        )

    def check(self) -> None:
        require_choice(self, "op_type", len(Binary))
        require_inputs(self, 1 if self.with_scalar else 2)

    def forward(self, *inputs: Array) -> Array:
        a, b = (inputs[0], self.b) if self.with_scalar else self._aligned(*inputs)
        if self.op_type in _SWAPPED:
            return _BINARY[_SWAPPED[self.op_type]](b, a)
        return _BINARY[self.op_type](a, b)

    def _aligned(self, a: Array, b: Array) -> tuple[Array, Array]:
        left, right = aligned_shape(a.shape, b.shape), aligned_shape(b.shape, a.shape)
        if any(m != n and 1 not in (m, n) for m, n in zip(left, right, strict=True)):
            raise self.error(f"its inputs {a.shape} and {b.shape} do not broadcast")
        return a.reshape(left), b.reshape(right)

    @property
    def passes(self) -> Passes:
        if self.op_type == Binary.ADD and not self.with_scalar:
            return Passes.SUM
        return Passes.PRODUCT if self.op_type == Binary.MUL else Passes.NOTHING

    def partial_shape(self, inputs: Sequence[PartialShape]) -> PartialShape:
        if self.with_scalar or not all(inputs):
            return inputs[0] if all(inputs) else ()
        # A size above 1 on the longer side cannot grow. The other may be lined up either way.
        return tuple(size if size != 1 else None for size in max(inputs, key=len))


@register
class Eltwise(Layer):
    PROD, SUM, MAX = range(3)

    input_count = (2, None)
    traced = True
    keeps_shape = True

    op_type = Int(0)
    coeffs = Floats(1)

    def check(self) -> None:
        require_choice(self, "op_type", 3)
        if self.op_type == self.SUM and 0 < len(self.coeffs) < len(self.inputs):
            raise self.error(f"it has {len(self.coeffs)} coeffs for {len(self.inputs)} inputs")

    def forward(self, *inputs: Array) -> Array:
        shape = inputs[0].shape
        for x in inputs:
            if named_sizes(x.shape) != named_sizes(shape):
                raise self.error(f"its inputs {shape} and {x.shape} differ in shape")
        terms = [x.reshape(shape) for x in inputs]
        if self.op_type == self.SUM and self.coeffs:
            terms = [x if k == 1 else x * k for x, k in zip(terms, self.coeffs, strict=False)]
        return reduce(_BINARY[(Binary.MUL, Binary.ADD, Binary.MAX)[self.op_type]], terms)

    @property
    def passes(self) -> Passes:
        return Passes.SUM if self.op_type == self.SUM and not self.coeffs else Passes.NOTHING


@register
class Scale(Layer):
    """With a `scale_data_size` of -233, the scales are a second input."""

    input_count = (1, 2)
    traced = True
    keeps_shape = True

    scale_data_size = Int(0)
    bias_term = Int(1)

    def check(self) -> None:
        require_inputs(self, 2 if self.scale_data_size == UNSET else 1)
        if self.scale_data_size == UNSET and self.bias_term:
            raise self.error("it cannot have a bias when its scales are an input")

    def weight_layout(self) -> list[Weight]:
        if self.scale_data_size == UNSET:
            return []
        names = ("scale", "bias") if self.bias_term else ("scale",)
        return [Weight(name, (self.scale_data_size,)) for name in names]

    def forward(self, *inputs: Array) -> Array:
        x = inputs[0]
        scale = inputs[1] if self.scale_data_size == UNSET else self.weights["scale"]
        y = x * along_channels(self, scale, x)
        return y + along_channels(self, self.weights["bias"], x) if self.bias_term else y

    @property
    def output_terms(self) -> tuple[str, str] | None:
        return ("scale", "bias") if self.weights else None


@register
class Bias(Layer):
    traced = True
    keeps_shape = True

    bias_data_size = Int(0)

    def weight_layout(self) -> list[Weight]:
        return [Weight("bias", (self.bias_data_size,))]

    def forward(self, *inputs: Array) -> Array:
        x = with_channels(inputs[0])
        return (x + along_channels(self, self.weights["bias"], x)).reshape(inputs[0].shape)


@register
class PReLU(Layer):
    traced = True
    passes = Passes.GAIN
    keeps_shape = True

    num_slope = Int(0)

    def weight_layout(self) -> list[Weight]:
        return [Weight("slope", (self.num_slope,))]

    def forward(self, *inputs: Array) -> Array:
        x, slope = inputs[0], self.weights["slope"]
        return leaky_relu(x, slope.item() if slope.size == 1 else along_channels(self, slope, x))


@register
class GLU(Layer):
    traced = True
    keeps_rank = True

    axis = Int(0)

    def forward(self, *inputs: Array) -> Array:
        x = inputs[0]
        axis = positive_axis(self, self.axis, x.shape) if x.ndim > 1 else 0
        half = x.shape[axis] // 2
        if not half:
            raise self.error(f"it cannot halve axis {axis} of its input {x.shape}")
        return span(x, axis, 0, half) * sigmoid(span(x, axis, half, 2 * half))
