"""PNNX's tensor operators: shapes, slices, joins, reductions and products."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from ...layer import Array
from .. import builder as ops
from ..builder import END, Dim, Operand, Value
from ..builder.sizes import product
from .registry import operator, per_axis, require

MAX_PARTS = 1024


@operator("pnnx.Attribute")
def attribute(data: Array) -> Array:
    return data


@operator("prim::TupleConstruct", "prim::ListConstruct")
def gather_in_tuple(*items: Any) -> tuple[Any, ...]:
    return items


@operator("torch.clone", "Tensor.contiguous", "nn.Identity", "nn.Dropout", "nn.Dropout2d")
def identity(x: Value) -> Value:
    return x


@operator("Tensor.to")
def cast(x: Value, dtype: str = "", copy: bool = False) -> Value:
    """Every blob holds floats, but for token ids."""
    if dtype == "torch.bool":
        return ops.greater(ops.unary("abs", ops.as_numbers(x)), 0)
    is_whole = any(word in dtype for word in ("int", "long", "short"))
    # An input that is cast to integers is ids, or a mask: it is whole already.
    return ops.unary("trunc", x) if is_whole and x.producer.type_name != "Input" else x


@operator("Tensor.size")
def size(x: Value, dim: int) -> Dim:
    return x.shape[dim]


@operator("Tensor.reshape", "Tensor.view")
def reshape(x: Value, shape: Any) -> Value:
    return ops.reshape(x, per_axis(shape))


@operator("Tensor.reshape_as")
def reshape_as(x: Value, other: Value) -> Value:
    return ops.reshape(x, other.shape)


@operator("torch.flatten")
def flatten(x: Value, start_dim: int = 0, end_dim: int = -1) -> Value:
    start, stop = x.axis(start_dim), x.axis(end_dim) + 1
    return ops.reshape(x, (*x.shape[:start], product(x.shape[start:stop]), *x.shape[stop:]))


@operator("Tensor.unflatten")
def unflatten(x: Value, dim: int, sizes: Any) -> Value:
    axis = x.axis(dim)
    return ops.reshape(x, (*x.shape[:axis], *per_axis(sizes), *x.shape[axis + 1 :]))


@operator("torch.squeeze")
def squeeze(x: Value, dim: Any = None) -> Value:
    axes = range(x.ndim) if dim is None else per_axis(dim)
    return ops.squeeze(x, [axis for axis in axes if x.shape[axis] == 1])


@operator("torch.unsqueeze")
def unsqueeze(x: Value, dim: Any) -> Value:
    return ops.unsqueeze(x, per_axis(dim))


@operator("Tensor.permute", "torch.permute")
def permute(x: Value, dims: Sequence[int]) -> Value:
    return ops.transpose(x, dims)


@operator("torch.transpose", "torch.t")
def transpose(x: Value, dim0: int = 0, dim1: int = -1) -> Value:
    order = list(range(x.ndim))
    order[dim0], order[dim1] = order[dim1], order[dim0]
    return ops.transpose(x, order)


@operator("Tensor.expand")
def expand(x: Value, sizes: Any = None, shape: Any = None) -> Value:
    return ops.expand(x, [1 if size == -1 else size for size in per_axis(sizes or shape)])


@operator("Tensor.expand_as")
def expand_as(x: Value, other: Value) -> Value:
    return ops.expand(x, other.shape)


@operator("Tensor.repeat")
def repeat(x: Value, sizes: Any) -> Value:
    counts = per_axis(sizes)
    return ops.tile(ops.unsqueeze(x, range(len(counts) - x.ndim)), counts)


@operator("torch.repeat_interleave")
def repeat_interleave(x: Value, repeats: int, dim: int) -> Value:
    axis = x.axis(dim)
    copies = ops.tile(ops.unsqueeze(x, [axis + 1]), (*[1] * (axis + 1), repeats))
    return ops.reshape(copies, (*x.shape[:axis], x.shape[axis] * repeats, *x.shape[axis + 1 :]))


@operator("torch.flip")
def flip(x: Value, dims: Any) -> Value:
    for axis in per_axis(dims):
        x = ops.flip(x, x.axis(axis))
    return x


@operator("torch.roll")
def roll(x: Value, shifts: Any, dims: Any) -> Value:
    for shift, axis in zip(per_axis(shifts), per_axis(dims), strict=True):
        length = x.shape[axis]
        if cut := -shift % length if isinstance(length, int) else -shift:
            x = ops.concat([ops.crop(x, axis, cut), ops.crop(x, axis, 0, cut)], axis)
    return x


@operator("torch.cat")
def cat(*parts: Operand, dim: int = 0) -> Value:
    return ops.concat(parts, dim)


@operator("torch.stack")
def stack(*parts: Operand, dim: int = 0) -> Value:
    builder = next(part.builder for part in parts if isinstance(part, Value))
    return ops.concat([ops.unsqueeze(ops.as_value(builder, part), [dim]) for part in parts], dim)


def _cut(x: Value, dim: int, starts: Sequence[Dim]) -> list[Value]:
    """The parts that begin at `starts`. The last runs to the end."""
    return [ops.crop(x, dim, a, b) for a, b in zip(starts, [*starts[1:], END], strict=True)]


def _counted(count: int) -> range:
    require(0 < count <= MAX_PARTS, f"a split into {count} parts")
    return range(count)


@operator("torch.split")
def split(x: Value, split_size_or_sections: Any, dim: int = 0) -> list[Value]:
    if isinstance(split_size_or_sections, tuple):
        return ops.split(x, dim, split_size_or_sections)
    step = int(split_size_or_sections)
    return _cut(x, dim, [index * step for index in _counted(-(-int(x.shape[dim]) // step))])


@operator("torch.chunk")
def chunk(x: Value, chunks: int, dim: int = 0) -> list[Value]:
    step = (x.shape[dim] + (chunks - 1)) // chunks
    if isinstance(step, int):
        return split(x, step, dim)
    return _cut(x, dim, [step * index if index else 0 for index in _counted(chunks)])


@operator("torch.tensor_split")
def tensor_split(x: Value, dim: int = 0, sections: int = 0, indices: Any = ()) -> list[Value]:
    if not sections:
        return _cut(x, dim, [0, *per_axis(indices)])
    step, longer = divmod(int(x.shape[dim]), sections)
    return _cut(x, dim, [index * step + min(index, longer) for index in _counted(sections)])


@operator("torch.unbind")
def unbind(x: Value, dim: int = 0) -> list[Value]:
    return [ops.select(x, dim, index) for index in _counted(int(x.shape[dim]))]


@operator("Tensor.select")
def select(x: Value, dim: int, index: Dim) -> Value:
    return ops.select(x, dim, index)


@operator("torch.narrow")
def narrow(x: Value, dim: int, start: int, length: Dim) -> Value:
    return ops.crop(x, dim, start, (start + length) or END)


@operator("Tensor.slice")
def strided_slice(
    x: Value,
    dim: int = 0,
    start: Dim | None = None,
    end: Dim | None = None,
    step: int = 1,
    dims: Any = None,
    starts: Any = (),
    ends: Any = (),
    steps: Any = (),
    selects: Any = None,
) -> Value:
    """One axis or several. Where `selects` has an index, it picks that and drops the axis."""
    if dims is None:
        dims, starts, ends, steps = (dim,), (start,), (end,), (step,)
    axes = [x.axis(axis) for axis in dims]
    picks = zip(axes, starts, ends, steps, selects or [END] * len(axes), strict=True)
    # From the last axis, so that dropping one leaves the numbers of the others.
    for axis, first, stop, stride, index in sorted(picks, key=lambda pick: -pick[0]):
        if index == END:
            x = ops.strided_slice(x, axis, first or 0, END if stop is None else stop, stride)
        else:
            x = ops.select(x, axis, index)
    return x


def reduction(name: str, x: Value, dim: Any = None, keepdim: bool = False) -> Value:
    return ops.reduce(name, x, range(x.ndim) if dim is None else per_axis(dim), keepdim)


operator("torch.mean")(partial(reduction, "mean"))
operator("torch.sum")(partial(reduction, "sum"))
operator("torch.prod")(partial(reduction, "prod"))
operator("torch.amax", "torch.max")(partial(reduction, "max"))
operator("torch.amin", "torch.min")(partial(reduction, "min"))


@operator("torch.norm")
def norm(x: Value, p: Any = 2, dim: Any = None, keepdim: bool = False) -> Value:
    require(p in (1, 2, "fro"), f"a norm with p={p}")
    return reduction("asum" if p == 1 else "l2", x, dim, keepdim)


@operator("torch.var")
def variance(
    x: Value,
    dim: Any = None,
    keepdim: bool = False,
    unbiased: bool = True,
    correction: float | None = None,
) -> Value:
    centred = ops.binary("sub", x, reduction("mean", x, dim, keepdim=True))
    y = reduction("mean", ops.unary("square", centred), dim, keepdim)
    if not (correction := int(unbiased) if correction is None else correction):
        return y
    count = int(product(x.shape if dim is None else (x.shape[axis] for axis in per_axis(dim))))
    return ops.binary("mul", y, count / (count - correction))


@operator("torch.cumsum")
def cumulative_sum(x: Value, dim: int) -> Value:
    return ops.cumulative_sum(x, dim)


@operator("torch.matmul", "torch.mm", "torch.bmm")
def matmul(x: Operand, other: Operand | None = None, mat2: Operand = 0.0) -> Value:
    return ops.matmul(x, mat2 if other is None else other)


@operator("torch.addmm")
def add_product(
    addend: Operand, mat1: Operand, mat2: Operand, alpha: float = 1, beta: float = 1
) -> Value:
    match addend, mat1, mat2:
        case np.ndarray() as bias, Value() as x, np.ndarray() as weight if (
            bias.shape == weight.shape[1:]
        ):
            return ops.linear(x, weight.T * alpha, bias * beta)
    scaled = ops.binary("mul", addend, beta) if isinstance(addend, Value) else addend * beta
    return ops.binary("add", ops.binary("mul", ops.matmul(mat1, mat2), alpha), scaled)


def comparison(
    test: Callable[[Operand, Operand], Value], holds: bool, x: Value, other: Operand
) -> Value:
    return test(x, other) if holds else ops.binary("sub", 1, test(x, other))


def _less(x: Operand, other: Operand) -> Value:
    return ops.greater(other, x)


for _name, _opposite, _test in (
    ("eq", "ne", ops.equal),
    ("gt", "le", ops.greater),
    ("lt", "ge", _less),
):
    operator(f"torch.{_name}")(partial(comparison, _test, True))
    operator(f"torch.{_opposite}")(partial(comparison, _test, False))


@operator("torch.where")
def where(condition: Operand, input: Operand, other: Operand) -> Value:
    return ops.where(condition, input, other)


@operator("Tensor.masked_fill")
def masked_fill(x: Operand, mask: Operand, value: float) -> Value:
    return ops.where(mask, value, x)
