"""ncnn's bilinear resize of 8-bit pixels, bit for bit. It does not antialias."""

from functools import lru_cache

import numpy as np

from ..kernels.calling import call
from ..kernels.resize import Resize
from ..layer import Array

# Interpolation weights are fixed-point numbers with this value for one.
WEIGHT_ONE = 2048


@lru_cache(maxsize=256)
def _axis_table(source_size: int, size: int, stride: int) -> Array:
    """For each position along a resized axis, its two source offsets and their two weights."""
    position = ((np.arange(size) + 0.5) * (source_size / size) - 0.5).astype(np.float32)
    position = np.clip(position, 0, source_size - 1)
    first = np.floor(position)
    fraction = position - first
    indices = np.stack([first, np.minimum(first + 1, source_size - 1)], axis=1)
    weights = np.stack([1 - fraction, fraction], axis=1) * WEIGHT_ONE + 0.5
    return np.hstack([indices.astype(np.int64) * stride, weights.astype(np.int64)])


def resize_bilinear(pixels: Array, width: int, height: int) -> Array:
    """Resize uint8 `pixels` of shape (height, width, channels)."""
    source_height, source_width, channels = pixels.shape
    if (source_width, source_height) == (width, height):
        return pixels
    if pixels.dtype != np.uint8 or pixels.strides[2] != 1:
        pixels = np.ascontiguousarray(pixels, np.uint8)
    # The tables hold byte offsets, so a turned or padded picture is read where it lies.
    rows = _axis_table(source_height, height, pixels.strides[0])
    columns = _axis_table(source_width, width, pixels.strides[1])
    result = np.empty((height, width, channels), np.uint8)
    call(Resize(channels), pixels[0, 0], result, rows, columns, int(height), int(width))
    return result
