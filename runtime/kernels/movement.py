"""Kernels that move or fill memory without arithmetic."""

from typing import NamedTuple

from .ir import BYTES, I64, Code, Value, interleave, unravel
from .target import Target


def _moved(address: Value, coordinates: list[Value], strides: list[Value]) -> Value:
    for coordinate, stride in zip(coordinates, strides, strict=True):
        address += coordinate * stride
    return address


class Transpose(NamedTuple):
    """Copy matrices whose columns are adjacent in the source, and whose rows are in the result.

    One unit of work is a strip along the shorter side of one matrix.
    """

    kind: str
    outer_rank: int
    block: int

    def emit(self, code: Code, target: Target) -> None:
        source, result = code.address(), code.address()
        unit_counts = code.integers(self.outer_rank + 1)
        source_strides, result_strides = (code.integers(self.outer_rank + 1) for _ in range(2))
        across, along, strips_are_rows = code.integers(3)
        size = BYTES[self.kind]

        with code.loop(code.begin, code.end) as unit:
            *outer, strip = unravel(unit, unit_counts)
            fixed = (strip * self.block).min(across - self.block)
            with code.vectors(0, along, along, self.block) as moving:
                row = strips_are_rows.differs(0).select(fixed, moving)
                column = fixed + moving - row
                read = _moved(source, [*outer, row], source_strides) + column * size
                write = _moved(result, [*outer, column], result_strides) + row * size
                rows = [read + source_strides[-1] * n for n in range(self.block)]
                columns = interleave([address.load(self.kind, self.block) for address in rows])
                for n, vector in enumerate(columns):
                    (write + result_strides[-1] * n).store(vector)


class Border(NamedTuple):
    """Fill an array around a box. One unit of work is one row of the inner axis."""

    kind: str
    outer_rank: int

    def emit(self, code: Code, target: Target) -> None:
        result = code.address()
        sizes, strides, lows, highs = (code.integers(self.outer_rank + 1) for _ in range(4))
        value = code.integer().to(self.kind)
        width = target.lanes * 4 // BYTES[self.kind]

        def fill(row: Value, start: Value, stop: Value) -> None:
            count, first = stop - start, row + start * strides[-1]
            dense = strides[-1].equals(BYTES[self.kind])
            for step, fits in (
                (width, dense & (count >= width)),
                (4, dense & (count >= 4) & (count < width)),
                (1, (count > 0) & ((count < 4) | (dense ^ 1))),
            ):
                with code.when(fits), code.vectors(0, count, count, step) as index:
                    (first + index * strides[-1]).store(value.splat(step))

        with code.loop(code.begin, code.end) as unit:
            outer = unravel(unit, sizes[:-1])
            inside = unit >= 0
            for index, low, high in zip(outer, lows, highs, strict=False):
                inside &= (index >= low) & (index < high)
            row = _moved(result, outer, strides[:-1])
            fill(row, code.constant(0, I64), inside.select(lows[-1], sizes[-1]))
            fill(row, inside.select(highs[-1], sizes[-1]), sizes[-1])
