"""Resizing a blob's height and width."""

import operator
from collections.abc import Sequence
from functools import reduce

import numpy as np

from ..layer import Array, Float, Int, Layer, PartialShape, Passes, Text, register
from .axes import as_image, named_sizes, require_choice, require_inputs, require_size
from .expression import check_expression, evaluate_expression, inputs_read

# Floats make no error with these, so a trace need not know the size that they apply to.
_EXACT_FACTORS = (1, 2, 4, 8)


def _scaled(size: int, scale: float) -> int:
    return size * int(scale) if scale in _EXACT_FACTORS else int(np.float32(size) * scale)


def linear_taps(fraction: Array) -> dict[int, Array]:
    """The weight of each neighbour, by its offset from the pixel before the sampled point."""
    return {0: 1 - fraction, 1: fraction}


def cubic_taps(fraction: Array) -> dict[int, Array]:
    """Like `linear_taps`, for Keys' kernel with a = -0.75."""
    rest = 1 - fraction
    return {
        -1: -0.75 * fraction * rest**2,
        0: (1.25 * fraction - 2.25) * fraction**2 + 1,
        1: (1.25 * rest - 2.25) * rest**2 + 1,
        2: -0.75 * rest * fraction**2,
    }


@register
class Interp(Layer):
    NEAREST, BILINEAR, BICUBIC = 1, 2, 3

    input_count = (1, None)
    traced = True
    passes = Passes.GAIN

    resize_type = Int(0)
    height_scale = Float(1, 1.0)
    width_scale = Float(2, 1.0)
    output_height = Int(3)
    output_width = Int(4)
    dynamic_target_size = Int(5)
    align_corner = Int(6)
    size_expr = Text(9)

    def check(self) -> None:
        require_choice(self, "resize_type", 4)
        if self.size_expr and check_expression(self, self.size_expr) not in (1, 2):
            raise self.error(f"size_expr {self.size_expr} must give a width, or it and a height")
        require_inputs(self, max(inputs_read(self.size_expr), 1 + bool(self.dynamic_target_size)))

    def forward(self, *inputs: Array) -> Array:
        x = inputs[0]
        height, width = self._target(inputs)
        if width < 1 or (height < 1 and x.ndim != 2):
            raise self.error(f"it would resize {x.shape} to {(height, width)}")
        require_size(self, (len(x), width) if x.ndim == 2 else (len(x), height, width))
        if x.ndim == 1:
            return np.broadcast_to(x.reshape(-1, 1, 1), (len(x), height, width))
        # A bicubic filter still shifts the pixels where a scale leaves the size as it was.
        filters = self.resize_type == self.BICUBIC
        if x.ndim == 2:
            return self._resize(x, 1, width) if filters or width != x.shape[1] else x
        if as_image(self, x).shape[1:] == (height, width) and not filters:
            return x
        return self._resize(self._resize(x, 2, width), 1, height)

    def _target(self, inputs: tuple[Array, ...]) -> tuple[int, int]:
        x = inputs[0]
        if self.size_expr:
            sizes = evaluate_expression(self, self.size_expr, [blob.shape for blob in inputs])
            return sizes[1] if len(sizes) > 1 else named_sizes(x.shape)["h"], sizes[0]
        if self.dynamic_target_size:
            reference = named_sizes(inputs[1].shape)
            return reference["h"], reference["w"]
        if self.output_height and self.output_width:
            return self.output_height, self.output_width
        height, width = x.shape[-2:] if x.ndim > 1 else (1, 1)
        return _scaled(height, self.height_scale), _scaled(width, self.width_scale)

    def _step(self, size: int, count: int, *, is_width: bool) -> float:
        """How far apart the output's pixels lie in the input. A scale counts before rounding."""
        stated = self.output_width if is_width else self.output_height
        if stated or self.size_expr or self.dynamic_target_size:
            return size / count
        return 1 / (self.width_scale if is_width else self.height_scale)

    def _resize(self, x: Array, axis: int, count: int) -> Array:
        size = x.shape[axis]
        step = self._step(size, count, is_width=axis == x.ndim - 1)
        if self.resize_type == self.NEAREST:
            for factor in _EXACT_FACTORS:
                if step * factor == 1 and count == size * factor:
                    return np.repeat(x, factor, axis)
            sources = (np.arange(count, dtype=np.float32) * step).astype(np.intp)
            return np.take(x, np.minimum(sources, size - 1), axis=axis)
        if self.resize_type not in (self.BILINEAR, self.BICUBIC):
            raise self.error("it has no resize_type")
        if size == count and (step == 1 or self.resize_type == self.BILINEAR):
            return x
        if self.align_corner:
            points = np.arange(count) * ((size - 1) / max(count - 1, 1))
        else:
            points = (np.arange(count) + 0.5) * step - 0.5
        before, fraction = np.divmod(points.astype(np.float32), 1)
        taps = (linear_taps if self.resize_type == self.BILINEAR else cubic_taps)(fraction)
        terms = [
            np.take(x, np.clip(before.astype(np.intp) + offset, 0, size - 1), axis=axis)
            * weights.reshape(-1, *[1] * (x.ndim - 1 - axis))
            for offset, weights in taps.items()
        ]
        return reduce(operator.add, terms)

    def partial_shape(self, inputs: Sequence[PartialShape]) -> PartialShape:
        return (inputs[0][0], None, None) if all(inputs) and len(inputs[0]) != 2 else ()
