"""Patterns of transformers: norms, positions and masks."""

import itertools

import numpy as np
from onnx import NodeProto

from ....layer import FLOAT_MAX, Array
from ... import builder as ncnn
from ...builder import Operand, Value
from ...builder.masks import HIDING
from ...builder.sizes import is_fixed
from ..source import attributes
from .history import History


def _mean_square(root: str, history: History) -> tuple[str, list[int], float] | None:
    """For sqrt(mean(x ** 2) + eps): the name of x, the axes of the mean, and eps."""
    try:
        [padded] = history.inputs(root, "Sqrt")
        mean, eps = sorted(
            history.inputs(padded, "Add"), key=lambda name: history.scalar(name) is not None
        )
        squares, *_ = history.inputs(mean, "ReduceMean")
        base, power = history.inputs(squares, "Pow", "Mul")
    except ValueError:
        return None
    x, epsilon = history.tensors[base], history.scalar(eps)
    is_square = history.scalar(power) == 2 if history.inputs(squares, "Pow") else power == base
    if not isinstance(x, Value) or epsilon is None or not is_square:
        return None
    axes = _mean_axes(mean, x, history)
    return (base, axes, epsilon) if axes else None


def _mean_axes(mean: str, x: Value, history: History) -> list[int]:
    """The axes of a ReduceMean of `x`, if it keeps them and their sizes are fixed."""
    axes = sorted({*map(x.axis, history.setting(mean, 1, "axes"))})
    keeps = attributes(history.makers[mean]).get("keepdims", 1)
    return axes if keeps and is_fixed(*(x.shape[axis] for axis in axes)) else []


def norm(node: NodeProto, history: History) -> Value | None:
    """x / sqrt(mean(x ** 2) + eps), an RMSNorm. Of x - mean(x), it is a LayerNorm."""
    quotients = [list(node.input)] if node.op_type == "Div" else []
    for name, factor in itertools.permutations(node.input) if node.op_type == "Mul" else ():
        *numerator, root = history.inputs(factor, "Reciprocal", "Div") or [""]
        if root and all(history.scalar(one) == 1 for one in numerator):
            quotients.append([name, root])
    for name, root in quotients:
        x, found = history.tensors[name], _mean_square(root, history)
        if not isinstance(x, Value) or not found:
            continue
        base, axes, eps = found
        difference = history.inputs(history.behind(name, "Cast"), "Sub")
        if difference and history.inputs(history.behind(base, "Cast"), "Sub") == difference:
            whole, mean = history.tensors[difference[0]], difference[1]
            is_own_mean = history.inputs(mean, "ReduceMean")[:1] == difference[:1]
            if isinstance(whole, Value) and is_own_mean and _mean_axes(mean, x, history) == axes:
                return ncnn.layer_norm(whole, axes, eps)
        if history.is_same(name, base):
            return ncnn.rms_norm(x, axes, eps)
    return None


def rotary(node: NodeProto, history: History) -> Value | None:
    """x * cos + concat(-x[half:], x[:half]) * sin, where the tables' halves are alike."""
    for straight, turned in itertools.permutations(node.input):
        for (name, cos), (joined, sin) in itertools.product(
            *(itertools.permutations(history.inputs(term, "Mul"), 2) for term in (straight, turned))
        ):
            x = history.tensors[name]
            if isinstance(x, Value) and x.ndim > 1 and _is_half_turn(joined, name, history):
                tables = [_half_table(table, x, history) for table in (cos, sin)]
                if tables[0] is not None and tables[1] is not None and x.builder.has("RotaryEmbed"):
                    return ncnn.rotary(x, tables[0], tables[1])
    return None


