"""Convolution, ConvolutionDepthWise and InnerProduct, in float and in int8."""

import numpy as np

from ..layer import Array, Float, Int, Shape, register
from ..primitives import convolve, matmul
from .weighted import REQUANTIZE, Quantizable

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


@register
class Convolution(Quantizable):
    input_count = (1, 3)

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
    pad_value = Float(18)
    dynamic_weight = Int(19)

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

    @property
    def has_stored_weight(self) -> bool:
        return not self.dynamic_weight

    def check(self) -> None:
        super().check()
        if min(*self.stride, *self.dilation, self.groups) < 1:
            raise self.error("its stride, dilation and group must be positive")
        expected = 2 + bool(self.bias_term) if self.dynamic_weight else 1
        if len(self.inputs) != expected:
            raise self.error(f"it has {len(self.inputs)} inputs, but takes {expected}")

    def pad(self, x: Array, kernel: Shape) -> Array:
        """`x` with this layer's border. On int8, ncnn casts the pad value without scaling it."""
        pads = resolve_pads(self.pads, x.shape[1:], kernel, self.stride, self.dilation)
        value = np.float32(self.pad_value).astype(x.dtype)
        return np.pad(x, ((0, 0), *pads), constant_values=value) if any(map(any, pads)) else x

    def forward(self, *inputs: Array) -> Array:
        if self.dynamic_weight:
            x, weight = inputs[:2]
            bias = inputs[2].reshape(-1) if self.bias_term else None
        else:
            x, weight = self.operands(inputs[0])
            bias = self.weights.get("bias")
        channels = weight.shape[1] * self.groups
        if x.shape == (channels,) and weight.shape[2:] == (1, 1) and self.groups == 1:
            # ncnn runs this as an InnerProduct.
            return self.output_stage(matmul(x, weight[:, :, 0, 0].T), bias)
        if x.ndim < 3:
            x = x.reshape(1, -1, x.shape[-1])
        if x.ndim != 3 or len(x) != channels:
            raise self.error(f"it takes {channels} channels, but its input is {inputs[0].shape}")
        x = self.pad(x, weight.shape[2:])
        return self.output_stage(convolve(x, weight, self.stride, self.dilation, self.groups), bias)


@register
class ConvolutionDepthWise(Convolution):
    group = Int(7, 1)

    @property
    def groups(self) -> int:
        return self.group

    @property
    def weight_scale_count(self) -> int:
        return self.group if self.int8_scale_term % REQUANTIZE == 1 else 1

    def check(self) -> None:
        super().check()
        if self.int8_scale_term not in (0, 1, 2, REQUANTIZE + 1, REQUANTIZE + 2):
            raise self.error(f"unknown int8_scale_term {self.int8_scale_term}")


@register
class InnerProduct(Quantizable):
    bias_term = Int(1)
    weight_data_size = Int(2)

    @property
    def requantizes(self) -> bool:
        return False

    def forward(self, *inputs: Array) -> Array:
        x, weight = self.operands(inputs[0])
        if x.ndim != 2 or x.shape[1] != self.num_input:
            if x.size != self.num_input:
                raise self.error(f"it takes {self.num_input} values, but its input is {x.shape}")
            x = x.reshape(-1)
        return self.output_stage(matmul(x, weight.T), self.weights.get("bias"), x.ndim - 1)
