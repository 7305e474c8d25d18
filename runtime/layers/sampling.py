"""Layers that read a blob at positions which another blob gives."""

import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np

from ..layer import Array, Int, Layer, register
from .axes import as_image, require_choice, require_size
from .geometry import PlaneWindow
from .interp import cubic_taps, linear_taps
from .weighted import Weighted, per_channel


def sample(
    x: Array,
    points: Sequence[Array],
    taps: Callable[[Array], dict[int, Array]] = linear_taps,
    fold: Callable[[Array, int], Array] = lambda index, size: index,
) -> Array:
    """`x` (channels, *sizes) interpolated at `points`, which holds the coordinates of each axis.

    `fold` may bring a neighbour's index back inside. What stays outside counts as zero.
    """
    neighbours = []
    for coordinates, size in zip(points, x.shape[1:], strict=True):
        before, fraction = np.divmod(coordinates, 1)
        choices = []
        for offset, weight in taps(fraction).items():
            index = fold(before + offset, size)
            inside = (index >= 0) & (index < size)
            choices.append((np.where(inside, index, 0).astype(np.intp), weight * inside))
        neighbours.append(choices)
    result = np.zeros((len(x), *np.broadcast_shapes(*(p.shape for p in points))), np.float32)
    for corner in itertools.product(*neighbours):
        indices, weights = zip(*corner, strict=True)
        result += x[(slice(None), *indices)] * math.prod(weights)
    return result


def _nearest_taps(fraction: Array) -> dict[int, Array]:
    return {0: fraction < 0.5, 1: fraction >= 0.5}


@register
class GridSample(Layer):
    """The grid's last axis, or with `permute_fusion` its first, holds x, y (, z) in -1..1."""

    BILINEAR, NEAREST, BICUBIC = 1, 2, 3
    ZEROS, BORDER, REFLECTION = 1, 2, 3

    input_count = (2, 2)

    sample_type = Int(0, 1)
    padding_mode = Int(1, 1)
    align_corner = Int(2)
    permute_fusion = Int(3)

    def check(self) -> None:
        require_choice(self, "sample_type", 3, first=1)
        require_choice(self, "padding_mode", 3, first=1)

    def forward(self, *inputs: Array) -> Array:
        x, grid = inputs
        grid = grid if self.permute_fusion else np.moveaxis(grid, -1, 0)
        if x.ndim < 3 or grid.ndim != x.ndim or len(grid) != x.ndim - 1:
            raise self.error(f"the grid {inputs[1].shape} does not suit its input {x.shape}")
        require_size(self, (len(x), *grid.shape[1:]))
        sizes = x.shape[1:]
        points = [
            (unit + 1) / 2 * (size - 1) if self.align_corner else ((unit + 1) * size - 1) / 2
            for unit, size in zip(grid[::-1], sizes, strict=True)
        ]
        if self.sample_type == self.BICUBIC:
            if x.ndim != 3:
                raise self.error(f"it is bicubic only on (c, h, w), but its input is {x.shape}")
            return sample(x, points, cubic_taps, self._fold)
        points = [self._fold(point, size) for point, size in zip(points, sizes, strict=True)]
        return sample(x, points, _nearest_taps if self.sample_type == self.NEAREST else linear_taps)

    def _fold(self, position: Array, size: int) -> Array:
        if self.padding_mode == self.ZEROS:
            return position
        if self.padding_mode == self.REFLECTION:
            # ncnn mirrors once at each edge; PyTorch goes on mirroring.
            if self.align_corner:
                return size - 1 - np.abs(np.abs(position) - (size - 1))
            position = size - np.abs(np.abs(position + 0.5) - size) - 0.5
        return np.clip(position, 0, size - 1)


@register
class DeformableConv2D(PlaneWindow, Weighted):
    """Its inputs are the image, a (row, column) offset for each tap, and maybe a mask."""

    input_count = (2, 3)

    def check(self) -> None:
        self.check_window()
        super().check()

    def forward(self, *inputs: Array) -> Array:
        x = as_image(self, inputs[0])
        if len(x) != self.num_input:
            raise self.error(f"it takes {self.num_input} channels, but its input is {x.shape}")
        rows, columns = self.tap_positions(x.shape[1:])
        grid = np.broadcast_shapes(rows.shape, columns.shape)
        for blob, per_tap in zip(inputs[1:], (2, 1), strict=False):
            expected = (per_tap * math.prod(self.kernel), *grid[2:])
            if blob.shape != expected:
                raise self.error(f"it takes offsets or a mask of {expected}, not {blob.shape}")
        require_size(self, (len(x), *grid))
        down, across = (inputs[1][first::2].reshape(grid) for first in (0, 1))
        patches = sample(x, (rows + down, columns + across))
        if len(inputs) > 2:
            patches *= inputs[2].reshape(grid)
        y = np.tensordot(self.weights["weight"], patches, axes=3)
        return self.activate(y + per_channel(self.weights["bias"], 3) if self.bias_term else y)
