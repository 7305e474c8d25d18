"""What is left of a quantized model's roundings in its float form: the clamp to their range."""

import math
from collections import Counter, defaultdict
from typing import NamedTuple

import numpy as np
from onnx import NodeProto, helper

from ...layer import Array
from ...layers.primitives import INT8_MAX
from .source import Source, attributes, reads

_POINTWISE = {
    *("QuantizeLinear", "DequantizeLinear", "Cast", "Identity", "Add", "Sub", "Mul", "Div", "Neg"),
    *("Relu", "Clip", "Sigmoid", "HardSigmoid", "Tanh", "Erf", "Softplus"),
}
_BOUNDED = {
    **dict.fromkeys(("Sigmoid", "HardSigmoid", "Softmax"), (0.0, 1.0)),
    "Relu": (0.0, math.inf),
    "Tanh": (-1.0, 1.0),
}
# Their values lie between those of their inputs, and 0.
_WITHIN_RANGE = {
    *("Identity", "Reshape", "Transpose", "Flatten", "Squeeze", "Unsqueeze", "Slice", "Split"),
    *("Concat", "MaxPool", "AveragePool", "GlobalAveragePool", "Resize"),
}


class Grid(NamedTuple):
    """The values that a quantized activation can take."""

    step: float
    low: float
    high: float

    @property
    def is_symmetric(self) -> bool:
        return abs(self.high / self.step - INT8_MAX) < 0.5 and self.low < -self.high + self.step / 2

    @property
    def is_stated(self) -> bool:
        """Whether the range is that of a ReLU6 or the like, rather than one that was measured."""
        low, high, width = round(self.low), round(self.high), self.high - self.low
        return abs(width - (high - low)) < 1e-5 * width and abs(self.low - low) <= self.step


class Saturation:
    """What is known of each tensor's range, so that only the clamps that can act are written."""

    def __init__(self, source: Source, constants: dict[str, Array]) -> None:
        self.constants = constants
        self.opset = source.opset
        self.inside = _inside_activations(source)
        self.ranges: dict[str, tuple[float, float]] = defaultdict(lambda: (-math.inf, math.inf))
        # For the output of a Relu or a Clip: its input.
        self.unclamped: dict[str, str] = {}
        self.written: dict[tuple[str, Grid], str] = {}

    def follow(self, node: NodeProto) -> None:
        kind, settings = node.op_type, attributes(node)
        if kind in _BOUNDED:
            low, high = _BOUNDED[kind]
        elif kind == "Clip" and all(name in self.constants for name in node.input[1:] if name):
            given = zip(("min", "max"), node.input[1:], strict=False)
            settings |= {key: self.constants[name].item() for key, name in given if name}
            low, high = settings.get("min", -math.inf), settings.get("max", math.inf)
        elif kind in _WITHIN_RANGE and settings.get("mode") != "cubic":
            read = node.input if kind == "Concat" else node.input[:1]
            lows, highs = zip(*(self.ranges[name] for name in read), strict=True)
            low, high = min(*lows, 0), max(*highs, 0)
        else:
            return
        self.ranges.update(dict.fromkeys(node.output, (low, high)))
        if kind in ("Relu", "Clip"):
            self.unclamped[node.output[0]] = node.input[0]

    def clamp(self, origin: str, grid: Grid, node: NodeProto) -> NodeProto:
        """What is left of a rounding: a model is trained with its saturation, and relies on it."""
        [output], (low, high) = node.output, self.ranges[origin]
        if low >= grid.low - grid.step and high <= grid.high + grid.step:
            return helper.make_node("Identity", [origin], [output])
        if node.input[0] in self.inside and not grid.is_stated:
            # Training rounds before and after an activation. In its parts a range is only measured.
            return helper.make_node("Relu" if grid.low == 0 else "Identity", [origin], [output])
        if (earlier := self.written.setdefault((origin, grid), output)) != output:
            return helper.make_node("Identity", [earlier], [output])
        bounds = {"min": grid.low, "max": grid.high}
        if origin in self.unclamped:
            # One Clip does for both, and can be fused into the layer before.
            bounds = {
                key: float(np.clip(bound, grid.low, grid.high))
                for key, bound in zip(bounds, (low, high), strict=True)
            }
            origin = self.unclamped[origin]
        if self.opset < 11:
            return helper.make_node(
                "Clip", [origin], [output], min=bounds["min"], max=bounds["max"]
            )
        named = {f"{output}#{key}": np.array(bound, np.float32) for key, bound in bounds.items()}
        self.constants.update(named)
        return helper.make_node("Clip", [origin, *named], [output])


def _inside_activations(source: Source) -> set[str]:
    """The tensors on the branches of a function of one tensor, such as PReLU in its parts."""
    readers = Counter([*source.outputs, *(name for node in source.nodes for name in reads(node))])
    # For each computed tensor: itself, and those that it is a pointwise function of.
    lines = {item.name: {item.name} for item in source.inputs}
    inside: set[str] = set()
    for node in source.nodes:
        branches = [lines[name] for name in reads(node) if name in lines]
        if not branches:
            continue
        before: set[str] = set()
        if node.op_type in _POINTWISE and (common := set.intersection(*branches)):
            before = set.union(*branches)
            if all(readers[name] == 1 for name in before - common):
                inside |= before - common
        lines |= {name: before | {name} for name in node.output}
    return inside
