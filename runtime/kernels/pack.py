"""The kernel that puts weights in the order that the other kernels read them."""

from typing import Literal, NamedTuple

from .ir import FLOAT, I8, I16, I32, Code, Value, Variable
from .target import Target

NumberType = Literal["int8", "int16", "float16", "float32"]
# A float16 travels as its bits, since not every CPU converts one.
_KIND: dict[NumberType, str] = {"int8": I8, "int16": I16, "float16": I16, "float32": FLOAT}
ITEM_BYTES: dict[NumberType, int] = {"int8": 1, "int16": 2, "float16": 2, "float32": 4}


def load_float(address: Value, stored: NumberType, width: int = 0) -> Value:
    """Numbers of any of the types, as the equal float32."""
    value = address.load(_KIND[stored], width or 1)
    if stored == "float16":
        bits = value.to(I32)
        size = bits & 0x7FFF
        normal = (size << 13) + (size < 0x7C00).select(bits.like(112 << 23), 224 << 23)
        small = (size.to(FLOAT) * 2.0**-24).view(I32)
        value = ((size < 0x400).select(small, normal) | bits & -(2**31)).view(FLOAT)
    return value.to(FLOAT) if width else value.lane(0).to(FLOAT)


class Pack(NamedTuple):
    """One unit of work is a block of a `Packing`, which says what goes where.

    With `taps`, each weight is that many adjacent numbers, and a matrix turns them into points.
    """

    stored: NumberType
    packed: NumberType
    cell: int
    has_sums: bool
    taps: int

    def emit(self, code: Code, target: Target) -> None:
        source, result, channels, depth, matrix = (code.address() for _ in range(5))
        filter_bytes, lanes, steps, points, point_bytes, sum_factor = code.integers(6)
        item_bytes, cell_bytes = ITEM_BYTES[self.stored], self.cell * ITEM_BYTES[self.packed]
        is_integer = self.stored == "int8" and self.packed in ("int8", "int16")

        def weight(address: Value, is_there: Value, as_float: bool) -> Value:
            value = load_float(address, self.stored) if as_float else address.load(I8).to(I32)
            return is_there.select(value, 0)

        def store(address: Value, values: Value) -> None:
            if self.packed == "float16":
                text = f"fptrunc {values} to <{values.width} x half>"
                address.store(code.value(text, "half", values.width))
            else:
                whole = values if self.packed == "float32" else values.to(I32)
                address.store(whole.to(_KIND[self.packed]))

        def copy(row: Value, places: list[tuple[Value, Value]]) -> None:
            with code.loop(0, lanes) as lane:
                start = filter_of(lane)
                cell = [weight(start + at, there, not is_integer) for at, there in places]
                for n, value in enumerate(cell):
                    store(row + (lane * cell_bytes + n * ITEM_BYTES[self.packed]), value.splat(1))
                if self.has_sums and is_integer:
                    total = panel + lane * 4
                    total.store(total.load(I32) + sum(cell[1:], cell[0]) * sum_factor.to(I32))

        def transform(row: Value, places: list[tuple[Value, Value]]) -> None:
            """A vector at a time. float32 holds the integer form exactly."""
            width = target.lanes * self.cell
            gathered = code.stack_bytes(4 * width * self.taps)
            with code.vectors(0, lanes, lanes, target.lanes) as first:
                with code.loop(0, target.lanes) as lane:
                    start = filter_of(first + lane)
                    for n, (at, there) in enumerate(places):
                        for tap in range(self.taps):
                            value = weight(start + at + tap * item_bytes, there, True)
                            (gathered + lane * (4 * self.cell) + 4 * (tap * width + n)).store(value)
                taps = [(gathered + 4 * n * width).load(FLOAT, width) for n in range(self.taps)]
                with code.loop(0, points) as point:
                    total = code.constant(0, FLOAT, width)
                    for n, values in enumerate(taps):
                        factor = (matrix + (point * self.taps + n) * 4).load(FLOAT)
                        total = values.multiply_add(factor.splat(width), total)
                    store(row + (point * point_bytes + first * cell_bytes), total)

        def filter_of(lane: Value) -> Value:
            channel = (channels + (block * lanes + lane) * 4).load(I32)
            return source + channel.to(lane.kind) * filter_bytes

        with code.loop(code.begin, code.end) as block:
            panel = result + block * points * point_bytes
            if self.has_sums:
                with code.loop(0, points) as point, code.loop(0, lanes) as lane:
                    (panel + (point * point_bytes + lane * 4)).store(code.constant(0, I32))
            row = Variable(panel + lanes * 4 if self.has_sums else panel)
            with code.loop(0, steps) as step:
                entry = depth + step * (4 * self.cell)
                indices = [(entry + 4 * n).load(I32).to(step.kind) for n in range(self.cell)]
                places = [(index.max(0) * item_bytes, index >= 0) for index in indices]
                (transform if self.taps else copy)(row.get(), places)
                row.set(row.get() + lanes * cell_bytes)
