"""Sliding windows that keep channels apart: depthwise convolution and pooling."""

from typing import Literal, NamedTuple

from .dots import accumulate_singly
from .ir import BYTES, FLOAT, I32, Code, Value, Variable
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

        readers: dict[int, list[tuple[int, int]]] = {}
        for pixel in range(self.pixels):
            for tap in range(self.kernel_w):
                column = pixel * self.stride_w + tap * self.dilation_w
                readers.setdefault(column, []).append((pixel, tap))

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

                tile = Tile([[total.get()] for total in sums])
                loaded = epilogue.per_channel(channel)
                with code.loop(0, self.pixels) as index:
                    epilogue.at([y, x + index])(channel, tile.get(index, 0, self.width), loaded)

    def _identity(self) -> float:
        if self.combine != "max" or self.encoding == "u8":
            return 0
        return -float("inf") if self.encoding == "f32" else -128

    def _pool(self, total: Value, value: Value) -> Value:
        if self.combine == "sum":
            return total + value
        return total.intrinsic("umax", value) if self.encoding == "u8" else value.max(total)
