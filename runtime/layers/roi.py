"""Layers that pool a region, given as (x1, y1, x2, y2) by a second input, into a fixed grid."""

import math

import numpy as np

from ..layer import Array, Float, Int, Layer, register
from .axes import as_image, require_choice, require_positive, require_size
from .sampling import sample


def _round(values: Array) -> Array:
    """Halves go away from zero, as in C."""
    return np.trunc(values + np.copysign(np.float32(0.5), values))


def _edges(start: float, length: float, count: int) -> Array:
    return start + np.arange(count + 1, dtype=np.float32) * (length / count)


def _cells(edges: Array, size: int) -> list[slice]:
    """The pixels that each bin touches."""
    starts, stops = (np.clip(ends, 0, size) for ends in (np.floor(edges[:-1]), np.ceil(edges[1:])))
    return [slice(int(start), int(stop)) for start, stop in zip(starts, stops, strict=True)]


class _RegionPooling(Layer):
    input_count = (2, 2)

    pooled_width = Int(0)
    pooled_height = Int(1)
    spatial_scale = Float(2, 1.0)

    @property
    def bins(self) -> tuple[int, int]:
        return (self.pooled_height, self.pooled_width)

    def check(self) -> None:
        require_positive(self, "pooled_width", "pooled_height")

    def forward(self, *inputs: Array) -> Array:
        x, region = as_image(self, inputs[0]), inputs[1].reshape(-1)
        if len(region) < 4:
            raise self.error(f"a region is (4,), but its second input is {inputs[1].shape}")
        require_size(self, (len(x), *self.bins))
        return self.pool_region(x, region[[1, 0]], region[[3, 2]])

    def pool_region(self, x: Array, first: Array, last: Array) -> Array:
        """The corners are (row, column), not yet scaled."""
        raise NotImplementedError

    def cells(self, x: Array, starts: Array, lengths: Array) -> list[list[slice]]:
        axes = zip(starts, lengths, self.bins, x.shape[1:], strict=True)
        return [_cells(_edges(start, length, count), size) for start, length, count, size in axes]


@register
class ROIPooling(_RegionPooling):
    def pool_region(self, x: Array, first: Array, last: Array) -> Array:
        first, last = _round(first * self.spatial_scale), _round(last * self.spatial_scale)
        rows, columns = self.cells(x, first, np.maximum(last - first + 1, 1))
        y = np.zeros((len(x), *self.bins), np.float32)
        for i, j in np.ndindex(self.bins):
            if (cell := x[:, rows[i], columns[j]]).size:
                y[:, i, j] = cell.max(axis=(1, 2))
        return y


@register
class PSROIPooling(_RegionPooling):
    """Each bin averages its own set of channels."""

    pooled_width = Int(0, 7)
    pooled_height = Int(1, 7)
    spatial_scale = Float(2, 0.0625)
    output_dim = Int(3)

    def pool_region(self, x: Array, first: Array, last: Array) -> Array:
        shape = (self.output_dim, *self.bins)
        if len(x) != math.prod(shape):
            raise self.error(f"it takes a channel per value of {shape}, but its input is {x.shape}")
        first, last = _round(first) * self.spatial_scale, _round(last + 1) * self.spatial_scale
        rows, columns = self.cells(x, first, np.maximum(last - first, 0.1))
        maps = x.reshape(*shape, *x.shape[1:])
        y = np.zeros(shape, np.float32)
        for i, j in np.ndindex(self.bins):
            if (cell := maps[:, i, j, rows[i], columns[j]]).size:
                y[:, i, j] = cell.mean(axis=(1, 2))
        return y


@register
class ROIAlign(_RegionPooling):
    """`version` 0 clips each bin to the image; 1 samples as Detectron2 does."""

    sampling_ratio = Int(3)
    aligned = Int(4)
    version = Int(5)

    def check(self) -> None:
        super().check()
        require_choice(self, "version", 2)

    def pool_region(self, x: Array, first: Array, last: Array) -> Array:
        lengths = (last - first) * self.spatial_scale
        starts = first * self.spatial_scale - (0.5 if self.aligned else 0)
        lengths = lengths if self.aligned else np.maximum(lengths, 1)
        axes = zip(starts, lengths, self.bins, x.shape[1:], strict=True)
        down, across = (self._shares(*axis) for axis in axes)
        return down @ x @ across.T

    def _shares(self, start: float, length: float, count: int, size: int) -> Array:
        """(count, size): how much each pixel of one axis counts in each bin."""
        edges, step = _edges(start, length, count), length / count
        extents = np.full(count, step)
        if self.version == 0:
            edges = np.clip(edges, 0, size)
            extents = np.diff(edges)
        pixels, shares = np.eye(size, dtype=np.float32), np.zeros((count, size), np.float32)
        for n, extent in enumerate(extents):
            samples = self.sampling_ratio if self.sampling_ratio > 0 else math.ceil(extent)
            if samples > 0 and (self.version or extent > 0):
                require_size(self, (size, samples))
                points = edges[n] + (np.arange(samples) + 0.5) * step / samples
                if self.version:
                    points = points[(points >= -1) & (points <= size)]
                shares[n] = sample(pixels, [np.clip(points, 0, size - 1)]).sum(axis=1) / samples
        return shares
