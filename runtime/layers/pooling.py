"""Maximum and average pooling over one, two or three axes."""

import math
from collections.abc import Sequence
from functools import reduce

import numpy as np

from ..layer import FLOAT_MAX, Array, Int, Layer, PartialShape, Passes, Shape, register
from .axes import UNSET, as_image, require_choice, require_positive, require_size, with_channels
from .geometry import SAME_LOWER, SAME_UPPER, Pads, same_pads
from .primitives import pool, window_counts


class _Pooling(Layer):
    MAX, AVERAGE = range(2)
    # The values of `pad_mode`. FULL adds what it takes for the last window to cover the edge.
    FULL, VALID, SAME_UPPER, SAME_LOWER = range(4)

    traced = True

    pooling_type = Int(0)
    kernel_w = Int(1)
    stride_w = Int(2, 1)
    pad_left = Int(3)
    pad_right = Int(14, follows="pad_left")
    global_pooling = Int(4)
    pad_mode = Int(5)
    avgpool_count_include_pad = Int(6)
    adaptive_pooling = Int(7)
    out_w = Int(8)

    # The letters of the pooled axes, outermost first.
    axis_letters = "w"

    def _per_axis(self, stem: str) -> Shape:
        return tuple(getattr(self, f"{stem}_{letter}") for letter in self.axis_letters)

    @property
    def kernel(self) -> Shape:
        return self._per_axis("kernel")

    @property
    def stride(self) -> Shape:
        return self._per_axis("stride")

    @property
    def pads(self) -> Pads:
        return ((self.pad_left, self.pad_right),)

    def check(self) -> None:
        require_choice(self, "pooling_type", 2)
        if self.global_pooling:
            return
        if self.adaptive_pooling:
            names = (f"out_{letter}" for letter in self.axis_letters)
            require_positive(self, *(name for name in names if getattr(self, name) != UNSET))
            return
        require_choice(self, "pad_mode", 4)
        if min(*self.kernel, *self.stride) < 1:
            raise self.error("its kernel and stride must be positive")
        if self.pad_mode in (self.FULL, self.VALID) and min(map(min, self.pads)) < 0:
            raise self.error(f"its pads {self.pads} must not be negative")

    def forward(self, *inputs: Array) -> Array:
        x = inputs[0]
        missing = len(self.axis_letters) + 1 - x.ndim
        if missing < 0:
            expected = ", ".join("c" + self.axis_letters)
            raise self.error(f"it takes ({expected}), but its input is {x.shape}")
        if missing:
            x = self.at_full_rank(x)
        if self.global_pooling:
            axes = tuple(range(1, x.ndim))
            return x.max(axis=axes) if self.pooling_type == self.MAX else x.mean(axis=axes)
        if self.adaptive_pooling:
            y = x
            for axis, count in enumerate(self._per_axis("out"), start=1):
                if count not in (UNSET, x.shape[axis]):
                    y = self._pool_into(y, axis, count)
            return inputs[0] if y is x else y
        return self._pool_windows(x)

    def at_full_rank(self, x: Array) -> Array:
        return x.reshape(1, -1)

    def _pool_into(self, x: Array, axis: int, count: int) -> Array:
        """Pool one axis into `count` windows, which may overlap and differ in length."""
        size = x.shape[axis]
        require_size(self, (*x.shape[:axis], count, *x.shape[axis + 1 :]))
        starts = np.arange(count) * size // count
        stops = -(np.arange(1, count + 1) * -size // count)
        taps = starts[:, None] + np.arange((stops - starts).max())
        if size % count:
            # A short window repeats its last value, which the average then gives no weight.
            x = np.take(x, np.minimum(taps, stops[:, None] - 1).ravel(), axis=axis)
        x = x.reshape(*x.shape[:axis], *taps.shape, *x.shape[axis + 1 :])
        if self.pooling_type == self.MAX:
            return x.max(axis=axis + 1)
        if size % count == 0:
            return x.mean(axis=axis + 1)
        shares = ((taps < stops[:, None]) / (stops - starts)[:, None]).astype(np.float32)
        return (x * shares.reshape(*taps.shape, *[1] * (x.ndim - axis - 2))).sum(axis=axis + 1)

    def _border(self, sizes: Shape) -> Pads:
        geometry = zip(sizes, self.kernel, self.stride, self.pads, strict=True)
        if self.pad_mode == self.VALID:
            return self.pads
        if self.pad_mode == self.FULL:
            return tuple(
                (before, after + (taps - size - before - after) % step)
                for size, taps, step, (before, after) in geometry
            )
        mode = SAME_UPPER if self.pad_mode == self.SAME_UPPER else SAME_LOWER
        return tuple(same_pads(size, taps, step, mode) for size, taps, step, _ in geometry)

    def _pool_windows(self, x: Array) -> Array:
        sizes, border = x.shape[1:], self._border(x.shape[1:])
        is_max = self.pooling_type == self.MAX
        if any(map(any, border)):
            require_size(self, x.shape, ((0, 0), *border))
            lowest = -128 if x.dtype == np.int8 else -FLOAT_MAX
            x = np.pad(x, ((0, 0), *border), constant_values=lowest if is_max else 0)
        if is_max:
            return pool(x, self.kernel, self.stride, "max")
        return pool(x, self.kernel, self.stride, "sum") / self._divisor(sizes, x.shape[1:])

    def _divisor(self, sizes: Shape, padded: Shape) -> Array | float:
        """How many values each window averages."""
        if self.avgpool_count_include_pad or sizes == padded:
            return float(math.prod(self.kernel))
        counts = window_counts(padded, self.kernel, self.stride, (1,) * len(sizes))
        lengths = []
        for axis, (before, after) in enumerate(self.pads):
            # ncnn leaves out the stated pads only: a SAME border counts as part of the image.
            end = before + sizes[axis] if self.pad_mode == self.FULL else padded[axis] - after
            starts = np.arange(counts[axis]) * self.stride[axis]
            inside = np.minimum(starts + self.kernel[axis], end) - np.maximum(starts, before)
            lengths.append(np.maximum(inside, 0))
        areas = reduce(np.multiply.outer, lengths).astype(np.float32)
        return float(areas.max()) if areas.min() == areas.max() else areas


@register
class Pooling1D(_Pooling):
    input_rank = 2

    pass


@register
class Pooling(_Pooling):
    passes = Passes.GAIN

    input_rank = 3

    kernel_h = Int(11, follows="kernel_w")
    stride_h = Int(12, follows="stride_w")
    pad_top = Int(13, follows="pad_left")
    pad_bottom = Int(15, follows="pad_top")
    out_h = Int(18, follows="out_w")

    axis_letters = "hw"

    @property
    def pads(self) -> Pads:
        return ((self.pad_top, self.pad_bottom), *super().pads)

    def at_full_rank(self, x: Array) -> Array:
        return as_image(self, x)

    def partial_shape(self, inputs: Sequence[PartialShape]) -> PartialShape:
        channels = inputs[0][0] if len(inputs[0]) == 3 else None
        return (channels,) if self.global_pooling else (channels, None, None)


@register
class Pooling3D(_Pooling):
    traced = False
    input_rank = 4

    kernel_h = Int(11, follows="kernel_w")
    kernel_d = Int(21, follows="kernel_w")
    stride_h = Int(12, follows="stride_w")
    stride_d = Int(22, follows="stride_w")
    pad_top = Int(13, follows="pad_left")
    pad_bottom = Int(15, follows="pad_top")
    pad_front = Int(23, follows="pad_left")
    pad_behind = Int(16, follows="pad_front")
    out_h = Int(18, follows="out_w")
    out_d = Int(28, follows="out_w")

    axis_letters = "dhw"

    @property
    def pads(self) -> Pads:
        return ((self.pad_front, self.pad_behind), (self.pad_top, self.pad_bottom), *super().pads)

    def at_full_rank(self, x: Array) -> Array:
        return np.expand_dims(with_channels(x), 1)

    def _border(self, sizes: Shape) -> Pads:
        depth, *plane = super()._border(sizes)
        # ncnn puts the odd slice of a SAME border behind, even for SAME_LOWER.
        return (depth[::-1] if self.pad_mode == self.SAME_LOWER else depth, *plane)


@register
class StatisticsPooling(Layer):
    traced = True

    include_stddev = Int(0)

    def forward(self, *inputs: Array) -> Array:
        x = with_channels(inputs[0])
        axes = tuple(range(1, x.ndim))
        mean = x.mean(axis=axes, keepdims=True)
        if not self.include_stddev:
            return mean.reshape(-1)
        return np.concatenate([mean.reshape(-1), np.sqrt(np.square(x - mean).mean(axis=axes))])


@register
class SPP(Layer):
    """It is only read and written. ncnn leaves it out of its builds."""

    pooling_type = Int(0)
    pyramid_height = Int(1, 1)
