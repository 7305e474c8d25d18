"""Transposed convolutions."""

import math
from collections.abc import Sequence

import numpy as np

from ..layer import Array, Int, Shape, register
from .axes import require_inputs, require_size, with_channels
from .geometry import SAME_LOWER, SAME_UPPER, Pads, PlaneWindow
from .primitives import convolve_transposed
from .weighted import Weighted, per_channel


class Transposed(Weighted):
    """A transposed convolution of any rank. Its properties list the axes outermost first."""

    input_count = (1, 3)
    traced = True

    @property
    def stride(self) -> Shape:
        raise NotImplementedError

    @property
    def dilation(self) -> Shape:
        raise NotImplementedError

    @property
    def pads(self) -> Pads:
        """What is cut off the two ends of each axis."""
        raise NotImplementedError

    @property
    def output_pads(self) -> Shape:
        """What is added to the far end of each axis, before the cut."""
        raise NotImplementedError

    @property
    def output_size(self) -> Shape:
        """The size that SAME_UPPER and SAME_LOWER pads cut down to."""
        raise NotImplementedError

    def check(self) -> None:
        super().check()
        if min(*self.stride, *self.dilation, self.groups) < 1 or min(self.output_pads) < 0:
            raise self.error("its stride, dilation, group and output pads must be positive")
        require_inputs(self, 1 if self.has_stored_weight else 2 + bool(self.bias_term))

    def cuts(self, sizes: Shape) -> Pads:
        """What to cut off the ends of each axis of the full result, which has these sizes."""
        stated = {pad for pair in self.pads for pad in pair}
        if max(stated) > 0:
            return self.pads
        if min(self.output_size) < 1:
            return ((0, 0),) * len(sizes)
        surplus = [size - wanted for size, wanted in zip(sizes, self.output_size, strict=True)]
        if SAME_UPPER in stated:
            return tuple((total // 2, total - total // 2) for total in surplus)
        if SAME_LOWER in stated:
            return tuple((total - total // 2, total // 2) for total in surplus)
        raise self.error("it has an output size, but no SAME_UPPER or SAME_LOWER pads to reach it")

    def cut_border(self, full: Array) -> Array:
        """`full` (channels, *sizes) with the output pads added and the pads cut off."""
        if any(self.output_pads):
            full = np.pad(full, [(0, 0), *((0, extra) for extra in self.output_pads)])
        sizes = full.shape[1:]
        cuts = self.cuts(sizes)
        if any(min(pair) < 0 or sum(pair) >= size for pair, size in zip(cuts, sizes, strict=True)):
            raise self.error(f"it cannot cut {cuts} off a result of {full.shape}")
        kept = (slice(a, size - b) for (a, b), size in zip(cuts, sizes, strict=True))
        return full[(slice(None), *kept)]

    def forward(self, *inputs: Array) -> Array:
        x = with_channels(inputs[0]) if len(self.stride) == 2 else inputs[0]
        if self.has_stored_weight:
            weight, bias = self.weights["weight"], self.weights.get("bias")
        else:
            # A weight that arrives as a blob is (inputs, outputs per group, *kernel).
            per_group, *kernel = inputs[1].shape[1:]
            grouped = inputs[1].reshape(self.groups, -1, per_group, *kernel).swapaxes(1, 2)
            weight = grouped.reshape(self.groups * per_group, -1, *kernel)
            bias = inputs[2] if self.bias_term else None
        if np.int8 in (x.dtype, weight.dtype):
            raise self.error("it has no int8 form, but its input or its weight is int8")
        channels = weight.shape[1] * self.groups
        if x.ndim != len(self.stride) + 1 or len(x) != channels:
            raise self.error(f"it takes {channels} channels, but its input is {inputs[0].shape}")
        geometry = (x.shape[1:], weight.shape[2:], self.stride, self.dilation, self.output_pads)
        full = (
            (size - 1) * step + (taps - 1) * gap + 1 + extra
            for size, taps, step, gap, extra in zip(*geometry, strict=True)
        )
        require_size(self, (len(weight), *full))
        y = self.cut_border(convolve_transposed(x, weight, self.stride, self.dilation, self.groups))
        return self.activate(y if bias is None else y + per_channel(bias, y.ndim))

    def multiply_adds(self, inputs: Sequence[Shape], output: Shape) -> int:
        if not self.has_stored_weight:
            return math.prod(inputs[0]) * math.prod(inputs[1][1:])
        return math.prod(inputs[0]) * self.weight_data_size // self.num_input


@register
class Deconvolution(PlaneWindow, Transposed):
    input_rank = 3

    output_pad_right = Int(18)
    output_pad_bottom = Int(19, follows="output_pad_right")
    output_w = Int(20)
    output_h = Int(21, follows="output_w")
    dynamic_weight = Int(28)

    @property
    def traced(self) -> bool:  # type: ignore[override]
        return self.has_stored_weight

    @property
    def output_pads(self) -> Shape:
        return (self.output_pad_bottom, self.output_pad_right)

    @property
    def output_size(self) -> Shape:
        return (self.output_h, self.output_w)

    @property
    def has_stored_weight(self) -> bool:
        return not self.dynamic_weight

    def channel_axis(self, shape: Shape) -> int | None:
        return 0 if self.has_stored_weight and len(shape) != 2 else None


@register
class DeconvolutionDepthWise(Deconvolution):
    group = Int(7, 1)

    @property
    def groups(self) -> int:
        return self.group
