"""Patterns of convolutional models."""

import itertools

import numpy as np
from onnx import NodeProto

from ... import builder as ncnn
from ...builder import END, Value
from ...builder.elementwise import broadcast_shapes, with_rank
from ...builder.sizes import is_fixed
from ..source import attributes
from .history import History


def prelu(node: NodeProto, history: History) -> Value | None:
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


def needless_expand(node: NodeProto, history: History) -> Value | None:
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


def focus(node: NodeProto, history: History) -> Value | None:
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
