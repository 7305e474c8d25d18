"""ncnn's bilinear resize of 8-bit pixels, bit for bit. It does not antialias."""

from functools import lru_cache

import numpy as np

from .layer import Array

# Interpolation weights are fixed-point numbers with this value for one.
WEIGHT_ONE = 2048


@lru_cache(maxsize=256)
def resize_coefficients(source_size: int, size: int) -> tuple[Array, Array]:
    """For each position along a resized axis, its two source indices and their two weights.

    Both are int32 arrays of shape (2, size), shared between callers.
    """
    position = ((np.arange(size) + 0.5) * (source_size / size) - 0.5).astype(np.float32)
    position = np.clip(position, 0, source_size - 1)
    first = np.floor(position)
    fraction = position - first
    indices = np.stack([first, np.minimum(first + 1, source_size - 1)])
    weights = np.stack([1 - fraction, fraction]) * WEIGHT_ONE + 0.5
    return indices.astype(np.int32), weights.astype(np.int32)


def resize_bilinear(pixels: Array, width: int, height: int) -> Array:
    """Resize uint8 `pixels` of shape (height, width, channels)."""
    source_height, source_width, channels = pixels.shape
    if (source_width, source_height) == (width, height):
        return pixels
    columns, column_weights = resize_coefficients(source_width, width)
    rows, row_weights = resize_coefficients(source_height, height)
    # Rows are flat here, since NumPy is slow along an axis as short as the channels'.
    offsets = (columns[:, :, None] * channels + np.arange(channels)).reshape(2, -1)
    left_weight, right_weight = np.repeat(column_weights, channels, axis=1)
    total = np.full((height, width * channels), 2, np.int32)
    for row_indices, row_weight in zip(rows, row_weights, strict=True):
        lines = pixels[row_indices].reshape(height, -1)
        mixed = lines.take(offsets[0], axis=1) * left_weight
        mixed += lines.take(offsets[1], axis=1) * right_weight
        # The shifts drop bits exactly where ncnn does, which keeps its sums in 16 bits.
        total += (mixed >> 4) * row_weight[:, None] >> 16
    return (total >> 2).astype(np.uint8).reshape(height, width, channels)
