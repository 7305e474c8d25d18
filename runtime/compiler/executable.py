"""A traced function, linked into a job that the native runner executes."""

import ctypes
import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..kernels import runner
from ..kernels.calling import ABSOLUTE, address_of, argument_words
from ..kernels.ir import CACHE_LINE
from ..kernels.jit import function_address
from ..kernels.target import Target
from ..layer import Array
from .arena import ARENA, plan_arena
from .constants import aligned_empty
from .layout import dense
from .nodes import Node, View
from .operations import copy
from .schedule import Scheduler
from .steps import DTYPE, FLOATS, Argument, Buffer, Place, Step, Table, natural_format, parts
from .workers import run_job, yield_function

# A run's table of base addresses has 0, the arena, then the inputs and the outputs.
_ARENA, _FIRST_SLOT = 1, 2
# Below this cost a step is over before a second thread could have fetched its share.
_SMALLEST_SHARED_COST = 6_000
_TASK_COST = 40_000


class StepTime(NamedTuple):
    layer: str
    kernel: str
    seconds: float


class Executable:
    """Computes `outputs` from the arrays of `sources`. Any number of threads may run it at once.

    If it `lends`, its results are views of the arena rather than new arrays in C order.
    """

    def __init__(
        self, sources: Sequence[Node], outputs: Sequence[View], target: Target, lends: bool = False
    ) -> None:
        self._target, self._lends = target, lends
        slots = {n: Buffer(n.size, FLOATS, slot=_FIRST_SLOT + i) for i, n in enumerate(sources)}
        scheduler = Scheduler(slots, target)
        if lends:
            outputs = [_lendable(view) for view in outputs]
            self._results = [scheduler.read(view, natural_format(view)) for view in outputs]
        else:
            self._results = []
            for slot, view in enumerate(outputs, _FIRST_SLOT + len(sources)):
                buffer = Buffer(view.layout.size, natural_format(view), slot=slot)
                self._results.append(Place(buffer, dense(view.layout.shape)))
                scheduler.write(view, self._results[-1])
        self._steps = scheduler.steps(view.node for view in outputs)
        self._offsets, self._arena_bytes = plan_arena(
            self._steps, (p.buffer for p in self._results)
        )
        self._bases = ctypes.c_int64 * (_FIRST_SLOT + len(sources) + len(outputs))
        self._jobs: dict[int, _Job] = {}

    @property
    def kernel_names(self) -> list[str]:
        return [type(step.kernel).__name__ for step in self._steps]

    def run(self, inputs: Sequence[Array], threads: int) -> list[Array]:
        """`inputs` are float32, and dense in the shapes of the sources."""
        if threads not in self._jobs:
            self._jobs[threads] = _Job(self._steps, self._offsets, threads, self._target)
        results = self._new_results()
        self._start(self._jobs[threads], [*inputs, *results])
        if not self._lends:
            return results
        if ARENA.lent[0] is not self._results:
            ARENA.lent = self._results, [self._lend(place) for place in self._results]
        return ARENA.lent[1]

    def profile(self, inputs: Sequence[Array], threads: int, repeats: int) -> list[StepTime]:
        """The median time of each step, from runs that stop after each."""
        jobs = [_Job([step], self._offsets, threads, self._target) for step in self._steps]
        arrays = [*inputs, *self._new_results()]
        self.run(inputs, threads)
        times = [[self._start(job, arrays) for job in jobs] for _ in range(repeats)]
        medians = np.median(times, axis=0).tolist()
        return list(map(StepTime, (step.layer for step in self._steps), self.kernel_names, medians))

    def _new_results(self) -> list[Array]:
        places = [] if self._lends else self._results
        return [aligned_empty(p.layout.shape, DTYPE[p.format.encoding]) for p in places]

    def _start(self, job: "_Job", arrays: Sequence[Array]) -> float:
        arena = ARENA.reserve(self._arena_bytes + job.control_bytes)
        bases = self._bases(0, arena, *map(address_of, arrays))
        started = time.perf_counter()
        run_job(job.address, bases, arena + self._arena_bytes, job.threads, self._target)
        return time.perf_counter() - started

    def _lend(self, place: Place) -> Array:
        start = self._offsets[place.buffer] + place.layout.offset * place.format.item_bytes
        dtype = DTYPE[place.format.encoding]
        array: Array = np.ndarray(place.layout.shape, dtype, ARENA.memory, start, place.strides)
        array.flags.writeable = False
        return array


def _lendable(view: View) -> View:
    """Only what is in the arena can be lent, and NumPy has no tables."""
    if view.layout.has_tables or not view.node.views:
        return copy(view, view.layout.order())
    return view


class _Job:
    """The words that the runner reads: a header, the steps, then the steps' arguments."""

    def __init__(
        self,
        steps: Sequence[Step],
        offsets: dict[Buffer, int],
        threads: int,
        target: Target,
    ) -> None:
        self.threads, self._offsets = threads, offsets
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
        self._memory = np.array(words, np.int64)
        self.address = address_of(self._memory)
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
