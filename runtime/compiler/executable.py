"""A traced function, linked into a job that the native runner executes."""

import ctypes
import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..kernels.calling import address_of
from ..kernels.target import Target
from ..layer import Array
from .arena import ARENA, plan_arena
from .constants import aligned_empty
from .job import FIRST_SLOT, Job
from .nodes import Node, View
from .schedule import schedule
from .steps import DTYPE, Place
from .workers import run_job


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
        self._steps, self._results = schedule(sources, outputs, target, lends)
        self._offsets, self._arena_bytes = plan_arena(
            self._steps, (p.buffer for p in self._results)
        )
        self._bases = ctypes.c_int64 * (FIRST_SLOT + len(sources) + len(outputs))
        self._job = Job(self._steps, self._offsets)
        self._words = self._job.load(target)

    @property
    def kernel_names(self) -> list[str]:
        return [type(step.kernel).__name__ for step in self._steps]

    def run(self, inputs: Sequence[Array], threads: int) -> list[Array]:
        """`inputs` are float32, and dense in the shapes of the sources."""
        results = self._new_results()
        self._start(self._words, [*inputs, *results], threads)
        if not self._lends:
            return results
        if ARENA.lent[0] is not self._results:
            ARENA.lent = self._results, [self._lend(place) for place in self._results]
        return ARENA.lent[1]

    def profile(self, inputs: Sequence[Array], threads: int, repeats: int) -> list[StepTime]:
        """The median time of each step, from runs that stop after each."""
        jobs = [Job([step], self._offsets) for step in self._steps]
        loaded = [job.load(self._target) for job in jobs]
        arrays = [*inputs, *self._new_results()]
        self.run(inputs, threads)
        times = [[self._start(words, arrays, threads) for words in loaded] for _ in range(repeats)]
        medians = np.median(times, axis=0).tolist()
        return list(map(StepTime, (step.layer for step in self._steps), self.kernel_names, medians))

    def _new_results(self) -> list[Array]:
        places = [] if self._lends else self._results
        return [aligned_empty(p.layout.shape, DTYPE[p.format.encoding]) for p in places]

    def _start(self, words: Array, arrays: Sequence[Array], threads: int) -> float:
        arena = ARENA.reserve(self._arena_bytes + self._job.control_bytes(threads))
        bases = self._bases(0, arena, *map(address_of, arrays))
        started = time.perf_counter()
        run_job(address_of(words), bases, arena + self._arena_bytes, threads, self._target)
        return time.perf_counter() - started

    def _lend(self, place: Place) -> Array:
        start = self._offsets[place.buffer] + place.layout.offset * place.format.item_bytes
        dtype = DTYPE[place.format.encoding]
        array: Array = np.ndarray(place.layout.shape, dtype, ARENA.memory, start, place.strides)
        array.flags.writeable = False
        return array
