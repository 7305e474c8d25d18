"""Steps as the table of words that native code reads."""

from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from ..kernels import runner
from ..kernels.calling import ABSOLUTE, address_of, argument_words
from ..kernels.ir import CACHE_LINE
from ..kernels.jit import Kernel, function_address
from ..kernels.target import Target
from ..layer import Array
from .sizes import Symbol, int64_array, larger, per_size
from .steps import Argument, Buffer, Loadable, Place, Step, Table, parts

# A run's table of base addresses has 0, the arena, then the inputs and the outputs.
ARENA_SLOT, FIRST_SLOT = 1, 2
# Below this cost a step is over before a second thread could have fetched its share.
_SMALLEST_SHARED_COST = 6_000
_TASK_COST = 40_000


class Link(NamedTuple):
    """The address of `pointee` is still to be added to this word."""

    word: int
    pointee: Kernel | Array | Loadable


class Job(Loadable):
    """The words that the runner reads: a header, the steps, then the steps' arguments.

    They hold no address and suit any number of threads, so an object file can carry them too.
    """

    def __init__(self, steps: Sequence[Step], offsets: dict[Buffer, int]) -> None:
        self._offsets, self.step_count = offsets, len(steps)
        self.words = [0] * (runner.JOB_WORDS + runner.STEP_WORDS * len(steps))
        self.links: list[Link] = []
        self._loaded: list[Array] = []
        for index, step in enumerate(steps):
            record = runner.JOB_WORDS + runner.STEP_WORDS * index
            self.links.append(Link(record + runner.FUNCTION, step.kernel))
            self.words[record + runner.ARGUMENTS] = 8 * len(self.words)
            self.words[record + runner.UNITS] = step.units
            self.words[record + runner.TASKS] = _worthwhile_tasks(step.units, step.cost)
            self.words[record + runner.MOST_PER_THREAD] = step.most_tasks
            self.words[record + runner.OVERLAPS_NEXT] = int(step.overlaps_next)
            for argument in step.arguments:
                self._append(argument)
        scratch = larger(0, 0, *(step.scratch_bytes for step in steps))
        self.scratch_bytes = CACHE_LINE * parts(scratch, CACHE_LINE)
        self.words[runner.STEP_COUNT] = len(steps)
        self.words[runner.SCRATCH_BYTES] = self.scratch_bytes

    def load(self, target: Target) -> Array:
        """The words with this process's addresses. They are valid while the job lives."""
        words = self.words.copy()
        for word, pointee in self.links:
            if isinstance(pointee, Loadable):
                pointee = pointee.load(target)
                self._loaded.append(pointee)
            if isinstance(pointee, np.ndarray | Symbol):
                words[word] += _address_of(pointee)
            else:
                words[word] += _kernel_address(type(pointee), target, *cast(Any, pointee))
        return int64_array(*words)

    def _append(self, argument: Argument) -> None:
        if isinstance(argument, int | float):
            self.words.append(_word(argument) if isinstance(argument, float) else argument)
        elif isinstance(argument, Table):
            self._point(int64_array(*argument.words))
        elif not isinstance(argument, Place):
            self.words.append(ABSOLUTE)
            self._point(argument)
        else:
            buffer, start = argument.buffer, argument.layout.offset * argument.format.item_bytes
            if buffer.array is not None:
                self.words.append(ABSOLUTE)
                self._point(buffer.array, start)
            elif buffer.slot:
                self.words += buffer.slot, start
            else:
                self.words += ARENA_SLOT, self._offsets[buffer] + start

    def _point(self, pointee: Kernel | Array | Loadable, offset: int = 0) -> None:
        self.links.append(Link(len(self.words), pointee))
        self.words.append(offset)


_address_of = per_size(address_of)


@per_size
def _kernel_address(kind: type, target: Target, *fields: Any) -> int:
    return function_address(kind(*fields), target)


@per_size
def _word(number: float) -> int:
    return argument_words(number)[0]


@per_size
def _worthwhile_tasks(units: int, cost: float) -> int:
    """0 leaves the whole step to the caller's thread."""
    if units == 1 or cost < _SMALLEST_SHARED_COST:
        return 0
    return max(min(int(cost / _TASK_COST), units), 1)
