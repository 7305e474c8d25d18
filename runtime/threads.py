"""How many threads there are, and mapping over them in order."""

import os
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import TypeVar

from .errors import DataError

Item = TypeVar("Item")
Result = TypeVar("Result")

MAX_THREADS = 1024

# Held to import the compiler, to trace and to call LLVM. A fork waits for it, since the child
# would inherit their inner locks without the thread that holds them.
COMPILER_LOCK = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=COMPILER_LOCK.acquire,
        after_in_parent=COMPILER_LOCK.release,
        after_in_child=COMPILER_LOCK.release,
    )


def thread_count(threads: int | None = None) -> int:
    """`threads`, or for None and zero one for each core that this process may use."""
    if not 0 <= (threads or 0) <= MAX_THREADS:
        raise DataError(f"the thread count must be 1 to {MAX_THREADS}, not {threads}")
    # The mask is narrower than the machine under taskset, and in many containers.
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return threads or min(cores or 1, MAX_THREADS)


def ordered_map(
    function: Callable[[Item], Result], items: Iterable[Item], threads: int | None = None
) -> Generator[Result, None, None]:
    """`map` on threads. It runs only a little ahead of its reader."""
    threads = thread_count(threads)
    with ThreadPoolExecutor(threads) as pool:
        yield from ordered_results(pool, (partial(function, item) for item in items), 2 * threads)


def ordered_results(
    executor: Executor, calls: Iterable[Callable[[], Result]], ahead: int
) -> Generator[Result, None, None]:
    pending: deque[Future[Result]] = deque()
    try:
        for call in calls:
            pending.append(executor.submit(call))
            if len(pending) >= ahead:
                yield _wait(pending.popleft())
        while pending:
            yield _wait(pending.popleft())
    finally:
        for future in pending:
            future.cancel()


def _wait(future: Future[Result]) -> Result:
    # On Windows, Ctrl-C does not end a wait that has no time limit.
    while not future.done():
        with suppress(TimeoutError):
            future.exception(timeout=0.2)
    return future.result()
