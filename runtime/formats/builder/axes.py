"""Operations along axes: slices, joins, pads, repeats and reductions."""

import itertools
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from ...layers.axes import AXIS_LETTERS
from ...layers.reduction import Reduce
from .core import Axes, Operand, Value, apply, check_size
from .elementwise import binary, broadcast_shapes, unary, with_rank
from .layout import (
    arrange,
    arrange_array,
    emit,
    grouped_shape,
    isolating,
    natural_groups,
    reshape,
    resized,
    squeeze,
    transpose,
    unsqueeze,
)
from .sizes import Dim, Inexpressible, NeedsShape, decided, derived, expression, is_fixed, product
from .varying import filled, reference

END = 2**31 - 1
MAX_PIECES = 256
# Each name's place is Padding's `type` for it.
_PAD_MODES = ("constant", "edge", "reflect")


def crop(x: Value, axis: int, start: Dim, stop: Dim = END) -> Value:
    """`x[start:stop]` along `axis`, with Python's meaning of negative and large bounds."""
    axis = x.axis(axis)
    size = x.shape[axis]
    if isinstance(start, int) and start >= 0 and not is_fixed(stop):
        with suppress(NeedsShape):
            return _crop_by_reference(x, axis, start, stop)
    length = derived(lambda n, a, b: len(range(n)[a:b]), size, start, stop)
    if is_fixed(size, start, stop):
        if length == size:
            return x
        first = slice(start, stop).indices(int(size))[0]
        groups, place, inner = _leading(x, axis)
        bounds: dict[str, Any] = {"starts": [first * inner], "ends": [(first + length) * inner]}
    else:
        # Such as the first or the last three positions: as long at every input size.
        if len(set(length.samples)) == 1:
            length = length.samples[0]
        start, stop = (max(min(int(b), END), -END) if is_fixed(b) else b for b in (start, stop))
        if (start, stop) == (0, END):
            return x
        if -233 in (start, stop):  # ncnn's mark for "not given"
            raise NeedsShape
        groups = isolating(x, [axis])
        place, bounds = groups.index((axis,)), {"starts": [start], "ends": [stop]}
    x, bounds["axes"] = arrange(x, groups), [place]
    blobs = [x.blob]
    if not is_fixed(start, stop):
        bounds = {f"{name}_expr": expression(dims, blobs) for name, dims in bounds.items()}
    return emit("Crop", [x], resized(x.shape, {axis: length}), groups, (), blobs[1:], **bounds)


def _crop_by_reference(x: Value, axis: int, start: int, stop: Dim) -> Value:
    """A Crop to the shape of another blob, which unlike a shape expression is in every release."""
    # A table is taken to be long enough, as one of positions must be.
    if x.producer.type_name == "MemoryData" and decided(lambda end: end > 0, stop):
        length = stop - start if start else stop
    else:
        length = derived(lambda n, b: len(range(n)[start:b]), x.shape[axis], stop)
    if length == x.shape[axis]:
        return x
    groups = isolating(x, [axis])
    shape = resized(x.shape, {axis: stop if length == stop else length})
    like = reference(x.builder, grouped_shape(shape, groups))
    offset = {f"{AXIS_LETTERS[len(groups)][groups.index((axis,))]}offset": start}
    return emit("Crop", [arrange(x, groups)], shape, groups, (), [like], **offset)


