"""The matrix product behind convolutions, inner products and attention, in float and in int8.

Rows are output pixels and columns are output channels. Nothing is copied first: each row reads
the channels-last input where it lies, one run of bytes for each tap of the filter.
"""

from collections.abc import Sequence
from typing import NamedTuple

from .dots import Dot, accumulate, sum_kind
from .ir import Code, Value, Variable
from .program import Epilogue, Program, Tile
from .target import Target

STEP_BYTES = 4


class Sums:
    """A tile of running sums, held in registers."""

    def __init__(self, dot: Dot, target: Target, rows: int, initial: Sequence[Value]) -> None:
        self.dot, self.target = dot, target
        self.cells = [[Variable(vector) for vector in initial] for _ in range(rows)]

    def add(self, inputs: Sequence[Value], weights: Sequence[Value]) -> None:
        """One step: four bytes at each row's address, times a vector at each column's."""
        kind, lanes = sum_kind(self.dot), self.target.lanes
        columns = [address.load(kind, lanes) for address in weights]
        for address, cells in zip(inputs, self.cells, strict=True):
            x = address.load(kind).splat(lanes)
            for cell, column in zip(cells, columns, strict=True):
                cell.set(accumulate(self.dot, self.target, cell.get(), x, column))

    def values(self) -> list[list[Value]]:
        return [[cell.get() for cell in row] for row in self.cells]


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
        epilogue = Epilogue(code, self.program, self.width)
        kind, vector_bytes = sum_kind(self.dot), target.lanes * STEP_BYTES

        def advance(y: Value, x: Value) -> tuple[Value, Value]:
            wraps = (x + 1).equals(out_width)
            return y + wraps.to(y.kind), wraps.select(x.like(0), x + 1)

        with code.loop(code.begin, code.end) as unit:
            outer, inner = divmod(unit, inner_count)
            block_index = blocks_inner.differs(0).select(inner, outer)
            first = blocks_inner.differs(0).select(outer, inner) * span
            last = (first + span).min(pixel_count)
            block = blocks + block_index * (8 * (2 + self.vectors))
            origin, panel = source + block.word(0), weights + block.word(1)
            channels = [block.word(2 + n) for n in range(self.vectors)]
            y, x = map(Variable, divmod(first, out_width))

            with code.loop(first, last, self.rows) as pixel:
                valid = (last - pixel).min(self.rows)
                inputs: list[Value] = []
                at = y.get(), x.get()
                for row in range(self.rows):
                    address = origin + (at[0] * row_stride + at[1] * pixel_stride)
                    # Rows past the end repeat the first, and are not stored.
                    inputs.append((valid > row).select(address, inputs[0]) if row else address)
                    at = advance(*at)

                if self.packed:
                    columns: list[Value | int] = [n * vector_bytes for n in range(self.vectors)]
                    step: Value | int = self.vectors * vector_bytes
                    initial = [(panel + column).load(kind, target.lanes) for column in columns]
                    cursor = Variable(panel + step)
                else:
                    columns = [(channel - channels[0]) * STEP_BYTES for channel in channels]
                    step = weight_row
                    initial = [code.constant(0, kind, target.lanes)] * self.vectors
                    cursor = Variable(panel)
                sums = Sums(self.dot, target, self.rows, initial)
                with code.loop(0, tap_count) as tap:
                    start = taps.word(tap)
                    with code.loop(start, start + run, STEP_BYTES) as offset:
                        sums.add(
                            [address + offset for address in inputs],
                            [cursor.get() + column for column in columns],
                        )
                        cursor.set(cursor.get() + step)

                tile = Tile(sums.values())
                loaded = [epilogue.per_channel(channel) for channel in channels]
                with code.loop(0, valid) as index:
                    finish = epilogue.at([y.get(), x.get()])
                    for n, channel in enumerate(channels):
                        finish(channel, tile.get(index, n, self.width), loaded[n])
                    next_y, next_x = advance(y.get(), x.get())
                    y.set(next_y)
                    x.set(next_x)
