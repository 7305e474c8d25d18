"""Weights in the order that the kernels read them."""

from typing import NamedTuple

import numpy as np

from ..kernels.dots import DEPTH, Dot
from ..kernels.program import UNSIGNED_OFFSET
from ..layer import Array
from .constants import aligned_empty
from .steps import parts

WEIGHT_TYPE = {"float": np.float32, "words": np.int16, "bytes": np.int8}


class Columns(NamedTuple):
    """How a group's output channels are dealt out to blocks of vectors."""

    channels: int
    vectors: int
    lanes: int

    @property
    def width(self) -> int:
        return min(self.channels, self.lanes)

    @property
    def blocks(self) -> int:
        return parts(self.channels, self.vectors * self.width)

    def firsts(self) -> list[list[int]]:
        """The first channel of each vector of each block. The last may overlap the one before."""
        last = self.channels - self.width
        starts = [min(n * self.width, last) for n in range(self.blocks * self.vectors)]
        return [starts[at : at + self.vectors] for at in range(0, len(starts), self.vectors)]


def pack_panels(filters: Array, dot: Dot, columns: Columns, offset_input: bool = False) -> Array:
    """From (groups, outputs, taps, run) to (groups, blocks, 1 + steps, vectors x lanes) cells.

    A cell is the 32 bits that one lane takes in one step. Each run is padded with zeros to whole
    cells. The first row holds the initial sums, which cancel the offset of unsigned inputs.
    """
    groups, outputs, _, run = filters.shape
    padded_run = DEPTH[dot] * parts(run, DEPTH[dot])
    if padded_run > run:
        filters = np.pad(filters, ((0, 0), (0, 0), (0, 0), (0, padded_run - run)))
    rows = np.ascontiguousarray(filters, WEIGHT_TYPE[dot]).reshape(groups, outputs, -1)
    cells, block_lanes = rows.view(np.int32), columns.vectors * columns.lanes
    initial = np.zeros((groups, outputs), np.int32)
    if offset_input:
        initial = rows.sum(axis=2, dtype=np.int32) * -UNSIGNED_OFFSET
    if outputs != columns.blocks * block_lanes:
        lanes = np.minimum(np.arange(columns.lanes), columns.width - 1)
        channels = (np.array(columns.firsts())[:, :, None] + lanes).ravel()
        cells, initial = cells[:, channels], initial[:, channels]
    panels = aligned_empty((groups, columns.blocks, 1 + cells.shape[2], block_lanes), np.int32)
    panels[:, :, 0] = initial.reshape(groups, -1, block_lanes)
    panels[:, :, 1:] = cells.reshape(groups, columns.blocks, block_lanes, -1).swapaxes(2, 3)
    return panels


def pack_depthwise(weight: Array) -> Array:
    """From (channels, 1, h, w) to (h, w, channels). An integer is an int16, padded with zeros."""
    taps = weight[:, 0].transpose(1, 2, 0)
    packed = aligned_empty(taps.shape, np.uint32 if weight.dtype == np.int8 else np.float32)
    packed[:] = taps.astype(np.int16).view(np.uint16) if weight.dtype == np.int8 else taps
    return packed
