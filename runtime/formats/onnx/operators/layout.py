"""Operators that move values about."""

from collections.abc import Sequence

import numpy as np

from ....layer import Array
from ... import builder as ncnn
from ...builder import Dim, Operand, Value
from ...builder.sizes import is_fixed, product
from ..registry import operator, require
from ..windows import pairs


@operator("Identity")
def identity(x: Value) -> Value:
    return x


@operator("Dropout")
def dropout(x: Value, ratio: float = 0.5, training_mode: int = 0, *, seed: int = 0) -> Value:
    require(not (training_mode and ratio), "training mode")
    return x


@operator("Reshape")
def reshape(x: Value, shape: Sequence[Dim], *, allowzero: int = 0) -> Value:
    return ncnn.reshape(
        x, [x.shape[axis] if dim == 0 and not allowzero else dim for axis, dim in enumerate(shape)]
    )


@operator("Flatten")
def flatten(x: Value, *, axis: int = 1) -> Value:
    return ncnn.reshape(x, (product(x.shape[:axis]), product(x.shape[axis:])))


@operator("Squeeze")
def squeeze(x: Value, axes: Sequence[int] = ()) -> Value:
    return ncnn.squeeze(x, axes or [axis for axis, dim in enumerate(x.shape) if dim == 1])


@operator("Unsqueeze")
def unsqueeze(x: Value, axes: Sequence[int]) -> Value:
    return ncnn.unsqueeze(x, axes)


@operator("Transpose")
def transpose(x: Value, *, perm: Sequence[int] = ()) -> Value:
    return ncnn.transpose(x, perm or range(x.ndim)[::-1])


@operator("Concat")
def concat(*parts: Operand, axis: int) -> Value:
    return ncnn.concat(parts, axis)


@operator("Split")
def split(
    x: Value,
    split: Sequence[Dim] = (),
    *,
    axis: int = 0,
    num_outputs: int = 0,
    used: Sequence[bool],
) -> Sequence[Operand]:
    if not split:
        size, outputs = x.shape[x.axis(axis)], len(used)
        piece = (size + (outputs - 1)) // outputs
        split = [*[piece] * (outputs - 1), size - piece * (outputs - 1)]
    return ncnn.split(x, axis, split)


@operator("Slice")
def slice_(
    x: Value,
    starts: Sequence[Dim],
    ends: Sequence[Dim],
    axes: Sequence[int] = (),
    steps: Sequence[int] = (),
) -> Operand:
    axes, steps = axes or range(len(starts)), steps or [1] * len(starts)
    cuts = list(zip(map(x.axis, axes), starts, ends, steps, strict=True))
    if is_fixed(*x.shape, *starts, *ends):
        shape = list(map(int, x.shape))
        for axis, *bounds in cuts:
            shape[axis] = len(range(shape[axis])[slice(*bounds)])
        if 0 in shape:
            return np.empty(shape, np.float32)
    for cut in cuts:
        x = ncnn.strided_slice(x, *cut)
    return x


@operator("Gather")
def gather(x: Operand, indices: Operand, *, axis: int = 0) -> Value:
    if isinstance(indices, Value):
        return _gather_computed(x if isinstance(x, Value) else np.asarray(x), indices, axis)
    assert isinstance(x, Value) and isinstance(indices, np.ndarray)
    if indices.ndim == 0:
        return ncnn.select(x, axis, int(indices))
    axis = x.axis(axis)
    taken = ncnn.take(x, axis, indices.ravel().tolist())
    return ncnn.reshape(taken, (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))


def _gather_computed(x: Value | Array, indices: Value, axis: int) -> Value:
    axis %= x.ndim
    order = [axis, *range(axis), *range(axis + 1, x.ndim)]
    table = ncnn.transpose(x, order) if isinstance(x, Value) else x.transpose(order)
    if not ncnn.is_ids(indices):
        y = ncnn.lookup(table, indices)
    elif isinstance(table, Value):
        y = ncnn.lookup(table, ncnn.as_numbers(indices))
    else:
        y = ncnn.embedding(indices, table)
    before = range(indices.ndim, indices.ndim + axis)
    return ncnn.transpose(y, [*before, *range(indices.ndim), *range(before.stop, y.ndim)])


@operator("ScatterND")
def scatter(x: Value, indices: Array, updates: Value, *, reduction: str = "none") -> Value:
    """The form that PyTorch writes for an assignment to a slice."""
    depth = indices.shape[-1]
    places = indices.reshape(-1, depth) % list(map(int, x.shape[:depth]))
    starts, sizes = places.min(axis=0), np.ptp(places, axis=0) + 1
    is_box = len(places) == sizes.prod() and np.array_equal(
        places - starts, np.indices(sizes).reshape(depth, -1).T
    )
    require(is_box and reduction == "none", "scatter but that into one slice")
    patch = ncnn.reshape(updates, (*sizes.tolist(), *x.shape[depth:]))

    def paste(region: Value, axis: int) -> Value:
        if axis == depth:
            return patch
        start, stop = int(starts[axis]), int(starts[axis] + sizes[axis])
        before = [ncnn.crop(region, axis, 0, start)] if start else []
        after = [ncnn.crop(region, axis, stop)] if stop != region.shape[axis] else []
        inside = paste(ncnn.crop(region, axis, start, stop), axis + 1)
        return ncnn.concat([*before, inside, *after], axis)

    return paste(x, 0)


@operator("Pad")
def pad(
    x: Value,
    pads: Sequence[int],
    value: float = 0.0,
    axes: Sequence[int] = (),
    *,
    mode: str = "constant",
) -> Value:
    borders = dict(zip(map(x.axis, axes or range(x.ndim)), pairs(pads), strict=True))
    return ncnn.pad(x, [borders.get(axis, (0, 0)) for axis in range(x.ndim)], mode, value)


@operator("Tile")
def tile(x: Value, repeats: Sequence[Dim]) -> Value:
    return ncnn.tile(x, repeats)


@operator("Expand")
def expand(x: Value, shape: Sequence[Dim]) -> Value:
    return ncnn.expand(x, shape)


@operator("DepthToSpace")
def depth_to_space(x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    return ncnn.depth_to_space(x, blocksize, channels_first=mode == "CRD")


@operator("SpaceToDepth")
def space_to_depth(x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    return ncnn.space_to_depth(x, blocksize, channels_first=mode == "CRD")
