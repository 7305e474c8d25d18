"""Choosing register tiles for the matrix product, by a count of the cycles that each would take."""

import functools

from ..kernels.dots import DEPTH, Dot, spare_registers, step_cost
from ..kernels.ir import CACHE_LINE
from ..kernels.target import Target
from .packing import Columns
from .steps import parts

# Each row needs an address in a general register.
_MOST_ROWS = 8
_MOST_VECTORS = 5
# Two multiplies and two loads start per cycle, and a sum is ready after about four.
_PORTS, _LATENCY = 2, 4
_TILE_START = 10


def _most_rows(vectors: int, dot: Dot, target: Target) -> int:
    free = target.registers - vectors - 1 - spare_registers(dot, target)
    return min(free // vectors, _MOST_ROWS)


def _cycles(rows: int, vectors: int) -> float:
    loads = (rows + vectors) / _PORTS
    # Loads that are hidden in theory still cost a little, and so does the loop.
    return max(rows * vectors / _PORTS, loads, _LATENCY) + 0.1 * loads + 0.2


@functools.cache
def choose_columns(count: int, dot: Dot, target: Target) -> Columns:
    """It depends on the channels alone, so that one packing serves every image size."""

    def cost(columns: Columns) -> float:
        rows = _most_rows(columns.vectors, dot, target)
        return columns.blocks * _cycles(rows, columns.vectors) / max(rows, 0.1)

    return min((Columns(count, n, target.lanes) for n in range(1, _MOST_VECTORS + 1)), key=cost)


def product_cycles(pixels: int, outputs: int, depth: int, dot: Dot, target: Target) -> float:
    columns = choose_columns(outputs, dot, target)
    rows = choose_rows(pixels, columns.vectors, dot, target)
    step = _cycles(rows, columns.vectors) * step_cost(dot, target)
    tile = step * parts(depth, DEPTH[dot]) + rows * columns.vectors + _TILE_START
    return columns.blocks * parts(pixels, rows) * tile


@functools.lru_cache(maxsize=4096)
def choose_rows(pixels: int, vectors: int, dot: Dot, target: Target) -> int:
    """The full tile, unless a shorter one wastes much less: each new one is another compile."""
    most = _most_rows(vectors, dot, target)

    def cost(rows: int) -> float:
        return parts(pixels, rows) * _cycles(rows, vectors) * (1 if rows == most else 1.04)

    return min(range(1, most + 1), key=cost)


def lookahead_pace(columns: Columns, tiles: int) -> int:
    """The bytes to fetch per step, so that `tiles` passes over one panel fetch the next."""
    return min(parts(columns.vectors * columns.lanes * 4, tiles), CACHE_LINE)
