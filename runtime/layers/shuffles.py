"""Layers that reorder channels, or trade them for pixels."""

import numpy as np

from ..layer import Array, Int, Layer, Passes, register
from .axes import as_image, require_choice, require_positive, with_channels


@register
class ShuffleChannel(Layer):
    traced = True
    passes = Passes.MOVED_GAIN
    keeps_shape = True

    group = Int(0, 1)
    reverse = Int(1)

    def check(self) -> None:
        require_positive(self, "group")

    def forward(self, *inputs: Array) -> Array:
        x = with_channels(inputs[0])
        if len(x) % self.group:
            raise self.error(f"its input {inputs[0].shape} does not make {self.group} groups")
        grid = np.arange(len(x)).reshape((-1, self.group) if self.reverse else (self.group, -1))
        return np.take(x, grid.T.ravel(), axis=0).reshape(inputs[0].shape)


@register
class PixelShuffle(Layer):
    """In `mode` 0 the pixels of a block come from neighbouring channels, as in PyTorch."""

    traced = True

    upscale_factor = Int(0, 1)
    mode = Int(1)

    def check(self) -> None:
        require_positive(self, "upscale_factor")
        require_choice(self, "mode", 2)

    def forward(self, *inputs: Array) -> Array:
        x, side = as_image(self, inputs[0]), self.upscale_factor
        channels, height, width = x.shape
        if channels % side**2:
            raise self.error(f"the channels of {x.shape} do not fill {side}x{side} blocks")
        if self.mode == 0:
            blocks = x.reshape(-1, side, side, height, width).transpose(0, 3, 1, 4, 2)
        else:
            blocks = x.reshape(side, side, -1, height, width).transpose(2, 3, 0, 4, 1)
        return blocks.reshape(-1, height * side, width * side)


@register
class Reorg(Layer):
    """The inverse of PixelShuffle. Rows and columns that fill no block are dropped."""

    traced = True

    stride = Int(0, 1)
    mode = Int(1)

    def check(self) -> None:
        require_positive(self, "stride")
        require_choice(self, "mode", 2)

    def forward(self, *inputs: Array) -> Array:
        x, side = as_image(self, inputs[0]), self.stride
        height, width = x.shape[1] // side, x.shape[2] // side
        if not height * width:
            raise self.error(f"its input {x.shape} is smaller than a block {(side, side)}")
        blocks = x[:, : height * side, : width * side].reshape(-1, height, side, width, side)
        order = (0, 2, 4, 1, 3) if self.mode == 0 else (2, 4, 0, 1, 3)
        return blocks.transpose(order).reshape(-1, height, width)


@register
class YoloV5Focus(Layer):
    """The custom layer of ncnn's YOLOv5 and YOLOX examples. An app must register it too."""

    traced = True

    def forward(self, *inputs: Array) -> Array:
        x = as_image(self, inputs[0])
        bottom, right = x.shape[1] // 2 * 2, x.shape[2] // 2 * 2
        if not bottom * right:
            raise self.error(f"its input {x.shape} is smaller than a block (2, 2)")
        corners = ((0, 0), (1, 0), (0, 1), (1, 1))
        return np.concatenate([x[:, row:bottom:2, column:right:2] for row, column in corners])
