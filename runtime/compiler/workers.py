"""The threads that help with a run. They spin briefly between runs, then sleep."""

import ctypes
import functools
import os
import sys
import threading

import numpy as np

from ..kernels.calling import address_of, native
from ..kernels.runner import BOARD_WORDS, YIELD_FUNCTION, Lead, Serve
from ..kernels.target import Target
from .constants import aligned_empty


def _yield_function() -> int:
    """The system call that gives this thread's core to another."""
    if sys.platform == "win32":
        function = ctypes.windll.kernel32.SwitchToThread
    else:
        function = ctypes.CDLL(None).sched_yield
    return ctypes.cast(function, ctypes.c_void_p).value or 0


class _Worker(threading.Thread):
    def __init__(self, crew: "_Crew", number: int, target: Target) -> None:
        super().__init__(name=f"ncnnq-{number}", daemon=True)
        self.crew, self.number, self.serve = crew, number, native(Serve(), target)
        self.alarm = threading.Event()

    def run(self) -> None:
        while self.alarm.wait():
            self.serve(self.crew.board_address, None, self.number, 0, None)
            self.alarm.clear()


class _Crew:
    def __init__(self) -> None:
        self.board = aligned_empty((BOARD_WORDS,), np.int64)
        self.board[:] = 0
        self.board[YIELD_FUNCTION] = _yield_function()
        self.board_address = address_of(self.board)
        self.engaged = threading.Lock()
        self.workers: list[_Worker] = []

    def wake(self, count: int, target: Target) -> None:
        while len(self.workers) < count:
            self.workers.append(_Worker(self, len(self.workers) + 1, target))
            self.workers[-1].start()
        for worker in self.workers[:count]:
            if not worker.alarm.is_set():
                worker.alarm.set()


@functools.cache
def _crew(process: int) -> _Crew:
    """A forked child has none of its parent's threads, so each process has its own."""
    return _Crew()


def run_job(job: int, bases: object, control: int, threads: int, target: Target) -> None:
    """Run a job's steps. While the workers help another caller, this one runs alone."""
    lead, crew = native(Lead(), target), _crew(os.getpid())
    if threads > 1 and crew.engaged.acquire(blocking=False):
        try:
            crew.wake(threads - 1, target)
            lead(job, bases, crew.board_address, threads, control)
        finally:
            crew.engaged.release()
    else:
        lead(job, bases, 0, 1, control)
