"""What can be known of a node's values without seeing data.

x86 multiplies bytes only if one side is unsigned. The nearer to zero an input's lowest value, the
less must be added to it, and the fewer products can overflow.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from ..layers.primitives import INT8_MAX
from .nodes import Assembly, Constant, Map, Node, Pool, View

# The least of x / (1 + exp(-x)).
_LOWEST_SWISH = -0.2785
# How far back to look. A long chain of sums has no useful bound anyway.
_MOST_DEPTH = 24
# For the rounding of floats, which these bounds do not follow.
_MARGIN = 1.01


class Bounds(NamedTuple):
    low: float
    high: float

    def plus(self, other: "Bounds") -> "Bounds":
        return Bounds(self.low + other.low, self.high + other.high)

    def times(self, other: "Bounds") -> "Bounds":
        corners = [a * b if a and b else 0.0 for a in self for b in other]
        return Bounds(min(corners), max(corners))

    def over(self, other: "Bounds") -> "Bounds":
        return self.times(Bounds(1 / other.high, 1 / other.low)) if other.low > 0 else _ANY


_ANY = Bounds(-math.inf, math.inf)
_RULES: dict[str, Callable[..., Bounds]] = {
    "add": Bounds.plus,
    "multiply": Bounds.times,
    "divide": Bounds.over,
    "multiply_add": lambda x, factor, addend: x.times(factor).plus(addend),
    "maximum": lambda a, b: Bounds(*map(max, a, b)),
    "minimum": lambda a, b: Bounds(*map(min, a, b)),
    "exp": lambda x: Bounds(0.0, math.inf),
}


def lowest_level(view: View) -> int:
    """No value of this int8 view is lower."""
    assert view.scale is not None
    low = _bounds(view.node, {}, 0).low * view.scale * _MARGIN
    return math.floor(min(low, 0)) if low > -INT8_MAX else -INT8_MAX


def _bounds(node: Node, known: dict[Node, Bounds], depth: int) -> Bounds:
    def of(operand: View | float) -> Bounds:
        if not isinstance(operand, View):
            return Bounds(operand, operand)
        return _bounds(operand.node, known, depth + 1) if operand.scale is None else _ANY

    if node in known or depth > _MOST_DEPTH:
        return known.get(node, _ANY)
    found = _ANY
    if isinstance(node, Constant):
        found = Bounds(float(node.array.min()), float(node.array.max()))
    elif isinstance(node, Assembly):
        lows, highs = zip(*map(of, node.views), of(node.fill or 0.0), strict=True)
        found = Bounds(min(lows), max(highs))
    elif isinstance(node, Pool) and node.combine == "max":
        found = _bounds(node.pooled, known, depth + 1)
    elif isinstance(node, Map) and (low := _lowest_of_gate(node)) is not None:
        found = Bounds(low, math.inf)
    elif isinstance(node, Map) and node.function in _RULES:
        found = _RULES[node.function](*map(of, node.operands))
    # A NaN fails this too.
    known[node] = found if found.low <= found.high else _ANY
    return known[node]


def _lowest_of_gate(node: Map) -> float | None:
    """Swish and hard swish. Their factors' own bounds would miss that both follow one value."""
    x, gate = node.operands[0], node.operands[-1]
    match node.function, _formula(gate, x):
        case "divide", ("add", 1.0, ("exp", ("negative", "x"))):
            return _LOWEST_SWISH
        case "multiply", ("minimum", ("maximum", ("multiply_add", "x", slope, bias), 0.0), 1.0):
            if isinstance(slope, float) and isinstance(bias, float) and slope > 0 and bias >= 0:
                return -bias * bias / (4 * slope)
    return None


def _formula(operand: View | float, x: View | float, depth: int = 3) -> object:
    """Nested tuples of functions and their operands, down to `x` or a number."""
    if not isinstance(operand, View):
        return operand
    if operand == x:
        return "x"
    node = operand.node
    if not depth or not isinstance(node, Map) or not operand.is_whole:
        return None
    return (node.function, *(_formula(part, x, depth - 1) for part in node.operands))
