"""ncnn's shape expressions, such as `-1,*(0h,2),+(1c,2)`.

An expression is a list of prefix terms. `1c` is the size c of the layer's second input.
"""

import math
import operator
import re
from collections.abc import Callable, Sequence

import numpy as np

from ..layer import Layer, Shape
from .axes import named_sizes

Number = int | float

_SIZE = re.compile(r"[0-9][whdcn]")
_NUMBER = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?")
_INT_BITS = 32


def _floor_divide(a: Number, b: Number) -> Number:
    # Between two integers this is C's division, which rounds towards zero.
    whole = isinstance(a, int) and isinstance(b, int)
    return math.trunc(a / b) if whole else float(math.floor(_narrow(a / b)))


_FLOAT_FUNCTIONS = (
    "acos acosh asin asinh atan atanh cos cosh erf exp log log10 sin sinh sqrt tan tanh"
)
_UNARY: dict[str, Callable[..., Number]] = {
    **{name: getattr(math, name) for name in _FLOAT_FUNCTIONS.split()},
    "abs": abs,
    "neg": operator.neg,
    "sign": lambda a: type(a)((a > 0) - (a < 0)),
    "square": lambda a: a * a,
    "reciprocal": lambda a: 1 / a,
    "rsqrt": lambda a: 1 / _narrow(math.sqrt(a)),
    "trunc": math.trunc,
    "ceil": math.ceil,
    "floor": math.floor,
    "round": lambda a: math.trunc(a + math.copysign(0.5, a)),
}
_BINARY: dict[str, Callable[..., Number]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "//": _floor_divide,
    "max": lambda a, b: type(a + b)(max(a, b)),
    "min": lambda a, b: type(a + b)(min(a, b)),
    "pow": math.pow,
    "atan2": math.atan2,
    "fmod": math.fmod,
    "remainder": lambda a, b: math.fmod(a, b) + (b if a * b < 0 else 0),
    "logaddexp": lambda a, b: math.log(math.exp(a) + math.exp(b)),
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "lshift": lambda a, b: a << min(b, _INT_BITS),
    "rshift": operator.rshift,
}


def _narrow(value: Number) -> Number:
    """`value` as ncnn holds it: a float32 or an int32."""
    if not abs(value) < 2 ** (_INT_BITS - 1):
        raise OverflowError(f"{value:.3g} is too large")
    return value if isinstance(value, int) else float(np.float32(value))


def _tokens(expression: str) -> list[str]:
    """The tokens, last first. Brackets and commas only separate them."""
    return re.findall(r"[^(),\s]+", expression)[::-1]


def _operand_count(token: str) -> int:
    return 2 if token in _BINARY else int(token in _UNARY)


def inputs_read(*expressions: str) -> int:
    """How many inputs a layer with these expressions has."""
    sizes = filter(_SIZE.fullmatch, _tokens(",".join(expressions)))
    return 1 + max((int(token[0]) for token in sizes), default=0)


def check_expression(layer: Layer, expression: str) -> int:
    """Refuse a malformed expression. The result is the length of its list."""
    depth = 0
    for token in _tokens(expression):
        operands = _operand_count(token)
        if not (operands or _SIZE.fullmatch(token) or _NUMBER.fullmatch(token)):
            raise layer.error(f"its expression {expression} has the unknown term {token}")
        if depth < operands:
            raise layer.error(f"in its expression {expression}, {token} lacks an operand")
        depth += 1 - operands
    return depth


def evaluate_expression(layer: Layer, expression: str, shapes: Sequence[Shape]) -> Shape:
    """The list's values for inputs of these shapes, cut to whole numbers."""
    check_expression(layer, expression)
    stack: list[Number] = []
    try:
        for token in _tokens(expression):
            if operands := _operand_count(token):
                function = (_BINARY if operands == 2 else _UNARY)[token]
                value = function(*[stack.pop() for _ in range(operands)])
            elif _SIZE.fullmatch(token):
                # The batch size n is always 1.
                value = named_sizes(shapes[int(token[0])]).get(token[1], 1)
            else:
                value = int(float(token)) if float(token).is_integer() else float(token)
            stack.append(_narrow(value))
    except (ArithmeticError, TypeError, ValueError) as error:
        raise layer.error(f"its expression {expression} fails on {list(shapes)}: {error}") from None
    return tuple(math.trunc(value) for value in reversed(stack))
