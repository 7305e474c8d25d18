"""A tile of a matrix product in registers, and the loops that add to it."""

from collections.abc import Sequence
from typing import NamedTuple

from .dots import CELL_BYTES, DEPTH, Dot, accumulate, accumulate_twice, steps_per_load, sum_kind
from .ir import FLOAT, I8, I16, I32, I64, Value, Variable, zipped
from .target import Target

STEP_BYTES = 4


class Unrolling(NamedTuple):
    """How a run divides into loads of the input that serve `steps_per_load` steps each."""

    has_whole_loads: bool = True
    # None if it is known only at run time.
    steps_left: int | None = 0


class Sums:
    """A tile of running sums, held in registers, and its place in the weights.

    With "octets" a register has two channels of two rows, where otherwise it is part of one row.
    """

    def __init__(
        self,
        dot: Dot,
        target: Target,
        rows: int,
        initial: Sequence[Value],
        weights: Value,
        columns: Sequence[Value | int] = (),
        weight_row: Value | None = None,
    ) -> None:
        """Weights are packed, unless `columns` and `weight_row` say where their vectors are."""
        self.dot, self.target, self.weights = dot, target, Variable(weights)
        if dot == "octets":
            rows, initial = rows // 2, [x.shuffle([n, n + 1] * 2) for x in initial for n in (0, 2)]
        self.cells = [[Variable(vector) for vector in initial] for _ in range(rows)]
        vector_bytes = target.lanes * (DEPTH[dot] if dot in ("levels", "narrow") else STEP_BYTES)
        self.columns = columns or [n * vector_bytes for n in range(len(initial))]
        self.weight_row = weight_row or len(initial) * vector_bytes
        self.rows_per_step = 2 if columns and dot == "bytes" else 1

    def add_run(
        self,
        inputs: Sequence[Value],
        start: Value,
        run: Value,
        unrolling: Unrolling,
        ahead: "Lookahead",
    ) -> None:
        """Add the products of the `run` bytes that lie `start` past each row's address."""
        steps, cell = steps_per_load(self.dot, self.target), CELL_BYTES[self.dot]
        length = run & -(steps * cell) if steps > 1 else run
        stop = start + length
        if steps == 1:
            # Counting up to zero saves the comparison, in a loop that is short.
            inputs, start, stop = [x + stop for x in inputs], length * -1, stop.like(0)
        if unrolling.has_whole_loads:
            # One index for all rows is cheaper than the pointer for each that LLVM prefers.
            with run.code.loop(start, stop, steps * cell, as_written=True) as offset:
                self.add_steps([address + offset for address in inputs], steps)
                if steps == 1:
                    ahead.advance()
        if unrolling.steps_left is None:
            with run.code.when(length < run), run.code.loop(stop, start + run, cell) as offset:
                self.add_steps([address + offset for address in inputs], 1)
        elif unrolling.steps_left:
            self.add_steps([address + stop for address in inputs], unrolling.steps_left)

    def add_paired_run(
        self, inputs: Sequence[Value], start: Value, run: Value, marks: Variable, ahead: "Lookahead"
    ) -> None:
        """As `add_run`, two steps at a time but for those that `Pack` has marked."""
        code, lanes = run.code, self.target.lanes
        inputs, offset = [x + (start + run) for x in inputs], Variable(run * -1)

        def advance(steps: int) -> None:
            offset.set((offset.get() + steps * STEP_BYTES).opaque())
            marks.set(marks.get() + steps)
            code.leave_if(offset.get() >= 0, finished)

        with code.forever() as finished:
            with code.forever() as marked:
                code.leave_if(marks.get().load(I8).differs(0), marked)
                rows = self.weights.get(), self.weights.get() + self.weight_row
                vectors = [[(row + at).load(I32, lanes) for row in rows] for at in self.columns]
                for address, cells in zip(inputs, self.cells, strict=True):
                    first = address + offset.get()
                    xs = [at.load(I32).splat(lanes) for at in (first, first + STEP_BYTES)]
                    for cell, weights in zip(cells, vectors, strict=True):
                        cell.set(accumulate_twice(cell.get(), xs, weights))
                self.weights.set(rows[1] + self.weight_row)
                ahead.advance()
                advance(2)
            self.add_steps([address + offset.get() for address in inputs], 1)
            advance(1)

    def add_steps(self, inputs: Sequence[Value], count: int) -> None:
        kind, lanes = sum_kind(self.dot), self.target.lanes
        # Integers lie in the arena, which has room for a load that goes past them.
        width = count if kind == FLOAT else lanes
        by_lane = steps_per_load(self.dot, self.target) > 1
        loaded = [x.load(kind, width).opaque() for x in inputs] if by_lane else []

        def operand(row: int, step: int) -> Value:
            if self.dot == "octets":
                return _halves(loaded[2 * row], loaded[2 * row + 1], step)
            if loaded:
                return loaded[row].shuffle([step] * lanes)
            return inputs[row].load(kind).splat(lanes)

        for step in range(count):
            vectors = (self._load_weights(column) for column in self.columns)
            xs = (operand(row, step) for row in range(len(self.cells)))
            # One side waits in registers, while the other is loaded as it is needed.
            if loaded:
                held = list(enumerate(xs))
                pairs = ((row, vector) for vector in enumerate(vectors) for row in held)
            else:
                held = list(enumerate(vectors))
                pairs = ((row, vector) for row in enumerate(xs) for vector in held)
            for (row, x), (column, vector) in pairs:
                cell = self.cells[row][column]
                cell.set(accumulate(self.dot, self.target, cell.get(), x, vector))
            self.weights.set(self.weights.get() + self.weight_row * self.rows_per_step)

    def _load_weights(self, column: Value | int) -> Value:
        address, lanes = self.weights.get() + column, self.target.lanes
        if self.dot == "levels":
            return address.load(I8, lanes).to(FLOAT)
        if self.dot == "narrow":
            return address.load(I8, 2 * lanes).to(I16).view(I32)
        if self.rows_per_step == 1:
            return address.load(sum_kind(self.dot), lanes)
        pairs = [row.load(I16, lanes) for row in (address, address + self.weight_row)]
        return zipped(*pairs).view(I32)

    def values(self) -> list[list[Value]]:
        rows = [[cell.get() for cell in row] for row in self.cells]
        if self.dot != "octets":
            return rows
        return [
            [_halves(a, b, half) for a, b in zip(row[::2], row[1::2], strict=True)]
            for row in rows
            for half in (0, 1)
        ]


def _halves(first: Value, second: Value, half: int) -> Value:
    """The same half of both vectors, side by side."""
    a, b = (vector.view(I64).opaque() for vector in (first, second))
    return a.shuffle([half, 2 + half], b).opaque().view(I32)


class Lookahead:
    """Fetches the next panel of weights, a little at each step, while this one is used again.

    Otherwise the first tile of each panel would wait for memory, and the others leave it idle.
    ARM's tiles are tall and read the weights slowly, so its own prefetcher keeps up.
    """

    def __init__(self, start: Value, pace: Value) -> None:
        self.cursor, self.pace = Variable(start), pace

    def advance(self) -> None:
        self.cursor.get().prefetch()
        self.cursor.set(self.cursor.get() + self.pace)
