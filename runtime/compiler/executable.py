"""A traced function, linked into a job that the native runner executes."""

import copy
import ctypes
import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..kernels.calling import address_of
from ..kernels.runner import counter_bytes
from ..kernels.target import Target
from ..layer import Array
from .arena import ARENA, plan_arena
from .constants import aligned_empty
from .job import FIRST_SLOT, Job
from .layout import Layout
from .nodes import Node, View
from .schedule import schedule
from .sizes import Values
from .steps import DTYPE, Format
from .workers import run_job


class StepTime(NamedTuple):
    layer: str
    kernel: str
    seconds: float


class _Result(NamedTuple):
    layout: Layout
    format: Format
    # Of its buffer in the arena, if it is lent.
    offset: int


class _Sized(NamedTuple):
    """All of an executable that depends on the sizes of its inputs."""

    words: Array
    arena_bytes: int
    scratch_bytes: int
    results: tuple[_Result, ...]


class Executable:
    """Computes `outputs` from the arrays of `sources`. Any number of threads may run it at once.

    If it `lends`, its results are views of the arena rather than new arrays in C order.
    """

    def __init__(
        self, sources: Sequence[Node], outputs: Sequence[View], target: Target, lends: bool = False
    ) -> None:
        self._target, self._lends = target, lends
        self._steps, places = schedule(sources, outputs, target, lends)
        self._offsets, arena_bytes = plan_arena(self._steps, (p.buffer for p in places))
        self._bases = ctypes.c_int64 * (FIRST_SLOT + len(sources) + len(outputs))
        self._job = Job(self._steps, self._offsets)
        results = tuple(_Result(p.layout, p.format, self._offsets.get(p.buffer, 0)) for p in places)
        self._sized = _Sized(self._job.load(target), arena_bytes, self._job.scratch_bytes, results)
        self._tables: list[Array] = []

    def resized(self, values: Values) -> "Executable":
        """One that was made with free sizes runs only through this, and has no profile."""
        executable = copy.copy(self)
        executable._sized = values.of(self._sized)
        # The words point into these.
        executable._tables = [x for x in values.table if type(x) is np.ndarray]
        return executable

    @property
    def kernel_names(self) -> list[str]:
        return [type(step.kernel).__name__ for step in self._steps]

    def run(self, inputs: Sequence[Array], threads: int) -> list[Array]:
        """`inputs` are float32, and dense in the shapes of the sources."""
        results = self._new_results()
        self._start(self._sized.words, [*inputs, *results], threads)
        if not self._lends:
            return results
        if ARENA.lent[0] is not self._sized:
            ARENA.lent = self._sized, [_lend(result) for result in self._sized.results]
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
        places = [] if self._lends else self._sized.results
        return [aligned_empty(p.layout.shape, DTYPE[p.format.encoding]) for p in places]

    def _start(self, words: Array, arrays: Sequence[Array], threads: int) -> float:
        _, arena_bytes, scratch_bytes, _ = self._sized
        control_bytes = counter_bytes(len(self._steps), threads) + threads * scratch_bytes
        arena = ARENA.reserve(arena_bytes + control_bytes)
        bases = self._bases(0, arena, *map(address_of, arrays))
        started = time.perf_counter()
        run_job(address_of(words), bases, arena + arena_bytes, threads, self._target)
        return time.perf_counter() - started


def _lend(result: _Result) -> Array:
    layout, size = result.layout, result.format.item_bytes
    start, strides = result.offset + layout.offset * size, layout.strides(size)
    dtype = DTYPE[result.format.encoding]
    array: Array = np.ndarray(layout.shape, dtype, ARENA.memory, start, strides)
    array.flags.writeable = False
    return array
