"""Sliding windows that keep channels apart: depthwise convolution and pooling."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from .dots import accumulate, accumulate_singly
from .ir import BYTES, FLOAT, I8, I16, I32, Code, Value, Variable, split
from .program import KIND, Encoding, Epilogue, Program, Tile
from .target import Target


class Window(NamedTuple):
    """One unit of work is `pixels` neighbours of one output row, for all channels.

    Each input vector is loaded once and serves every one of those windows that it lies in.
    Weights are (kernel_h, kernel_w, channels), 32 bits each.
    """

    combine: Literal["weigh", "max", "sum"]
    encoding: Encoding
    kernel_w: int
    stride_w: int
    dilation_w: int
    pixels: int
    width: int
    program: Program

    def emit(self, code: Code, target: Target) -> None:
        source, weights = code.address(), code.address()
        row_stride, tap_row_stride, pixel_stride, kernel_h = code.integers(4)
        out_width, tiles_per_row, channels = code.integers(3)
        epilogue = Epilogue(code, self.program, self.width)
        kind = KIND[self.encoding]
        sum_kind = kind if self.combine != "weigh" or kind == FLOAT else I32

        readers = _readers(self.pixels, self.kernel_w, self.stride_w, self.dilation_w)

        with code.loop(code.begin, code.end) as unit:
            y, tile_index = divmod(unit, tiles_per_row)
            x = (tile_index * self.pixels).min(out_width - self.pixels)
            corner = source + (y * row_stride + x * self.stride_w * pixel_stride)
            with code.vectors(0, channels, channels, self.width) as channel:
                start = code.constant(self._identity(), sum_kind, self.width)
                sums = [Variable(start) for _ in range(self.pixels)]
                row = Variable(corner + channel * BYTES[kind])
                cursor = Variable(weights + channel * 4)
                with code.loop(0, kernel_h):
                    taps = []
                    for _ in range(self.kernel_w if self.combine == "weigh" else 0):
                        taps.append(cursor.get().load(sum_kind, self.width))
                        cursor.set(cursor.get() + channels * 4)
                    address, previous = row.get(), 0
                    for column in sorted(readers):
                        address, previous = address + pixel_stride * (column - previous), column
                        value = address.load(kind, self.width).to(sum_kind)
                        for pixel, tap in readers[column]:
                            total = sums[pixel].get()
                            if taps:
                                sums[pixel].set(accumulate_singly(target, total, value, taps[tap]))
                            else:
                                sums[pixel].set(self._pool(total, value))
                    row.set(row.get() + tap_row_stride)

                tile = Tile.holding([total.get() for total in sums])
                epilogue.drain(tile, (0, self.pixels), [y, x], [epilogue.per_channel(channel)])

    def _identity(self) -> float:
        if self.combine != "max" or self.encoding == "u8":
            return 0
        return -float("inf") if self.encoding == "f32" else -128

    def _pool(self, total: Value, value: Value) -> Value:
        if self.combine == "sum":
            return total + value
        return total.intrinsic("umax", value) if self.encoding == "u8" else value.max(total)


class DotWindow(NamedTuple):
    """An int8 depthwise convolution by `sdot`, with `Window`'s arguments and units of work.

    Four rows of the input are interleaved, so that a lane has a column of one channel's window.
    That costs more than the products, but serves every window that the column lies in.
    Weights are (groups of four rows, kernel_w, channels, 4), with zeros for rows past the last.
    """

    kernel_h: int
    kernel_w: int
    stride_w: int
    dilation_w: int
    pixels: int
    width: int
    program: Program

    def emit(self, code: Code, target: Target) -> None:
        source, weights = code.address(), code.address()
        row_stride, tap_row_stride, pixel_stride, _ = code.integers(4)
        out_width, tiles_per_row, channels = code.integers(3)
        epilogue = Epilogue(code, self.program, self.width)
        readers = _readers(self.pixels, self.kernel_w, self.stride_w, self.dilation_w)
        registers = self.width // target.lanes
        tile = Tile(code, I32, self.pixels, registers, target.lanes)

        with code.loop(code.begin, code.end) as unit:
            y, tile_index = divmod(unit, tiles_per_row)
            x = (tile_index * self.pixels).min(out_width - self.pixels)
            corner = source + (y * row_stride + x * self.stride_w * pixel_stride)
            with code.vectors(0, channels, channels, self.width) as channel:
                zero = code.constant(0, I32, target.lanes)
                sums = [[zero] * registers for _ in range(self.pixels)]
                cursor = weights + channel * 4
                for top in range(0, self.kernel_h, 4):
                    taps = []
                    for _ in range(self.kernel_w):
                        taps.append(split(cursor.load(I32, self.width), target.lanes))
                        cursor += channels * 4
                    rows = [tap_row_stride * n for n in range(top, min(top + 4, self.kernel_h))]
                    address, previous = corner + channel, 0
                    for column in sorted(readers):
                        address, previous = address + pixel_stride * (column - previous), column
                        cells = _cells([(address + row).load(I8, self.width) for row in rows])
                        for pixel, tap in readers[column]:
                            sums[pixel] = [
                                accumulate("bytes", target, *operands)
                                for operands in zip(sums[pixel], cells, taps[tap], strict=True)
                            ]
                            if top + 4 >= self.kernel_h and tap == self.kernel_w - 1:
                                tile.put(pixel, [sums[pixel]])
                epilogue.drain(tile, (0, self.pixels), [y, x], [epilogue.per_channel(channel)])


def _readers(
    pixels: int, taps: int, stride: int, dilation: int
) -> dict[int, list[tuple[int, int]]]:
    """For each column of the input, the pixels that read it, each with its tap."""
    readers: dict[int, list[tuple[int, int]]] = {}
    for pixel in range(pixels):
        for tap in range(taps):
            readers.setdefault(pixel * stride + tap * dilation, []).append((pixel, tap))
    return readers


def _cells(rows: Sequence[Value]) -> list[Value]:
    """Registers whose lanes have a byte of each row. A missing row is filled with anything."""
    pairs = [_zipped(pair[0], pair[-1]).view(I16) for pair in (rows[:2], rows[2:] or rows[:2])]
    return split(_zipped(*pairs).view(I32), 4)


def _zipped(first: Value, second: Value) -> Value:
    return first.shuffle((n // 2 + n % 2 * first.width for n in range(2 * first.width)), second)
