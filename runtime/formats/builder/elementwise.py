"""Arithmetic with NumPy's broadcasting."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ...layer import FLOAT_MAX, Array
from ...layers.arithmetic import Binary, BinaryOp
from ...layers.axes import MAX_RANK
from ...layers.elementwise import Unary, UnaryOp
from ...layers.matrix import Gemm
from ...layers.normalization import LayerNorm, RMSNorm
from ...layers.weighted import per_channel
from .core import Axes, Operand, Value, apply
from .layout import (
    arrange,
    arrange_array,
    as_value,
    emit,
    grouped_shape,
    isolating,
    natural_groups,
    reshape,
)
from .sizes import Dims, Inexpressible, is_fixed

# As Gemm's `constant_broadcast_type_C`: one row, which is added to each.
ROW_C = 4
_UNBOUNDED = (Unary.EXP, Unary.LOG, Unary.LOG10, Unary.RECIPROCAL, Unary.RSQRT, Unary.TAN)


def unary(name: str, x: Value) -> Value:
    """One of UnaryOp's functions, such as "sqrt"."""
    return apply("UnaryOp", x, op_type=Unary[name.upper()])


def clip(x: Value, low: float = -FLOAT_MAX, high: float = FLOAT_MAX) -> Value:
    if low == 0 and high >= FLOAT_MAX:
        return x if x.producer.type_name == "ReLU" and not x.producer.params else apply("ReLU", x)
    return apply("Clip", x, min=min(low, high), max=high)


def binary(name: str, a: Operand, b: Operand) -> Value:
    """add, sub, mul, div, max, min or pow of two tensors, of which one may be a constant."""
    if name == "pow" and isinstance(a, Value):
        return with_rank(_power(a, b), max(a.ndim, b.ndim if isinstance(b, Value) else np.ndim(b)))
    return _broadcast(name, a, b)


def _broadcast(name: str, a: Operand, b: Operand) -> Value:
    if not isinstance(a, Value):
        a, b, name = b, a, f"r{name}" if f"R{name.upper()}" in Binary.__members__ else name
    assert isinstance(a, Value)
    shape = broadcast_shapes(a.shape, b.shape if isinstance(b, Value) else np.shape(b))
    a = with_rank(a, len(shape))
    if not isinstance(b, Value):
        return _with_constant(name, a, _array_with_rank(b, len(shape)), shape)
    b = with_rank(b, len(shape))
    if (a.shape, a.stored, a.long_axes) == (b.shape, b.stored, b.long_axes):
        [blob] = a.builder.add("BinaryOp", [a.blob, b.blob], op_type=Binary[name.upper()])
        return replace(a.builder.view(blob, a.stored, shape, []), order=a.order)
    groups = _common_groups([a, b], [a.shape, b.shape], shape)
    operands = [
        # ncnn itself lines a vector up with the channels.
        x
        if len(groups) > 2
        and x.stored == grouped_shape(x.shape, groups)[:1] == grouped_shape(shape, groups)[:1]
        and x.long_axes == groups[0]
        else arrange(x, groups)
        for x in (a, b)
    ]
    return emit("BinaryOp", operands, shape, groups, op_type=Binary[name.upper()])


def scale_channels(x: Value, scale: Array, shift: Array, axis: int = 1) -> Value:
    """`x * scale + shift` along `axis`, as a BatchNorm at inference is."""
    scale, shift = (_array_with_rank(per_channel(v, x.ndim - axis), x.ndim) for v in (scale, shift))
    groups = isolating(x, [axis])
    if groups[0] != (axis,):
        return binary("add", binary("mul", x, scale), shift)
    statistics = [scale, np.zeros_like(scale), np.ones_like(scale), shift]
    return apply("BatchNorm", arrange(x, groups), statistics, channels=x.shape[axis])


def prelu(x: Value, slope: Operand) -> Value:
    if not isinstance(slope, Value):
        x = with_rank(x, np.ndim(slope))
        slope = _array_with_rank(slope, x.ndim)
        if slope.size == 1:
            return apply("ReLU", x, slope=slope.item())
        axes = [axis for axis, size in enumerate(slope.shape) if size > 1]
        if (
            len(axes) == 1
            and (groups := isolating(x, axes))[0] == (axes[0],)
            and len(groups) < 4
            and x.shape[axes[0]] == slope.size
        ):
            return apply("PReLU", arrange(x, groups), [slope], num_slope=slope.size)
    return binary("add", clip(x, 0), binary("mul", binary("min", x, 0), slope))


def softplus(x: Value) -> Value:
    # ncnn's layer overflows from 89 on. From 20 on, the function is x in float32.
    return binary("max", apply("Softplus", clip(x, high=20)), x)


