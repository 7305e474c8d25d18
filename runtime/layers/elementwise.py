"""Layers that map each value of one blob by itself: activations and plain functions."""

import math
from collections.abc import Callable, Sequence
from enum import IntEnum

import numpy as np

from ..layer import FLOAT_MAX, Array, Float, Int, Layer, Passes, register
from . import activations
from .axes import require_choice
from .primitives import multiply_add

# Abramowitz and Stegun, formula 7.1.26. Coefficients run from the highest power down.
_ERFC_STEP = 0.3275911
_ERFC_TERMS = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)
# The logarithm of the normal distribution's tail from 0 to 6, fitted so that GELU errs by 2e-7.
_LOG_TAIL_TERMS = (
    *(1.73513084e-05, -0.000484617285, 0.00544382784, -0.0367855317),
    *(-0.318164301, -0.797901714, -0.693146867),
)
_TAIL_END = 6.0
# erf(x) / x as a Taylor series in x squared.
_ERF_TERMS = tuple(
    2 / math.sqrt(math.pi) * (-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(9, -1, -1)
)


def _polynomial(x: Array, terms: Sequence[float]) -> Array:
    result = multiply_add(x, terms[0], terms[1])
    for term in terms[2:]:
        result = multiply_add(result, x, term)
    return result


def _erfc(magnitude: Array) -> Array:
    t = 1.0 / (1.0 + _ERFC_STEP * magnitude)
    return _polynomial(t, _ERFC_TERMS) * t * np.exp(-np.square(magnitude))


def softplus(x: Array) -> Array:
    # In this form the exponential cannot overflow.
    return activations.relu(x) + np.log(1.0 + np.exp(-np.abs(x)))


class Elementwise(Layer):
    """A layer whose output at each position depends only on its one input there."""

    traced = True
    keeps_shape = True

    def apply(self, x: Array) -> Array:
        raise NotImplementedError

    def forward(self, *inputs: Array) -> Array:
        if inputs[0].dtype == np.int8:
            return self.apply_int8(inputs[0])
        return self.apply(inputs[0])

    def apply_int8(self, x: Array) -> Array:
        raise self.error("its input is int8, but it runs only on floats")


@register
class ReLU(Elementwise):
    passes = Passes.GAIN

    slope = Float(0)

    def apply(self, x: Array) -> Array:
        return activations.leaky_relu(x, self.slope) if self.slope else activations.relu(x)

    def apply_int8(self, x: Array) -> Array:
        return super().apply_int8(x) if self.slope else np.maximum(x, 0)


@register
class Clip(Elementwise):
    min = Float(0, -FLOAT_MAX)
    max = Float(1, FLOAT_MAX)

    def apply(self, x: Array) -> Array:
        return activations.clip(x, self.min, self.max)


@register
class Sigmoid(Elementwise):
    def apply(self, x: Array) -> Array:
        return activations.sigmoid(x)


@register
class Swish(Elementwise):
    def apply(self, x: Array) -> Array:
        return activations.swish(x)


@register
class Mish(Elementwise):
    def apply(self, x: Array) -> Array:
        return activations.mish(x)


class _Ramp(Elementwise):
    alpha = Float(0, 0.2)
    beta = Float(1, 0.5)

    def check(self) -> None:
        # ncnn would make a step of a falling ramp.
        if self.alpha < 0:
            raise self.error(f"alpha must not be negative, but is {self.alpha}")


@register
class HardSigmoid(_Ramp):
    def apply(self, x: Array) -> Array:
        return activations.hard_sigmoid(x, self.alpha, self.beta)


@register
class HardSwish(_Ramp):
    def apply(self, x: Array) -> Array:
        return activations.hard_swish(x, self.alpha, self.beta)


@register
class TanH(Elementwise):
    def apply(self, x: Array) -> Array:
        return np.tanh(x)


@register
class AbsVal(Elementwise):
    def apply(self, x: Array) -> Array:
        return np.abs(x)


@register
class Softplus(Elementwise):
    def apply(self, x: Array) -> Array:
        return softplus(x)


@register
class BNLL(Elementwise):
    def apply(self, x: Array) -> Array:
        return softplus(x)


def _elu(x: Array, alpha: float, width: float = 1.0) -> Array:
    return np.where(x < 0.0, (np.exp(x / width) - 1.0) * alpha, x)


@register
class ELU(Elementwise):
    alpha = Float(0, 0.1)

    def apply(self, x: Array) -> Array:
        return _elu(x, self.alpha)


@register
class CELU(Elementwise):
    alpha = Float(0, 1.0)

    def apply(self, x: Array) -> Array:
        return _elu(x, self.alpha, self.alpha)


@register
class SELU(Elementwise):
    alpha = Float(0, 1.67326324)
    lambda_ = Float(1, 1.050700987)

    def apply(self, x: Array) -> Array:
        return _elu(x, self.alpha) * self.lambda_


@register
class Erf(Elementwise):
    def apply(self, x: Array) -> Array:
        # Near zero, 1 - erfc would cancel to noise.
        magnitude = np.abs(x)
        series = x * _polynomial(np.square(x), _ERF_TERMS)
        return np.where(magnitude < 1.0, series, np.copysign(1.0 - _erfc(magnitude), x))


@register
class GELU(Elementwise):
    fast_gelu = Int(0)

    def apply(self, x: Array) -> Array:
        if self.fast_gelu:
            # (1 + tanh(u)) / 2 is the sigmoid of 2u.
            return x * activations.sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x * x * x))
        size = np.minimum(np.abs(x), _TAIL_END)
        return activations.relu(x) - size * np.exp(_polynomial(size, _LOG_TAIL_TERMS))


