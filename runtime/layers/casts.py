"""Layers that change a blob's number type: Quantize, Dequantize, Requantize and Cast."""

from enum import IntEnum

import numpy as np

from ..layer import Array, Floats, Int, Layer, Weight, register
from .activations import FUSED
from .primitives import multiply_add, quantize, round_to_bfloat16, round_to_float16, whole_numbers
from .weighted import per_channel


class Rescaling(Layer):
    traced = True

    def spread(self, name: str, x: Array) -> Array:
        """A weight of one value, or one per channel. On a vector ncnn uses the first value only."""
        values = self.weights.get(name, np.zeros(1, np.float32))
        return per_channel(values[: x.shape[0] if x.ndim > 1 else 1], x.ndim)

    def dequantized(self, x: Array, scale_name: str) -> Array:
        sums = whole_numbers(x.astype(np.float32))
        return multiply_add(sums, self.spread(scale_name, x), self.spread("bias", x))


def _optional_bias(size: int) -> list[Weight]:
    return [Weight("bias", (size,))] if size else []


@register
class Quantize(Rescaling):
    scale_data_size = Int(0, 1)

    def weight_layout(self) -> list[Weight]:
        return [Weight("scale", (self.scale_data_size,))]

    def forward(self, *inputs: Array) -> Array:
        return quantize(inputs[0], self.spread("scale", inputs[0]))

    def gives_int8(self, takes_int8: bool) -> bool:
        return True


@register
class Dequantize(Rescaling):
    scale_data_size = Int(0, 1)
    bias_data_size = Int(1)

    def weight_layout(self) -> list[Weight]:
        return [Weight("scale", (self.scale_data_size,)), *_optional_bias(self.bias_data_size)]

    def forward(self, *inputs: Array) -> Array:
        return self.dequantized(inputs[0], "scale")

    def gives_int8(self, takes_int8: bool) -> bool:
        return False


@register
class Requantize(Rescaling):
    scale_in_data_size = Int(0, 1)
    scale_out_data_size = Int(1, 1)
    bias_data_size = Int(2)
    activation_type = Int(3)
    activation_params = Floats(4)

    def check(self) -> None:
        fused = FUSED.get(self.activation_type)
        if fused is None or len(self.activation_params) < fused[1]:
            raise self.error(f"activation_type {self.activation_type} is unknown or incomplete")

    def weight_layout(self) -> list[Weight]:
        return [
            Weight("scale_in", (self.scale_in_data_size,)),
            Weight("scale_out", (self.scale_out_data_size,)),
            *_optional_bias(self.bias_data_size),
        ]

    def forward(self, *inputs: Array) -> Array:
        formula, count = FUSED[self.activation_type]
        y = formula(self.dequantized(inputs[0], "scale_in"), *self.activation_params[:count])
        return quantize(y, self.spread("scale_out", y))

    def gives_int8(self, takes_int8: bool) -> bool:
        return True


class NumberType(IntEnum):
    FLOAT32 = 1
    FLOAT16 = 2
    INT8 = 3
    BFLOAT16 = 4


@register
class Cast(Layer):
    """A 16-bit blob is held here as the float32 of the same value."""

    traced = True

    type_from = Int(0)
    type_to = Int(1)

    def forward(self, *inputs: Array) -> Array:
        x = inputs[0]
        if self.type_from == self.type_to:
            return x
        match self.type_from, self.type_to:
            case _, NumberType.FLOAT32:
                return x.astype(np.float32)
            case NumberType.FLOAT32, NumberType.FLOAT16:
                return round_to_float16(x.astype(np.float32))
            case NumberType.FLOAT32, NumberType.BFLOAT16:
                return round_to_bfloat16(x.astype(np.float32))
        raise self.error(f"ncnn cannot cast from type {self.type_from} to type {self.type_to}")
