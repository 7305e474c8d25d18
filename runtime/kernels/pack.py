"""The kernel that puts weights in the order that the other kernels read them."""

from typing import Literal, NamedTuple

from .dots import pair_sums
from .ir import FLOAT, I8, I16, I32, Code, Value, Variable
from .target import Target

NumberType = Literal["int8", "int16", "float16", "float32"]
# A float16 travels as its bits, since not every CPU converts one.
_KIND: dict[NumberType, str] = {"int8": I8, "int16": I16, "float16": I16, "float32": FLOAT}
ITEM_BYTES: dict[NumberType, int] = {"int8": 1, "int16": 2, "float16": 2, "float32": 4}


def load_float(address: Value, stored: NumberType, width: int) -> Value:
    """A vector of any of the types, as the equal float32."""
    value = address.load(_KIND[stored], width)
    if stored == "float16":
        bits = value.to(I32)
        size = bits & 0x7FFF
        normal = (size << 13) + (size < 0x7C00).select(bits.like(112 << 23), 224 << 23)
        small = (size.to(FLOAT) * 2.0**-24).view(I32)
        value = ((size < 0x400).select(small, normal) | bits & -(2**31)).view(FLOAT)
    return value.to(FLOAT)


def _sum_of_bytes(start: Value, count: Value, width: int) -> Value:
    code, whole = start.code, count & -width
    sums = Variable(code.constant(0, I32, width))
    with code.when(whole > 0), code.loop(0, whole, width) as at:
        sums.set(sums.get() + (start + at).load(I8, width).to(I32))
    total = Variable(code.call(f"llvm.vector.reduce.add.v{width}i32", [sums.get()], I32, 0))
    with code.when(whole < count), code.loop(whole, count) as at:
        total.set(total.get() + (start + at).load(I8).to(I32))
    return total.get()


def _exceed(rows: list[Value], size: Value, limit: Value, target: Target) -> Value:
    """Whether the weights of one sign that meet in an int16 add up to more than `limit`."""
    code, width = size.code, 4 * target.lanes
    ones, largest = code.constant(1, I8, width), Variable(code.constant(0, I16, width // 2))
    with code.loop(0, size, width) as at:
        first, second = ((row + at).load(I8, width) for row in rows)
        above = pair_sums(ones, first.max(0)) + pair_sums(ones, second.max(0))
        below = pair_sums(ones, first.min(0)) + pair_sums(ones, second.min(0))
        largest.set(largest.get().max(above).max(below * -1))
    name = f"llvm.vector.reduce.smax.v{width // 2}i16"
    return code.call(name, [largest.get()], I16, 0).to(limit.kind) > limit


class Pack(NamedTuple):
    """One unit of work is a block of a `Packing`, which says what goes where.

    With `taps`, each weight is that many adjacent numbers, and a matrix turns them into points.

    If it `marks`, a byte for each step follows the steps. It is 0 where the step and the next, in
    the same run, may be added up in int16: where their weights of one sign stay within a limit.
    """

    stored: NumberType
    packed: NumberType
    cell: int
    has_sums: bool
    taps: int
    marks: bool = False

    def emit(self, code: Code, target: Target) -> None:
        source, result, channels, depth, matrix = (code.address() for _ in range(5))
        filter_bytes, lanes, steps, points, point_bytes, sum_factor = code.integers(6)
        limit, run_steps = code.integers(2)
        item_bytes, cell_bytes = ITEM_BYTES[self.stored], self.cell * ITEM_BYTES[self.packed]
        is_integer = self.stored == "int8" and self.packed in ("int8", "int16")

        def load(address: Value, width: int) -> Value:
            if is_integer and not self.taps:
                return address.load(I8, width)
            return load_float(address, self.stored, width)

        def load_or_zero(address: Value, is_there: Value) -> Value:
            return is_there.select(load(address, 1), 0)

        def store(address: Value, values: Value) -> None:
            if self.packed == "float16":
                text = f"fptrunc {values} to <{values.width} x half>"
                address.store(code.value(text, "half", values.width))
            else:
                whole = values if self.packed == "float32" else values.to(I32)
                address.store(whole.to(_KIND[self.packed]))

        def copy(row: Value, places: list[tuple[Value, Value]]) -> None:
            first, is_run = places[0]
            for n, (at, _) in enumerate(places[1:], 1):
                is_run &= at.equals(first + n * item_bytes)
            with code.when(is_run), code.loop(0, lanes) as lane:
                store(row + lane * cell_bytes, load(filter_of(lane) + first, self.cell))
            with code.when(is_run.equals(0)), code.loop(0, lanes) as lane:
                start, cell = filter_of(lane), row + lane * cell_bytes
                for n, (at, there) in enumerate(places):
                    store(cell + n * ITEM_BYTES[self.packed], load_or_zero(start + at, there))

        def transform(row: Value, places: list[tuple[Value, Value]]) -> None:
            """A vector at a time. float32 holds the integer form exactly."""
            width = target.lanes * self.cell
            gathered = code.stack_bytes(4 * width * self.taps)
            with code.vectors(0, lanes, lanes, target.lanes) as first:
                with code.loop(0, target.lanes) as lane:
                    start = filter_of(first + lane)
                    for n, (at, there) in enumerate(places):
                        for tap in range(self.taps):
                            value = load_or_zero(start + at + tap * item_bytes, there)
                            (gathered + lane * (4 * self.cell) + 4 * (tap * width + n)).store(value)
                taps = [(gathered + 4 * n * width).load(FLOAT, width) for n in range(self.taps)]
                with code.loop(0, points) as point:
                    total = code.constant(0, FLOAT, width)
                    for n, values in enumerate(taps):
                        factor = (matrix + (point * self.taps + n) * 4).load(FLOAT)
                        total = values.multiply_add(factor.splat(width), total)
                    store(row + (point * point_bytes + first * cell_bytes), total)

        def mark(marks: Value) -> None:
            row_bytes = lanes * cell_bytes
            with code.loop(0, steps) as step:
                row = marks + (step - steps) * row_bytes
                is_last = divmod(step + 1, run_steps)[1].equals(0) | (step + 1).equals(steps)
                (marks + step).store(is_last.to(I8))
                with code.when(is_last.equals(0)):
                    rows = [row, row + row_bytes]
                    (marks + step).store(_exceed(rows, row_bytes, limit, target).to(I8))

        def filter_of(lane: Value) -> Value:
            channel = (channels + (block * lanes + lane) * 4).load(I32)
            return source + channel.to(lane.kind) * filter_bytes

        with code.loop(code.begin, code.end) as block:
            panel = result + block * points * point_bytes
            if self.has_sums:
                with code.loop(0, points) as point, code.loop(0, lanes) as lane:
                    (panel + (point * point_bytes + lane * 4)).store(code.constant(0, I32))
                if is_integer:
                    with code.when(sum_factor.differs(0)), code.loop(0, lanes) as lane:
                        total = _sum_of_bytes(filter_of(lane), filter_bytes, 2 * target.lanes)
                        (panel + lane * 4).store(total * sum_factor.to(I32))
            row = Variable(panel + lanes * 4 if self.has_sums else panel)
            with code.loop(0, steps) as step:
                entry = depth + step * (4 * self.cell)
                indices = [(entry + 4 * n).load(I32).to(step.kind) for n in range(self.cell)]
                places = [(index.max(0) * item_bytes, index >= 0) for index in indices]
                (transform if self.taps else copy)(row.get(), places)
                row.set(row.get() + lanes * cell_bytes)
            if self.marks:
                mark(row.get())