@register
class Shrink(Elementwise):
    bias = Float(0)
    lambd = Float(1, 0.5)

    def apply(self, x: Array) -> Array:
        above = np.where(x > self.lambd, x - self.bias, 0.0)
        return np.where(x < -self.lambd, x + self.bias, above)


@register
class Threshold(Elementwise):
    threshold = Float(0)

    def apply(self, x: Array) -> Array:
        return np.where(x > self.threshold, np.float32(1), np.float32(0))


@register
class Dropout(Elementwise):
    passes = Passes.GAIN

    scale = Float(0, 1.0)

    def apply(self, x: Array) -> Array:
        return x if self.scale == 1 else x * self.scale


@register
class Power(Elementwise):
    power = Float(0, 1.0)
    scale = Float(1, 1.0)
    shift = Float(2)

    def apply(self, x: Array) -> Array:
        return (x * self.scale + self.shift) ** self.power


class _WithBase(Elementwise):
    """A base of -1 stands for e."""

    base = Float(0, -1.0)
    scale = Float(1, 1.0)
    shift = Float(2)

    @property
    def log_of_base(self) -> float:
        return 1.0 if self.base == -1 else math.log(self.base)

    def check(self) -> None:
        if self.base <= 0 and self.base != -1:
            raise self.error(f"base must be positive, or -1 for e, not {self.base}")


@register
class Exp(_WithBase):
    def apply(self, x: Array) -> Array:
        return np.exp((x * self.scale + self.shift) * self.log_of_base)


@register
class Log(_WithBase):
    def apply(self, x: Array) -> Array:
        return np.log(x * self.scale + self.shift) / self.log_of_base


class Unary(IntEnum):
    """The values of UnaryOp's `op_type`."""

    ABS, NEG, FLOOR, CEIL, SQUARE, SQRT, RSQRT, EXP, LOG, SIN, COS, TAN, ASIN, ACOS = range(14)
    ATAN, RECIPROCAL, TANH, LOG10, ROUND, TRUNC, SIGN, EXPM1, SINH, ASINH, COSH = range(14, 25)
    ACOSH, ATANH, LOG1P = range(25, 28)


_TRACED_UNARY: dict[int, Callable[[Array], Array]] = {
    Unary.ABS: np.abs,
    Unary.NEG: np.negative,
    Unary.FLOOR: np.floor,
    Unary.CEIL: np.ceil,
    Unary.SQUARE: np.square,
    Unary.SQRT: np.sqrt,
    Unary.RSQRT: lambda x: 1.0 / np.sqrt(x),
    Unary.EXP: np.exp,
    Unary.LOG: np.log,
    Unary.RECIPROCAL: lambda x: 1.0 / x,
    Unary.TANH: np.tanh,
    Unary.LOG10: lambda x: np.log(x) / math.log(10),
    Unary.ROUND: np.rint,
    Unary.TRUNC: np.trunc,
    Unary.SIGN: np.sign,
}
_UNARY: dict[int, Callable[[Array], Array]] = {
    **_TRACED_UNARY,
    Unary.SIN: np.sin,
    Unary.COS: np.cos,
    Unary.TAN: np.tan,
    Unary.ASIN: np.arcsin,
    Unary.ACOS: np.arccos,
    Unary.ATAN: np.arctan,
    Unary.EXPM1: np.expm1,
    Unary.SINH: np.sinh,
    Unary.ASINH: np.arcsinh,
    Unary.COSH: np.cosh,
    Unary.ACOSH: np.arccosh,
    Unary.ATANH: np.arctanh,
    Unary.LOG1P: np.log1p,
}


@register
class UnaryOp(Elementwise):
    op_type = Int(0)

    @property
    def traced(self) -> bool:  # type: ignore[override]
        return self.op_type in _TRACED_UNARY

    def check(self) -> None:
        require_choice(self, "op_type", len(Unary))

    def apply(self, x: Array) -> Array:
        return _UNARY[self.op_type](x)
