"""pnnx.Expression: arithmetic on tensors and sizes, written as in add(mul(@0,2),size(@1,3))."""

import ast
import math
import re
from collections.abc import Callable
from functools import partial
from typing import Any

from .. import builder as ops
from ..builder import Inexpressible, Value
from ..builder.sizes import calculate
from .registry import operator

MAX_EXPRESSION_LENGTH = 10_000

_UNARY = (
    *("abs", "neg", "floor", "ceil", "square", "sqrt", "rsqrt", "exp", "log", "log10", "round"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh"),
    *("atanh", "reciprocal", "trunc", "sign", "expm1", "log1p"),
)
_ON_TENSORS: dict[str, Callable[..., Any]] = {
    **{name: partial(ops.unary, name) for name in _UNARY},
    **{name: partial(ops.binary, name) for name in ("add", "sub", "mul", "div", "pow")},
    **{name: partial(ops.binary, name[:3]) for name in ("max", "maximum", "min", "minimum")},
    # Booleans are the floats 0 and 1.
    "and": partial(ops.binary, "min"),
    "or": partial(ops.binary, "max"),
    "erf": partial(ops.apply, "Erf"),
    "floor_divide": lambda a, b: ops.unary("floor", ops.binary("div", a, b)),
}
# The same functions in ncnn's shape expressions.
_ON_SIZES = {
    **{"add": "+", "sub": "-", "mul": "*", "div": "/", "floor_divide": "//", "int": "trunc"},
    **{name: name for name in ("min", "max", "floor", "ceil", "trunc")},
}
# These are functions here, but keywords to Python's parser.
_KEYWORD = re.compile(r"\b(and|or)\(")
FUNCTIONS = sorted({"size", *_ON_TENSORS, *_ON_SIZES})


def unknown_functions(text: str) -> list[str]:
    return sorted(set(re.findall(r"\b(\w+)\(", text)).difference(FUNCTIONS))


@operator("pnnx.Expression")
def expression(*operands: Any, expr: str) -> Any:
    if len(expr) > MAX_EXPRESSION_LENGTH:
        raise Inexpressible(f"an expression may have up to {MAX_EXPRESSION_LENGTH} characters")
    names = {f"_{index}": operand for index, operand in enumerate(operands)} | {"inf": math.inf}

    # The syntax is Python's, but for the @. The tree is only walked, never run.
    def evaluate(node: ast.expr) -> Any:
        match node:
            case ast.Constant(value):
                return value
            case ast.Name(name) if name in names:
                return names[name]
            case ast.UnaryOp(ast.USub(), operand):
                return -evaluate(operand)
            case ast.List(items):
                return tuple(map(evaluate, items))
            case ast.Call(ast.Name(function), arguments):
                return _apply(function.rstrip("_"), [evaluate(argument) for argument in arguments])
        raise Inexpressible(f"cannot read the expression {expr[:60]}")

    return evaluate(ast.parse(_KEYWORD.sub(r"\1_(", expr.replace("@", "_")), mode="eval").body)


def _apply(function: str, arguments: list[Any]) -> Any:
    if function == "size":
        tensor, axis = arguments
        return tensor.shape[axis]
    if any(isinstance(argument, Value) for argument in arguments):
        if function not in _ON_TENSORS:
            raise Inexpressible(f"ncnn cannot take {function}() of a tensor")
        return _ON_TENSORS[function](*map(ops.as_numbers, arguments))
    if function not in _ON_SIZES or any(
        isinstance(item, tuple | str | bytes) for item in arguments
    ):
        raise Inexpressible(f"ncnn cannot take {function}() of these sizes or constants")
    return calculate(_ON_SIZES[function], *arguments)
