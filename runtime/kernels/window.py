"""Sliding windows that keep channels apart: depthwise convolution and pooling."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

from .dots import accumulate, accumulate_singly
from .ir import BYTES, FLOAT, I16, I32, Code, Value, Variable, join, split, zipped
from .program import KIND, Encoding, Epilogue, Program
from .target import Target


class Window(NamedTuple):
    """One unit of work is `pixels` neighbours in each row of a band, for all channels.

    Each input vector is loaded once and serves every one of a row's windows that it lies in.
    The next row's find it in the nearest cache, since one vector of channels is done at a time.
    Weights are (kernel_h, kernel_w, channels), 32 bits each.

    With `stacked` rows, int8 is weighed by `sdot`: that many rows are interleaved, so that a lane
    has a column of one channel's window. `kernel_h` then counts in such stacks. The last moves
    back to end on the last row, and has zeros for the weights of rows that it meets again.

    A window of `unrolled` rows or stacks keeps its weights in registers. With 0 they are a loop.
    """

    combine: Literal["weigh", "max", "sum"]
    encoding: Encoding
    kernel_w: int
    stride_w: int
    dilation_w: int
    pixels: int
    width: int
    program: Program
    stacked: int = 0
    unrolled: int = 0

    def emit(self, code: Code, target: Target) -> None:
        source, weights = code.address(), code.address()
        row_stride, tap_row_stride, pixel_stride, kernel_h = code.integers(4)
        out_height, band, out_width, tiles_per_row, channels = code.integers(5)
        epilogue = Epilogue(code, self.program, self.width)
        kind = KIND[self.encoding]
        sum_kind = kind if self.combine != "weigh" or kind == FLOAT else I32
        tap_row_bytes = channels * (4 * self.kernel_w)
        stack_height = self.stacked or 1
        below = [tap_row_stride * n for n in range(stack_height)]

        readers: dict[int, list[tuple[int, int]]] = {}
        for pixel in range(self.pixels):
            for tap in range(self.kernel_w):
                column = pixel * self.stride_w + tap * self.dilation_w
                readers.setdefault(column, []).append((pixel, tap))

        def load_taps(first: Value) -> list[Value]:
            count = self.kernel_w if self.combine == "weigh" else 0
            return [(first + channels * (4 * n)).load(sum_kind, self.width) for n in range(count)]

        def add_stack(sums: list[Variable], address: Value, taps: list[Value]) -> Iterator[int]:
            """It gives each pixel as soon as that has all of this stack."""
            previous = 0
            for column in sorted(readers):
                address, previous = address + pixel_stride * (column - previous), column
                rows = [(address + offset).load(kind, self.width) for offset in below]
                value = _cells(rows) if self.stacked else rows[0].to(sum_kind)
                for pixel, tap in readers[column]:
                    weight = taps[tap] if taps else None
                    sums[pixel].set(self._add(target, sums[pixel].get(), value, weight))
                    if tap == self.kernel_w - 1:
                        yield pixel

        def windows(top: Value, first_tap: Value, held: list[list[Value]]) -> Iterator[Value]:
            """Each pixel's result. Taken as they come, they give up their registers early."""
            start = code.constant(self._identity(), sum_kind, self.width)
            sums = [Variable(start) for _ in range(self.pixels)]
            done: Iterable[int] = range(self.pixels)
            for row, taps in enumerate(held):
                list(done)
                done = add_stack(sums, top + tap_row_stride * row, taps)
            if not held:
                cursor = Variable(first_tap)
                with code.loop(0, kernel_h, stack_height) as row_index:
                    first = row_index.min(kernel_h - stack_height) if self.stacked else row_index
                    list(add_stack(sums, top + first * tap_row_stride, load_taps(cursor.get())))
                    cursor.set(cursor.get() + tap_row_bytes)
            return (sums[pixel].get() for pixel in done)

        with code.loop(code.begin, code.end) as unit:
            band_index, tile_index = divmod(unit, tiles_per_row)
            x = (tile_index * self.pixels).min(out_width - self.pixels)
            left, first_y = source + x * self.stride_w * pixel_stride, band_index * band
            with code.vectors(0, channels, channels, self.width) as channel:
                steady, first_tap = epilogue.per_channel(channel), weights + channel * 4
                held = [load_taps(first_tap + tap_row_bytes * n) for n in range(self.unrolled)]
                with code.loop(first_y, (first_y + band).min(out_height), as_written=True) as y:
                    top = left + (y * row_stride + channel * BYTES[kind])
                    epilogue.run_along(windows(top, first_tap, held), [y, x], steady)

    def _identity(self) -> float:
        if self.combine != "max" or self.encoding == "u8":
            return 0
        return -float("inf") if self.encoding == "f32" else -128

    def _add(self, target: Target, total: Value, value: Value, weights: Value | None) -> Value:
        if weights and self.stacked:
            registers = (split(vector, target.lanes) for vector in (total, value, weights))
            return join([accumulate("bytes", target, *x) for x in zip(*registers, strict=True)])
        if weights:
            return accumulate_singly(target, total, value, weights)
        if self.combine == "sum":
            return total + value
        return total.intrinsic("umax", value) if self.encoding == "u8" else value.max(total)


def _cells(rows: Sequence[Value]) -> Value:
    """Lanes that have a byte of each row. Where there are under four, some come twice."""
    upper, lower = (
        zipped(pair[0], pair[-1]).view(I16) for pair in (rows[:2], rows[2:] or rows[:2])
    )
    return zipped(upper, lower).view(I32)
