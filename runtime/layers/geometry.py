"""A window that slides over a blob: its parameters and its pads."""

import numpy as np

from ..layer import Array, Int, Layer, Shape
from .axes import require_size
from .primitives import window_counts

# As a pad, these ask for an output of ceil(size / stride), with the odd pixel last or first.
SAME_UPPER = -233
SAME_LOWER = -234

Pads = tuple[tuple[int, int], ...]


def same_pads(size: int, extent: int, stride: int, mode: int) -> tuple[int, int]:
    total = max(extent + (size - 1) // stride * stride - size, 0)
    half = total // 2
    return (half, total - half) if mode == SAME_UPPER else (total - half, half)


def resolve_pads(pads: Pads, sizes: Shape, kernel: Shape, stride: Shape, dilation: Shape) -> Pads:
    """The (before, after) pads of each axis, with SAME_UPPER and SAME_LOWER worked out."""
    stated = {pad for pair in pads for pad in pair}
    if stated in ({SAME_UPPER}, {SAME_LOWER}):
        return tuple(
            same_pads(size, gap * (taps - 1) + 1, step, pads[0][0])
            for size, taps, step, gap in zip(sizes, kernel, stride, dilation, strict=True)
        )
    if min(stated) < 0 < max(stated):
        raise ValueError(f"its pads {pads} mix positive and negative values")
    return tuple((max(before, 0), max(after, 0)) for before, after in pads)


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
