"""NumPy's elementwise functions on vectors, under NumPy's names."""

import math
from collections.abc import Callable, Sequence

from ..layer import FP16_MAX
from .ir import BOOL, FLOAT, I32, Value

_MANTISSA_BITS = 23
# Added to a small float, this leaves it rounded to a whole number in the low mantissa bits.
_ROUNDER = 1.5 * 2**_MANTISSA_BITS
# ln 2 in two parts. The first is short, so that its multiples are exact.
_LN2_HIGH = 0.693359375
_LN2_LOW = math.log(2) - _LN2_HIGH
_EXP_LIMIT = 88.376
# (exp(r) - 1) / r for |r| <= ln(2) / 2, fitted for the least relative error: 1e-7.
_EXP_TERMS = (0.99999970, 0.49999148, 0.16667636, 0.04189794, 0.00829032)
# 2^r is (r^2 + a + b r) / (r^2 + a - b r) for |r| <= 1/2, fitted likewise: 5e-7.
_RATIO_A, _RATIO_B = 25.039107, 8.6778388
_SIGMOID_LIMIT = 87.0


def _polynomial(x: Value, terms: Sequence[float]) -> Value:
    result = x.like(terms[-1])
    for term in reversed(terms[:-1]):
        result = result.multiply_add(x, term)
    return result


def exp(x: Value) -> Value:
    """It saturates near the largest float, as ncnn's does."""
    x = x.min(_EXP_LIMIT).max(-_EXP_LIMIT)
    biased = x.multiply_add(1 / math.log(2), _ROUNDER + 127)
    n = biased - (_ROUNDER + 127)
    r = n.multiply_add(-_LN2_LOW, n.multiply_add(-_LN2_HIGH, x))
    two_to_n = (biased.view(I32) << _MANTISSA_BITS).view(FLOAT)
    return _polynomial(r, (1.0, *_EXP_TERMS)) * two_to_n


def sigmoid(x: Value) -> Value:
    """It has to divide anyway, so its exponential is a ratio, which takes half the work."""
    x = x.min(_SIGMOID_LIMIT).max(-_SIGMOID_LIMIT)
    biased = x.multiply_add(-1 / math.log(2), _ROUNDER + 127)
    r = x.multiply_add(-1 / math.log(2), x.like(_ROUNDER + 127) - biased)
    two_to_n = (biased.view(I32) << _MANTISSA_BITS).view(FLOAT)
    even = r.multiply_add(r, _RATIO_A)
    above, below = r.multiply_add(_RATIO_B, even), (-r).multiply_add(_RATIO_B, even)
    return below / above.multiply_add(two_to_n, below)


def log(x: Value) -> Value:
    # x = m 2^e with m between sqrt(1/2) and sqrt(2); then log m = 2 atanh((m - 1) / (m + 1)).
    exponent = (x.view(I32) - x.like(math.sqrt(0.5)).view(I32)) >> _MANTISSA_BITS
    m = (x.view(I32) - (exponent << _MANTISSA_BITS)).view(FLOAT)
    s = (m - 1.0) / (m + 1.0)
    series = s * _polynomial(s * s, [2 / odd for odd in (1, 3, 5, 7, 9)])
    result = (x < math.inf).select(exponent.to(FLOAT).multiply_add(math.log(2), series), x)
    return (x > 0.0).select(result, x.equals(0.0).select(x.like(-math.inf), math.nan))


def tanh(x: Value) -> Value:
    size = x.intrinsic("fabs")
    large = x.like(1.0) - x.like(2.0) / (exp(size + size) + 1.0)
    # Near zero that subtraction would cancel.
    small = size * _polynomial(x * x, (1, -1 / 3, 2 / 15, -17 / 315, 62 / 2835))
    return (size < 0.3).select(small, large).intrinsic("copysign", x)


def rint(x: Value) -> Value:
    # LLVM's rounding intrinsics become library calls on the portable target.
    size, limit = x.intrinsic("fabs"), 2.0**_MANTISSA_BITS
    return (size < limit).select((size + limit - limit).intrinsic("copysign", x), x)


def floor(x: Value) -> Value:
    nearest = rint(x)
    return nearest - (nearest > x).to(FLOAT)


def whole_numbers(x: Value) -> Value:
    bits = x.view(I32)
    is_bits = (bits > -(2**_MANTISSA_BITS)) & (bits < 2**_MANTISSA_BITS)
    return is_bits.select(bits.to(FLOAT), FUNCTIONS["trunc"](x))


def round_to_float16(x: Value) -> Value:
    size = x.intrinsic("fabs")
    # A float32 has 13 bits more, which a sum with 2^13 times the leading bit pushes out.
    rounder = (size.view(I32) & 0x7F800000).view(FLOAT).max(2.0**-14).min(2.0**16) * 2.0**13
    rounded = size + rounder - rounder
    return (rounded > FP16_MAX).select(x.like(math.inf), rounded).intrinsic("copysign", x)


FUNCTIONS: dict[str, Callable[..., Value]] = {
    "add": lambda a, b: a + b,
    "subtract": lambda a, b: a - b,
    "multiply": lambda a, b: a * b,
    "divide": lambda a, b: a / b,
    "multiply_add": Value.multiply_add,
    "maximum": Value.max,
    "minimum": Value.min,
    "negative": lambda x: -x,
    "absolute": lambda x: x.intrinsic("fabs"),
    "copysign": lambda a, b: a.intrinsic("copysign", b),
    "sign": lambda x: (x > 0.0).to(FLOAT) - (x < 0.0).to(FLOAT),
    "square": lambda x: x * x,
    "sqrt": lambda x: x.intrinsic("sqrt"),
    "reciprocal": lambda x: x.like(1.0) / x,
    "exp": exp,
    "sigmoid": sigmoid,
    "log": log,
    "tanh": tanh,
    "rint": rint,
    "floor": floor,
    "ceil": lambda x: -floor(-x),
    "trunc": lambda x: floor(x.intrinsic("fabs")).intrinsic("copysign", x),
    "greater": lambda a, b: a > b,
    "greater_equal": lambda a, b: a >= b,
    "less": lambda a, b: a < b,
    "less_equal": lambda a, b: a <= b,
    "equal": lambda a, b: a.equals(b),
    "not_equal": lambda a, b: a.differs(b),
    "where": lambda condition, a, b: condition.differs(0.0).select(a, b),
    "whole_numbers": whole_numbers,
    "round_to_float16": round_to_float16,
    "round_to_bfloat16": lambda x: (x.view(I32) + 0x8000 & -0x10000).view(FLOAT),
    "to_float": lambda x: x.to(FLOAT),
}


def as_number(x: Value) -> Value:
    """A comparison counts as 1.0 or 0.0."""
    return x.to(FLOAT) if x.kind == BOOL else x


def apply(name: str, operands: Sequence[Value]) -> Value:
    if name == "where" and operands[0].kind == BOOL:
        return operands[0].select(*map(as_number, operands[1:]))
    return FUNCTIONS[name](*map(as_number, operands))
