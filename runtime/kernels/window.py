"""Sliding windows that keep channels apart: depthwise convolution and pooling."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from .dots import accumulate, accumulate_singly
from .ir import BYTES, FLOAT, I16, I32, Code, Value, Variable, join, split, zipped
from .program import KIND, Encoding, Epilogue, Program, Tile
from .target import Target


class Window(NamedTuple):
    """One unit of work is `pixels` neighbours of one output row, for all channels.

    Each input vector is loaded once and serves every one of those windows that it lies in.
    Weights are (kernel_h, kernel_w, channels), 32 bits each.

    With `stacked` rows, int8 is weighed by `sdot`: that many rows are interleaved, so that a lane
    has a column of one channel's window. `kernel_h` then counts in such stacks. The last moves
    back to end on the last row, and has zeros for the weights of rows that it meets again.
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
    has_one_stack: bool = False

    def emit(self, code: Code, target: Target) -> None:
        source, weights = code.address(), code.address()
        row_stride, tap_row_stride, pixel_stride, kernel_h = code.integers(4)
        out_width, tiles_per_row, channels = code.integers(3)
        epilogue = Epilogue(code, self.program, self.width)
        kind = KIND[self.encoding]
        sum_kind = kind if self.combine != "weigh" or kind == FLOAT else I32
        tile = Tile(code, sum_kind, self.pixels, 1, self.width)
        stack_height = self.stacked or 1
        below = [tap_row_stride * n for n in range(stack_height)]

        readers: dict[int, list[tuple[int, int]]] = {}
        for pixel in range(self.pixels):
            for tap in range(self.kernel_w):
                column = pixel * self.stride_w + tap * self.dilation_w
                readers.setdefault(column, []).append((pixel, tap))

        def add_stack(sums: list[Variable], address: Value, cursor: Variable) -> None:
            taps = []
            for _ in range(self.kernel_w if self.combine == "weigh" else 0):
                taps.append(cursor.get().load(sum_kind, self.width))
                cursor.set(cursor.get() + channels * 4)
            previous = 0
            for column in sorted(readers):
                address, previous = address + pixel_stride * (column - previous), column
                rows = [(address + offset).load(kind, self.width) for offset in below]
                value = _cells(rows) if self.stacked else rows[0].to(sum_kind)
                for pixel, tap in readers[column]:
                    weight = taps[tap] if taps else None
                    sums[pixel].set(self._add(target, sums[pixel].get(), value, weight))
                    if self.has_one_stack and tap == self.kernel_w - 1:
                        # It is complete, and gives up its registers.
                        tile.put(pixel, [[sums[pixel].get()]])

        with code.loop(code.begin, code.end) as unit:
            y, tile_index = divmod(unit, tiles_per_row)
            x = (tile_index * self.pixels).min(out_width - self.pixels)
            corner = source + (y * row_stride + x * self.stride_w * pixel_stride)
            with code.vectors(0, channels, channels, self.width) as channel:
                start = code.constant(self._identity(), sum_kind, self.width)
                sums = [Variable(start) for _ in range(self.pixels)]
                top, cursor = corner + channel * BYTES[kind], Variable(weights + channel * 4)
                if self.has_one_stack:
                    add_stack(sums, top, cursor)
                else:
                    with code.loop(0, kernel_h, stack_height) as row:
                        first = row.min(kernel_h - stack_height) if self.stacked else row
                        add_stack(sums, top + first * tap_row_stride, cursor)
                    tile.put(0, [[total.get()] for total in sums])
                epilogue.drain(tile, (0, self.pixels), [y, x], [epilogue.per_channel(channel)])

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
