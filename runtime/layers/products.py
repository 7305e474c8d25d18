"""What Gemm, attention and recurrent layers share: products that scale their inputs as they run.

These layers need no calibration. Their weights carry stored scales, and each blob gets the scale
that maps its own peak to 127.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from ..layer import Array, Int, Layer, Shape, Weight
from .primitives import INT8_MAX, matmul, quantize

ROWS = (-1,)
WHOLE = (-2, -1)
# Below this a peak counts as zero, so that its scale stays finite.
_SMALLEST_PEAK = 1e-30


def peak_scales(x: Array, axes: Shape) -> Array:
    """The scales that map the peak over `axes` to 127, shaped to broadcast against `x`."""
    peak = np.abs(x).max(axis=axes, keepdims=True)
    return INT8_MAX / np.where(peak > _SMALLEST_PEAK, peak, np.float32(INT8_MAX))


class Operand(NamedTuple):
    """A stack of matrices: float, or int8 with scales that broadcast against it."""

    values: Array
    scales: Array | None = None

    def transposed(self) -> "Operand":
        scales = None if self.scales is None else self.scales.swapaxes(-1, -2)
        return Operand(self.values.swapaxes(-1, -2), scales)

    def part(self, index: int) -> "Operand":
        return Operand(self.values[index], None if self.scales is None else self.scales[index])


def product(a: Operand, b: Operand) -> Array:
    """`a @ b` in float32. Scales must be constant along the axis that is summed."""
    if a.scales is None or b.scales is None:
        return matmul(a.values, b.values)
    # What is known before the product can be fused onto it.
    steps = 1.0 / (a.scales * b.scales)
    return matmul(a.values, b.values).astype(np.float32) * steps


class Matrix(NamedTuple):
    """A stored matrix. As int8 it has one scale over `axes`, in the weight `NAME_scales`."""

    name: str
    shape: Shape
    axes: Shape

    @property
    def weight(self) -> Weight:
        return Weight(self.name, self.shape, tagged=True)

    @property
    def scales(self) -> Weight:
        rank = len(self.shape)
        sizes = (1 if axis - rank in self.axes else size for axis, size in enumerate(self.shape))
        return Weight(f"{self.name}_scales", tuple(sizes))


class SelfScaling(Layer):
    """A layer whose int8 form is made from its weights alone."""

    traced = True
    has_int8_form = True

    # Recurrent layers have it under another key.
    int8_scale_term = Int(18)

    @property
    def is_int8(self) -> bool:
        return self.int8_scale_term != 0

    def matrices(self) -> list[Matrix]:
        """The weights that the int8 form holds as int8, in the order of their scales."""
        return []

    def scale_layout(self) -> list[Weight]:
        return [matrix.scales for matrix in self.matrices()] if self.is_int8 else []

    def stored(self, matrix: Matrix) -> Operand:
        values = self.weights[matrix.name]
        if self.is_int8 != (values.dtype == np.int8):
            raise self.error(f"int8_scale_term and the type of its {matrix.name} disagree")
        return Operand(values, self.weights[matrix.scales.name] if self.is_int8 else None)

    def scaled(self, x: Array, axes: Shape) -> Operand:
        """A blob as an operand. The int8 form gives it one scale over `axes`."""
        if x.dtype == np.int8:
            raise self.error("it takes float inputs, not int8")
        if not self.is_int8:
            return Operand(x)
        scales = peak_scales(x, axes)
        return Operand(quantize(x, scales), scales)

    def peak_scales(self) -> list[Array]:
        """For each matrix, shaped to broadcast against it."""
        if self.int8_scale_term:
            raise self.error("it is already quantized")
        self.check_finite()
        return [peak_scales(self.weights[matrix.name], matrix.axes) for matrix in self.matrices()]

    def weight_scales(self) -> list[Array]:
        return [scales.ravel() for scales in self.peak_scales()]

    def to_int8(self, scales: Sequence[Array], input_scale: float | None = None) -> Self:
        """A scale that is zero or not finite gives way to the one that the weights call for."""
        own = self.peak_scales()
        lengths, given = [row.size for row in own], [np.size(row) for row in scales]
        if given != lengths:
            raise self.error(f"it needs rows of {lengths} weight scales, not {given}")
        rows = [np.float32(row).reshape(x.shape) for row, x in zip(scales, own, strict=True)]
        return self.quantized(
            [np.where(np.isfinite(a) & (a > 0), a, b) for a, b in zip(rows, own, strict=True)]
        )

    def quantized(self, scales: Sequence[Array]) -> Self:
        layer = self.copy()
        for matrix, scale in zip(self.matrices(), scales, strict=True):
            layer.weights[matrix.name] = quantize(self.weights[matrix.name], scale)
            layer.weights[matrix.scales.name] = scale
        layer.int8_scale_term = 2
        return layer
