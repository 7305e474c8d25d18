"""Rows of a table, picked by numbers that are known only at run time."""

from typing import NamedTuple

from .ir import FLOAT, I64, Code
from .pack import ITEM_BYTES, NumberType, load_float
from .target import Target


class Lookup(NamedTuple):
    """One unit of work is a row. An index out of range is clamped, and a NaN counts as 0."""

    stored: NumberType
    width: int

    def emit(self, code: Code, target: Target) -> None:
        indices, table, result = (code.address() for _ in range(3))
        rows, size = code.integers(2)
        with code.loop(code.begin, code.end) as unit:
            number = (indices + unit * 4).load(FLOAT)
            index = (number > 0.0).select(number, 0.0).min(2.0**31).to(I64).min(rows - 1)
            with code.vectors(0, size, size, self.width) as column:
                source = table + (index * size + column) * ITEM_BYTES[self.stored]
                values = load_float(source, self.stored, self.width)
                (result + (unit * size + column) * 4).store(values)
