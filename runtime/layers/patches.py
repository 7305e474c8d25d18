"""The layers that only rearrange the patches under a sliding window."""

import math

import numpy as np

from ..layer import Array, Float, Int, register
from .axes import as_image, require_positive, require_size
from .geometry import PlaneWindow, resolve_pads
from .primitives import window_counts


@register
class Unfold(PlaneWindow):
    """A column for each window, and a row for each channel and tap."""

    traced = True

    pad_value = Float(18)

    def check(self) -> None:
        self.check_window()

    def forward(self, *inputs: Array) -> Array:
        x = as_image(self, inputs[0])
        pads = resolve_pads(self.pads, x.shape[1:], self.kernel, self.stride, self.dilation)
        require_size(self, x.shape, ((0, 0), *pads))
        x = np.pad(x, ((0, 0), *pads), constant_values=self.pad_value)
        counts = window_counts(x.shape[1:], self.kernel, self.stride, self.dilation)
        require_size(self, (len(x), *self.kernel, *counts))
        rows, columns = (
            np.arange(taps)[:, None] * gap + np.arange(count) * step
            for taps, gap, count, step in zip(
                self.kernel, self.dilation, counts, self.stride, strict=True
            )
        )
        patches = x.take(columns, axis=2).take(rows, axis=1).transpose(0, 1, 3, 2, 4)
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
