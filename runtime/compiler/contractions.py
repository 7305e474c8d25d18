"""Convolutions, pooling and matrix products on views."""

import math
from typing import Literal

import numpy as np

from ..kernels.dots import DEPTH
from ..layer import Array, Shape
from ..layers.primitives import window_counts
from .constants import derived
from .layout import broadcast_shapes, dense
from .nodes import Convolution, Geometry, Pool, Product, Untraceable, View
from .operations import constant, copy, pad, reshape, transpose, whole
from .sizes import is_free

CHANNELS_LAST, CHANNELS_FIRST = (1, 2, 0), (2, 0, 1)
_POINTWISE = Geometry((1, 1), (1, 1), (1, 1))
# The kernel for pooling and depthwise filters unrolls a row of the window.
_WIDEST_WINDOW = 128


def _with_dense_rows(view: View) -> View:
    """The view with its last axis adjacent in memory, and no tables."""
    if view.layout.has_tables or (view.layout.steps[-1] != 1 and view.layout.shape[-1] > 1):
        return copy(view, range(len(view.layout.shape)))
    return view


def _image(x: View, window: Geometry, is_unrolled: bool = True) -> tuple[View, Shape, Geometry]:
    """`x` as (height, width, channels), the output's height and width, and the 2-D window."""
    if len(window.kernel) == 1:
        x = reshape(x, (x.layout.shape[0], 1, x.layout.shape[1]))
        window = Geometry(*((1, *values) for values in window))
    if len(window.kernel) != 2 or (is_unrolled and window.kernel[1] > _WIDEST_WINDOW):
        raise Untraceable
    positions = window_counts(x.layout.shape[1:], *window)
    return _with_dense_rows(transpose(x, CHANNELS_LAST)), positions, window


def _check_types(x: View, is_int8: bool) -> None:
    if (x.scale is not None) != is_int8 or x.node.holds_sums:
        raise Untraceable


def convolve(x: View, weight: Array, stride: Shape, dilation: Shape, groups: int = 1) -> View:
    if not isinstance(weight, np.ndarray):
        raise Untraceable
    # Floats may meet int8 weights, but only the matrix product has a kernel for that.
    is_product = math.prod(weight.shape[2:]) == 1 and weight.shape[1] > 1
    _check_types(x, weight.dtype == np.int8 and not (is_product and x.scale is None))
    if x.layout.shape[0] != weight.shape[1] * groups:
        raise ValueError(f"its filters take {weight.shape[1] * groups} channels")
    image, positions, window = _image(x, Geometry(weight.shape[2:], stride, dilation), groups > 1)
    filters = weight if weight.ndim == 4 else weight[:, :, None]
    node = Convolution((*positions, len(weight)), image, filters, window, groups)
    return reshape(
        transpose(whole(node), CHANNELS_FIRST), (len(weight), *positions[-len(stride) :])
    )


def pool(x: View, kernel: Shape, stride: Shape, combine: Literal["max", "sum"]) -> View:
    _check_types(x, is_int8=False)
    image, positions, window = _image(x, Geometry(kernel, stride, (1,) * len(kernel)))
    channels = x.layout.shape[0]
    node = Pool((*positions, channels), image, window, combine)
    return reshape(transpose(whole(node), CHANNELS_FIRST), (channels, *positions[-len(kernel) :]))


