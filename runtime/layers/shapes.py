"""Layers that give a blob another shape, or its axes another order."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from ..layer import Array, Int, Ints, Layer, PartialShape, Passes, Shape, Text, register
from .axes import (
    AXIS_LETTERS,
    MAX_RANK,
    UNSET,
    named_sizes,
    positive_axis,
    require_axes,
    require_choice,
    require_inputs,
    require_size,
)
from .expression import check_expression, evaluate_expression, inputs_read

NO_BATCH_AXIS = 233


def axis_orders(rank: int) -> list[Shape]:
    """The argument of `transpose` for each `order_type` of Permute."""
    return list(itertools.permutations(range(rank)))


@register
class Reshape(Layer):
    """A size of 0 keeps the input's size of the same letter, and -1 takes what is left."""

    input_count = (1, None)
    traced = True
    passes = Passes.VALUES

    w = Int(0, UNSET)
    h = Int(1, UNSET)
    d = Int(11, UNSET)
    c = Int(2, UNSET)
    shape_expr = Text(6)
    input_batch_axis = Int(12, NO_BATCH_AXIS)
    output_batch_axis = Int(13, NO_BATCH_AXIS)

    @property
    def stated_shape(self) -> Shape:
        """The sizes that the parameters give, outermost first."""
        rank = (self.w, self.h, self.c, self.d, UNSET).index(UNSET)
        return tuple(getattr(self, letter) for letter in AXIS_LETTERS.get(rank, ""))

    def check(self) -> None:
        require_inputs(self, inputs_read(self.shape_expr))
        rank = check_expression(self, self.shape_expr) or len(self.stated_shape)
        if not 1 <= rank - (self.output_batch_axis != NO_BATCH_AXIS) <= MAX_RANK:
            raise self.error(f"its output must have 1 to {MAX_RANK} axes")

    def forward(self, *inputs: Array) -> Array:
        x = inputs[0]
        stated = self.stated_shape
        if self.shape_expr:
            shapes = [blob.shape for blob in inputs]
            stated = evaluate_expression(self, self.shape_expr, shapes)[::-1]
        kept = self._kept_sizes(x.shape, len(stated))
        sizes = [size or kept[axis] for axis, size in enumerate(stated)]
        if sizes.count(-1) == 1:
            sizes[sizes.index(-1)] = x.size // -math.prod(sizes)
        # `min` would compare the sizes with each other, and so tie a trace to their order.
        if any(size < 1 for size in sizes) or math.prod(sizes) != x.size:
            raise self.error(f"it cannot reshape {x.shape} to {stated}")
        if self.output_batch_axis != NO_BATCH_AXIS and sizes.pop(self.output_batch_axis) != 1:
            raise self.error(f"reshaping {x.shape} to {stated} makes a batch, which cannot be run")
        return x.reshape(sizes)

    def _kept_sizes(self, shape: Shape, rank: int) -> list[int]:
        """What a size of 0 stands for on each axis of the output."""
        if self.input_batch_axis == self.output_batch_axis == NO_BATCH_AXIS:
            return [named_sizes(shape)[letter] for letter in AXIS_LETTERS[rank]]
        # With a batch axis, ncnn matches the sizes by position.
        sizes = list(shape)
        if self.input_batch_axis != NO_BATCH_AXIS:
            sizes.insert(positive_axis(self, self.input_batch_axis, (1, *shape)), 1)
        return sizes

    def partial_shape(self, inputs: Sequence[PartialShape]) -> PartialShape:
        if self.shape_expr or self.output_batch_axis != NO_BATCH_AXIS:
            return ()
        return tuple(size if size > 0 else None for size in self.stated_shape)


@register
class Flatten(Layer):
    traced = True
    passes = Passes.VALUES

    def forward(self, *inputs: Array) -> Array:
        return inputs[0].reshape(-1)

    def partial_shape(self, inputs: Sequence[PartialShape]) -> PartialShape:
        return inputs[0] if len(inputs[0]) == 1 else (None,)


@register
class Squeeze(Layer):
    traced = True
    passes = Passes.VALUES

    squeeze_w = Int(0)
    squeeze_h = Int(1)
    squeeze_d = Int(11)
    squeeze_c = Int(2)
    axes = Ints(3)

    def check(self) -> None:
        require_axes(self, self.axes)

    def forward(self, *inputs: Array) -> Array:
        x = inputs[0]
        # ncnn passes over an axis that the blob lacks, or that is longer than 1.
        chosen = [
            bool({axis, axis - x.ndim} & set(self.axes))
            if self.axes
            else getattr(self, f"squeeze_{letter}")
            for axis, letter in enumerate(AXIS_LETTERS[x.ndim])
        ]
        sizes = [size for size, drop in zip(x.shape, chosen, strict=True) if size != 1 or not drop]
        return x.reshape(sizes or [1])


@register
class ExpandDims(Layer):
    traced = True
    passes = Passes.VALUES

    axes = Ints(3)

    def check(self) -> None:
        require_axes(self, self.axes)

    def forward(self, *inputs: Array) -> Array:
        x = inputs[0]
        if x.ndim + len(self.axes) > MAX_RANK:
            raise self.error(f"the axes {self.axes} would give {x.shape} more than {MAX_RANK}")
        return np.expand_dims(x, self.axes)


@register
class Permute(Layer):
    traced = True
    passes = Passes.VALUES
    keeps_rank = True

    order_type = Int(0)

    def check(self) -> None:
        require_choice(self, "order_type", math.factorial(MAX_RANK))

    def forward(self, *inputs: Array) -> Array:
        x = inputs[0]
        if x.ndim == 1:
            return x
        if self.order_type >= math.factorial(x.ndim):
            raise self.error(f"order_type {self.order_type} needs more axes than {x.shape} has")
        return x.transpose(axis_orders(x.ndim)[self.order_type])


@register
class Flip(Layer):
    traced = True

    axes = Ints(0)

    def check(self) -> None:
        require_axes(self, self.axes)

    def forward(self, *inputs: Array) -> Array:
        x = inputs[0]
        for axis in {positive_axis(self, axis, x.shape) if x.ndim > 1 else 0 for axis in self.axes}:
            x = np.take(x, np.arange(x.shape[axis])[::-1], axis=axis)
        return x


@register
class Diag(Layer):
    """A vector becomes a diagonal of a matrix, and a matrix gives one of its diagonals."""

    diagonal = Int(0)

    def forward(self, *inputs: Array) -> Array:
        x = inputs[0]
        if x.ndim == 1:
            require_size(self, (len(x) + abs(self.diagonal),) * 2)
        elif x.ndim > 2 or not -len(x) < self.diagonal < x.shape[1]:
            raise self.error(f"its input {x.shape} has no diagonal {self.diagonal}")
        return np.diag(x, self.diagonal)
