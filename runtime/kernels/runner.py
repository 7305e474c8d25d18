"""The native loop that runs a list of kernels on several threads, with no Python in between.

Each step is cut into tasks, and each thread owns an equal share of them. So a thread mostly
reads the rows that it wrote in the step before. One that is done takes tasks from the others,
and no step waits for a thread that is asleep or has no core.
"""

from collections.abc import Callable
from typing import NamedTuple

from .ir import CACHE_LINE, I8, I32, PTR, Code, Value, Variable
from .target import Target

# The int64 words of a step. It starts when `AFTER` tasks of earlier steps are done.
FUNCTION, ARGUMENTS, UNITS, TASKS_PER_THREAD, AFTER = range(5)
STEP_WORDS = 5
# The words of a job, which the steps follow. A step with no tasks per thread is the caller's.
STEP_COUNT, THREADS, TOTAL_TASKS, SCRATCH_BYTES, YIELD_FUNCTION = range(5)
JOB_WORDS = 5
# The words that the workers share, a cache line apart where different threads write them.
TICKET, JOB, BASES, CONTROL, BUSY = 0, 1, 2, 3, 8
BOARD_WORDS = 16

_SPINS_BEFORE_YIELD = 2_000
_SPINS_BEFORE_SLEEP = 30_000
_FLUSH_DENORMALS = 0x8040


def control_bytes(steps: int, threads: int) -> int:
    """A run's counters, a cache line each: tasks done, then each thread's place in each step."""
    return CACHE_LINE * (1 + steps * threads)


def _step(job: Value, index: Value) -> Value:
    return job + (index * STEP_WORDS + JOB_WORDS) * 8


def _call(job: Value, step: Value, *operands: Value) -> None:
    job.code.call_void(step.word(FUNCTION).to(PTR), job + step.word(ARGUMENTS), *operands)


def _pause(code: Code, target: Target) -> None:
    if target.family == "x86":
        code.call_void("llvm.x86.sse2.pause")
    elif target.family == "arm":
        code.call_void("llvm.aarch64.isb", code.constant(15, I32))


def _wait(code: Code, target: Target, job: Value, ready: Callable[[], Value]) -> None:
    spins = Variable(code.constant(0))
    with code.forever() as done:
        code.leave_if(ready(), done)
        _pause(code, target)
        spins.set(spins.get() + 1)
        # The thread that is awaited may need this core.
        with code.when(spins.get() > _SPINS_BEFORE_YIELD):
            code.call_void(job.word(YIELD_FUNCTION).to(PTR))


def _work(code: Code, target: Target, job: Value, bases: Value, control: Value, me: Value) -> None:
    steps, threads = job.word(STEP_COUNT), job.word(THREADS)
    scratch = control + (steps * threads + 1) * CACHE_LINE + me * job.word(SCRATCH_BYTES)
    if target.family == "x86":
        # Denormals are very slow on many CPUs. ncnn flushes them too.
        saved, flushing = code.stack(I32), code.stack(I32)
        code.call_void("llvm.x86.sse.stmxcsr", saved)
        flushing.store(saved.load(I32) | _FLUSH_DENORMALS)
        code.call_void("llvm.x86.sse.ldmxcsr", flushing)

    with code.loop(0, steps) as index:
        step = _step(job, index)
        units, share = step.word(UNITS), step.word(TASKS_PER_THREAD)
        finished = Variable(code.constant(0))

        def run(begin: Value, end: Value) -> None:
            _call(job, step, bases, begin, end, scratch)
            finished.set(finished.get() + 1)

        with code.when((share > 0) | me.equals(0)):
            _wait(code, target, job, lambda: control.atomic_load() >= step.word(AFTER))
            with code.when(share.equals(0)):
                run(units.like(0), units)
            with code.when(share > 0), code.loop(0, threads) as turn:
                owner = divmod(me + turn, threads)[1]
                cursor = control + (index * threads + owner + 1) * CACHE_LINE
                with code.forever() as exhausted:
                    code.leave_if(cursor.atomic_load() >= share, exhausted)
                    claimed = cursor.atomic("add", 1)
                    code.leave_if(claimed >= share, exhausted)
                    task, tasks = owner * share + claimed, share * threads
                    whole, rest = divmod(units, tasks)
                    run(*(n * whole + divmod(n * rest, tasks)[0] for n in (task, task + 1)))
            with code.when(finished.get() > 0):
                control.atomic("add", finished.get())

    if target.family == "x86":
        code.call_void("llvm.x86.sse.ldmxcsr", saved)


class Lead(NamedTuple):
    """Run the job at `args`, with counters and scratch at `scratch`.

    `begin` is the address of the workers' board, or 0 to run alone.
    """

    def emit(self, code: Code, target: Target) -> None:
        job, control, board = code.args, code.scratch, code.begin.to(PTR)
        with code.loop(0, job.word(STEP_COUNT) * job.word(THREADS) + 1) as counter:
            (control + counter * CACHE_LINE).store(code.constant(0, I8, 8))
        with code.when(code.begin.differs(0)):
            (board + BASES * 8).store(code.bases)
            (board + CONTROL * 8).store(control)
            (board + JOB * 8).atomic("xchg", job.to(code.begin.kind))
            (board + TICKET * 8).atomic("add", 1)
        _work(code, target, job, code.bases, control, code.constant(0))
        _wait(code, target, job, lambda: control.atomic_load() >= job.word(TOTAL_TASKS))
        with code.when(code.begin.differs(0)):
            # The job's memory is the caller's again once no worker can be looking at it.
            (board + JOB * 8).atomic("xchg", 0)
            _wait(code, target, job, lambda: (board + BUSY * 8).atomic_load().equals(0))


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
                job = address.to(PTR)
                with code.when(address.differs(0)), code.when(me < job.word(THREADS)):
                    bases, control = (board.word(word).to(PTR) for word in (BASES, CONTROL))
                    _work(code, target, job, bases, control, me)
                    spins.set(code.constant(0))
                (board + BUSY * 8).atomic("add", -1)
            _pause(code, target)
            spins.set(spins.get() + 1)
            code.leave_if(spins.get() > _SPINS_BEFORE_SLEEP, idle)
