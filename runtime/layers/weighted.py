"""What convolutions and inner products share: bias, fused activation and int8 arithmetic."""

import math
from collections.abc import Sequence
from typing import Self

import numpy as np

from ..errors import counted
from ..layer import Array, Floats, Int, Layer, PartialShape, Shape, Weight
from .activations import FUSED
from .primitives import INT8_MAX, multiply_add, quantize

# Added to `int8_scale_term` when the layer hands int8 to the next one.
REQUANTIZE = 100
# Times any input scale, this is still a finite float32.
MAX_WEIGHT_SCALE = 1e33


def per_channel(values: Array, rank: int) -> Array:
    """`values` shaped to broadcast along the first axis of a blob of this rank."""
    return values.reshape(-1, *[1] * (rank - 1))


class Weighted(Layer):
    """A layer with `weights["weight"]`, one filter per output, and maybe `weights["bias"]`."""

    num_output = Int(0)
    bias_term = Int(5)
    weight_data_size = Int(6)
    activation_type = Int(9)
    activation_params = Floats(10)

    @property
    def kernel(self) -> Shape:
        return ()

    @property
    def groups(self) -> int:
        return 1

    @property
    def weight_shape(self) -> Shape:
        """(outputs, inputs per group, *kernel)"""
        per_input = self.num_output * math.prod(self.kernel)
        return (self.num_output, self.weight_data_size // per_input, *self.kernel)

    @property
    def num_input(self) -> int:
        return self.weight_shape[1] * self.groups

    @property
    def has_stored_weight(self) -> bool:
        """False where the weight arrives as a second input."""
        return True

    @property
    def is_padded(self) -> bool:
        """Whether some of its windows reach into a border."""
        return False

    def check(self) -> None:
        if self.activation_type not in FUSED:
            raise self.error(f"unknown activation_type {self.activation_type}")
        if len(self.activation_params) < (count := FUSED[self.activation_type][1]):
            raise self.error(f"activation_type {self.activation_type} needs {count} parameters")
        if not self.has_stored_weight:
            return
        if min(self.num_output, self.weight_data_size, self.groups, *self.kernel) < 1:
            raise self.error("its output count, weight count, group and kernel must be positive")
        if math.prod(self.weight_shape) != self.weight_data_size or self.num_output % self.groups:
            raise self.error(
                f"{self.weight_data_size} weights do not make {self.num_output} filters "
                f"with kernel {self.kernel} in {counted(self.groups, 'group')}"
            )

    def weight_layout(self) -> list[Weight]:
        if not self.has_stored_weight:
            return []
        bias = [Weight("bias", (self.num_output,))] if self.bias_term else []
        return [Weight("weight", self.weight_shape, tagged=True), *bias]

    def activate(self, x: Array) -> Array:
        formula, count = FUSED[self.activation_type]
        return formula(x, *self.activation_params[:count])

    @property
    def activation(self) -> int:
        return self.activation_type

    @property
    def output_terms(self) -> tuple[str, str] | None:
        return ("weight", "bias") if self.has_stored_weight else None

    def partial_shape(self, inputs: Sequence[PartialShape]) -> PartialShape:
        return (self.num_output, *[None] * len(self.kernel)) if self.has_stored_weight else ()

    def multiply_adds(self, inputs: Sequence[Shape], output: Shape) -> int:
        filters = self.weight_shape if self.has_stored_weight else inputs[1]
        return math.prod(output) * math.prod(filters[1:])

    def filters(self, channels: int) -> Array:
        """The weights as (groups, filters, channels, taps), the middle two counted per group."""
        shape = (self.groups, self.num_output // self.groups, channels // self.groups, -1)
        return self.weights["weight"].reshape(shape)


class Quantizable(Weighted):
    """A weighted layer with an int8 form.

    That form adds `weight_scales`, `input_scale` and, if it requantizes, `output_scale`.
    """

    traced = True
    # The `int8_scale_term` for a scale for each of `scale_groups`.
    usual_scale_term = 2
    has_int8_form = True
    needs_calibration = True

    int8_scale_term = Int(8)

    @property
    def weight_scale_count(self) -> int:
        return self.num_output

    @property
    def requantizes(self) -> bool:
        return self.int8_scale_term > REQUANTIZE

    def weight_layout(self) -> list[Weight]:
        layout = super().weight_layout()
        if layout and self.int8_scale_term:
            layout += [Weight("weight_scales", (self.weight_scale_count,))]
            layout += [Weight("input_scale", (1,))]
            if self.requantizes:
                layout += [Weight("output_scale", (1,))]
        return layout

    def filter_scales(self) -> Array:
        """The weight scale of each output channel."""
        scales = self.weights["weight_scales"]
        return np.repeat(scales, self.num_output // len(scales))

    def operands(self, x: Array) -> tuple[Array, Array]:
        """The input and the weight, both float or both int8."""
        weight = self.weights["weight"]
        if not self.int8_scale_term:
            if np.int8 in (x.dtype, weight.dtype):
                raise self.error("it has no int8 scales, but its input or its weight is int8")
            return x, weight
        if weight.dtype != np.int8:
            weight = quantize(weight, per_channel(self.filter_scales(), weight.ndim))
        return x if x.dtype == np.int8 else quantize(x, self.weights["input_scale"][0]), weight

    def output_stage(self, sums: Array, bias: Array | None, channel_axis: int = 0) -> Array:
        """From sums of products to the output: rescale, add the bias, activate, requantize."""
        rank = sums.ndim - channel_axis
        if bias is not None:
            bias = per_channel(bias, rank)
        if sums.dtype != np.int32:
            return self.activate(sums if bias is None else sums + bias)
        product = self.filter_scales() * self.weights["input_scale"]
        step = per_channel(np.divide(1, product, np.zeros_like(product), where=product != 0), rank)
        sums = sums.astype(np.float32)
        y = self.activate(sums * step if bias is None else multiply_add(sums, step, bias))
        return quantize(y, self.weights["output_scale"][0]) if self.requantizes else y

    @property
    def is_int8(self) -> bool:
        return self.int8_scale_term != 0

    def scale_groups(self) -> Array:
        """The weights, with one row for each scale of the int8 form."""
        return self.weights["weight"].reshape(self.num_output, -1)

    def weight_scales(self, limit: float = INT8_MAX) -> list[Array]:
        self.check_finite()
        groups = self.scale_groups()
        peaks = np.maximum(groups.max(axis=1), -groups.min(axis=1)).astype(np.float64)
        # Any scale suits an all-zero filter.
        scales = np.divide(limit, peaks, np.ones_like(peaks), where=peaks > 0)
        return [np.minimum(scales, MAX_WEIGHT_SCALE).astype(np.float32)]

    def to_int8(self, scales: Sequence[Array], input_scale: float | None = None) -> Self:
        self.check_finite()
        layer, weight = self.copy(), self.weights["weight"]
        layer.int8_scale_term = self.usual_scale_term
        count = layer.weight_scale_count
        if np.shape(scales[0]) != (count,) or input_scale is None:
            raise self.error(f"it needs an input scale and {count} weight scales")
        layer.weights["weight_scales"] = np.asarray(scales[0], np.float32)
        layer.weights["input_scale"] = np.array([input_scale], np.float32)
        layer.weights["weight"] = quantize(weight, per_channel(layer.filter_scales(), weight.ndim))
        return layer

    def gives_int8(self, takes_int8: bool) -> bool:
        return self.requantizes
