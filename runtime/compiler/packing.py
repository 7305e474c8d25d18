"""Weights in the order that the kernels read them."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast

import numpy as np

from ..kernels.calling import call
from ..kernels.dots import DEPTH, Dot
from ..kernels.ir import CACHE_LINE
from ..kernels.pack import NumberType, Pack
from ..kernels.target import Target
from ..layer import Array
from ..layers.primitives import INT8_MAX
from .constants import aligned_empty, derived
from .sizes import smaller
from .steps import Loadable, parts

_INT16_MAX = 2**15 - 1
_BYTE_DOTS = dict.fromkeys(("levels", "narrow", "bytes", "paired", "octets"), np.int8)
WEIGHT_TYPE: dict[str, Any] = {"float": np.float32, "words": np.int16, **_BYTE_DOTS}


class Pairing(NamedTuple):
    """What `Pack` needs to mark the steps that cannot be taken with the next."""

    limit: int = 0
    run_steps: int = 0


@dataclass(frozen=True, eq=False)
class Packing(Loadable):
    """A layout of weights, which the `Pack` kernel carries out here or in a compiled model.

        packed[block, step, lane, k] = weight[channels[block, lane]].flat[depth[step, k]]

    A depth of -1 stands for a zero. With a `sum_factor`, each block starts with an int32 for each
    lane: that multiple of the sum of all of its channel's integer weights.

    With a `transform` of (points, taps), a depth is the first of that many adjacent weights, and
    a block is one such panel for each point.
    """

    weight: Array
    dtype: Any
    channels: Array
    depth: Array
    sum_factor: int | None = None
    transform: Array = field(default_factory=lambda: np.empty((1, 0)))
    pairing: Pairing | None = None

    @property
    def marks_start(self) -> int:
        lane_bytes = self.depth.size * np.dtype(self.dtype).itemsize
        return self.channels.shape[1] * (lane_bytes if self.sum_factor is None else lane_bytes + 4)

    @property
    def panel_bytes(self) -> int:
        marks = CACHE_LINE * parts(len(self.depth), CACHE_LINE) if self.pairing else 0
        return self.marks_start + marks

    @property
    def block_bytes(self) -> int:
        return len(self.transform) * self.panel_bytes

    @property
    def nbytes(self) -> int:
        return len(self.channels) * self.block_bytes

    @property
    def layout(self) -> tuple[object, ...]:
        """Packings of one weight are alike if this is equal."""
        tables = ((x.shape, x.tobytes()) for x in (self.channels, self.depth, self.transform))
        return np.dtype(self.dtype), self.sum_factor, self.pairing, *tables

    def kernel(self, stored: Array) -> Pack:
        """`stored` holds the weights in C order, in any type that is exact."""
        types = (cast(NumberType, np.dtype(kind).name) for kind in (stored.dtype, self.dtype))
        source, result = types
        has_sums = self.sum_factor is not None
        cell, taps = self.depth.shape[1], self.transform.shape[1]
        return Pack(source, result, cell, has_sums, taps, self.pairing is not None)

    def arguments(self, stored: Array) -> list[int | Array]:
        """The kernel's, after `stored` and the result."""
        return [
            *(np.ascontiguousarray(table, np.int32) for table in (self.channels, self.depth)),
            np.ascontiguousarray(self.transform, np.float32),
            *(stored.nbytes // len(stored), self.channels.shape[1], len(self.depth)),
            *(len(self.transform), self.panel_bytes, self.sum_factor or 0),
            *(self.pairing or Pairing()),
        ]

    def load(self, target: Target) -> Array:
        def pack() -> Array:
            kind = np.int8 if self.weight.dtype == np.int8 else np.float32
            stored = np.ascontiguousarray(self.weight, kind)
            packed = aligned_empty((self.nbytes,), np.uint8)
            arguments = stored, packed, *self.arguments(stored)
            call(self.kernel(stored), *arguments, units=len(self.channels), target=target)
            return packed

        return derived(self.weight, self.layout, pack)


class Columns(NamedTuple):
    """How a group's output channels are dealt out to blocks of vectors."""

    channels: int
    vectors: int
    lanes: int

    @property
    def width(self) -> int:
        return smaller(self.lanes, self.channels)

    @property
    def blocks(self) -> int:
        return parts(self.channels, self.vectors * self.width)

    def firsts(self) -> list[list[int]]:
        """The first channel of each vector of each block. The last may overlap the one before."""
        last = self.channels - self.width
        starts = [min(n * self.width, last) for n in range(self.blocks * self.vectors)]
        return [starts[at : at + self.vectors] for at in range(0, len(starts), self.vectors)]


def in_cells(runs: Array, cell: int) -> Array:
    """A packing's depth from (taps, run) indices. Each run is padded with zeros to whole cells."""
    depth = np.full((len(runs), cell * parts(runs.shape[1], cell)), -1, np.int32)
    depth[:, : runs.shape[1]] = runs
    return depth.reshape(-1, cell)


def panel_channels(columns: Columns, groups: int = 1) -> Array:
    """A packing's channels. Lanes past the last channel repeat it."""
    lanes = np.minimum(np.arange(columns.lanes), columns.width - 1)
    in_group = (np.array(columns.firsts())[:, :, None] + lanes).ravel()
    channels = np.arange(groups)[:, None] * columns.channels + in_group
    return channels.astype(np.int32).reshape(groups * columns.blocks, -1)


def panel_depth(weight: Array, dot: Dot, taps: int) -> Array:
    """A packing's depth for (outputs, channels, h, w), read as `taps` runs with channels last."""
    runs = np.arange(weight[0].size).reshape(weight.shape[1], -1).T.reshape(taps, -1)
    return in_cells(runs, DEPTH[dot])


def _largest_weight_sum(offset: int) -> int:
    return _INT16_MAX // (INT8_MAX + offset)


def saturating_steps(weight: Array, taps: int, offset: int) -> list[int]:
    """The steps in which `pmaddubsw` could overflow the int16 that it adds two products in."""

    def largest_pairs() -> Array:
        depth = panel_depth(weight, "bytes", taps)
        cells = weight.reshape(len(weight), -1)[:, depth] * (depth >= 0)
        pairs = np.add(cells[..., ::2], cells[..., 1::2], dtype=np.int16)
        return np.abs(pairs).max(axis=0).max(axis=1)

    largest = derived(weight, ("largest pairs", taps), largest_pairs)
    return np.flatnonzero(largest > _largest_weight_sum(offset)).tolist()


def pack_panels(
    weight: Array, dot: Dot, columns: Columns, taps: int, offset: int, halved: list[int]
) -> Packing:
    """`Gemm`'s blocks. The first row holds the initial sums, which cancel the inputs' `offset`.

    The `halved` steps take one weight of each pair, and come again at the end for the other.
    """
    depth = panel_depth(weight, dot, taps)
    pairing = Pairing(_largest_weight_sum(offset), len(depth) // taps) if dot == "paired" else None
    if halved:
        others = depth[halved]
        depth[halved, 1::2] = others[:, ::2] = -1
        depth = np.concatenate([depth, others])
    channels = panel_channels(columns, len(weight) // columns.channels)
    return Packing(weight, WEIGHT_TYPE[dot], channels, depth, -offset, pairing=pairing)


def pack_depthwise(weight: Array) -> Packing:
    """From (channels, 1, h, w) to (h, w, channels). An integer is an int16, padded with zeros."""
    dot: Dot = "words" if weight.dtype == np.int8 else "float"
    depth = in_cells(np.arange(weight[0].size)[:, None], DEPTH[dot])
    return Packing(weight, WEIGHT_TYPE[dot], np.arange(len(weight))[None], depth)


def pack_depthwise_stacks(weight: Array) -> Packing:
    """From (channels, 1, h, w) to (stacks of four rows, w, channels, 4), as `Window` has them."""
    height, width = weight.shape[2:]
    tops = np.arange(0, height, DEPTH["bytes"])[:, None, None]
    rows = np.clip(height - DEPTH["bytes"], 0, tops) + np.arange(DEPTH["bytes"])
    depth = np.where((rows >= tops) & (rows < height), rows * width + np.arange(width)[:, None], -1)
    return Packing(weight, np.int8, np.arange(len(weight))[None], depth.reshape(-1, DEPTH["bytes"]))
