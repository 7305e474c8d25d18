"""The matrix product behind convolutions, inner products and attention, in float and in int8.

Rows are output pixels and columns are output channels. Nothing is copied first: each row reads
the channels-last input where it lies, one run of bytes for each tap of the filter.
"""

from collections.abc import Sequence
from typing import NamedTuple

from .dots import CELL_BYTES, Dot, accumulate, steps_per_load, sum_kind
from .ir import FLOAT, I16, I32, I64, Code, Value, Variable, zipped
from .program import Epilogue, Program, Tile
from .target import Target

STEP_BYTES = 4
# The sums of several tiles wait on the stack, so that they share the start of the epilogue.
# A frame should stay within a page, which Windows would otherwise want probed.
_WAITING_BYTES = {"arm": 3072, "x86": 2048, "any": 2048}


class Unrolling(NamedTuple):
    """How a run divides into loads of the input that serve `steps_per_load` steps each."""

    has_whole_loads: bool = True
    # None if it is known only at run time.
    steps_left: int | None = 0


class Sums:
    """A tile of running sums, held in registers, and its place in the weights.

    With "octets" a register has two channels of two rows, where otherwise it is part of one row.
    """

    def __init__(
        self,
        dot: Dot,
        target: Target,
        rows: int,
        initial: Sequence[Value],
        weights: Value,
        columns: Sequence[Value | int] = (),
        weight_row: Value | None = None,
    ) -> None:
        """Weights are packed, unless `columns` and `weight_row` say where their vectors are."""
        self.dot, self.target, self.weights = dot, target, Variable(weights)
        if dot == "octets":
            rows, initial = rows // 2, [x.shuffle([n, n + 1] * 2) for x in initial for n in (0, 2)]
        self.cells = [[Variable(vector) for vector in initial] for _ in range(rows)]
        vector_bytes = target.lanes * STEP_BYTES
        self.columns = columns or [n * vector_bytes for n in range(len(initial))]
        self.weight_row = weight_row or len(initial) * vector_bytes
        self.rows_per_step = 2 if columns and dot == "bytes" else 1

    def add_run(
        self,
        inputs: Sequence[Value],
        start: Value,
        run: Value,
        unrolling: Unrolling,
        ahead: "Lookahead",
    ) -> None:
        """Add the products of the `run` bytes that lie `start` past each row's address."""
        steps, cell = steps_per_load(self.dot, self.target), CELL_BYTES[self.dot]
        length = run & -(steps * cell) if steps > 1 else run
        stop = start + length
        if steps == 1:
            # Counting up to zero saves the comparison, in a loop that is short.
            inputs, start, stop = [x + stop for x in inputs], length * -1, stop.like(0)
        if unrolling.has_whole_loads:
            # One index for all rows is cheaper than the pointer for each that LLVM prefers.
            with run.code.loop(start, stop, steps * cell, as_written=True) as offset:
                self.add_steps([address + offset for address in inputs], steps)
                if steps == 1:
                    ahead.advance()
        if unrolling.steps_left is None:
            with run.code.when(length < run), run.code.loop(stop, start + run, cell) as offset:
                self.add_steps([address + offset for address in inputs], 1)
        elif unrolling.steps_left:
            self.add_steps([address + stop for address in inputs], unrolling.steps_left)

    def add_steps(self, inputs: Sequence[Value], count: int) -> None:
        kind, lanes = sum_kind(self.dot), self.target.lanes
        # Integers lie in the arena, which has room for a load that goes past them.
        width = count if kind == FLOAT else lanes
        by_lane = steps_per_load(self.dot, self.target) > 1
        loaded = [x.load(kind, width).opaque() for x in inputs] if by_lane else []

        def operand(row: int, step: int) -> Value:
            if self.dot == "octets":
                return _halves(loaded[2 * row], loaded[2 * row + 1], step)
            if loaded:
                return loaded[row].shuffle([step] * lanes)
            return inputs[row].load(kind).splat(lanes)

        for step in range(count):
            vectors = (self._load_weights(column) for column in self.columns)
            xs = (operand(row, step) for row in range(len(self.cells)))
            # One side waits in registers, while the other is loaded as it is needed.
            if loaded:
                held = list(enumerate(xs))
                pairs = ((row, vector) for vector in enumerate(vectors) for row in held)
            else:
                held = list(enumerate(vectors))
                pairs = ((row, vector) for row in enumerate(xs) for vector in held)
            for (row, x), (column, vector) in pairs:
                cell = self.cells[row][column]
                cell.set(accumulate(self.dot, self.target, cell.get(), x, vector))
            self.weights.set(self.weights.get() + self.weight_row * self.rows_per_step)

    def _load_weights(self, column: Value | int) -> Value:
        address, lanes = self.weights.get() + column, self.target.lanes
        if self.rows_per_step == 1:
            return address.load(sum_kind(self.dot), lanes)
        pairs = [row.load(I16, lanes) for row in (address, address + self.weight_row)]
        return zipped(*pairs).view(I32)

    def values(self) -> list[list[Value]]:
        rows = [[cell.get() for cell in row] for row in self.cells]
        if self.dot != "octets":
            return rows
        return [
            [_halves(a, b, half) for a, b in zip(row[::2], row[1::2], strict=True)]
            for row in rows
            for half in (0, 1)
        ]


