"""The native loop that runs a list of kernels on several threads, with no Python in between.

Each step is cut into tasks, and each thread owns an equal share of them. So a thread mostly
reads the rows that it wrote in the step before. One that is done takes tasks from the others,
and no step waits for a thread that is asleep or has no core.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from .ir import CACHE_LINE, I8, I32, I64, PTR, Code, Value, Variable
from .target import Target

# The int64 words of a step. `TASKS` is how many it is worth: with 0 it is all the caller's.
FUNCTION, ARGUMENTS, UNITS, TASKS, MOST_PER_THREAD, OVERLAPS_NEXT = range(6)
STEP_WORDS = 6
# The words of a job, which the steps follow.
STEP_COUNT, SCRATCH_BYTES = range(2)
JOB_WORDS = 2
# The words that the workers share, a cache line apart where different threads write them.
TICKET, JOB, BASES, CONTROL, THREADS, YIELD_FUNCTION, BUSY = 0, 1, 2, 3, 4, 5, 8
BOARD_WORDS = 16

_SPINS_BEFORE_YIELD = 2_000
_SPINS_BEFORE_SLEEP = 30_000
# Round to nearest, never trap, and flush denormals as ncnn does: many x86 CPUs are slow at them.
_MXCSR = 0x9FC0


def counter_bytes(steps: int, threads: int) -> int:
    """A run's counters, a cache line each: tasks done, then each thread's place in each step."""
    return CACHE_LINE * (1 + steps * threads)


@contextmanager
def own_floating_point(code: Code, target: Target) -> Iterator[None]:
    """The caller's rounding mode and traps do not apply inside, and its flags stay as they are."""
    if target.family == "x86":
        saved, own = code.stack(I32), code.stack(I32)
        code.call_void("llvm.x86.sse.stmxcsr", saved)
        own.store(code.constant(_MXCSR, I32))
        code.call_void("llvm.x86.sse.ldmxcsr", own)
        yield
        code.call_void("llvm.x86.sse.ldmxcsr", saved)
    elif target.family == "arm":
        mode, flags = (code.call(f"llvm.aarch64.get.{n}", [], I64, 0) for n in ("fpcr", "fpsr"))
        code.call_void("llvm.aarch64.set.fpcr", code.constant(0))
        yield
        code.call_void("llvm.aarch64.set.fpcr", mode)
        code.call_void("llvm.aarch64.set.fpsr", flags)
    else:
        yield


def _step(job: Value, index: Value) -> Value:
    return job + (index * STEP_WORDS + JOB_WORDS) * 8


def _call(job: Value, step: Value, *operands: Value) -> None:
    job.code.call_void(step.word(FUNCTION).to(PTR), job + step.word(ARGUMENTS), *operands)


def _pause(code: Code, target: Target) -> None:
    if target.family == "x86":
        code.call_void("llvm.x86.sse2.pause")
    elif target.family == "arm":
        code.call_void("llvm.aarch64.isb", code.constant(15, I32))


def _wait(code: Code, target: Target, board: Value, ready: Callable[[], Value]) -> None:
    """A thread that runs alone never has to wait, so it needs no board."""
    spins = Variable(code.constant(0))
    with code.forever() as done:
        code.leave_if(ready(), done)
        _pause(code, target)
        spins.set(spins.get() + 1)
        # The thread that is awaited may need this core.
        with code.when(spins.get() > _SPINS_BEFORE_YIELD):
            code.call_void(board.word(YIELD_FUNCTION).to(PTR))


class _Run(NamedTuple):
    job: Value
    bases: Value
    control: Value
    threads: Value
    board: Value


