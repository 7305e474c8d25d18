"""Layers that add a border to a blob, or cut or replace a part of it."""

from collections.abc import Sequence

import numpy as np

from ..layer import (
    Array,
    Float,
    Int,
    Ints,
    Layer,
    PartialShape,
    Passes,
    Shape,
    Text,
    Weight,
    register,
)
from .axes import (
    AXIS_LETTERS,
    UNSET,
    along_channels,
    named_sizes,
    positive_axis,
    require_axes,
    require_choice,
    require_inputs,
    require_size,
    span,
)
from .expression import check_expression, evaluate_expression, inputs_read
from .geometry import Pads
from .primitives import sized_by


@register
class Padding(Layer):
    """`front` and `behind` pad the channels of (c, h, w), but the depth of (c, d, h, w)."""

    CONSTANT, REPLICATE, REFLECT = range(3)

    traced = True
    keeps_rank = True

    top = Int(0)
    bottom = Int(1)
    left = Int(2)
    right = Int(3)
    type = Int(4)
    value = Float(5)
    per_channel_pad_data_size = Int(6)
    front = Int(7)
    behind = Int(8)

    @property
    def pads(self) -> Pads:
        return ((self.front, self.behind), (self.top, self.bottom), (self.left, self.right))

    def check(self) -> None:
        require_choice(self, "type", 3)

    def weight_layout(self) -> list[Weight]:
        count = self.per_channel_pad_data_size
        return [Weight("per_channel_pad", (count,))] if count else []

    def forward(self, *inputs: Array) -> Array:
        x = inputs[0]
        pads = ((0, 0), *self.pads)[-x.ndim :]
        if min(map(min, pads)) < 0:
            raise self.error(f"its pads {pads} must not be negative")
        if not any(map(any, pads)):
            return x
        require_size(self, x.shape, pads)
        if self.type != self.CONSTANT:
            return self._extend(x, pads)
        y = np.pad(x, pads, constant_values=np.float32(self.value).astype(x.dtype))
        if not self.per_channel_pad_data_size or x.ndim < 3:
            return y
        values = along_channels(self, self.weights["per_channel_pad"].astype(x.dtype), y)
        return np.where(np.pad(np.ones(x.shape, np.float32), pads) > 0.0, y, values)

    def _extend(self, x: Array, pads: Pads) -> Array:
        shape = x.shape
        for axis, (size, pair) in enumerate(zip(shape, pads, strict=True)):
            if self.type == self.REFLECT and max(pair) >= size:
                raise self.error(f"it cannot reflect its input {shape} by {pads}")
            if any(pair):
                sources = np.arange(-pair[0], size + pair[1])
                if self.type == self.REFLECT:
                    sources = size - 1 - np.abs(size - 1 - np.abs(sources))
                x = np.take(x, np.clip(sources, 0, size - 1), axis=axis)
        return x

    def partial_shape(self, inputs: Sequence[PartialShape]) -> PartialShape:
        if len(inputs[0]) == 3 and not self.front and not self.behind:
            return (inputs[0][0], None, None)
        return super().partial_shape(inputs)

    @property
    def passes(self) -> Passes:
        has_values = self.type == self.CONSTANT and (self.value or self.per_channel_pad_data_size)
        return Passes.NOTHING if has_values else Passes.GAIN


class _Region(Layer):
    """A box within the first input, placed by offsets or, as in NumPy, by `starts` and `axes`."""

    woffset = Int(0)
    hoffset = Int(1)
    doffset = Int(13)
    coffset = Int(2)
    starts = Ints(9)
    axes = Ints(11)

    def check(self) -> None:
        require_axes(self, self.axes)
        if self.starts and self.axes and len(self.starts) != len(self.axes):
            raise self.error(f"it has the starts {self.starts} for the axes {self.axes}")

    def per_axis(self, pattern: str, shape: Shape) -> list[int]:
        """For each axis of `shape`, the parameter that `pattern` names with the axis' letter."""
        return [getattr(self, pattern.format(letter)) for letter in AXIS_LETTERS[len(shape)]]

    def spread(self, values: Sequence[int], axes: Sequence[int], shape: Shape) -> list[int]:
        """`values`, which belong to `axes`, as one per axis of `shape`. The others are 0."""
        result = [0] * len(shape)
        for axis, value in zip(axes or range(len(shape)), values, strict=False):
            # On a vector, ncnn does not look at the axis.
            index = positive_axis(self, axis, shape) if len(shape) > 1 else 0
            result[index] = 0 if value == UNSET else value
        return result

    def corner(self, starts: Sequence[int], axes: Sequence[int], shape: Shape) -> list[int]:
        spread = zip(self.spread(starts, axes, shape), shape, strict=True)
        return [start + size if start < 0 else start for start, size in spread]

    def box(self, starts: Sequence[int], sizes: Sequence[int], shape: Shape) -> tuple[slice, ...]:
        bounds = [(start, start + size) for start, size in zip(starts, sizes, strict=True)]
        if not all(0 <= a < b <= size for (a, b), size in zip(bounds, shape, strict=True)):
            raise self.error(
                f"a region {tuple(sizes)} at {tuple(starts)} does not fit its input {shape}"
            )
        return tuple(slice(*pair) for pair in bounds)


