"""Where the elements of an array lie, as index arithmetic alone."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from ..layer import Shape

# An axis moves by a stride, or by a table with an offset for each index.
Step = int | tuple[int, ...]


class Layout(NamedTuple):
    """Counted in elements. An axis of size 1 has the step 0, so that equal layouts are equal."""

    offset: int
    shape: Shape
    steps: tuple[Step, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def has_tables(self) -> bool:
        return tuple in map(type, self.steps)

    def strides(self, item_bytes: int) -> list[int]:
        """In bytes, of a layout that has no tables."""
        return [step * item_bytes for step in self.steps if isinstance(step, int)]

    def transpose(self, axes: Sequence[int]) -> "Layout":
        shape, steps = self.shape, self.steps
        return Layout(self.offset, tuple([shape[n] for n in axes]), tuple([steps[n] for n in axes]))

    def broadcast(self, shape: Shape) -> "Layout":
        return Layout(self.offset, shape, (0,) * (len(shape) - len(self.shape)) + self.steps)

    def take(self, axis: int, indices: Sequence[int]) -> "Layout":
        """Keep these indices of an axis. They are in range and not negative."""
        old = self.steps[axis]
        if isinstance(indices, range) and not isinstance(old, tuple):
            return self.narrow(axis, indices[0], len(indices), indices.step)
        offsets = [old[n] if isinstance(old, tuple) else old * n for n in indices]
        first, step = offsets[0], offsets[min(1, len(offsets) - 1)] - offsets[0]
        table = tuple([offset - first for offset in offsets])
        is_even = table == tuple([step * n for n in range(len(table))])
        return self._with_axis(axis, first, len(indices), step if is_even else table)

    def narrow(self, axis: int, first: int, count: int, gap: int = 1) -> "Layout":
        """Keep `count` evenly spaced indices of an axis."""
        step = self.steps[axis]
        if isinstance(step, tuple):
            return self.take(axis, range(first, first + count * gap, gap))
        return self._with_axis(axis, step * first, count, step * gap)

    def _with_axis(self, axis: int, offset: int, size: int, step: Step) -> "Layout":
        return Layout(
            self.offset + offset,
            (*self.shape[:axis], size, *self.shape[axis + 1 :]),
            (*self.steps[:axis], step if size > 1 else 0, *self.steps[axis + 1 :]),
        )

    def box(self, start: Shape, shape: Shape) -> "Layout":
        layout = self
        for axis, (first, size) in enumerate(zip(start, shape, strict=True)):
            if size != self.shape[axis]:
                layout = layout.narrow(axis, first, size)
        return layout

    def reshape(self, shape: Shape) -> "Layout | None":
        """The same elements in another shape, if that needs no copy."""
        if shape == self.shape:
            return self
        runs, steps = list(zip(*collapse([self])[0][1:], strict=True)), []
        left: int = 1
        step: Step = 0
        for size in reversed(shape):
            if size > 1 and left == 1:
                left, step = runs.pop()
            if left % size or (isinstance(step, tuple) and size not in (1, left)):
                return None
            steps.append(step if size > 1 else 0)
            left //= size
            if isinstance(step, int):
                step *= size
        return Layout(self.offset, shape, tuple(reversed(steps)))

    def with_last_axes_joined(self) -> "Layout":
        """As `reshape`, where no stride will do."""
        outer, inner = (
            step if isinstance(step, tuple) else [step * n for n in range(size)]
            for size, step in zip(self.shape[-2:], self.steps[-2:], strict=True)
        )
        table = tuple([a + b for a in outer for b in inner])
        return Layout(self.offset, (*self.shape[:-2], len(table)), (*self.steps[:-2], table))

    def order(self) -> list[int]:
        """The axes from the slowest in memory to the quickest. Those that stand still are first."""
        pace = [math.gcd(*s) if isinstance(s, tuple) else abs(s) for s in self.steps]
        return sorted(range(len(pace)), key=lambda axis: -(pace[axis] or math.inf))

    @property
    def inner_step(self) -> Step:
        """The step of the last axis that is longer than 1."""
        moving = [step for size, step in zip(self.shape, self.steps, strict=True) if size > 1]
        return moving[-1] if moving else 1


@functools.lru_cache(maxsize=4096)
def dense(shape: Shape) -> Layout:
    """NumPy's C order."""
    steps = [math.prod(shape[axis + 1 :]) if size > 1 else 0 for axis, size in enumerate(shape)]
    return Layout(0, shape, tuple(steps))


def dense_in_order(shape: Shape, order: Sequence[int]) -> Layout:
    """Without gaps, and with its axes lying in memory in this order."""
    inverse = sorted(range(len(order)), key=order.__getitem__)
    return dense(tuple([shape[axis] for axis in order])).transpose(inverse)


def broadcast_shapes(*shapes: Shape) -> Shape:
    """NumPy's rule, for sizes that may be free."""
    result = [1] * max(map(len, shapes), default=0)
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            if result[axis] == 1:
                result[axis] = size
            elif size not in (1, result[axis]):
                raise ValueError(f"{' and '.join(map(str, shapes))} cannot be broadcast together")
    return tuple(result)


def collapse(layouts: Sequence[Layout]) -> list[Layout]:
    """Layouts of one shape, with neighbouring axes merged wherever all of them allow it."""
    shape: list[int] = []
    columns: list[list[Step]] = []
    for axis, size in enumerate(layouts[0].shape):
        if size == 1:
            continue
        column = [layout.steps[axis] for layout in layouts]
        if shape and all(
            isinstance(inner, int) and outer == inner * size
            for outer, inner in zip(columns[-1], column, strict=True)
        ):
            shape[-1] *= size
            columns[-1] = column
        else:
            shape.append(size)
            columns.append(column)
    return [
        Layout(layout.offset, tuple(shape), tuple([column[n] for column in columns]))
        for n, layout in enumerate(layouts)
    ]
