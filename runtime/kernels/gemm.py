"""The matrix product behind convolutions, inner products and attention, in float and in int8.

Rows are output pixels and columns are output channels. Nothing is copied first: each row reads
the channels-last input where it lies, one run of bytes for each tap of the filter.
"""

from collections.abc import Sequence
from typing import NamedTuple

from .dots import Dot, accumulate, sum_kind
from .ir import PTR, Code, Value, Variable
from .program import Epilogue, Program, Tile
from .target import Target

STEP_BYTES = 4


class Sums:
    """A tile of running sums, held in registers, and its place in the weights."""

    def __init__(
        self, dot: Dot, target: Target, rows: int, initial: Sequence[Value], weights: Value
    ) -> None:
        self.dot, self.target, self.weights = dot, target, Variable(weights)
        self.cells = [[Variable(vector) for vector in initial] for _ in range(rows)]

    def add_run(
        self,
        inputs: Sequence[Value],
        run: Value,
        columns: Sequence[Value | int],
        weight_row: Value | int,
        ahead: "Lookahead",
    ) -> None:
        """Add the products of `run` bytes at each row's address. A step takes four of them."""
        kind, lanes = sum_kind(self.dot), self.target.lanes
        ends = [address + run for address in inputs]
        # Counting up to zero saves the comparison.
        with run.code.loop(run * -1, 0, STEP_BYTES) as offset:
            weights = [(self.weights.get() + column).load(kind, lanes) for column in columns]
            for end, cells in zip(ends, self.cells, strict=True):
                x = (end + offset).load(kind).splat(lanes)
                for cell, vector in zip(cells, weights, strict=True):
                    cell.set(accumulate(self.dot, self.target, cell.get(), x, vector))
            self.weights.set(self.weights.get() + weight_row)
            ahead.advance()

    def values(self) -> list[list[Value]]:
        return [[cell.get() for cell in row] for row in self.cells]


class Lookahead:
    """Fetches the next panel of weights, a little at each step, while this one is used again.

    Otherwise the first tile of each panel would wait for memory, and the others leave it idle.
    """

    def __init__(self, start: Value, pace: Value) -> None:
        self.cursor, self.pace = Variable(start), pace

    def advance(self) -> None:
        self.cursor.get().prefetch()
        self.cursor.set(self.cursor.get() + self.pace)


class Gemm(NamedTuple):
    """One unit of work is a span of pixels for one block of `vectors` x `width` channels.

    The block table has, for each block, its offset in the input (for groups), its offset in the
    weights, and the first channel of each vector. Packed weights start with a row of initial
    sums and are read straight through. Others are a matrix of 32-bit cells, a row for each step.
    """

    dot: Dot
    rows: int
    vectors: int
    width: int
    packed: bool
    program: Program

    def emit(self, code: Code, target: Target) -> None:
        source, weights, taps, blocks = (code.address() for _ in range(4))
        row_stride, pixel_stride, tap_count, run, weight_row = code.integers(5)
        out_width, pixel_count, span, inner_count, blocks_inner = code.integers(5)
        panel_bytes, pace = code.integers(2)
        epilogue = Epilogue(code, self.program, self.width)
        kind, vector_bytes = sum_kind(self.dot), target.lanes * STEP_BYTES

        def advance(y: Variable, x: Variable) -> None:
            wraps = (x.get() + 1).equals(out_width)
            y.set(y.get() + wraps.to(y.kind))
            x.set(wraps.select(out_width.like(0), x.get() + 1))

        def row_addresses(origin: Value, y: Value, x: Value, valid: Value) -> list[Value]:
            address = origin + (y * row_stride + x * pixel_stride)
            addresses = [Variable(address + pixel_stride * row) for row in range(self.rows)]
            with code.when(x + self.rows > out_width, rarely=True):
                # The tile goes on in the next row of the image. Rows past the end repeat the last.
                found, at = code.stack_bytes(8 * self.rows), (Variable(y), Variable(x))
                with code.loop(0, self.rows) as row:
                    offset = at[0].get() * row_stride + at[1].get() * pixel_stride
                    (found + row * 8).store(origin + offset)
                    with code.when(row + 1 < valid):
                        advance(*at)
                for n, variable in enumerate(addresses):
                    variable.set((found + n * 8).load(PTR))
            return [variable.get() for variable in addresses]

        with code.loop(code.begin, code.end) as unit:
            outer, inner = divmod(unit, inner_count)
            block_index = blocks_inner.differs(0).select(inner, outer)
            first = blocks_inner.differs(0).select(outer, inner) * span
            last = (first + span).min(pixel_count)
            block = blocks + block_index * (8 * (2 + self.vectors))
            origin, panel = source + block.word(0), weights + block.word(1)
            channels = [block.word(2 + n) for n in range(self.vectors)]
            y, x = map(Variable, divmod(first, out_width))
            ahead = Lookahead(panel + panel_bytes, pace)

            with code.loop(first, last, self.rows) as pixel:
                valid = (last - pixel).min(self.rows)
                inputs = row_addresses(origin, y.get(), x.get(), valid)
                if self.packed:
                    columns: list[Value | int] = [n * vector_bytes for n in range(self.vectors)]
                    step: Value | int = self.vectors * vector_bytes
                    initial = [(panel + column).load(kind, target.lanes) for column in columns]
                    sums = Sums(self.dot, target, self.rows, initial, panel + step)
                else:
                    columns = [(channel - channels[0]) * STEP_BYTES for channel in channels]
                    step = weight_row
                    initial = [code.constant(0, kind, target.lanes)] * self.vectors
                    sums = Sums(self.dot, target, self.rows, initial, panel)
                with code.loop(0, tap_count) as tap:
                    start = taps.word(tap)
                    sums.add_run([address + start for address in inputs], run, columns, step, ahead)

                tile = Tile(sums.values())
                loaded = [epilogue.per_channel(channel) for channel in channels]
                with code.loop(0, valid) as index:
                    finish = epilogue.at([y.get(), x.get()])
                    for n, channel in enumerate(channels):
                        finish(channel, tile.get(index, n, self.width), loaded[n])
                    advance(y, x)
