"""The loop of GPTQ that cannot be a matrix product: each column waits for those before it."""

from typing import NamedTuple

from .functions import rint
from .ir import FLOAT, Code, Value, Variable
from .target import Target


class RoundPanel(NamedTuple):
    """One unit of work is a group. It rounds the columns from `end - 1` down to `start`.

    Weights, steps and errors are (groups, columns, filters), and feedback (groups, columns,
    columns). `targets` has only the panel's columns, with the errors of later ones added.
    """

    width: int

    def emit(self, code: Code, target: Target) -> None:
        weights, steps, errors, targets, feedback = (code.address() for _ in range(5))
        columns, filters, start, end = code.integers(4)
        lowest, highest = (code.real().splat(self.width) for _ in range(2))

        def load(array: Value, row: Value) -> Value:
            return (array + (row * filters + first) * 4).load(FLOAT, self.width)

        with (
            code.loop(code.begin, code.end) as group,
            code.loop(0, end - start) as done,
            code.vectors(0, filters, filters, self.width) as first,
        ):
            top, column = group * columns, end - done - 1
            wanted = Variable(load(targets, group * (end - start) + column - start))
            with code.when(done > 0), code.loop(column + 1, end) as later:
                share = (feedback + ((top + column) * columns + later) * 4).load(FLOAT)
                error = load(errors, top + later)
                wanted.set(error.multiply_add(share.splat(self.width), wanted.get()))
            step = load(steps, top + column)
            level = rint(wanted.get() / step).max(lowest).min(highest)
            place = errors + ((top + column) * filters + first) * 4
            place.store(load(weights, top + column) - level * step)
