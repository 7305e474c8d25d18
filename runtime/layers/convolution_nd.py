"""Convolutions and transposed convolutions over one axis and over three. None has an int8 form."""

import numpy as np

from ..layer import Array, Float, Int, Shape, register
from .axes import require_inputs
from .deconvolution import Transposed
from .geometry import Pads, resolve_pads
from .primitives import convolve
from .weighted import Weighted, per_channel


class _Window(Weighted):
    """The window along the width. Its properties list the axes outermost first."""

    input_rank = 2

    axis_letters = "w"

    kernel_w = Int(1)
    dilation_w = Int(2, 1)
    stride_w = Int(3, 1)
    pad_left = Int(4)
    pad_right = Int(15, follows="pad_left")

    def per_axis(self, stem: str) -> Shape:
        return tuple(getattr(self, f"{stem}_{letter}") for letter in self.axis_letters)

    @property
    def kernel(self) -> Shape:
        return self.per_axis("kernel")

    @property
    def stride(self) -> Shape:
        return self.per_axis("stride")

    @property
    def dilation(self) -> Shape:
        return self.per_axis("dilation")

    @property
    def pads(self) -> Pads:
        return ((self.pad_left, self.pad_right),)


class _Volume(_Window):
    input_rank = 4

    axis_letters = "dhw"

    kernel_h = Int(11, follows="kernel_w")
    kernel_d = Int(21, follows="kernel_w")
    dilation_h = Int(12, follows="dilation_w")
    dilation_d = Int(22, follows="dilation_w")
    stride_h = Int(13, follows="stride_w")
    stride_d = Int(23, follows="stride_w")
    pad_top = Int(14, follows="pad_left")
    pad_bottom = Int(16, follows="pad_top")
    pad_front = Int(24, follows="pad_left")
    pad_behind = Int(17, follows="pad_front")

    @property
    def pads(self) -> Pads:
        return ((self.pad_front, self.pad_behind), (self.pad_top, self.pad_bottom), *super().pads)


class _Grouped(Weighted):
    group = Int(7, 1)

    @property
    def groups(self) -> int:
        return self.group


class _Convolution(_Window):
    pad_value = Float(18)

    def check(self) -> None:
        super().check()
        if min(*self.stride, *self.dilation, self.groups) < 1:
            raise self.error("its stride, dilation and group must be positive")
        require_inputs(self, 1 if self.has_stored_weight else 2 + bool(self.bias_term))

    def sums(self, x: Array, weight: Array) -> Array:
        return convolve(x, weight, self.stride, self.dilation, self.groups)

    def forward(self, *inputs: Array) -> Array:
        x = inputs[0] if inputs[0].ndim > 1 else inputs[0].reshape(1, -1)
        if self.has_stored_weight:
            weight, bias = self.weights["weight"], self.weights.get("bias")
        else:
            weight, bias = inputs[1], inputs[2] if self.bias_term else None
        channels, rank = weight.shape[1] * self.groups, len(self.axis_letters) + 1
        if np.int8 in (x.dtype, weight.dtype) or x.ndim != rank or x.shape[0] != channels:
            raise self.error(f"it takes {rank} float axes of {channels} channels, not {x.shape}")
        pads = resolve_pads(self.pads, x.shape[1:], weight.shape[2:], self.stride, self.dilation)
        y = self.sums(np.pad(x, ((0, 0), *pads), constant_values=self.pad_value), weight)
        return self.activate(y if bias is None else y + per_channel(bias, rank))


@register
class Convolution1D(_Convolution):
    input_count = (1, 3)
    traced = True

    dynamic_weight = Int(19)

    @property
    def has_stored_weight(self) -> bool:
        return not self.dynamic_weight

    def sums(self, x: Array, weight: Array) -> Array:
        # As an image of one row, it runs in the 2-D kernels.
        image, filters = np.expand_dims(x, 1), np.expand_dims(weight, 2)
        y = convolve(image, filters, (1, self.stride_w), (1, self.dilation_w), self.groups)
        return y.squeeze(1)


@register
class ConvolutionDepthWise1D(_Grouped, Convolution1D):
    pass


@register
class Convolution3D(_Volume, _Convolution):
    pass


@register
class ConvolutionDepthWise3D(_Grouped, Convolution3D):
    pass


class _Deconvolution(_Window, Transposed):
    output_pad_right = Int(18)

    @property
    def output_size(self) -> Shape:
        return self.per_axis("output")


@register
class Deconvolution1D(_Deconvolution):
    output_w = Int(20)
    dynamic_weight = Int(28)

    @property
    def traced(self) -> bool:  # type: ignore[override]
        return self.has_stored_weight

    @property
    def output_pads(self) -> Shape:
        return (self.output_pad_right,)

    @property
    def has_stored_weight(self) -> bool:
        return not self.dynamic_weight


@register
class DeconvolutionDepthWise1D(_Grouped, Deconvolution1D):
    pass


@register
class Deconvolution3D(_Volume, _Deconvolution):
    input_count = (1, 1)
    traced = False

    output_pad_bottom = Int(19, follows="output_pad_right")
    output_pad_behind = Int(20, follows="output_pad_right")
    output_w = Int(25)
    output_h = Int(26, follows="output_w")
    output_d = Int(27, follows="output_w")

    @property
    def output_pads(self) -> Shape:
        return (self.output_pad_behind, self.output_pad_bottom, self.output_pad_right)


@register
class DeconvolutionDepthWise3D(_Grouped, Deconvolution3D):
    pass