def strided_slice(x: Value, axis: int, start: Dim, stop: Dim, step: int = 1) -> Value:
    """`x[start:stop:step]` along `axis`."""
    axis = x.axis(axis)
    if step < 0:
        kept = range(int(x.shape[axis]))[int(start) : int(stop) : step]
        x = flip(crop(x, axis, kept[-1], kept[0] + 1), axis)
    else:
        x = crop(x, axis, start, stop)
    step = abs(step)
    if step == 1 or x.shape[axis] == 1:
        return x
    # A pooling window of one pixel picks every step-th one.
    groups = _as_rows_or_columns(x, axis)
    params: dict[str, Any] = {"kernel_w": 1, "pad_mode": 1, "stride_h": 1, "stride_w": 1}
    params["stride_h" if groups[1] == (axis,) else "stride_w"] = step
    shape = resized(x.shape, {axis: (x.shape[axis] + (step - 1)) // step})
    return emit("Pooling", [arrange(x, groups)], shape, groups, **params)


def flip(x: Value, axis: int) -> Value:
    size = x.shape[axis]
    if isinstance(size, int) and not x.builder.has("Flip"):
        # A reflection holds the axis backwards.
        border = [(0, size - 1 if other == axis else 0) for other in range(x.ndim)]
        return crop(pad(x, border, "reflect"), axis, size - 1)
    groups = isolating(x, [axis])
    return apply("Flip", arrange(x, groups), axes=[groups.index((axis,))])


def split(x: Value, axis: int, sizes: Sequence[Dim]) -> list[Value]:
    edges: list[Dim] = [0]
    for size in sizes:
        edges.append(edges[-1] + size)
    return [crop(x, axis, start, stop) for start, stop in itertools.pairwise(edges)]


def select(x: Value, axis: int, index: Dim) -> Value:
    """One position along `axis`, without that axis."""
    piece = crop(x, axis, index, END if index == -1 else index + 1)
    return squeeze(piece, [axis])


def take(x: Value, axis: int, indices: Sequence[int]) -> Value:
    """The positions `indices` along `axis`."""
    size = int(x.shape[axis])
    if not all(-size <= index < size for index in indices):
        raise Inexpressible(f"an index is outside the axis of size {size}")
    positions = np.asarray(indices) % size
    steps = set(np.diff(positions).tolist())
    if len(steps) == 1 and (step := steps.pop()) > 0:
        return strided_slice(x, axis, int(positions[0]), int(positions[-1]) + 1, step)
    runs = np.split(positions, np.flatnonzero(np.diff(positions) != 1) + 1)
    if len(runs) > MAX_PIECES:
        raise Inexpressible(f"ncnn has no gather, and this would take over {MAX_PIECES} slices")
    return concat([crop(x, axis, int(run[0]), int(run[-1]) + 1) for run in runs], axis)


def concat(parts: Sequence[Operand], axis: int) -> Value:
    """Join tensors, of which some may be constants."""
    tensors = [p if isinstance(p, Value) else np.asarray(p) for p in parts]
    tensors = [part for part in tensors if 0 not in part.shape]
    values = [part for part in tensors if isinstance(part, Value)]
    if len(tensors) == 1:
        return values[0]
    axis = values[0].axis(axis)
    leader = next((x for x in values if x.shape[axis] != 1), values[0])
    groups = isolating(leader, [axis])
    blobs = [
        arrange(part, groups)
        if isinstance(part, Value)
        else leader.builder.constant(arrange_array(part, groups))
        for part in tensors
    ]
    length: Dim = 0
    for part in tensors:
        length = length + part.shape[axis]
    shape = resized(leader.shape, {axis: length})
    return emit("Concat", blobs, shape, groups, axis=groups.index((axis,)))


def pad(
    x: Value, pads: Sequence[tuple[int, int]], mode: str = "constant", value: float = 0.0
) -> Value:
    """Pad each axis (before, after), in NumPy's modes constant, edge, reflect or wrap."""
    for axis, (before, after) in enumerate(pads):
        x = crop(x, axis, max(-before, 0), after if after < 0 else END)
    pending = {axis: (max(a, 0), max(b, 0)) for axis, (a, b) in enumerate(pads) if max(a, b) > 0}
    while pending:
        axis = next(iter(pending))
        size = x.shape[axis]
        check_size((size + sum(pending[axis]),))
        if mode == "wrap" or (
            mode == "reflect" and is_fixed(size) and max(pending[axis]) >= int(size)
        ):
            positions = np.pad(np.arange(int(size)), pending.pop(axis), mode)  # type: ignore[call-overload]
            x = take(x, axis, positions.tolist())
            continue
        groups = natural_groups(x) or []
        if not (mode == "constant" and len(groups) == 3 and groups[0] == (axis,)):
            groups = _as_rows_or_columns(x, axis)
        sides = [("front", "behind"), ("top", "bottom"), ("left", "right")]
        params: dict[str, Any] = {"type": _PAD_MODES.index(mode), "value": value}
        x, shape = arrange(x, groups), list(x.shape)
        for names, group in list(zip(sides, groups, strict=True))[mode != "constant" :]:
            if len(group) == 1 and group[0] in pending:
                amounts = pending.pop(group[0])
                params |= zip(names, amounts, strict=True)
                shape[group[0]] += sum(amounts)
        x = emit("Padding", [x], shape, groups, **params)
    return x


def tile(x: Value, repeats: Sequence[Dim]) -> Value:
    for axis, count in enumerate(repeats):
        if not is_fixed(count):
            copies = expand(unsqueeze(x, [axis]), (count, *[1] * (x.ndim - axis)))
            x = reshape(copies, resized(x.shape, {axis: x.shape[axis] * count}))
        elif count != 1:
            groups = isolating(x, [axis])
            shape = resized(x.shape, {axis: x.shape[axis] * int(count)})
            place = groups.index((axis,))
            if (len(groups), place) == (4, 1) and int(count) <= MAX_PIECES:
                # Along this axis, the Tile of old releases gives another shape.
                x = concat([x] * int(count), axis)
            else:
                x = emit("Tile", [arrange(x, groups)], shape, groups, axis=place, tiles=count)
    return x


def expand(x: Value, shape: Sequence[Dim]) -> Value:
    full = broadcast_shapes(x.shape, tuple(shape))
    x = with_rank(x, len(full))
    repeats = [size if dim == 1 else 1 for dim, size in zip(x.shape, full, strict=True)]
    if is_fixed(*repeats):
        return tile(x, repeats)
    return binary("add", x, filled(x.builder, repeats, 0, near=[x.blob]))


def reduce(
    name: str, x: Value, axes: Sequence[int], keepdims: bool = True, factor: float = 1
) -> Value:
    """sum, asum, sumsq, mean, max, min, prod, l2 or log_sum over `axes`. Sums take a `factor`."""
    axes = sorted({x.axis(axis) for axis in axes})
    long = [axis for axis in axes if x.shape[axis] != 1]
    shape = resized(x.shape, dict.fromkeys(axes, 1))
    if long or name not in ("sum", "mean", "max", "min", "prod"):
        groups = isolating(x, long or axes[:1])
        places = [place for place, group in enumerate(groups) if group and group[0] in axes]
        x = arrange(x, groups)
        if name in ("max", "mean") and len(groups) == 3 and set(long) == {*groups[1], *groups[2]}:
            kind = int(name == "mean")
            x = emit("Pooling", [x], shape, groups[:1], pooling_type=kind, global_pooling=1)
        else:
            params: dict[str, Any] = {"reduce_all": 0, "keepdims": 1, "fixbug0": 1}
            params["axes"] = places or [0]
            params |= {"coeff": factor} if factor != 1 else {}
            if not keepdims and len(groups) == 2 and len(places) == 1:
                params["keepdims"], groups = 0, [groups[1 - places[0]]]
            x = emit("Reduction", [x], shape, groups, operation=Reduce[name.upper()], **params)
    return x if keepdims else squeeze(x, axes)


def softmax(x: Value, axis: int) -> Value:
    groups = isolating(x, [x.axis(axis)])
    return apply("Softmax", arrange(x, groups), axis=groups.index((x.axis(axis),)), fixbug0=1)


def log_softmax(x: Value, axes: Sequence[int]) -> Value:
    # The logarithm of a softmax would be infinite where that underflows.
    x = binary("sub", x, reduce("max", x, axes))
    return binary("sub", x, reduce("log_sum", unary("exp", x), axes))


def cumulative_sum(x: Value, axis: int) -> Value:
    groups = _as_rows_or_columns(x, x.axis(axis))
    return apply("CumulativeSum", arrange(x, groups), axis=groups.index((x.axis(axis),)))


def depth_to_space(x: Value, block: int, channels_first: bool = True) -> Value:
    """PyTorch's pixel_shuffle. Without `channels_first`, TensorFlow's channel order."""
    n, c, h, w = x.shape
    depth = c // block**2
    x = arrange(x, [(0, 1), (2,), (3,)])
    if channels_first:
        x = transpose(reshape(x, (n, depth, block, block, h, w)), (0, 1, 4, 2, 5, 3))
    else:
        x = transpose(reshape(x, (n, block, block, depth, h, w)), (0, 3, 4, 1, 5, 2))
    return reshape(x, (n, depth, h * block, w * block))


def space_to_depth(x: Value, block: int, channels_first: bool = True) -> Value:
    """The inverse of `depth_to_space`."""
    n, c, h, w = x.shape
    if n != 1:
        raise Inexpressible(f"ncnn runs one sample at a time, and this has a batch of {n}")
    groups = [(1,), (2,), (3,)]
    shape = (n, c * block**2, h // block, w // block)
    mode = int(not channels_first)
    return emit("Reorg", [arrange(x, groups)], shape, groups, stride=block, mode=mode)


def _leading(x: Value, axis: int) -> tuple[list[Axes], int, int]:
    """Groups in which `axis` leads its blob axis, that blob axis, and the size of one step."""
    groups = natural_groups(x) or []
    if len(groups) == 3 and groups[0][1:] == (axis,):
        # ShuffleNet's "every other channel": a ShuffleChannel keeps the blob an image.
        groups[0] = groups[0][::-1]
    for place, group in enumerate(groups):
        inner = product(x.shape[other] for other in group[1:])
        if group[:1] == (axis,) and is_fixed(inner):
            return groups, place, int(inner)
    groups = isolating(x, [axis])
    return groups, groups.index((axis,)), 1


def _as_rows_or_columns(x: Value, axis: int) -> list[Axes]:
    """Three groups, of which the second or the third is `axis`."""
    groups = natural_groups(x) or []
    if len(groups) == 3 and (axis,) in groups[1:]:
        return groups
    place = x.order.index(axis)
    return [x.order[:place], (axis,), x.order[place + 1 :]]
