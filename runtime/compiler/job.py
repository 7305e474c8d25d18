"""Steps as the table of words that native code reads."""

from collections.abc import Sequence

import numpy as np

from ..kernels import runner
from ..kernels.calling import ABSOLUTE, address_of, argument_words
from ..kernels.ir import CACHE_LINE
from ..kernels.jit import function_address
from ..kernels.target import Target
from ..layer import Array
from .steps import Argument, Buffer, Place, Step, Table, parts
from .workers import yield_function

# A run's table of base addresses has 0, the arena, then the inputs and the outputs.
_ARENA, FIRST_SLOT = 1, 2
# Below this cost a step is over before a second thread could have fetched its share.
_SMALLEST_SHARED_COST = 6_000
_TASK_COST = 40_000


class Job:
    """The words that the runner reads: a header, the steps, then the steps' arguments."""

    def __init__(
        self,
        steps: Sequence[Step],
        offsets: dict[Buffer, int],
        threads: int,
        target: Target,
    ) -> None:
        self.threads, self._offsets = threads, offsets
        # The words point into the steps' arrays and into these tables.
        self._steps = steps
        self._tables: list[Array] = []
        words = [0] * (runner.JOB_WORDS + runner.STEP_WORDS * len(steps))
        tasks = after = 0
        for index, step in enumerate(steps):
            share = _tasks_per_thread(step, threads)
            record = runner.JOB_WORDS + runner.STEP_WORDS * index
            words[record + runner.FUNCTION] = function_address(step.kernel, target)
            words[record + runner.ARGUMENTS] = 8 * len(words)
            words[record + runner.UNITS] = step.units
            words[record + runner.TASKS_PER_THREAD] = share
            words[record + runner.AFTER] = after
            for argument in step.arguments:
                words += self._words(argument)
            tasks += share * threads or 1
            after = after if step.overlaps_next else tasks
        scratch = CACHE_LINE * parts(max(step.scratch_bytes for step in steps), CACHE_LINE)
        words[runner.STEP_COUNT], words[runner.THREADS] = len(steps), threads
        words[runner.TOTAL_TASKS], words[runner.SCRATCH_BYTES] = tasks, scratch
        words[runner.YIELD_FUNCTION] = yield_function()
        self.memory = np.array(words, np.int64)
        self.address = address_of(self.memory)
        self.control_bytes = runner.control_bytes(len(steps), threads) + threads * scratch

    def _words(self, argument: Argument) -> Sequence[int]:
        if isinstance(argument, Table):
            self._tables.append(np.array(argument.words, np.int64))
            return (address_of(self._tables[-1]),)
        if not isinstance(argument, Place):
            return argument_words(argument)
        buffer, start = argument.buffer, argument.layout.offset * argument.format.item_bytes
        if buffer.array is not None:
            return ABSOLUTE, address_of(buffer.array) + start
        return (buffer.slot, start) if buffer.slot else (_ARENA, self._offsets[buffer] + start)


def _tasks_per_thread(step: Step, threads: int) -> int:
    """0 leaves the whole step to the caller's thread."""
    if threads == 1 or step.units == 1 or step.cost < _SMALLEST_SHARED_COST:
        return 0
    wanted = int(step.cost / threads / _TASK_COST)
    return max(min(wanted, step.units // threads, step.most_tasks), 1)
