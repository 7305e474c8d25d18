"""Reshapes and transposes as views, and the layers that rearrange a blob when one must."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ...layer import Array
from ...layers.axes import AXIS_LETTERS, MAX_RANK
from ...layers.shapes import axis_orders
from .core import Axes, Builder, Groups, Operand, Value, complete_order
from .sizes import Dim, Dims, Inexpressible, NeedsShape, Size, expression, is_fixed, product


def transpose(x: Value, permutation: Sequence[int]) -> Value:
    axes = [x.axis(axis) for axis in permutation]
    if sorted(axes) != list(range(x.ndim)):
        raise Inexpressible(f"{list(permutation)} is no order of the axes of {x.shape}")
    shape = tuple(x.shape[axis] for axis in axes)
    return replace(x, shape=shape, order=tuple(axes.index(axis) for axis in x.order))


def swap_last(x: Value) -> Value:
    """`x` with its last two axes exchanged."""
    return transpose(x, (*range(x.ndim - 2), -1, -2))


def reshape(x: Value, shape: Sequence[Dim]) -> Value:
    """`x` in another shape. One size may be -1."""
    rest = product(x.shape) // (product(dim for dim in shape if dim != -1) or 1)
    shape = tuple(rest if dim == -1 else dim for dim in shape)
    if is_fixed(*shape, *x.shape) and (
        product(shape) != product(x.shape) or min(map(int, shape), default=1) < 1
    ):
        raise Inexpressible(f"a tensor of shape {x.shape} cannot take the shape {shape}")
    if is_fixed(*shape) != is_fixed(*x.shape):
        raise NeedsShape
    # Both shapes fall into chunks of equal size. The view survives if each lies in one piece.
    old, new = _chunks(x.shape, shape), _chunks(shape, x.shape)
    if len(old) != len(new) or not all(_is_run(chunk, x.long_axes) for chunk in old):
        x = _reorder(x, tuple(sorted(x.long_axes)))
        return replace(x, shape=shape, order=tuple(range(len(shape))))
    pairs = sorted(zip(old, new, strict=True), key=lambda pair: x.order.index(pair[0][0]))
    order = [axis for _, chunk in pairs for axis in chunk]
    return replace(x, shape=shape, order=complete_order(order, len(shape)))


def squeeze(x: Value, axes: Iterable[int]) -> Value:
    dropped = {x.axis(axis) for axis in axes}
    return reshape(x, [dim for axis, dim in enumerate(x.shape) if axis not in dropped])


def unsqueeze(x: Value, axes: Sequence[int]) -> Value:
    shape = list(x.shape)
    for axis in sorted(axis % (x.ndim + len(axes)) for axis in axes):
        shape.insert(axis, 1)
    return reshape(x, shape)


def as_value(builder: Builder, x: Operand) -> Value:
    """`x`, put into a blob if it is a constant."""
    if isinstance(x, Value):
        return x
    array = np.asarray(x)
    blob = np.squeeze(array) if array.ndim > MAX_RANK else array
    return reshape(builder.constant(blob.ravel() if blob.ndim > MAX_RANK else blob), array.shape)


def natural_groups(x: Value) -> list[Axes] | None:
    """How the blob's axes are made of the tensor's, unless a tensor axis spans several."""
    pending = list(x.long_axes)
    groups: list[Axes] = []
    for size in x.stored:
        group: Axes = ()
        while product(x.shape[axis] for axis in group) != size:
            if not pending:
                return None
            group += (pending.pop(0),)
        groups.append(group)
    return groups


def isolating(x: Value, axes: Sequence[int]) -> list[Axes]:
    """The cheapest groups in which each of `axes` is a blob axis of its own."""
    natural = natural_groups(x)
    if natural and all((axis,) in natural for axis in axes):
        return natural
    order = [axis for axis in x.order if axis in axes or x.shape[axis] != 1]
    if len(order) <= MAX_RANK:
        return [(axis,) for axis in order] or [()]
    runs = itertools.groupby(order, lambda axis: axis if axis in axes else None)
    groups = [tuple(run) for _, run in runs]
    return groups if len(groups) <= MAX_RANK else [*((axis,) for axis in axes), other_axes(x, axes)]


def other_axes(x: Value, axes: Sequence[int]) -> Axes:
    """The long axes that are not in `axes`, in memory order."""
    return tuple(axis for axis in x.long_axes if axis not in axes)


def grouped_shape(shape: Dims, groups: Groups) -> Dims:
    return tuple(product(shape[axis] for axis in group) for group in groups)


def arrange(x: Value, groups: Groups) -> Value:
    """`x` in a blob with these groups, which must name every long axis."""
    order = tuple(axis for group in groups for axis in group if x.shape[axis] != 1)
    return _restore(_reorder(x, order), grouped_shape(x.shape, groups))


def arrange_array(array: Array, groups: Groups) -> Array:
    """What `arrange` does, for a constant."""
    order = complete_order([axis for group in groups for axis in group], array.ndim)
    return array.transpose(order).reshape(tuple(map(int, grouped_shape(array.shape, groups))))


def emit(
    kind: str,
    inputs: Sequence[Value],
    shape: Sequence[Dim],
    groups: Groups,
    weights: Sequence[Array] = (),
    references: Sequence[str] = (),
    **params: Any,
) -> Value:
    """Run a layer on arranged inputs. Its blob holds a tensor of `shape` in `groups`.

    `references` are blobs that a shape expression reads.
    """
    builder = inputs[0].builder
    [blob] = builder.add(kind, [*(x.blob for x in inputs), *references], weights, **params)
    return builder.view(blob, grouped_shape(tuple(shape), groups), tuple(shape), groups)


def resized(shape: Dims, sizes: dict[int, Dim]) -> Dims:
    return tuple(sizes.get(axis, dim) for axis, dim in enumerate(shape))


def _chunks(shape: Dims, other: Dims) -> list[Axes]:
    """The long axes of `shape`, cut wherever `other` has a boundary too."""
    boundaries = {product(other[: axis + 1]) for axis in range(len(other))}
    chunks: list[Axes] = [()]
    for axis, dim in enumerate(shape):
        if dim != 1:
            chunks[-1] += (axis,)
            if product(shape[: axis + 1]) in boundaries:
                chunks.append(())
    return [chunk for chunk in chunks if chunk]


def _is_run(axes: Axes, order: Axes) -> bool:
    return not axes or order[order.index(axes[0]) :][: len(axes)] == axes


def _runs(order: Axes, target: Axes) -> list[Axes]:
    """`order` in the longest pieces that `target` keeps together."""
    runs: list[Axes] = []
    for axis in order:
        if runs and _is_run((*runs[-1], axis), target):
            runs[-1] += (axis,)
        else:
            runs.append((axis,))
    return runs


def _once(kind: str, x: Value, blobs: Sequence[str], stored: Dims, **params: Any) -> Value:
    """`x` in the blob of a rearranging layer, which all readers of that arrangement share."""
    key = (kind, *blobs, *params.items())
    made = x.builder.rearranged
    if key not in made:
        [blob] = x.builder.add(kind, blobs, **params)
        made[key] = x.builder.view(blob, stored, (), [])
    return replace(x, blob=made[key].blob, stored=made[key].stored)


def _restore(x: Value, stored: Dims) -> Value:
    """`x` in a blob of another shape, with the memory order unchanged."""
    if x.stored != stored and x.producer.type_name == "Reshape":
        source = x.producer.inputs[0]
        if is_fixed(*stored) or x.builder.stored[source] == stored:
            x = replace(x, blob=source, stored=x.builder.stored[source])
    if x.stored == stored:
        return x
    if len(stored) > MAX_RANK:
        raise Inexpressible(f"ncnn's blobs have up to {MAX_RANK} axes, and this needs {stored}")
    if len(stored) == 1:
        return _once("Flatten", x, [x.blob], stored)
    current = dict(zip(AXIS_LETTERS[len(x.stored)], x.stored, strict=True))
    if len(stored) != len(x.stored):
        # ncnn misreads a channel count of 0 when the rank changes.
        current.pop("c", None)
    sizes = dict(zip(AXIS_LETTERS[len(stored)], stored, strict=True))
    varying = [letter for letter, dim in sizes.items() if isinstance(dim, Size)]
    unknown = [letter for letter in varying if sizes[letter] != current.get(letter)]
    if len(unknown) <= 1:
        # To ncnn, 0 means unchanged and -1 whatever is left.
        sizes |= dict.fromkeys(varying, 0) | dict.fromkeys(unknown, -1)
        return _once("Reshape", x, [x.blob], stored, **sizes)
    long = [dim for dim in stored if dim != 1]
    if long == [dim for dim in x.stored if dim != 1]:
        # Only axes of size 1 come or go. In front they leave the others their places.
        x = _permute(x, _units_first(x.stored))
        x = _restore(x, (*[1] * (len(stored) - len(long)), *long))
        return _permute(x, tuple(np.argsort(_units_first(stored)).tolist()))
    blobs = [x.blob]
    own = {dim: dim for dim in x.stored}
    text = expression([own.get(dim, dim) for dim in reversed(stored)], blobs)
    return _once("Reshape", x, blobs, stored, shape_expr=text)


def _reorder(x: Value, target: Axes) -> Value:
    """`x` with its long axes in this memory order."""
    if x.long_axes == target:
        return x
    if shuffled := _shuffle_channels(x, target) or _shuffle_pixels(x, target):
        return replace(shuffled, order=complete_order(target, x.ndim))
    groups = natural_groups(x)
    if not groups or not all(_is_run(group, target) for group in groups):
        groups = _runs(x.long_axes, target)
    if len(groups) > MAX_RANK:
        # Bring one run to its place: that takes at most four axes.
        done = next(i for i, axis in enumerate(target) if axis != x.long_axes[i])
        run = next(run for run in groups if run[0] == target[done])
        placed = target[:done] + run
        return _reorder(_reorder(x, placed + other_axes(x, placed)), target)
    x = _restore(x, grouped_shape(x.shape, groups))
    places = [target.index(group[0]) if group else -1 for group in groups]
    moves = tuple(sorted(range(len(groups)), key=places.__getitem__))
    return replace(_permute(x, moves), order=complete_order(target, x.ndim))


def _permute(x: Value, moves: Axes) -> Value:
    """`x` in a blob whose axes are these of its present one."""
    order_type = axis_orders(len(moves)).index(moves)
    stored = tuple(x.stored[axis] for axis in moves)
    return _once("Permute", x, [x.blob], stored, order_type=order_type) if order_type else x


def _units_first(stored: Dims) -> Axes:
    return tuple(sorted(range(len(stored)), key=lambda axis: stored[axis] != 1))


def _shuffle_channels(x: Value, target: Axes) -> Value | None:
    """A ShuffleChannel, if `target` only swaps two factors of the channel axis."""
    order = x.long_axes
    if len(x.stored) != 3 or target != (*order[1::-1], *order[2:]):
        return None
    outer, inner = (x.shape[axis] for axis in order[:2])
    if not is_fixed(outer, inner) or outer * inner != x.stored[0]:
        return None
    # ncnn has quick paths for few groups.
    params = {"group": outer} if int(outer) <= int(inner) else {"group": inner, "reverse": 1}
    return _once("ShuffleChannel", x, [x.blob], x.stored, **params)


def _shuffle_pixels(x: Value, target: Axes) -> Value | None:
    """A PixelShuffle or a Reorg, if `target` moves square blocks between channels and pixels."""
    if len(x.stored) != 3 or len(target) != 5:
        return None
    for kind, spread, packed in (
        ("PixelShuffle", target, x.long_axes),
        ("Reorg", x.long_axes, target),
    ):
        c, h, dy, w, dx = spread
        block = x.shape[dy]
        modes = [(c, dy, dx, h, w), (dy, dx, c, h, w)]
        if packed not in modes or block != x.shape[dx] or not is_fixed(block):
            continue
        shapes = [
            grouped_shape(x.shape, groups)
            for groups in ([packed[:3], (h,), (w,)], [(c,), (h, dy), (w, dx)])
        ]
        before, after = shapes if kind == "PixelShuffle" else shapes[::-1]
        if x.stored == before:
            size = {"upscale_factor" if kind == "PixelShuffle" else "stride": block}
            return _once(kind, x, [x.blob], after, mode=modes.index(packed), **size)
    return None
