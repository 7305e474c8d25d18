"""Choosing register tiles for the matrix product, by a count of the cycles that each would take."""

import functools

from ..kernels.dots import CELL_BYTES, DEPTH, Dot, spare_registers, step_cost, steps_per_load
from ..kernels.ir import CACHE_LINE
from ..kernels.sums import Unrolling
from ..kernels.target import Target
from .packing import Columns
from .sizes import is_free, smaller
from .steps import parts

# Each row needs an address in a general register.
_MOST_ROWS = 8
_MOST_VECTORS = 5
# Two multiplies and two loads start per cycle, and a sum is ready after about four.
_PORTS, _LATENCY = 2, 4
_TILE_START = 10
# By the registers of a block: narrow blocks walk the image more often, and only four of them
# make a whole register of bytes.
_JOINED_COSTS = {1: 1.2, 2: 1.1, 3: 1.1, 4: 1.0, 5: 1.1, 6: 1.05}


def _row_choices(registers: int, dot: Dot, target: Target) -> range:
    """The heights of tiles that fit, for a row of sums in this many registers."""
    if dot == "paired":
        # The weights of two steps, their inputs, and two products.
        most = (target.registers - 2 * registers - 4) // registers
    elif steps_per_load(dot, target) == 1:
        most = (target.registers - registers - 1 - spare_registers(dot, target)) // registers
    else:
        # Each row keeps its input in a register, and the weights pass through two.
        # Pairing the rows for `smmla` takes three more.
        most = (target.registers - (5 if dot == "octets" else 2)) // (registers + 1)
    together = 2 if dot == "octets" else 1
    return range(together, min(most, _MOST_ROWS) + 1, together)


def _cycles(rows: int, registers: int, dot: Dot, target: Target) -> float:
    loads = (rows / steps_per_load(dot, target) + registers) / _PORTS
    # Loads that are hidden in theory still cost a little, and so does the loop.
    return max(rows * registers / _PORTS, loads, _LATENCY) + 0.1 * loads + 0.2


def _registers(columns: Columns, target: Target) -> int:
    return columns.vectors * parts(columns.lanes, target.lanes)


@functools.cache
def choose_columns(count: int, dot: Dot, target: Target, joined: bool = False) -> Columns:
    """It depends on the channels alone, so that one packing serves every image size.

    If `joined`, a block is one vector of several registers.
    """

    def cost(columns: Columns) -> float:
        registers = _registers(columns, target)
        rows = max(_row_choices(registers, dot, target), default=0)
        cycles = columns.blocks * _cycles(rows, registers, dot, target) / max(rows, 0.1)
        return cycles * (_JOINED_COSTS[registers] if joined else 1)

    sizes = range(
        1, min(len(_JOINED_COSTS) if joined else _MOST_VECTORS, parts(count, target.lanes)) + 1
    )
    shapes = [(1, n * target.lanes) if joined else (n, target.lanes) for n in sizes]
    return min((Columns(count, *shape) for shape in shapes), key=cost)


def product_cycles(pixels: int, outputs: int, depth: int, dot: Dot, target: Target) -> float:
    columns = choose_columns(outputs, dot, target)
    rows = choose_rows(pixels, columns, dot, target)
    step = _cycles(rows, columns.vectors, dot, target) * step_cost(dot, target)
    tile = step * parts(depth, DEPTH[dot]) + rows * columns.vectors + _TILE_START
    return columns.blocks * parts(pixels, rows) * tile


def choose_rows(pixels: int, columns: Columns, dot: Dot, target: Target) -> int:
    """The full tile, unless a shorter one wastes much less: each new one is another compile."""
    if is_free(pixels):
        return _row_choices(_registers(columns, target), dot, target)[-1]
    return _best_rows(pixels, columns, dot, target)


@functools.lru_cache(maxsize=4096)
def _best_rows(pixels: int, columns: Columns, dot: Dot, target: Target) -> int:
    registers = _registers(columns, target)
    choices = _row_choices(registers, dot, target)

    def cost(rows: int) -> float:
        cycles = parts(pixels, rows) * _cycles(rows, registers, dot, target)
        return cycles * (1 if rows == choices[-1] else 1.04)

    return min(choices, key=cost)


@functools.lru_cache(maxsize=4096)
def choose_rows_within(
    width: int, height: int, columns: Columns, dot: Dot, target: Target
) -> int | None:
    """For tiles that each lie in one row of the image. None if they would waste too much."""
    registers = _registers(columns, target)

    def cost(rows: int, width: int = width, height: int = height) -> float:
        return height * parts(width, rows) * _cycles(rows, registers, dot, target)

    fitting = [rows for rows in _row_choices(registers, dot, target) if rows <= width]
    best = min(fitting, key=cost, default=None)
    usual = cost(_best_rows(width * height, columns, dot, target), width * height, 1)
    return best if best and cost(best) <= 1.04 * usual else None


def choose_unrolling(run: int, dot: Dot, target: Target) -> Unrolling:
    steps, per_load = run // CELL_BYTES[dot], steps_per_load(dot, target)
    if per_load == 1:
        return Unrolling()
    return Unrolling(steps >= per_load, None if is_free(run) else steps % per_load)


def lookahead_pace(columns: Columns, tiles: int) -> int:
    """The bytes to fetch per step, so that `tiles` passes over one panel fetch the next."""
    return smaller(parts(columns.vectors * columns.lanes * 4, tiles), CACHE_LINE)
