"""Weights of 4, 6 or 8 bits with a scale for each block of a row, as language models use them."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ..layer import Array, Layer, Shape, Weight
from .primitives import convolve, matmul, quantize
from .products import ROWS, Matrix, SelfScaling, peak_scales

BITS = (4, 6, 8)
BLOCK_SIZES = (32, 64, 128)
# Key 18 holds a block format from this value up.
_FIRST_TERM = 400
# So few wait for memory, and levels are a quarter of the size of floats.
_MOST_TOKENS_BY_LEVELS = 4


class BlockFormat(NamedTuple):
    bits: int
    block: int

    def __str__(self) -> str:
        return f"{self.bits} bits, blocks of {self.block}"

    @property
    def top_level(self) -> int:
        return 2 ** (self.bits - 1) - 1

    def packed_shape(self, shape: Shape) -> Shape:
        return shape[0], math.ceil(shape[1] * self.bits / 8)

    def scale_shape(self, shape: Shape) -> Shape:
        return shape[0], math.ceil(shape[1] / self.block)

    def size(self, shape: Shape) -> int:
        """The bytes that a matrix and its scales take."""
        words = math.ceil(math.prod(self.packed_shape(shape)) / 4)
        return 4 * (words + math.prod(self.scale_shape(shape)))

    def spread(self, scales: Array, width: int) -> Array:
        """Each block's scale, once for each of its weights."""
        return np.repeat(scales, self.block, axis=1)[:, :width]


# Four levels of any width fill whole bytes, and at most one 32-bit word.
_GROUP = 4


