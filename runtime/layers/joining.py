"""Layers that join blobs, part them, or pass them on."""

import itertools
import operator
from collections.abc import Sequence

import numpy as np

from ..layer import Array, Int, Ints, Layer, PartialShape, Passes, Weight, register
from .axes import (
    MAX_RANK,
    UNSET,
    positive_axis,
    require_choice,
    require_positive,
    require_size,
    span,
)


@register
class Concat(Layer):
    input_count = (1, None)
    traced = True
    keeps_rank = True

    axis = Int(0)

    def forward(self, *inputs: Array) -> Array:
        first = inputs[0]
        axis = positive_axis(self, self.axis, first.shape) if first.ndim > 1 else 0
        for x in inputs:
            if x.ndim != first.ndim or any(
                x.shape[n] != first.shape[n] for n in range(x.ndim) if n != axis
            ):
                raise self.error(f"it cannot join {first.shape} and {x.shape} on axis {axis}")
            if x.dtype != first.dtype:
                raise self.error("it cannot join an int8 blob and a float one")
        return np.concatenate(inputs, axis=axis)

    @property
    def passes(self) -> Passes:
        return Passes.MOVED_GAIN if self.axis in (0, -3) else Passes.NOTHING

    def partial_shape(self, inputs: Sequence[PartialShape]) -> PartialShape:
        shape = super().partial_shape(inputs)
        if shape and self.axis % len(shape) == 0 and all(x[0] for x in inputs):
            return (sum(x[0] or 0 for x in inputs), *shape[1:])
        return shape


@register
class Slice(Layer):
    """It cuts at `indices`, or into `slices`, of which -233 is an even share of the rest."""

    output_count = (1, None)
    traced = True
    passes = Passes.MOVED_GAIN
    keeps_rank = True

    slices = Ints(0)
    axis = Int(1)
    indices = Ints(2)

    def check(self) -> None:
        parts = len(self.indices) + 1 if self.indices else len(self.slices)
        if parts < len(self.outputs):
            raise self.error(f"it describes {parts} parts, but has {len(self.outputs)} outputs")

    def bounds(self, size: int) -> list[tuple[int, int]]:
        """Where each part of an axis of this size starts and stops."""
        count, cuts = len(self.outputs), [0]
        if self.indices:
            cuts += [*(n + size if n < 0 else n for n in self.indices[: count - 1]), size]
        else:
            for done, length in enumerate(self.slices[:count]):
                share = (size - cuts[-1]) // (count - done)
                cuts.append(cuts[-1] + (share if length == UNSET else length))
        return list(itertools.pairwise(cuts))

    def forward(self, *inputs: Array) -> Sequence[Array]:
        x = inputs[0]
        axis = positive_axis(self, self.axis, x.shape) if x.ndim > 1 else 0
        bounds = self.bounds(x.shape[axis])
        if not all(start < stop <= x.shape[axis] for start, stop in bounds):
            cuts = [stop for _, stop in bounds]
            raise self.error(f"it cannot cut axis {axis} of its input {x.shape} at {cuts}")
        return [span(x, axis, start, stop) for start, stop in bounds]


@register
class Tile(Layer):
    traced = True

    axis = Int(0)
    tiles = Int(1, 1)
    repeats = Ints(2)

    def check(self) -> None:
        if min(self.repeats or [self.tiles]) < 1 or len(self.repeats) > MAX_RANK:
            raise self.error(f"it cannot repeat a blob {self.repeats or self.tiles} times")
        if not self.repeats:
            require_choice(self, "axis", MAX_RANK)

    def forward(self, *inputs: Array) -> Array:
        x = inputs[0]
        if self.repeats:
            if (x.ndim, len(self.repeats)) == (3, MAX_RANK):
                # The channels stay the channels, where NumPy would make them the depth.
                x = np.expand_dims(x, 1)
            x = x.reshape((1,) * (len(self.repeats) - x.ndim) + x.shape)
            counts = (1,) * (x.ndim - len(self.repeats)) + self.repeats
        else:
            counts = tuple(
                self.tiles if n == self.axis or x.ndim == 1 else 1 for n in range(x.ndim)
            )
        require_size(self, tuple(map(operator.mul, x.shape, counts)))
        for axis, count in enumerate(counts):
            if count > 1:
                x = np.take(x, np.tile(np.arange(x.shape[axis]), count), axis=axis)
        return x


@register
class MemoryData(Layer):
    """A constant blob. With a `load_type` of 0 it is tagged, and may be stored as fp16."""

    input_count = (0, 0)
    traced = True

    w = Int(0)
    h = Int(1)
    d = Int(11)
    c = Int(2)
    load_type = Int(21, 1)

    def check(self) -> None:
        require_choice(self, "load_type", 2)

    def weight_layout(self) -> list[Weight]:
        sizes = (self.c, self.d, self.h, self.w) if self.d else (self.c, self.h, self.w)
        shape = sizes if self.d else tuple(itertools.dropwhile(lambda size: not size, sizes))
        return [Weight("data", shape, tagged=self.load_type == 0)] if shape else []

    def forward(self, *inputs: Array) -> Array:
        layout = self.weight_layout()
        return self.weights["data"].reshape(layout[0].shape) if layout else np.zeros(1, np.float32)

    def partial_shape(self, inputs: Sequence[PartialShape]) -> PartialShape:
        return self.forward().shape


@register
class Noop(Layer):
    input_count = (0, None)
    output_count = (0, None)
    traced = True

    def forward(self, *inputs: Array) -> Sequence[Array]:
        return inputs[: len(self.outputs)]


@register
class DeepCopy(Layer):
    traced = True
    keeps_shape = True

    def forward(self, *inputs: Array) -> Array:
        return inputs[0]


@register
class Packing(Layer):
    """It changes only how ncnn lays a blob out in memory."""

    traced = True

    out_elempack = Int(0, 1)
    use_padding = Int(1)
    cast_type_from = Int(2)
    cast_type_to = Int(3)

    def check(self) -> None:
        require_positive(self, "out_elempack")

    def forward(self, *inputs: Array) -> Array:
        x = inputs[0]
        if self.use_padding and len(x) % self.out_elempack:
            raise self.error(f"packing {x.shape} by {self.out_elempack} leaves values undefined")
        return x
