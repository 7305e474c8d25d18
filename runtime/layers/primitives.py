"""The array operations that NumPy lacks, as plain references.

Like NumPy's own functions they defer to `__array_function__`, which is how the compiler puts a
kernel in their place while it traces a layer's `forward`.
"""

import functools
import math
from collections.abc import Callable
from typing import Literal, ParamSpec

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ..layer import Array, Shape

INT8_MAX = 127
# Adding this and truncating is C's `roundf`. Adding 0.5 would round the float below 0.5 up.
ALMOST_HALF = 0.5 - 2**-25

P = ParamSpec("P")


def _traceable(reference: Callable[P, Array]) -> Callable[P, Array]:
    @functools.wraps(reference)
    def dispatch(*args: P.args, **kwargs: P.kwargs) -> Array:
        for arg in args:
            if not isinstance(arg, np.ndarray) and hasattr(arg, "__array_function__"):
                return arg.__array_function__(dispatch, (), args, kwargs)
        return reference(*args, **kwargs)

    return dispatch


@_traceable
def quantize(x: Array, scale: float | Array) -> Array:
    """ncnn's float to int8: scale, round half away from zero, clamp to ±127."""
    scaled = np.clip(x * np.asarray(scale, np.float32), -INT8_MAX, INT8_MAX)
    return (scaled + np.copysign(np.float32(ALMOST_HALF), scaled)).astype(np.int8)


@_traceable
def multiply_add(x: Array, factor: float | Array, addend: float | Array) -> Array:
    """`x * factor + addend` in float32, rounded once, as a fused multiply-add is."""
    return (x.astype(np.float64) * np.float32(factor) + np.float32(addend)).astype(np.float32)


@_traceable
def whole_numbers(x: Array) -> Array:
    """A float32 blob that ncnn reads as int32, as the equal floats.

    Here an input holds the numbers themselves, while a MemoryData holds their bits. The two cannot
    be confused: as floats, the bits of small integers are subnormal or NaN.
    """
    bits = x.view(np.int32)
    return np.where((bits > -(2**23)) & (bits < 2**23), bits.astype(np.float32), np.trunc(x))


@_traceable
def round_to_float16(x: Array) -> Array:
    return x.astype(np.float16).astype(np.float32)


@_traceable
def round_to_bfloat16(x: Array) -> Array:
    """Half away from zero, as ncnn does."""
    return ((x.view(np.uint32) + 0x8000) & 0xFFFF0000).view(np.float32)


@_traceable
def lookup(indices: Array, table: Array) -> Array:
    """The rows of `table` at these float `indices`, as float32. Those out of range are clamped."""
    rows = np.nan_to_num(indices).clip(0, len(table) - 1).astype(np.int64)
    return table.take(rows, axis=0, mode="clip").astype(np.float32, copy=False)


@_traceable
def sized_by(x: Array, *others: Array) -> Array:
    """`x`, about to be cut to the sizes of other blobs. A trace stops treating it as a constant."""
    return x


def window_counts(sizes: Shape, kernel: Shape, stride: Shape, dilation: Shape) -> Shape:
    """How many whole windows fit along each axis."""
    extents = [step * (taps - 1) + 1 for taps, step in zip(kernel, dilation, strict=True)]
    if any(size < extent for size, extent in zip(sizes, extents, strict=True)):
        raise ValueError(f"the padded input {sizes} is smaller than the window {tuple(extents)}")
    return tuple((s - e) // step + 1 for s, e, step in zip(sizes, extents, stride, strict=True))


def windows(x: Array, kernel: Shape, stride: Shape, dilation: Shape) -> Array:
    """A view (channels, *positions, *kernel) of the windows of `x`, which is (channels, *sizes)."""
    window_counts(x.shape[1:], kernel, stride, dilation)
    extents = tuple(step * (taps - 1) + 1 for taps, step in zip(kernel, dilation, strict=True))
    view = sliding_window_view(x, extents, axis=tuple(range(1, x.ndim)))
    return view[(slice(None), *(slice(None, None, step) for step in (*stride, *dilation)))]


@_traceable
def matmul(a: Array, b: Array) -> Array:
    """`a @ b`. Two int8 operands give their exact int32 sums."""
    if a.dtype != np.int8 or b.dtype != np.int8:
        return a @ b
    # Doubles hold these integers exactly, and BLAS is far quicker than NumPy's integer loop.
    return (a.astype(np.float64) @ b.astype(np.float64)).astype(np.int64).astype(np.int32)


@_traceable
def convolve(x: Array, weight: Array, stride: Shape, dilation: Shape, groups: int = 1) -> Array:
    """Correlate `x` (channels, *sizes) with `weight` (outputs, channels / groups, *kernel).

    There is no padding and no bias. Two int8 operands give their exact int32 sums.
    """
    rank = x.ndim - 1
    patches = windows(x, weight.shape[2:], stride, dilation)
    positions = patches.shape[1 : rank + 1]
    patches = np.moveaxis(patches, range(1, rank + 1), range(-rank, 0))
    columns = patches.reshape(groups, -1, math.prod(positions))
    filters = weight.reshape(groups, len(weight) // groups, -1)
    return matmul(filters, columns).reshape(len(weight), *positions)


@_traceable
def convolve_transposed(
    x: Array, weight: Array, stride: Shape, dilation: Shape, groups: int = 1
) -> Array:
    """Scatter `x` through `weight` (outputs, channels / groups, *kernel), with nothing cut off."""
    kernel, sizes = weight.shape[2:], x.shape[1:]
    spans = [(size - 1) * step + 1 for size, step in zip(sizes, stride, strict=True)]
    full = [
        span + gap * (taps - 1) for span, taps, gap in zip(spans, kernel, dilation, strict=True)
    ]
    result = np.zeros((len(weight), *full), np.float32)
    columns = x.reshape(groups, len(x) // groups, -1)
    for tap in np.ndindex(kernel):
        filters = weight[:, :, *tap].reshape(groups, len(weight) // groups, -1)
        region = [
            slice(index * gap, index * gap + span, step)
            for index, gap, span, step in zip(tap, dilation, spans, stride, strict=True)
        ]
        result[(slice(None), *region)] += (filters @ columns).reshape(-1, *sizes)
    return result


@_traceable
def pool(x: Array, kernel: Shape, stride: Shape, combine: Literal["max", "sum"]) -> Array:
    """The maximum or the sum of each window of `x` (channels, *sizes), without padding."""
    patches = windows(x, kernel, stride, (1,) * len(kernel))
    by_tap = np.moveaxis(patches, range(x.ndim, patches.ndim), range(len(kernel)))
    taps = [by_tap[tap] for tap in np.ndindex(kernel)]
    result = taps[0].copy()
    for tap in taps[1:]:
        (np.maximum if combine == "max" else np.add)(result, tap, out=result)
    return result


@_traceable
def scan(rows: Array, state: Array, step: Callable[[Array, Array], Array]) -> Array:
    """The state after each row, where `step(row, state)` gives the next. It reads no other blob."""
    return np.stack([state := step(row, state) for row in rows])
