"""Kernels that only run a program over a domain, and perhaps reduce its last value."""

import contextlib
import math
from collections.abc import Callable
from typing import Literal, NamedTuple

from .ir import FLOAT, Code, Value, Variable, unravel
from .program import Epilogue, Program
from .target import Target

Combine = Literal["sum", "max", "min"]

_COMBINE: dict[Combine, tuple[Callable[[Value, Value], Value], float]] = {
    "sum": (Value.__add__, 0.0),
    "max": (Value.max, -math.inf),
    "min": (Value.min, math.inf),
}


class Elementwise(NamedTuple):
    """One unit of work is a span of the last outer axis, and a span of the inner one."""

    outer_rank: int
    width: int
    program: Program

    def emit(self, code: Code, target: Target) -> None:
        *unit_counts, row_count, row_span, size, span = code.integers(self.outer_rank + 5)
        epilogue = Epilogue(code, self.program, self.width)
        with code.loop(code.begin, code.end) as unit:
            *outer, row_part, part = unravel(unit, unit_counts)
            first_row, first = row_part * row_span, part * span
            last = (first + span).min(size)
            with code.loop(first_row, (first_row + row_span).min(row_count)) as row:
                run = epilogue.at([*outer, row])
                with code.vectors(first, last, size, self.width) as index:
                    run(index)


class Reduce(NamedTuple):
    """The outer axes are `kept_rank` kept ones, then `reduced_rank` reduced ones.

    One unit of work is one result: a vector or, if the inner axis is reduced too, one number.
    `program` makes the values to reduce, and `result_program` takes each result as its root.
    """

    combine: Combine
    kept_rank: int
    reduced_rank: int
    reduces_inner: bool
    width: int
    program: Program
    result_program: Program

    def emit(self, code: Code, target: Target) -> None:
        unit_counts = code.integers(self.kept_rank + 1)
        *reduced_sizes, size = code.integers(self.reduced_rank + 1)
        values = Epilogue(code, self.program, self.width)
        results = Epilogue(code, self.result_program, 1 if self.reduces_inner else self.width)
        combine, identity = _COMBINE[self.combine]

        def along_inner(run: Callable[..., Value], total: Variable) -> None:
            rest = size & (self.width - 1)
            with code.loop(0, size - rest, self.width) as start:
                total.set(combine(total.get(), run(start)))
            with code.when(rest > 0):
                # The last vector overlaps the one before, and nothing may count twice.
                lanes = code.vector(
                    [code.constant(self.width - n, FLOAT) for n in range(self.width)]
                )
                is_new = lanes <= rest.to(FLOAT).splat(self.width)
                total.set(combine(total.get(), is_new.select(run(size - self.width), identity)))

        with code.loop(code.begin, code.end) as unit:
            *kept, part = unravel(unit, unit_counts)
            index = (part * self.width).min(size - self.width)
            total = Variable(code.constant(identity, FLOAT, self.width))
            with contextlib.ExitStack() as loops:
                reduced = [loops.enter_context(code.loop(0, count)) for count in reduced_sizes]
                run = values.at([*kept, *reduced])
                if self.reduces_inner:
                    along_inner(run, total)
                else:
                    total.set(combine(total.get(), run(index)))
            result = total.get()
            while self.reduces_inner and result.width > 1:
                half = result.width // 2
                result = combine(result.shuffle(range(half)), result.shuffle(range(half, 2 * half)))
            results.at(kept)(index, result)
