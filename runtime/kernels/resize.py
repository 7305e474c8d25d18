"""ncnn's fixed-point bilinear resize of 8-bit pixels."""

from typing import NamedTuple

from .ir import I8, I32, Code, Value
from .target import Target


class Resize(NamedTuple):
    """Each axis has a table of four words per position: two byte offsets and their weights."""

    channels: int

    def emit(self, code: Code, target: Target) -> None:
        source, result, rows, columns = (code.address() for _ in range(4))
        height, width = code.integers(2)

        def taps(table: Value, index: Value) -> list[tuple[Value, Value]]:
            entry = table + index * 32
            weights = [(entry + 8 * n).load(I32).splat(self.channels) for n in (2, 3)]
            return [(entry.word(n), weight) for n, weight in enumerate(weights)]

        with code.loop(0, height) as y:
            row_taps = taps(rows, y)
            with code.loop(0, width) as x:
                column_taps = taps(columns, x)
                total = code.constant(2, I32, self.channels)
                for row, row_weight in row_taps:
                    left, right = (
                        ((source + row + column).load(I8, self.channels).to(I32) & 0xFF) * weight
                        for column, weight in column_taps
                    )
                    # The shifts drop bits exactly where ncnn does, which keeps its sums in 16 bits.
                    total += ((left + right) >> 4) * row_weight >> 16
                (result + (y * width + x) * self.channels).store((total >> 2).to(I8))
