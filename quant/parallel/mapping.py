"""The one way to work through many samples: in order, in flat memory, one sample per thread."""

import math
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, Executor, ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial, reduce
from typing import NamedTuple, TypeVar

from ...runtime.errors import ModelError
from ...runtime.images import UnreadableError
from ...runtime.layer import Array
from ...runtime.threads import ordered_map, ordered_results, thread_count
from ..data.samples import Samples

Result = TypeVar("Result")
# Called with the stage's name, the steps done and the steps in all, from any thread.
Progress = Callable[[str, int, int], None]

# The longest chunk for another machine, which is also the most that a lost worker costs.
_MOST_SAMPLES_SENT = 128


class Sample(NamedTuple):
    position: int
    name: str
    inputs: dict[str, Array]


def map_samples(
    function: Callable[[Sample], Result],
    samples: Samples,
    threads: int | None = None,
    progress: Progress | None = None,
    stage: str = "",
) -> Iterator[Result]:
    """The result of `function` for each sample, in order."""

    def run(position: int) -> Result:
        return run_chunk(lambda chunk: function(next(chunk)), samples, 0, [position])

    advance = _counter(progress, stage, len(samples))
    with _listing_unreadable(samples, threads):
        for result in ordered_map(run, range(len(samples)), threads):
            advance(1)
            yield result


def map_merge(
    job: Callable[[Iterator[Sample]], Result],
    merge: Callable[[Result, Result], Result],
    samples: Samples,
    threads: int | None = None,
    progress: Progress | None = None,
    stage: str = "",
    *,
    chunk_size: int | None = 4,
    executor: Executor | None = None,
) -> Result:
    """Run `job` on each chunk of the samples, and merge the results from first to last.

    With a fixed `chunk_size`, even float sums come out the same for any thread count. None is for
    results that are large and merge alike in any grouping: each thread then fills just one.
    `merge` may change and return its first argument. With an `executor`, such as a Dask client's,
    `job` must be picklable, and `threads` is the number of its workers.
    """
    count, threads = len(samples), thread_count(threads)
    advance = _counter(progress, stage, count)
    stop = threading.Event()

    def run_here(positions: Iterable[int]) -> Result:
        def counted() -> Iterator[int]:
            for position in positions:
                if stop.is_set():
                    raise CancelledError
                yield position
                advance(1)

        try:
            return run_chunk(job, samples, 0, counted())
        except Exception:
            # Where the threads share their positions, this ends the others' work too.
            deque(positions, maxlen=0)
            raise

    size = chunk_size or min(math.ceil(count / threads), _MOST_SAMPLES_SENT)
    chunks = [range(count)[start : start + size] for start in range(0, count, size)]
    if executor:
        calls = (partial(run_chunk, job, samples.subset(chunk), chunk.start) for chunk in chunks)
    elif chunk_size:
        calls = (partial(run_here, chunk) for chunk in chunks)
    else:
        shared = iter(range(count))
        calls = (partial(run_here, shared) for _ in range(min(threads, count)))

    def received(results: Iterable[Result]) -> Iterator[Result]:
        for chunk, result in zip(chunks, results, strict=True):
            advance(len(chunk))
            yield result

    with _listing_unreadable(samples, threads), ThreadPoolExecutor(threads) as pool:
        try:
            with closing(ordered_results(executor or pool, calls, threads + 1)) as results:
                return reduce(merge, received(results) if executor else results)
        finally:
            stop.set()


def run_chunk(
    job: Callable[[Iterator[Sample]], Result],
    samples: Samples,
    offset: int,
    positions: Iterable[int] | None = None,
) -> Result:
    """Feed `job` all of `samples`, or those at `positions`. A failure names the sample.

    `offset` is where `samples` begins in the whole set.
    """
    running: str | None = None

    def feed() -> Iterator[Sample]:
        nonlocal running
        for position in range(len(samples)) if positions is None else positions:
            running = samples.name(position)
            yield Sample(offset + position, running, samples[position])
            running = None

    try:
        return job(feed())
    except ModelError as error:
        if running is None:
            raise
        raise ModelError(f"{running}: {error}") from None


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
def _listing_unreadable(samples: Samples, threads: int | None) -> Iterator[None]:
    """Turn one unreadable file into the list of them all. Sound sets are decoded only once."""
    try:
        yield
    except UnreadableError:
        samples.check_readable(threads)
        raise
