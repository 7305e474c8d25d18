"""Convolution, ConvolutionDepthWise and InnerProduct, in float and in int8."""

from collections.abc import Sequence

import numpy as np

from ..layer import Array, Float, Int, PartialShape, Shape, register
from .geometry import PlaneWindow, resolve_pads
from .primitives import convolve, matmul
from .weighted import REQUANTIZE, Quantizable


@register
class Convolution(PlaneWindow, Quantizable):
    input_count = (1, 3)
    input_rank = 3

    pad_value = Float(18)
    dynamic_weight = Int(19)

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

    @property
    def is_padded(self) -> bool:
        pads = [pad for pair in self.pads for pad in pair]
        return max(pads) > 0 or (min(pads) < 0 and self.kernel != (1, 1))

    @property
    def is_pointwise(self) -> bool:
        """Whether ncnn runs it as an InnerProduct when it gets a vector."""
        return self.has_stored_weight and self.kernel == (1, 1)

    def channel_axis(self, shape: Shape) -> int | None:
        return 0 if self.has_stored_weight and len(shape) != 2 else None

    def partial_shape(self, inputs: Sequence[PartialShape]) -> PartialShape:
        if self.is_pointwise and len(x := inputs[0]) < 2:
            return (self.num_output,) if x and x[0] in (None, self.num_input) else ()
        return super().partial_shape(inputs)


@register
class ConvolutionDepthWise(Convolution):
    usual_scale_term = 1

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

    @property
    def is_depthwise(self) -> bool:
        return self.group == self.num_output == self.num_input

    @property
    def is_pointwise(self) -> bool:
        return False

    def scale_groups(self) -> Array:
        return self.weights["weight"].reshape(self.group, -1)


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

    def channel_axis(self, shape: Shape) -> int | None:
        """It maps each row of a matrix whose width fits, and flattens anything else."""
        return 1 if len(shape) == 2 and shape[1] == self.num_input else 0

    def partial_shape(self, inputs: Sequence[PartialShape]) -> PartialShape:
        if len(x := inputs[0]) == 2 and x[1] == self.num_input:
            return (x[0], self.num_output)
        return () if len(x) in (0, 2) else (self.num_output,)
