"""The matrix product behind convolutions, inner products and attention, in float and in int8.

Rows are output pixels and columns are output channels. Nothing is copied first: each row reads
the channels-last input where it lies, one run of bytes for each tap of the filter.
"""

from contextlib import nullcontext
from typing import NamedTuple

from ..layers.primitives import INT8_MAX
from .dots import Dot, sum_kind
from .ir import I8, I32, I64, Code, Value, Variable, join
from .program import Epilogue, Program, Tile
from .sums import STEP_BYTES, Lookahead, Sums, Unrolling
from .target import Target

# The sums of several tiles wait on the stack, so that they share the start of the epilogue.
# A frame should stay within a page, which Windows would otherwise want probed.
_WAITING_BYTES = {"arm": 3072, "x86": 1536, "any": 2048}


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


class _Block(NamedTuple):
    source: Value
    panel: Value
    # The address of the initial sums.
    starts: Value
    first_row: Value
    channels: list[Value]


class Gemm(NamedTuple):
    """One unit of work is a span of pixels for one block of `vectors` x `width` channels.

    A vector may be several registers wide. The block table has, for each block, its offset in the
    input (for groups), its offset in the weights, its first row of the result, and the first
    channel of each vector. Packed weights start with a row of initial sums and are read straight
    through. Others are a matrix of cells, each a float or two integers. A step takes one row of
    it, or with "bytes" two. Unless the sums start at zero, its inputs are offset by 127.

    If a tile `stays_in_rows`, the last of each row of the image moves back, and `pixel_count`
    counts that overlap too. The epilogue then takes the sums straight from their registers.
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
    stays_in_rows: bool = False

    def emit(self, code: Code, target: Target) -> None:
        source, weights, taps, blocks = (code.address() for _ in range(4))
        row_stride, pixel_stride, tap_count, run, weight_row = code.integers(5)
        extra_steps, marks_start = code.integers(2)
        out_width, pixel_count, span, inner_count, blocks_inner = code.integers(5)
        panel_bytes, pace = code.integers(2)
        epilogue = Epilogue(code, self.program, self.width)
        kind, register_bytes = sum_kind(self.dot), target.lanes * STEP_BYTES
        per_vector = -(-self.width // target.lanes)
        registers = self.vectors * per_vector
        zeros = [code.constant(0, kind, target.lanes)] * registers

        def over_matrix(rows: int, initial: list[Value], panel: Value, at: list[Value]) -> Sums:
            cell_bytes = 2 if self.dot == "bytes" else STEP_BYTES
            columns = [
                (channel - at[0] + n * target.lanes) * cell_bytes
                for channel in at
                for n in range(per_vector)
            ]
            return Sums(self.dot, target, rows, initial, panel, columns, weight_row)

        def cancelled_offsets(panel: Value, channels: list[Value]) -> Value:
            """The row of initial sums that a matrix lacks."""
            offsets, row = code.stack_bytes(STEP_BYTES), Tile(code, I32, 1, registers, target.lanes)
            offsets.store(code.constant(INT8_MAX, I8, STEP_BYTES))
            sums = over_matrix(1, zeros, panel, channels)
            with code.loop(0, run, STEP_BYTES):
                sums.add_steps([offsets], 1)
            row.put(0, [[total * -1 for total in sums.values()[0]]])
            return row.memory

        def start_sums(block: _Block) -> Sums:
            initial = zeros
            if not self.starts_at_zero:
                addresses = [block.starts + n * register_bytes for n in range(registers)]
                initial = [address.load(kind, target.lanes) for address in addresses]
            if not self.packed:
                return over_matrix(self.rows, initial, block.panel, block.channels)
            steps = block.panel + registers * register_bytes
            return Sums(self.dot, target, self.rows, initial, steps)

        def multiply(inputs: list[Value], block: _Block, ahead: Lookahead) -> list[list[Value]]:
            sums, marks = start_sums(block), Variable(block.panel + marks_start)
            with nullcontext() if self.has_one_tap else code.loop(0, tap_count) as tap:
                start = taps.word(tap) if tap else run.like(0)
                if self.dot == "paired":
                    sums.add_paired_run(inputs, start, run, marks, ahead)
                else:
                    sums.add_run(inputs, start, run, self.unrolling, ahead)
            if self.has_extra_steps:
                with code.loop(tap_count, tap_count + extra_steps) as tap:
                    sums.add_steps([address + taps.word(tap) for address in inputs], 1)
            return sums.values()

        def finish(waiting: Tile, first: Value, count: Value, block: _Block) -> None:
            """Run the epilogue along each row of the image that the waiting sums lie in."""
            vectors = [epilogue.per_channel(channel) for channel in block.channels]
            top, left = divmod(first, out_width)
            y = Variable(block.first_row + top)
            with code.loop(left * -1, count, out_width) as row_start:
                start, stop = row_start.max(0), (row_start + out_width).min(count)
                epilogue.drain(waiting, (start, stop), [y.get(), start - row_start], vectors)
                y.set(y.get() + 1)

        def across_rows(first: Value, last: Value, block: _Block, ahead: Lookahead) -> None:
            tile_bytes = self.rows * registers * register_bytes
            batch = self.rows * max(_WAITING_BYTES[target.family] // tile_bytes, 1)
            waiting = Tile(code, kind, batch, registers, target.lanes)
            # Where the rows of the input follow on from each other, they are walked as one.
            width = row_stride.equals(pixel_stride * out_width).select(pixel_count, out_width)
            pixels = Pixels(self.rows, row_stride, pixel_stride, width)
            pixels.start(block.source, first)
            with code.loop(first, last, batch) as pixel:
                count = (last - pixel).min(batch)
                with code.loop(0, count, self.rows) as row:
                    inputs = pixels.next_tile(pixel_count - pixel - row)
                    waiting.put(row, multiply(inputs, block, ahead))
                finish(waiting, pixel, count, block)

        def within_rows(first: Value, last: Value, block: _Block, ahead: Lookahead) -> None:
            width = divmod(out_width + (self.rows - 1), self.rows)[0] * self.rows
            y, x = map(Variable, divmod(first, width))
            with code.loop(first, last, self.rows):
                left = x.get().min(out_width - self.rows)
                corner = block.source + (y.get() * row_stride + left * pixel_stride)
                sums = multiply([corner + pixel_stride * n for n in range(self.rows)], block, ahead)
                # Loaded any earlier, they would take the sums' registers.
                vectors = [epilogue.per_channel(channel) for channel in block.channels]
                runs = epilogue.along([block.first_row + y.get(), left])
                for row, run_at in zip(sums, runs, strict=False):
                    for n, (channel, loaded) in enumerate(vectors):
                        root = join(row[n * per_vector : (n + 1) * per_vector])
                        run_at(channel, root.head(self.width), loaded)
                wraps = x.get() + self.rows >= width
                y.set(y.get() + wraps.to(I64))
                x.set(wraps.select(width.like(0), x.get() + self.rows))

        with code.loop(code.begin, code.end) as unit:
            outer, inner = divmod(unit, inner_count)
            entry = blocks + blocks_inner.differs(0).select(inner, outer) * (8 * (3 + self.vectors))
            first = blocks_inner.differs(0).select(outer, inner) * span
            panel = weights + entry.word(1)
            channels = [entry.word(3 + n) for n in range(self.vectors)]
            has_starts = self.packed or self.starts_at_zero
            starts = panel if has_starts else cancelled_offsets(panel, channels)
            block = _Block(source + entry.word(0), panel, starts, entry.word(2), channels)
            walk = within_rows if self.stays_in_rows else across_rows
            walk(
                first, (first + span).min(pixel_count), block, Lookahead(panel + panel_bytes, pace)
            )