def softsign(x: Value) -> Value:
    return binary("div", x, binary("add", unary("abs", x), 1))


def greater(a: Operand, b: Operand) -> Value:
    """Like each comparison here, it gives the floats 0 and 1."""
    return apply("Threshold", binary("sub", a, b))


def equal(a: Operand, b: Operand) -> Value:
    return negation(greater(unary("abs", binary("sub", a, b)), 0))


def negation(condition: Value) -> Value:
    return binary("sub", 1, condition)


def nonzero(magnitude: Value) -> Value:
    """`magnitude` with 1 in the place of 0, to divide by."""
    return binary("max", magnitude, negation(greater(magnitude, 0)))


def where(condition: Operand, a: Operand, b: Operand) -> Value:
    """`a` where `condition` is 1, and `b` where it is 0. One of the three must be computed."""
    if any(isinstance(x, Value) and _may_be_infinite(x) for x in (a, b)):
        # A product with 0 would turn an infinity that is not chosen into NaN.
        if isinstance(condition, Value):
            gate = binary("mul", binary("sub", condition, negation(condition)), FLOAT_MAX)
            gates: list[Operand] = [gate, unary("neg", gate)]
        else:
            gates = [np.where(condition, limit, -limit) for limit in (FLOAT_MAX, -FLOAT_MAX)]
        # On x86 a quotient by 0 can be NaN, which only Clip clears.
        a, b = (clip(x, -FLOAT_MAX / 2) if isinstance(x, Value) else x for x in (a, b))
        return binary("max", _combined("min", a, gates[0]), _combined("min", b, gates[1]))
    opposite = _combined("sub", 1, condition)
    sides = [x if isinstance(x, Value) else np.clip(x, -FLOAT_MAX, FLOAT_MAX) for x in (a, b)]
    return binary(
        "add", _combined("mul", sides[0], condition), _combined("mul", sides[1], opposite)
    )


def _combined(name: str, a: Operand, b: Operand) -> Operand:
    """Like `binary`, for operands that may both be constants."""
    if isinstance(a, Value) or isinstance(b, Value):
        return binary(name, a, b)
    function = {"min": np.minimum, "sub": np.subtract, "mul": np.multiply}[name]
    return np.asarray(function(np.asarray(a, np.float32), np.asarray(b, np.float32)))


def _may_be_infinite(x: Value) -> bool:
    """Whether `x` comes by arithmetic from a quotient, a logarithm or the like."""
    pending, seen = [x.producer], set()
    while pending:
        layer = pending.pop()
        if isinstance(layer, UnaryOp) and layer.op_type in _UNBOUNDED:
            return True
        if isinstance(layer, BinaryOp):
            divides = layer.op_type == Binary.DIV and not layer.with_scalar
            if divides or layer.op_type in (Binary.RDIV, Binary.POW, Binary.RPOW):
                return True
        if isinstance(layer, UnaryOp | BinaryOp) and layer not in seen:
            seen.add(layer)
            pending += map(x.builder.graph.producer, layer.inputs)
    return False


def broadcast_shapes(*shapes: Dims) -> Dims:
    result = []
    for dims in itertools.zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1):
        long = [dim for dim in dims if dim != 1]
        fixed = {dim for dim in long if is_fixed(dim)}
        if len(fixed) > 1:
            raise Inexpressible(f"the shapes {' and '.join(map(str, shapes))} do not broadcast")
        result.append(next(iter(fixed or long), 1))
    return tuple(result[::-1])


def with_rank(x: Value, rank: int) -> Value:
    return x if x.ndim >= rank else reshape(x, (1,) * (rank - x.ndim) + x.shape)


def _array_with_rank(array: Array | float, rank: int) -> Array:
    array = np.asarray(array, np.float32)
    return array.reshape((1,) * (rank - array.ndim) + array.shape)


def _with_constant(name: str, x: Value, constant: Array, shape: Dims) -> Value:
    if shape == x.shape:
        if (constant == constant.flat[0]).all():
            constant = _array_with_rank(constant.flat[0], x.ndim)
        if terms := _as_affine(name, constant):
            if (terms[0] == 1).all() and not terms[1].any():
                return x
            if folded := _as_row_weights(x, *terms):
                return folded
        if constant.size == 1:
            kind = Binary[name.upper()]
            return apply("BinaryOp", x, op_type=kind, with_scalar=1, b=constant.item())
    groups = _common_groups([x], [x.shape, constant.shape], shape)
    blob = x.builder.constant(arrange_array(constant, groups))
    return emit("BinaryOp", [arrange(x, groups), blob], shape, groups, op_type=Binary[name.upper()])