@register
class Crop(_Region):
    """With no sizes, bounds or far offsets, it crops to the shape of a second input."""

    input_count = (1, None)
    traced = True
    passes = Passes.MOVED_GAIN
    keeps_rank = True

    outw = Int(3)
    outh = Int(4)
    outd = Int(14)
    outc = Int(5)
    woffset2 = Int(6)
    hoffset2 = Int(7)
    doffset2 = Int(15)
    coffset2 = Int(8)
    ends = Ints(10)
    starts_expr = Text(19)
    ends_expr = Text(20)
    axes_expr = Text(21)

    @property
    def expressions(self) -> tuple[str, str, str]:
        return (self.starts_expr, self.ends_expr, self.axes_expr)

    @property
    def follows_reference(self) -> bool:
        sizes = (self.outw, self.outh, self.outd, self.outc)
        margins = (self.woffset2, self.hoffset2, self.doffset2, self.coffset2)
        has_bounds = (self.starts and self.ends) or (self.starts_expr and self.ends_expr)
        return not has_bounds and not any(sizes + margins)

    def check(self) -> None:
        super().check()
        if self.ends and len(self.ends) != len(self.starts):
            raise self.error(f"it has the ends {self.ends} for the starts {self.starts}")
        for expression in self.expressions:
            check_expression(self, expression)
        require_inputs(self, max(inputs_read(*self.expressions), 1 + self.follows_reference))

    def forward(self, *inputs: Array) -> Array:
        shapes = [blob.shape for blob in inputs]
        return sized_by(*inputs)[self.box(*self._region(shapes), shapes[0])]

    def _region(self, shapes: list[Shape]) -> tuple[list[int], list[int]]:
        """Where the kept part starts on each axis, and how long it is."""
        shape = shapes[0]
        if self.starts_expr and self.ends_expr:
            starts, ends, axes = (evaluate_expression(self, e, shapes) for e in self.expressions)
            if not len(starts) == len(ends) == (len(axes) or len(starts)):
                raise self.error(f"its expressions give the bounds {starts}, {ends} for {axes}")
            return self._between(starts, ends, axes, shape)
        if self.starts and self.ends:
            return self._between(self.starts, self.ends, self.axes, shape)
        offsets = self.per_axis("{}offset", shape)
        if self.follows_reference:
            wanted = named_sizes(shapes[1])
            if len(shapes[1]) != len(shape):
                wanted["c"] = shape[0]
            return offsets, [wanted[letter] for letter in AXIS_LETTERS[len(shape)]]
        margins, limits = self.per_axis("{}offset2", shape), self.per_axis("out{}", shape)
        return offsets, [
            min(size - offset - margin, size if limit == UNSET else limit)
            for size, offset, margin, limit in zip(shape, offsets, margins, limits, strict=True)
        ]

    def _between(
        self, starts: Shape, ends: Shape, axes: Shape, shape: Shape
    ) -> tuple[list[int], list[int]]:
        corner = self.corner(starts, axes, shape)
        # Unlike in NumPy, an end of 0 is the far edge.
        return corner, [
            (min(end, size) if end > 0 else size + end) - start
            for start, end, size in zip(corner, self.spread(ends, axes, shape), shape, strict=True)
        ]


@register
class CopyTo(_Region):
    """The first input, with the second written over a part of it."""

    input_count = (2, 2)
    traced = True

    def forward(self, *inputs: Array) -> Array:
        x, patch = inputs
        if patch.shape == x.shape:
            return patch
        if patch.ndim > x.ndim:
            raise self.error(f"it cannot copy {patch.shape} into {x.shape}")
        if self.starts:
            corner = self.corner(self.starts, self.axes, x.shape)
        else:
            corner = self.per_axis("{}offset", x.shape)
        sizes = [named_sizes(patch.shape)[letter] for letter in AXIS_LETTERS[x.ndim]]
        box, y = self.box(corner, sizes, x.shape), patch.reshape(sizes)
        # The patch grows to the full size along one axis at a time.
        for axis in reversed(range(x.ndim)):
            around, start, stop = x[box[:axis]], box[axis].start, box[axis].stop
            before = [span(around, axis, 0, start)] if start else []
            after = [span(around, axis, stop, x.shape[axis])] if stop < x.shape[axis] else []
            y = np.concatenate([*before, y, *after], axis)
        return y
