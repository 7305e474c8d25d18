"""Matrix products and normalisations."""

from collections.abc import Sequence

import numpy as np

from ...layer import Array
from ...layers.matrix import NO_C
from .axes import expand
from .core import Axes, Groups, Operand, Value, apply
from .elementwise import ROW_C, broadcast_shapes, with_rank
from .layout import (
    arrange,
    as_value,
    emit,
    natural_groups,
    other_axes,
    resized,
    squeeze,
    unsqueeze,
)
from .sizes import Inexpressible, is_fixed


def linear(x: Value, weight: Array, bias: Array | None = None) -> Value:
    """`x @ weight.T + bias`, as the quickest layer for the rows that `x` has."""
    last = x.ndim - 1
    if is_fixed(x.shape[last]) and x.shape[last] != weight.shape[1]:
        raise Inexpressible(f"it takes {weight.shape[1]} values per row, but gets {x.shape}")
    rows = other_axes(x, [last])
    if len(rows) == 2:
        # Rows that form an image, as in ConvNeXt: ncnn's convolution is its quickest product.
        return pointwise(x, [(last,), rows[:1], rows[1:]], weight, bias)
    shape = resized(x.shape, {last: len(weight)})
    weights = [weight] if bias is None else [weight, bias]
    if not rows:
        # InnerProduct flattens an image itself.
        x = x if len(x.stored) == 3 else arrange(x, [(last,)])
        return emit("InnerProduct", [x], shape, [(last,)], weights, (), **_sizes(weight, bias))
    groups = [rows, (last,)]
    form = {"transB": 1, "constantB": 1, "constantN": len(weight), "constantK": weight.shape[1]}
    form |= {"constantC": 1, "constant_broadcast_type_C": NO_C if bias is None else ROW_C}
    return emit("Gemm", [arrange(x, groups)], shape, groups, weights, (), **form)


def pointwise(x: Value, groups: Groups, weight: Array, bias: Array | None) -> Value:
    """`linear` as a 1x1 Convolution of the image that `groups` make of `x`."""
    shape = resized(x.shape, {x.ndim - 1: len(weight)})
    weights = [weight] if bias is None else [weight, bias]
    params = {"kernel_w": 1, **_sizes(weight, bias)}
    return emit("Convolution", [arrange(x, groups)], shape, groups, weights, (), **params)


def _sizes(weight: Array, bias: Array | None) -> dict[str, int]:
    has_bias = int(bias is not None)
    return {"num_output": len(weight), "bias_term": has_bias, "weight_data_size": weight.size}


def matmul(a: Operand, b: Operand) -> Value:
    """NumPy's matmul."""
    if isinstance(a, Value) and not isinstance(b, Value) and np.ndim(b) == 2:
        return linear(a, np.transpose(b))
    builder = next(x.builder for x in (a, b) if isinstance(x, Value))
    a, b = as_value(builder, a), as_value(builder, b)
    if b.ndim == 1:
        return squeeze(matmul(a, unsqueeze(b, [1])), [-1])
    if a.ndim == 1:
        return squeeze(matmul(unsqueeze(a, [0]), b), [-2])
    if is_fixed(a.shape[-1], b.shape[-2]) and a.shape[-1] != b.shape[-2]:
        raise Inexpressible(f"the shapes {a.shape} and {b.shape} cannot be multiplied")
    batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
    row, column = len(batch), len(batch) + 1
    a, b = with_rank(a, column + 1), with_rank(b, column + 1)
    stacks: list[Axes] = [(axis,) for axis, dim in enumerate(batch) if dim != 1]
    if len(stacks) > 2:
        a, b = (expand(x, (*batch, 1, 1)) for x in (a, b))
        stacks = [tuple(range(row))]
    groups = [*stacks, (row,), (column,)]
    flipped = b.order.index(column) < b.order.index(row)
    operands = [arrange(a, groups), arrange(b, [*stacks, (column,), (row,)] if flipped else groups)]
    shape = (*batch, a.shape[row], b.shape[column])
    return emit("MatMul", operands, shape, groups, transB=int(flipped))


def layer_norm(x: Value, axes: Sequence[int], eps: float) -> Value:
    """Zero mean and unit variance over `axes`. A following scale and shift fold into it."""
    x = _with_last(x, axes)
    size = int(x.stored[-1])
    weights = [np.ones(size), np.zeros(size)]
    return apply("LayerNorm", x, weights, affine_size=size, eps=eps, affine=1)


def rms_norm(x: Value, axes: Sequence[int], eps: float) -> Value:
    x = _with_last(x, axes)
    size = int(x.stored[-1])
    return apply("RMSNorm", x, [np.ones(size)], affine_size=size, eps=eps, affine=1)


def group_norm(x: Value, groups: int, scale: Array, shift: Array, eps: float) -> Value:
    """With one group per channel, this is an instance norm."""
    if x.shape[0] != 1:
        raise Inexpressible(f"ncnn runs one sample at a time, and this has a batch of {x.shape[0]}")
    channels = len(scale)
    x = arrange(x, [(1,), tuple(range(2, x.ndim - 1)), (x.ndim - 1,) if x.ndim > 2 else ()])
    if groups == channels:
        return apply("InstanceNorm", x, [scale, shift], channels=channels, eps=eps, affine=1)
    return apply("GroupNorm", x, [scale, shift], group=groups, channels=channels, eps=eps, affine=1)


def _with_last(x: Value, axes: Sequence[int]) -> Value:
    """`x` in a blob of up to three axes, of which the last is made of `axes`."""
    inner = tuple(axis for axis in sorted(map(x.axis, axes)) if x.shape[axis] != 1)
    groups = natural_groups(x)
    if not groups or groups[-1] != inner or len(groups) > 3:
        rows = other_axes(x, inner)
        groups = [*(group for group in (rows[:1], rows[1:]) if group), inner]
    return arrange(x, groups)