def _halves(first: Value, second: Value, half: int) -> Value:
    """The same half of both vectors, side by side."""
    a, b = (vector.view(I64).opaque() for vector in (first, second))
    return a.shuffle([half, 2 + half], b).opaque().view(I32)


class Lookahead:
    """Fetches the next panel of weights, a little at each step, while this one is used again.

    Otherwise the first tile of each panel would wait for memory, and the others leave it idle.
    ARM's tiles are tall and read the weights slowly, so its own prefetcher keeps up.
    """

    def __init__(self, start: Value, pace: Value) -> None:
        self.cursor, self.pace = Variable(start), pace

    def advance(self) -> None:
        self.cursor.get().prefetch()
        self.cursor.set(self.cursor.get() + self.pace)


class Pixels:
    """Walks the windows of an image in tiles of `rows`, each the address of a window's corner."""

    def __init__(self, rows: int, row_stride: Value, pixel_stride: Value, width: Value) -> None:
        self.rows, self.row_stride, self.pixel_stride = rows, row_stride, pixel_stride
        self.width = width
        self.x, self.address = Variable(width), Variable(width.code.args)

    def start(self, origin: Value, pixel: Value) -> None:
        y, x = divmod(pixel, self.width)
        self.x.set(x)
        self.address.set(origin + (y * self.row_stride + x * self.pixel_stride))

    def next_tile(self, pixels_left: Value) -> list[Value]:
        code, x, address = self.width.code, self.x.get(), self.address.get()
        addresses = [Variable(address)]
        for _ in range(self.rows):
            addresses.append(Variable(addresses[-1].get() + self.pixel_stride))
        self.x.set(x + self.rows)
        with code.when(self.x.get() >= self.width, rarely=True):
            # The tile goes on in the next row of the image. Rows past the end repeat the last.
            gap = self.row_stride - self.width * self.pixel_stride
            for row, variable in enumerate(addresses[1:], 1):
                wraps = (x + 1).equals(self.width)
                moved = address + self.pixel_stride + wraps.select(gap, 0)
                x, address = (
                    wraps.select(x.like(0), x + 1),
                    (pixels_left > row).select(moved, address),
                )
                variable.set(address)
            self.x.set(x)
        self.address.set(addresses.pop().get())
        return [variable.get() for variable in addresses]


