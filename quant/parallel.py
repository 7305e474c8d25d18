"""The one way to work through many samples: in order, in flat memory, one sample per thread."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from functools import partial, reduce
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from ..runtime.errors import DataError, ModelError
from ..runtime.images import UnreadableError
from ..runtime.layer import Array
from ..runtime.net import default_threads

if TYPE_CHECKING:
    from .samples import Samples

Item = TypeVar("Item")
Result = TypeVar("Result")
# Called with the stage's name, the steps done and the steps in all, from any thread.
Progress = Callable[[str, int, int], None]

MAX_THREADS = 1024


class Sample(NamedTuple):
    position: int
    name: str
    inputs: dict[str, Array]


class _Stopped(Exception):
    """Ends a chunk whose result nobody waits for any more."""


def thread_count(threads: int | None) -> int:
    """`threads`, or for None and zero one per core."""
    if not 0 <= (threads or 0) <= MAX_THREADS:
        raise DataError(f"the thread count must be 1 to {MAX_THREADS}, not {threads}")
    return threads or default_threads()


def ordered_map(
    function: Callable[[Item], Result], items: Iterable[Item], threads: int | None = None
) -> Generator[Result, None, None]:
    """`map` on threads. It runs only a little ahead of its reader."""
    threads = thread_count(threads)
    with ThreadPoolExecutor(threads) as pool:
        yield from _results(pool, (partial(function, item) for item in items), 2 * threads)


def map_samples(
    function: Callable[[Sample], Result],
    samples: "Samples",
    threads: int | None = None,
    progress: Progress | None = None,
    stage: str = "",
) -> Iterator[Result]:
    """The result of `function` for each sample, in order."""

    def run(position: int) -> Result:
        return run_chunk(lambda chunk: function(next(chunk)), samples.subset([position]), position)

    advance = _counter(progress, stage, len(samples))
    with _listing_unreadable(samples, threads):
        for result in ordered_map(run, range(len(samples)), threads):
            advance(1)
            yield result


def map_merge(
    job: Callable[[Iterator[Sample]], Result],
    merge: Callable[[Result, Result], Result],
    samples: "Samples",
    threads: int | None = None,
    progress: Progress | None = None,
    stage: str = "",
    *,
    chunk_size: int = 4,
    executor: Executor | None = None,
) -> Result:
    """Run `job` on each chunk of the samples, and merge the results from first to last.

    Even float sums come out the same for any thread count, as long as `chunk_size` does not
    depend on it. `merge` may change and return its first argument. With an `executor`, such as a
    Dask client's, `job` must be picklable, and `threads` is the number of its workers.
    """
    threads = thread_count(threads)
    advance = _counter(progress, stage, len(samples))
    starts = range(0, len(samples), chunk_size)
    chunks = [samples[start : start + chunk_size] for start in starts]
    stop = threading.Event()

    def after_sample() -> None:
        advance(1)
        if stop.is_set():
            raise _Stopped

    def counted(results: Iterable[Result]) -> Iterator[Result]:
        for chunk, result in zip(chunks, results, strict=True):
            advance(len(chunk) if executor else 0)
            yield result

    calls = (
        partial(run_chunk, job, chunk, start, None if executor else after_sample)
        for chunk, start in zip(chunks, starts, strict=True)
    )
    with _listing_unreadable(samples, threads), ThreadPoolExecutor(threads) as pool:
        try:
            with closing(_results(executor or pool, calls, threads + 1)) as results:
                return reduce(merge, counted(results))
        finally:
            stop.set()


def run_chunk(
    job: Callable[[Iterator[Sample]], Result],
    chunk: "Samples",
    start: int,
    after_sample: Callable[[], None] | None = None,
) -> Result:
    """Feed `job` a chunk whose first sample is number `start`. A failure names the sample."""
    running: str | None = None

    def feed() -> Iterator[Sample]:
        nonlocal running
        for position, name in enumerate(chunk.names):
            running = name
            yield Sample(start + position, name, chunk[position])
            running = None
            if after_sample:
                after_sample()

    try:
        return job(feed())
    except ModelError as error:
        if running is None:
            raise
        raise ModelError(f"{running}: {error}") from None


def _results(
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


def _counter(progress: Progress | None, stage: str, total: int) -> Callable[[int], None]:
    lock, done = threading.Lock(), 0

    def advance(steps: int) -> None:
        nonlocal done
        if progress:
            with lock:
                done += steps
                progress(stage, done, total)

    advance(0)
    return advance


@contextmanager
def _listing_unreadable(samples: "Samples", threads: int | None) -> Iterator[None]:
    """Turn one unreadable file into the list of them all. Sound sets are decoded only once."""
    try:
        yield
    except UnreadableError:
        samples.check_readable(threads)
        raise