def convolve_transposed(
    x: View, weight: Array, stride: Shape, dilation: Shape, groups: int = 1
) -> View:
    """One ordinary convolution makes every phase of the stride, and a copy weaves them."""
    if not isinstance(weight, np.ndarray) or len(stride) > 2:
        raise Untraceable
    if len(stride) == 1:
        row = reshape(x, (x.layout.shape[0], 1, x.layout.shape[1]))
        y = convolve_transposed(row, weight[:, :, None], (1, *stride), (1, *dilation), groups)
        return reshape(y, (len(weight), y.layout.shape[2]))
    extent = [gap * (taps - 1) + 1 for taps, gap in zip(weight.shape[2:], dilation, strict=True)]
    taps = [math.ceil(size / step) for size, step in zip(extent, stride, strict=True)]
    outputs, per_group = len(weight), len(weight) // groups

    def phase_filters() -> Array:
        spread = np.zeros((*weight.shape[:2], taps[0] * stride[0], taps[1] * stride[1]), np.float32)
        spread[:, :, : extent[0] : dilation[0], : extent[1] : dilation[1]] = weight
        split = spread.reshape(groups, per_group, -1, taps[0], stride[0], taps[1], stride[1])
        phases = split[:, :, :, ::-1, :, ::-1].transpose(0, 4, 6, 1, 2, 3, 5)
        return phases.reshape(-1, weight.shape[1], *taps)

    filters = derived(weight, ("phases", stride, dilation, groups), phase_filters)
    padded = pad(x, [(0, 0), *((n - 1, n - 1) for n in taps)], 0.0) if max(taps) > 1 else x
    phases = convolve(padded, filters, (1, 1), (1, 1), groups)
    height, width = phases.layout.shape[1:]
    split = reshape(phases, (groups, *stride, per_group, height, width))
    woven = copy(transpose(split, (0, 3, 4, 1, 5, 2)), (2, 3, 4, 5, 0, 1))
    full = reshape(woven, (outputs, height * stride[0], width * stride[1]))
    sizes = zip(x.layout.shape[1:], stride, extent, strict=True)
    shape = (outputs, *((size - 1) * step + reach for size, step, reach in sizes))
    return full.with_layout(full.layout.box((0, 0, 0), shape))


def matmul(a: View | Array, b: View | Array) -> View:
    """NumPy's rules: a vector counts as a matrix, and leading axes broadcast."""
    a_shape, b_shape = (x.layout.shape if isinstance(x, View) else x.shape for x in (a, b))
    if a_shape[-1] != b_shape[-min(2, len(b_shape))]:
        raise ValueError(f"{a_shape} and {b_shape} cannot be multiplied")
    batch = broadcast_shapes(a_shape[:-2], b_shape[:-2])
    columns = b_shape[-1:] if len(b_shape) > 1 else ()
    shape = (*batch, *a_shape[-2:-1], *columns)
    if isinstance(a, View) and isinstance(b, np.ndarray) and b.ndim <= 2:
        return reshape(_times_weights(a, b.reshape(len(b), -1)), shape)
    if isinstance(a, np.ndarray) and isinstance(b, View) and a.ndim == len(b_shape) == 2:
        return transpose(matmul(transpose(b, (1, 0)), a.T), (1, 0))
    left, right = (x if isinstance(x, View) else constant(x) for x in (a, b))
    _check_types(left, is_int8=right.scale is not None)
    left = _stacked(left, batch, (*(a_shape[-2:-1] or (1,)), a_shape[-1]))
    right = _stacked(right, batch, (a_shape[-1], *(columns or (1,))))
    return reshape(_times_blob(left, right), shape)


def _times_weights(a: View, matrix: Array) -> View:
    _check_types(a, matrix.dtype == np.int8)
    width = a.layout.shape[-2] if len(a.layout.shape) > 1 else 1
    rows = _with_dense_rows(reshape(a, (a.layout.size // width // len(matrix), width, len(matrix))))
    shape = (*rows.layout.shape[:2], matrix.shape[1])
    return whole(Convolution(shape, rows, matrix.T[:, :, None, None], _POINTWISE, 1))


def _stacked(view: View, batch: Shape, matrix: Shape) -> View:
    view = reshape(view, (*view.layout.shape[:-2], *matrix))
    spread = view.with_layout(view.layout.broadcast((*batch, *matrix)))
    return reshape(spread, (math.prod(batch), *matrix))


def _times_blob(left: View, right: View) -> View:
    step = DEPTH["float" if left.scale is None else "words"]
    batch, depth, columns = right.layout.shape
    # ARM takes two such steps at a time. A free depth is always padded, so one trace serves all.
    whole_steps = DEPTH["float" if left.scale is None else "bytes"]
    extra = whole_steps - depth % whole_steps
    if whole_steps == 1 or not is_free(depth):
        extra = -depth % whole_steps
    if extra:
        left = pad(left, [(0, 0), (0, 0), (0, extra)], 0.0)
        right = pad(right, [(0, 0), (0, extra), (0, 0)], 0.0)
    cells = transpose(reshape(right, (batch, (depth + extra) // step, step, columns)), (0, 1, 3, 2))
    # The kernel loads whole vectors of cells, which may reach past the last: only the arena
    # has room for that.
    rows_are_dense = cells.layout.steps[2:] == dense(cells.layout.shape).steps[2:]
    if cells.layout.has_tables or not rows_are_dense or not cells.node.views:
        cells = copy(cells, range(4))
    return whole(Product(_with_dense_rows(left), cells))