def _power(x: Value, exponent: Operand) -> Value:
    """ncnn's vectorised pow takes a logarithm, so it is wrong for a base of 0 or less.

    Such bases are set aside by a mask: a tiny floor would be 0 in fp16.
    """
    if not isinstance(exponent, Value) and np.size(exponent) == 1:
        number = np.asarray(exponent).item()
        if number == 0.5:
            return unary("sqrt", x)
        if number % 1:
            positive = greater(x, 0)
            base = binary("max", x, negation(positive))
            return binary("mul", _broadcast("pow", base, number), positive)
        if number < 0:
            return unary("reciprocal", _power(x, -number))
        if 0 < number <= 64:
            if number == 1:
                return x
            even = unary("square", _power(x, number // 2))
            return binary("mul", even, x) if number % 2 else even
    exponent = as_value(x.builder, exponent)
    magnitude = _broadcast("pow", nonzero(size := unary("abs", x)), exponent)
    vanishes = binary("mul", negation(greater(size, 0)), greater(exponent, 0))
    magnitude = binary("mul", magnitude, negation(vanishes))
    # -2 for an odd power of a negative base, else 0.
    parity = binary("sub", unary("cos", binary("mul", exponent, np.pi)), 1)
    flip = binary("mul", apply("Threshold", unary("neg", x)), parity)
    return binary("mul", magnitude, binary("add", flip, 1))


def _as_affine(name: str, constant: Array) -> tuple[Array, Array] | None:
    """The scale and the shift that the operation amounts to, if it does."""
    one, zero = np.ones_like(constant), np.zeros_like(constant)
    if not np.isfinite(constant).all():
        return None
    if name == "div":
        return (1 / constant, zero) if constant.all() else None
    terms = {
        "add": (one, constant),
        "sub": (one, -constant),
        "rsub": (-one, constant),
        "mul": (constant, zero),
    }
    return terms.get(name)


def _as_row_weights(x: Value, scale: Array, shift: Array) -> Value | None:
    """`x * scale + shift` as the weights of the Gemm or the norm that made `x`.

    Exporters write a linear layer's bias and a norm's gain as operators of their own. These run
    along a blob's rows; what runs along its channels is left to the optimizer.
    """
    layer = x.producer
    if x.blob in x.builder.shared or not isinstance(layer, Gemm | LayerNorm | RMSNorm):
        return None
    row = (natural_groups(x) or [()])[-1]
    if any(size > 1 and axis not in row for axis, size in enumerate(scale.shape)):
        return None
    if scale.size > 1:
        full = [int(dim) if axis in row else 1 for axis, dim in enumerate(x.shape)]
        scale, shift = (arrange_array(np.broadcast_to(v, full), [row]) for v in (scale, shift))
    scale, shift = scale.ravel(), shift.ravel()
    twin = layer.copy()
    twin.outputs = [x.builder.next_blob()]
    gain, bias = ("B", "C") if isinstance(twin, Gemm) else ("gamma", "beta")
    if (scale != 1).any():
        twin.weights[gain] = twin.weights[gain] * per_channel(scale, twin.weights[gain].ndim)
    if bias in twin.weights:
        twin.weights[bias] = twin.weights[bias] * scale + shift
    elif shift.any():
        if not isinstance(twin, Gemm):
            return None
        twin.constant_broadcast_type_C = ROW_C
        twin.weights[bias] = np.full((1, twin.constantN), shift, np.float32)
    x.builder.graph.append(twin)
    return replace(x.builder.view(twin.outputs[0], x.stored, x.shape, []), order=x.order)


def _common_groups(values: Sequence[Value], shapes: Sequence[Dims], result: Dims) -> list[Axes]:
    """Groups in which every operand either spans a blob axis or is broadcast along it."""

    def pattern(axis: int) -> tuple[bool, ...]:
        return tuple(shape[axis] == 1 for shape in shapes)

    def is_full(x: Value) -> bool:
        return all(dim != 1 or size == 1 for dim, size in zip(x.shape, result, strict=True))

    order = tuple(axis for axis, dim in enumerate(result) if dim != 1)
    if full := [x for x in values if is_full(x)]:
        leader = next((x for x in full if x.long_axes == order), full[0])
        order, groups = leader.long_axes, natural_groups(leader)
        if groups and all(len(set(map(pattern, group))) <= 1 for group in groups):
            return groups
    if len(order) <= MAX_RANK:
        return [(axis,) for axis in order] or [()]
    runs = [tuple(run) for _, run in itertools.groupby(order, pattern)]
    if len(runs) > MAX_RANK:
        runs = [tuple(run) for _, run in itertools.groupby(sorted(order, key=pattern), pattern)]
    return runs
