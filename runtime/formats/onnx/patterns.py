"""Groups of nodes that one ncnn layer does better.

A pattern is tried at its last node. The layers of the earlier ones are dropped if unused.
Activations and channel shuffles need no pattern: the builder recognises them.
"""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from onnx import NodeProto

from .. import builder as ncnn
from ..builder import END, Operand, Value
from ..builder.elementwise import broadcast_shapes, with_rank
from ..builder.sizes import is_fixed
from .source import attributes


class History(NamedTuple):
    """The tensors so far, the node that made each, and the nodes that read each."""

    tensors: Mapping[str, Operand]
    makers: Mapping[str, NodeProto]
    followers: Mapping[str, Sequence[NodeProto]]

    def inputs(self, name: str, *kinds: str) -> list[str]:
        """What the node that made `name` read, if it is of one of these kinds."""
        node = self.makers.get(name)
        return list(node.input) if node and node.op_type in kinds else []

    def behind(self, name: str, *kinds: str) -> str:
        """The tensor before any nodes of these kinds, and before copies."""
        while inputs := self.inputs(name, "Identity", *kinds):
            name = inputs[0]
        return name

    def setting(self, name: str, index: int, attribute: str) -> Any:
        """A list that the node that made `name` has as an input or as an attribute."""
        node = self.makers[name]
        if index >= len(node.input) or not node.input[index]:
            return attributes(node).get(attribute, [])
        x = self.tensors[node.input[index]]
        return [] if isinstance(x, Value) else np.ravel(x).tolist()

    def scalar(self, name: str) -> float | None:
        x = self.tensors[name]
        return x.item() if isinstance(x, np.ndarray) and x.size == 1 and x.dtype != object else None


def match(node: NodeProto, history: History) -> Value | None:
    patterns = {"Div": _layer_norm, "Add": _prelu, "Concat": _focus, "Expand": _needless_expand}
    return patterns[node.op_type](node, history) if node.op_type in patterns else None


def _layer_norm(node: NodeProto, history: History) -> Value | None:
    """(x - mean(x)) / sqrt(mean((x - mean(x)) ** 2) + eps)"""
    centred, deviation = node.input
    try:
        [padded] = history.inputs(deviation, "Sqrt")
        variance, eps = sorted(
            history.inputs(padded, "Add"), key=lambda name: history.scalar(name) is not None
        )
        squares, *_ = history.inputs(variance, "ReduceMean")
        base, power = history.inputs(squares, "Pow", "Mul")
        name, mean = history.inputs(centred, "Sub")
    except ValueError:
        return None
    x, epsilon = history.tensors[name], history.scalar(eps)
    is_square = history.scalar(power) == 2 if history.inputs(squares, "Pow") else power == base
    if not (
        isinstance(x, Value)
        and epsilon is not None
        and is_square
        and history.inputs(base, "Sub") == [name, mean]
        and history.inputs(mean, "ReduceMean")[:1] == [name]
    ):
        return None
    axes, others = ({*map(x.axis, history.setting(item, 1, "axes"))} for item in (mean, variance))
    kept = all(attributes(history.makers[item]).get("keepdims", 1) for item in (mean, variance))
    if not (axes and axes == others and kept and is_fixed(*(x.shape[axis] for axis in axes))):
        return None
    return ncnn.layer_norm(x, sorted(axes), epsilon)


def _prelu(node: NodeProto, history: History) -> Value | None:
    """Keras's relu(x) + -slope * relu(-x)"""

    def rectified(name: str) -> str:
        before = history.behind(name, "Relu")
        return before if before != history.behind(name) else ""

    for positive, negative in itertools.permutations(node.input):
        x = history.tensors.get(rectified(positive))
        for factor, term in itertools.permutations(
            history.inputs(history.behind(negative), "Mul"), 2
        ):
            negated, slope = history.inputs(rectified(term), "Neg"), history.tensors[factor]
            if (
                isinstance(x, Value)
                and not isinstance(slope, Value)
                and [history.behind(name) for name in negated] == [rectified(positive)]
            ):
                return ncnn.prelu(x, -slope)
    return None


def _needless_expand(node: NodeProto, history: History) -> Value | None:
    """x * gate.expand_as(x), where the arithmetic broadcasts anyway."""
    x, target = (history.tensors[name] for name in node.input)
    followers = history.followers.get(node.output[0])
    if not isinstance(x, Value) or isinstance(target, Value) or not followers:
        return None
    shape = broadcast_shapes(x.shape, tuple(np.ravel(target).tolist()))
    for follower in followers:
        others = [history.tensors.get(name) for name in follower.input if name != node.output[0]]
        is_covered = any(isinstance(other, Value) and other.shape == shape for other in others)
        if follower.op_type not in ("Add", "Sub", "Mul", "Div") or not is_covered:
            return None
    return with_rank(x, len(shape))


def _focus(node: NodeProto, history: History) -> Value | None:
    """YOLOv5's Focus: every other row and column, four times over, joined along the channels."""
    if len(node.input) != 4 or attributes(node)["axis"] != 1:
        return None
    sources, blocks = set(), []
    for name in node.input:
        offsets: dict[int, int] = {}
        while len(offsets) < 2 and history.inputs(name, "Slice"):
            x = history.tensors[history.inputs(name, "Slice")[0]]
            if not isinstance(x, Value) or x.ndim != 4 or x.shape[0] != 1:
                return None
            cuts = [history.setting(name, index, "") for index in range(1, 5)]
            for start, end, axis, step in zip(*cuts, strict=False):
                size = x.shape[axis]
                whole = is_fixed(end) and end >= (size if is_fixed(size) else END)
                if step != 2 or start not in (0, 1) or not whole or axis % 4 in offsets:
                    return None
                offsets[axis % 4] = start
            if not all(cuts):
                return None
            name = history.inputs(name, "Slice")[0]
        if offsets.keys() != {2, 3}:
            return None
        sources.add(name)
        blocks.append(2 * offsets[2] + offsets[3])
    if len(sources) > 1 or len(set(blocks)) < 4:
        return None
    x = history.tensors[sources.pop()]
    assert isinstance(x, Value)
    parts = ncnn.split(ncnn.space_to_depth(x, 2, channels_first=False), 1, [x.shape[1]] * 4)
    return ncnn.concat([parts[block] for block in blocks], 1)
