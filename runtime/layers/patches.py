"""A window that slides over height and width, and the layers that only rearrange its patches."""

import math

import numpy as np

from ..layer import Array, Float, Int, Layer, Shape, register
from ..primitives import window_counts, windows
from .axes import as_image, require_positive, require_size
from .convolution import Pads, resolve_pads


class PlaneWindow(Layer):
    """The geometry parameters that ncnn's two-dimensional convolutions have in common."""

    kernel_w = Int(1)
    kernel_h = Int(11, follows="kernel_w")
    dilation_w = Int(2, 1)
    dilation_h = Int(12, follows="dilation_w")
    stride_w = Int(3, 1)
    stride_h = Int(13, follows="stride_w")
    pad_left = Int(4)
    pad_right = Int(15, follows="pad_left")
    pad_top = Int(14, follows="pad_left")
    pad_bottom = Int(16, follows="pad_top")

    @property
    def kernel(self) -> Shape:
        return (self.kernel_h, self.kernel_w)

    @property
    def stride(self) -> Shape:
        return (self.stride_h, self.stride_w)

    @property
    def dilation(self) -> Shape:
        return (self.dilation_h, self.dilation_w)

    @property
    def pads(self) -> Pads:
        return ((self.pad_top, self.pad_bottom), (self.pad_left, self.pad_right))

    def check_window(self) -> None:
        if min(*self.kernel, *self.stride, *self.dilation) < 1:
            raise self.error("its kernel, stride and dilation must be positive")

    def tap_positions(self, sizes: Shape) -> tuple[Array, Array]:
        """The row and the column that each tap of each window falls on. Pads lie outside `sizes`.

        The two broadcast to (kernel_h, kernel_w, windows down, windows across).
        """
        padded = tuple(size + sum(pair) for size, pair in zip(sizes, self.pads, strict=True))
        counts = window_counts(padded, self.kernel, self.stride, self.dilation)
        require_size(self, (*self.kernel, *counts))
        i, j, down, across = np.indices((*self.kernel, *counts), sparse=True)
        return (
            down * self.stride_h + i * self.dilation_h - self.pad_top,
            across * self.stride_w + j * self.dilation_w - self.pad_left,
        )


@register
class Unfold(PlaneWindow):
    """A column for each window, and a row for each channel and tap."""

    pad_value = Float(18)

    def check(self) -> None:
        self.check_window()

    def forward(self, *inputs: Array) -> Array:
        x = as_image(self, inputs[0])
        pads = resolve_pads(self.pads, x.shape[1:], self.kernel, self.stride, self.dilation)
        require_size(self, x.shape, ((0, 0), *pads))
        x = np.pad(x, ((0, 0), *pads), constant_values=self.pad_value)
        patches = windows(x, self.kernel, self.stride, self.dilation).transpose(0, 3, 4, 1, 2)
        require_size(self, patches.shape)
        return patches.reshape(len(x) * math.prod(self.kernel), -1)


@register
class Fold(PlaneWindow):
    """The reverse of Unfold. Where windows overlap, their values add up."""

    output_w = Int(20)
    output_h = Int(21, follows="output_w")

    def check(self) -> None:
        self.check_window()
        require_positive(self, "output_w", "output_h")

    def forward(self, *inputs: Array) -> Array:
        x, height, width = inputs[0], self.output_h, self.output_w
        rows, columns = np.broadcast_arrays(*self.tap_positions((height, width)))
        taps, count = math.prod(self.kernel), math.prod(rows.shape[2:])
        if x.ndim != 2 or len(x) % taps or x.shape[1] != count:
            raise self.error(f"it takes (channels * {taps}, {count}), but its input is {x.shape}")
        require_size(self, (len(x) // taps, height, width))
        y = np.zeros((len(x) // taps, height, width), np.float32)
        inside = (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)
        channels = np.arange(len(y))[:, None]
        np.add.at(
            y, (channels, rows[inside], columns[inside]), x.reshape(-1, *rows.shape)[:, inside]
        )
        return y