class Gemm(NamedTuple):
    """One unit of work is a span of pixels for one block of `vectors` x `width` channels.

    A vector may be several registers wide. The block table has, for each block, its offset in the
    input (for groups), its offset in the weights, and the first channel of each vector. Packed
    weights start with a row of initial sums and are read straight through. Others are a matrix of
    cells, each a float or two integers. A step takes one row of it, or with "bytes" two.
    """

    dot: Dot
    rows: int
    vectors: int
    width: int
    packed: bool
    program: Program
    unrolling: Unrolling = Unrolling()
    has_one_tap: bool = False
    starts_at_zero: bool = False
    has_extra_steps: bool = False

    def emit(self, code: Code, target: Target) -> None:
        source, weights, taps, blocks = (code.address() for _ in range(4))
        row_stride, pixel_stride, tap_count, run, weight_row, extra_steps = code.integers(6)
        out_width, pixel_count, span, inner_count, blocks_inner = code.integers(5)
        panel_bytes, pace = code.integers(2)
        epilogue = Epilogue(code, self.program, self.width)
        kind, register_bytes = sum_kind(self.dot), target.lanes * STEP_BYTES
        per_vector = -(-self.width // target.lanes)
        registers = self.vectors * per_vector
        tile_bytes = self.rows * registers * register_bytes
        batch = self.rows * max(_WAITING_BYTES[target.family] // tile_bytes, 1)
        waiting = Tile(code, kind, batch, registers, target.lanes)
        # Where the rows of the input follow on from each other, they are walked as one.
        is_flat = row_stride.equals(pixel_stride * out_width)
        pixels = Pixels(self.rows, row_stride, pixel_stride, is_flat.select(pixel_count, out_width))

        def start_sums(panel: Value, channels: list[Value]) -> Sums:
            initial = [code.constant(0, kind, target.lanes)] * registers
            if not self.packed:
                cell_bytes = 2 if self.dot == "bytes" else STEP_BYTES
                columns = [
                    (channel - channels[0] + n * target.lanes) * cell_bytes
                    for channel in channels
                    for n in range(per_vector)
                ]
                return Sums(self.dot, target, self.rows, initial, panel, columns, weight_row)
            if not self.starts_at_zero:
                starts = [panel + n * register_bytes for n in range(registers)]
                initial = [address.load(kind, target.lanes) for address in starts]
            return Sums(self.dot, target, self.rows, initial, panel + registers * register_bytes)

        def finish(first: Value, count: Value, channels: list[Value]) -> None:
            """Run the epilogue along each row of the image that the waiting sums lie in."""
            vectors = [epilogue.per_channel(channel) for channel in channels]
            top, left = divmod(first, out_width)
            y = Variable(top)
            with code.loop(left * -1, count, out_width) as row_start:
                start, stop = row_start.max(0), (row_start + out_width).min(count)
                epilogue.drain(waiting, (start, stop), [y.get(), start - row_start], vectors)
                y.set(y.get() + 1)

        with code.loop(code.begin, code.end) as unit:
            outer, inner = divmod(unit, inner_count)
            block_index = blocks_inner.differs(0).select(inner, outer)
            first = blocks_inner.differs(0).select(outer, inner) * span
            last = (first + span).min(pixel_count)
            block = blocks + block_index * (8 * (2 + self.vectors))
            panel = weights + block.word(1)
            channels = [block.word(2 + n) for n in range(self.vectors)]
            pixels.start(source + block.word(0), first)
            ahead = Lookahead(panel + panel_bytes, pace)

            with code.loop(first, last, batch) as pixel:
                count = (last - pixel).min(batch)
                with code.loop(0, count, self.rows) as row:
                    inputs = pixels.next_tile(pixel_count - pixel - row)
                    sums = start_sums(panel, channels)
                    if self.has_one_tap:
                        sums.add_run(inputs, run.like(0), run, self.unrolling, ahead)
                    else:
                        with code.loop(0, tap_count) as tap:
                            sums.add_run(inputs, taps.word(tap), run, self.unrolling, ahead)
                    if self.has_extra_steps:
                        with code.loop(tap_count, tap_count + extra_steps) as tap:
                            start = taps.word(tap)
                            sums.add_steps([address + start for address in inputs], 1)
                    waiting.put(row, sums.values())
                finish(pixel, count, channels)