def _work(code: Code, target: Target, run: _Run, me: Value) -> Value:
    """Do thread `me`'s part of the steps. It gives the number of tasks in the whole job."""
    job, bases, control, threads, board = run
    steps = job.word(STEP_COUNT)
    scratch = control + (steps * threads + 1) * CACHE_LINE + me * job.word(SCRATCH_BYTES)
    # The tasks of the steps so far, and how many of them must be done before the next starts.
    total, awaited = Variable(code.constant(0)), Variable(code.constant(0))

    with own_floating_point(code, target), code.loop(0, steps) as index:
        step = _step(job, index)
        units, worthwhile = step.word(UNITS), step.word(TASKS)
        share = divmod(worthwhile, threads)[0].min(step.word(MOST_PER_THREAD)).max(1)
        share = ((worthwhile > 0) & (threads > 1)).select(share, 0)
        finished = Variable(code.constant(0))

        def do(begin: Value, end: Value) -> None:
            _call(job, step, bases, begin, end, scratch)
            finished.set(finished.get() + 1)

        with code.when((share > 0) | me.equals(0)):
            _wait(code, target, board, lambda: control.atomic_load() >= awaited.get())
            with code.when(share.equals(0)):
                do(units.like(0), units)
            with code.when(share > 0), code.loop(0, threads) as turn:
                owner = divmod(me + turn, threads)[1]
                cursor = control + (index * threads + owner + 1) * CACHE_LINE
                with code.forever() as exhausted:
                    code.leave_if(cursor.atomic_load() >= share, exhausted)
                    claimed = cursor.atomic("add", 1)
                    code.leave_if(claimed >= share, exhausted)
                    task, tasks = owner * share + claimed, share * threads
                    whole, rest = divmod(units, tasks)
                    begin, end = (n * whole + divmod(n * rest, tasks)[0] for n in (task, task + 1))
                    finished.set(finished.get() + begin.equals(end).to(I64))
                    # With fewer units than threads some tasks are empty, and no kernel's loop is.
                    with code.when(begin < end):
                        do(begin, end)
            with code.when(finished.get() > 0):
                control.atomic("add", finished.get())
        total.set(total.get() + (share * threads).max(1))
        awaited.set(step.word(OVERLAPS_NEXT).equals(0).select(total.get(), awaited.get()))
    return total.get()


class Lead(NamedTuple):
    """Run the job at `args` on `end` threads, with counters and scratch at `scratch`.

    `begin` is the address of the workers' board, if there is more than one thread.
    """

    def emit(self, code: Code, target: Target) -> None:
        job, control, board, threads = code.args, code.scratch, code.begin.to(PTR), code.end
        with code.loop(0, job.word(STEP_COUNT) * threads + 1) as counter:
            (control + counter * CACHE_LINE).store(code.constant(0, I8, 8))
        with code.when(threads > 1):
            (board + BASES * 8).store(code.bases)
            (board + CONTROL * 8).store(control)
            (board + THREADS * 8).store(threads)
            (board + JOB * 8).atomic("xchg", job.to(I64))
            (board + TICKET * 8).atomic("add", 1)
        tasks = _work(code, target, _Run(job, code.bases, control, threads, board), threads.like(0))
        with code.when(threads > 1):
            _wait(code, target, board, lambda: control.atomic_load() >= tasks)
            # The job's memory is the caller's again once no worker can be looking at it.
            (board + JOB * 8).atomic("xchg", 0)
            _wait(code, target, board, lambda: (board + BUSY * 8).atomic_load().equals(0))


class Repeat(NamedTuple):
    """Run a job once for each row of a sequence, on this thread, with its arena in the scratch.

    The job's inputs are the row and the state. Its output, the next state, is a row of the result.
    """

    def emit(self, code: Code, target: Target) -> None:
        job, rows, first_state, result = (code.address() for _ in range(4))
        count, row_bytes, state_bytes, arena_bytes = code.integers(4)
        bases, state = code.stack_bytes(5 * 8), Variable(first_state)
        with code.loop(0, count) as time:
            written = result + time * state_bytes
            slots = (code.constant(0), code.scratch, rows + time * row_bytes, state.get(), written)
            for slot, address in enumerate(slots):
                (bases + slot * 8).store(address)
            with code.loop(0, job.word(STEP_COUNT)) as index:
                step, scratch = _step(job, index), code.scratch + arena_bytes
                _call(job, step, bases, code.constant(0), step.word(UNITS), scratch)
            state.set(written)


class Serve(NamedTuple):
    """Help, as thread `begin`, with the jobs on the board at `args`. Return once they stop."""

    def emit(self, code: Code, target: Target) -> None:
        board, me = code.args, code.begin
        seen, spins = Variable(code.constant(-1)), Variable(code.constant(0))
        with code.forever() as idle:
            ticket = (board + TICKET * 8).atomic_load()
            with code.when(ticket.differs(seen.get())):
                seen.set(ticket)
                (board + BUSY * 8).atomic("add", 1)
                address = (board + JOB * 8).atomic_load()
                with code.when(address.differs(0)), code.when(me < board.word(THREADS)):
                    bases, control = (board.word(word).to(PTR) for word in (BASES, CONTROL))
                    run = _Run(address.to(PTR), bases, control, board.word(THREADS), board)
                    _work(code, target, run, me)
                    spins.set(code.constant(0))
                (board + BUSY * 8).atomic("add", -1)
            _pause(code, target)
            spins.set(spins.get() + 1)
            code.leave_if(spins.get() > _SPINS_BEFORE_SLEEP, idle)
