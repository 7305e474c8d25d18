"""How an ONNX operator is declared: one function, with its attributes as keywords.

The node's inputs are passed by position. Annotations say what each parameter takes: a `Value`
or an `Operand` may be computed at run time, and anything else must be constant. An `Array`
arrives as it is, a sequence as a list and a number as a number. So a setting that later opsets
moved from an attribute to an input needs one parameter. A converter may also ask for the `builder`,
for `used`, which says of each output whether anything reads it, and for the inputs' `types`.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
from onnx import NodeProto

from ...layer import Array
from ..builder import Builder, Dim, Inexpressible, NeedsShape, Operand, Value, as_value
from .source import attributes, operator_of

Converter = Callable[..., Operand | Sequence[Operand]]
Function = TypeVar("Function", bound=Converter)

# By operator, its converters by the first opset that each serves.
OPERATORS: dict[str, dict[int, Converter]] = {}

_RUN_TIME = (Operand, Operand | None, Value, Value | None)
_VARYING = (Dim, Sequence[Dim], Sequence[Dim] | None)
_NUMBERS = (Dim, int, int | None, float, float | None)


def operator(*names: str, since: int = 1) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        for name in names:
            OPERATORS.setdefault(name, {})[since] = function
        return function

    return register


def require(condition: Any, feature: str) -> None:
    if not condition:
        raise Inexpressible(f"ncnn has no {feature}")


def convert_node(
    builder: Builder,
    node: NodeProto,
    inputs: Sequence[Operand | None],
    types: Sequence[str],
    used: Sequence[bool],
    opset: int,
) -> list[Operand]:
    versions = OPERATORS[operator_of(node)]
    function = versions[max(since for since in versions if since <= opset)]
    parameters = inspect.signature(function).parameters
    listed = list(parameters.values())
    positional = [p for p in listed if p.kind != p.KEYWORD_ONLY]
    keywords = attributes(node)
    for name in keywords.keys() - parameters.keys():
        raise Inexpressible(f"its attribute {name} is not supported")
    context = {"builder": builder, "types": types, "used": used}
    keywords |= {name: value for name, value in context.items() if name in parameters}
    if positional[0].kind == inspect.Parameter.VAR_POSITIONAL:
        result = function(*(_argument(builder, listed[0], x) for x in inputs), **keywords)
    else:
        for index, x in enumerate(inputs):
            if x is not None:
                require(index < len(positional), f"form of it with {index + 1} inputs")
                keywords[positional[index].name] = _argument(builder, positional[index], x)
        result = function(**keywords)
    return list(result) if isinstance(result, Sequence) else [result]


def _argument(builder: Builder, parameter: inspect.Parameter, x: Any) -> Any:
    kind = parameter.annotation
    if isinstance(x, Value):
        if kind not in _RUN_TIME:
            raise Inexpressible(f"ncnn needs its input `{parameter.name}` to be a constant")
        return x
    if x.dtype == object and kind not in _VARYING:
        raise NeedsShape
    if kind in (Value, Value | None):
        return as_value(builder, x)
    if kind in (*_RUN_TIME, Array, Array | None):
        return x
    return x.item() if kind in _NUMBERS else np.ravel(x).tolist()
