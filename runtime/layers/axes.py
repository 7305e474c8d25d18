"""ncnn's names for the axes of a blob, and the shape checks that layers share."""

import math
from collections.abc import Sequence

from ..layer import Array, Layer, Shape

# The letters of each rank's axes, outermost first.
AXIS_LETTERS = {1: "w", 2: "hw", 3: "chw", 4: "cdhw"}
MAX_RANK = 4
# As a size or an index, this means "not given".
UNSET = -233
# 2 GiB of floats, which is 64 channels of a 4K frame.
MAX_BLOB_VALUES = 2**29


def named_sizes(shape: Shape) -> dict[str, int]:
    """The sizes c, d, h and w. An axis that the blob lacks has size 1."""
    return dict.fromkeys("cdhw", 1) | dict(zip(AXIS_LETTERS[len(shape)], shape, strict=True))


def positive_axis(layer: Layer, axis: int, shape: Shape) -> int:
    if not -len(shape) <= axis < len(shape):
        raise layer.error(f"its input {shape} has no axis {axis}")
    return axis % len(shape)


def span(x: Array, axis: int, start: int, stop: int) -> Array:
    """The part of `x` from `start` to `stop` along one axis."""
    return x[(*[slice(None)] * axis, slice(start, stop))]


def with_channels(x: Array) -> Array:
    """`x` as ncnn's per-channel loops see it: a vector or a matrix is a single channel."""
    return x if x.ndim > 2 else x.reshape(1, -1, x.shape[-1])


def as_image(layer: Layer, x: Array) -> Array:
    """`x` as (c, h, w), for a layer that works on planes. A matrix is a single channel."""
    if x.ndim not in (2, 3):
        raise layer.error(f"it takes (c, h, w), but its input is {x.shape}")
    return with_channels(x)


def along_channels(layer: Layer, values: Array, x: Array) -> Array:
    """One value for each index of the first axis of `x`, shaped to broadcast against it."""
    if values.size != len(x):
        raise layer.error(f"it has values for {values.shape} channels, but its input is {x.shape}")
    return values.reshape(-1, *[1] * (x.ndim - 1))


def require_positive(layer: Layer, *names: str) -> None:
    for name in names:
        if getattr(layer, name) < 1:
            raise layer.error(f"{name} must be positive, not {getattr(layer, name)}")


def require_choice(layer: Layer, name: str, count: int, first: int = 0) -> None:
    """The parameter picks one of `count` cases, numbered from `first`."""
    if not first <= getattr(layer, name) < first + count:
        raise layer.error(f"unknown {name} {getattr(layer, name)}")


def require_axes(layer: Layer, axes: Sequence[int]) -> None:
    if len(axes) > MAX_RANK or not all(-MAX_RANK <= axis < MAX_RANK for axis in axes):
        raise layer.error(f"no blob has the axes {tuple(axes)}")


def require_inputs(layer: Layer, count: int) -> None:
    """For layers whose parameters decide how many blobs they read.

    ncnn passes over surplus blobs, unless the layer reads only one.
    """
    if len(layer.inputs) < count or count == 1 < len(layer.inputs):
        raise layer.error(f"it has {len(layer.inputs)} inputs, but its parameters need {count}")


def require_size(layer: Layer, shape: Shape, pads: Sequence[tuple[int, int]] = ()) -> None:
    """Refuse, before any memory is taken, an array of `shape` plus `pads` that is too large."""
    if pads:
        shape = tuple(size + sum(pair) for size, pair in zip(shape, pads, strict=True))
    if math.prod(shape) > MAX_BLOB_VALUES:
        raise layer.error(f"an array of {shape} is past the limit of {MAX_BLOB_VALUES} values")