def _is_half_turn(joined: str, name: str, history: History) -> bool:
    x, parts = history.tensors[name], history.inputs(joined, "Concat")
    assert isinstance(x, Value)
    if len(parts) != 2 or not is_fixed(x.shape[-1]) or not history.inputs(parts[0], "Neg"):
        return False
    width, halves = int(x.shape[-1]), []
    for part in (history.inputs(parts[0], "Neg")[0], parts[1]):
        cuts = [history.setting(part, n, "") for n in range(1, 5) if history.inputs(part, "Slice")]
        if not cuts or history.inputs(part, "Slice")[0] != name or not is_fixed(*cuts[0], *cuts[1]):
            return False
        if cuts[2] not in ([-1], [x.ndim - 1]) or cuts[3] not in ([], [1]):
            return False
        halves.append(range(width)[cuts[0][0] : cuts[1][0]])
    is_last = attributes(history.makers[joined])["axis"] in (-1, x.ndim - 1)
    return is_last and not width % 2 and halves == [range(width // 2, width), range(width // 2)]


def _half_table(name: str, x: Value, history: History) -> Operand | None:
    """The first half of a table of cosines or sines, if its second half repeats that."""
    table = history.tensors[name]
    if not isinstance(table, Value | np.ndarray) or table.ndim < 2:
        return None
    if isinstance(table, np.ndarray):
        if table.shape[-1] != x.shape[-1]:
            return None
        first, second = np.split(table, 2, axis=-1)
        return first if np.array_equal(first, second) else None
    while (name := history.behind(name, "Unsqueeze", "Cast", "Cos", "Sin")) and (
        factors := history.inputs(name, "Mul")
    ):
        if history.scalar(factors[1]) is None:
            return None
        name = factors[0]
    parts = history.inputs(name, "Concat")
    if len(parts) != 2 or parts[0] != parts[1] or table.shape[-1] != x.shape[-1]:
        return None
    angles, half = history.tensors[parts[0]], x.shape[-1] // 2
    is_last = isinstance(angles, Value) and angles.shape[-1] == half
    return ncnn.crop(table, -1, 0, half) if is_last else None


def gather_along_one_axis(node: NodeProto, history: History) -> Value | None:
    """GatherND or GatherElements of a row, as transformers index a mask or a stored list."""
    x, indices = (history.tensors[name] for name in node.input)
    if not isinstance(indices, Value) or not isinstance(x, Value | np.ndarray):
        return None
    long = [axis for axis, size in enumerate(x.shape) if size != 1]
    if len(long) != 1 or attributes(node).get("batch_dims"):
        return None
    row = ncnn.reshape(ncnn.as_numbers(x), [-1]) if isinstance(x, Value) else x.ravel()
    if node.op_type == "GatherElements":
        along = attributes(node).get("axis", 0) % x.ndim == long[0]
        return ncnn.lookup(row, ncnn.as_numbers(indices)) if along else None
    parts = [history.tensors[name] for name in history.inputs(node.input[1], "Concat")]
    if len(parts) != x.ndim or indices.shape[-1] != x.ndim:
        return None
    part = parts[long[0]]
    if not isinstance(part, Value) or part.shape != (*indices.shape[:-1], 1):
        return None
    return ncnn.lookup(row, ncnn.squeeze(ncnn.as_numbers(part), [-1]))


def masked_fill(node: NodeProto, history: History) -> Value | None:
    """where(mask, -inf, scores) before a Softmax: a mask that is added, as attention takes it."""
    followers = history.followers.get(node.output[0])
    if not followers or any(follower.op_type != "Softmax" for follower in followers):
        return None
    for side, other in ((1, 2), (2, 1)):
        fill, scores = history.scalar(node.input[side]), history.tensors[node.input[other]]
        if fill is None or fill > HIDING or not isinstance(scores, Value):
            continue
        name = node.input[0]
        while (before := history.inputs(name, "Expand", "Cast")) and (
            history.is_same(name, before[0]) or _fills(name, scores, history)
        ):
            name = before[0]
        chosen, fill = history.tensors[name], max(fill, -FLOAT_MAX)
        if isinstance(chosen, Value):
            mask: Operand = ncnn.binary("mul", chosen if side == 1 else ncnn.negation(chosen), fill)
        else:
            mask = np.where(chosen == (side == 1), fill, 0)
        return ncnn.binary("add", scores, mask)
    return None


def _fills(name: str, x: Value, history: History) -> bool:
    """Whether `name` is an Expand to the shape of `x`, which arithmetic with `x` does anyway."""
    expanded = history.tensors[name]
    is_expand = bool(history.inputs(name, "Expand"))
    return is_expand and isinstance(expanded, Value) and expanded.shape == x.shape


def never_nan(node: NodeProto, history: History) -> Array | None:
    """PyTorch's guard against wholly masked rows. Masks are finite here, so it never acts."""
    return np.array(False) if history.inputs(node.input[0], "Softmax") else None