def pack(levels: Array, bits: int) -> Array:
    """Rows of int8 levels as rows of bytes: two's complement, low bits first."""
    rows, width = levels.shape
    groups = np.pad(levels, ((0, 0), (0, -width % _GROUP))).view(np.uint8).reshape(rows, -1, _GROUP)
    words = np.zeros(groups.shape[:2], "<u4")
    for place in range(_GROUP):
        words |= (groups[..., place] & 2**bits - 1).astype(np.uint32) << place * bits
    used = words[..., None].view(np.uint8)[..., : _GROUP * bits // 8]
    return np.ascontiguousarray(used.reshape(rows, -1)[:, : math.ceil(width * bits / 8)])


def unpack(packed: Array, bits: int, width: int) -> Array:
    rows, group_bytes = len(packed), _GROUP * bits // 8
    groups = np.pad(packed, ((0, 0), (0, -packed.shape[1] % group_bytes)))
    words = np.zeros((rows, groups.shape[1] // group_bytes, 4), np.uint8)
    words[..., :group_bytes] = groups.reshape(rows, -1, group_bytes)
    levels = [(words.view("<u4") >> place * bits).astype(np.int8) for place in range(_GROUP)]
    # Shifting up and down again drops the neighbours' bits and extends the sign.
    spare = 8 - bits
    return (np.concatenate(levels, axis=2) << spare >> spare).reshape(rows, -1)[:, :width]


@dataclass(frozen=True, eq=False)
class BlockMatrix:
    """(outputs, inputs) weights: level / scale. Each input is multiplied by its factor first."""

    format: BlockFormat
    width: int
    packed: Array
    scales: Array
    factors: Array | None = None

    def values(self) -> Array:
        """The float weights that meet the inputs after their factors."""
        levels = unpack(self.packed, self.format.bits, self.width)
        return levels * self.format.spread(1 / self.scales, self.width)

    @cached_property
    def _floats(self) -> Array:
        return self.values().T

    @cached_property
    def _groups(self) -> tuple[Array, Array]:
        """The levels as the filters of a convolution with a group for each block, and its steps."""
        levels = unpack(self.packed, self.format.bits, self.width)
        blocks = np.pad(levels, ((0, 0), (0, -self.width % self.format.block)))
        filters = blocks.reshape(len(levels), -1, self.format.block).swapaxes(0, 1)
        return filters.reshape(-1, self.format.block, 1), 1 / self.scales.T[:, :, None]

    def times(self, x: Array) -> Array:
        """(tokens, inputs) times the transposed `values`."""
        if x.shape[0] > _MOST_TOKENS_BY_LEVELS:
            return matmul(x, self._floats)
        filters, steps = self._groups
        if surplus := -self.width % self.format.block:
            x = np.pad(x, ((0, 0), (0, surplus)))
        sums = convolve(x.T, filters, (1,), (1,), groups=len(steps))
        return (sums.reshape(*steps.shape[:2], -1) * steps).sum(axis=0).T

    def effective(self) -> Array:
        """The float matrix that does the same as this one with its factors."""
        return self.values() if self.factors is None else self.values() * self.factors


class BlockQuantizable(SelfScaling):
    """A layer that ncnn can also store with its matrices in blocks.

    `int8_scale_term` is then three digits: the bits, whether each input has a factor, and whether
    a scale covers 32, 64 or 128 weights.
    """

    # The older of ncnn's two layouts, with the int8 tag before each packed matrix.
    tags_blocks = False
    # By name, each matrix as it last ran. Every input size is compiled from the same arrays.
    _decoded: "dict[str, BlockMatrix] | None" = None

    @property
    def is_blocked(self) -> bool:
        return self.int8_scale_term >= _FIRST_TERM

    @property
    def is_int8(self) -> bool:
        return self.int8_scale_term != 0 and not self.is_blocked

    @property
    def is_quantized(self) -> bool:
        return self.int8_scale_term != 0

    @property
    def block_format(self) -> BlockFormat:
        return BlockFormat(self.int8_scale_term // 100, 32 << self.int8_scale_term % 10)

    @property
    def _has_factors(self) -> int:
        return self.int8_scale_term // 10 % 10

    def check(self) -> None:
        bits, block = self.block_format
        known = bits in BITS and block in BLOCK_SIZES and self._has_factors <= 1
        if self.int8_scale_term in (4, 5, 6) or (self.is_blocked and not known):
            raise self.error(f"unknown int8_scale_term {self.int8_scale_term}")

    def matrix_layout(self, matrix: Matrix) -> Weight:
        if not self.is_blocked:
            return matrix.weight
        shape = self.block_format.packed_shape(matrix.shape)
        return Weight(matrix.name, shape, tagged=self.tags_blocks, packed=True)

    def scale_layout(self) -> list[Weight]:
        if not self.is_blocked:
            return super().scale_layout()
        matrices = self.matrices()
        layout = [Weight(m.scales.name, self.block_format.scale_shape(m.shape)) for m in matrices]
        if self._has_factors:
            layout += [Weight(f"{m.name}_factors", m.shape[1:]) for m in matrices]
        return layout

    def block_matrix(self, matrix: Matrix) -> BlockMatrix:
        packed, scales = self.weights[matrix.name], self.weights[matrix.scales.name]
        factors = self.weights[f"{matrix.name}_factors"] if self._has_factors else None
        return BlockMatrix(self.block_format, matrix.shape[1], packed, scales, factors)

    def store_blocks(self, blocks: list[BlockMatrix]) -> None:
        """Take these in the place of `matrices`. They are all of one format."""
        bits, block = blocks[0].format
        has_factors = any(stored.factors is not None for stored in blocks)
        self.int8_scale_term = 100 * bits + 10 * has_factors + BLOCK_SIZES.index(block)
        for matrix, stored in zip(self.matrices(), blocks, strict=True):
            self.weights |= {matrix.name: stored.packed, matrix.scales.name: stored.scales}
            if has_factors:
                factors = np.ones(stored.width) if stored.factors is None else stored.factors
                self.weights[f"{matrix.name}_factors"] = factors.astype(np.float32)

    def block_product(self, x: Array, matrix: Matrix) -> Array:
        """(tokens, inputs) times the transposed matrix."""
        stored = self.block_matrix(matrix)
        x = x if stored.factors is None else x * stored.factors
        # At 8 bits, the builds that read the newer layout round the inputs too.
        if stored.format.bits == 8 and not self.tags_blocks:
            x = _rounded_by_block(x, stored.format.block)
        decoded = self._decoded or {}
        known = decoded.get(matrix.name)
        if not known or known.packed is not stored.packed or known.scales is not stored.scales:
            self._decoded = decoded | {matrix.name: (known := stored)}
        return known.times(x)


def in_layout(layer: Layer, tagged: bool) -> Layer:
    """A copy whose blocks, if it has any, are written with tags or without."""
    layer = layer.copy()
    if isinstance(layer, BlockQuantizable):
        layer.tags_blocks = tagged
    return layer


def _rounded_by_block(x: Array, block: int) -> Array:
    tokens, width = x.shape
    blocks = np.pad(x, ((0, 0), (0, -width % block))).reshape(tokens, -1, block)
    scales = peak_scales(blocks, ROWS)
    return (quantize(blocks, scales).astype(np.float32) / scales).reshape(tokens, -1)[:, :width]
