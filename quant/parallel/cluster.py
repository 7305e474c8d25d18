"""Running the chunks of `map_merge` on a Dask cluster in place of threads."""

import io
import os
import sys
import threading
import uuid
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from ...runtime.errors import DataError
from ...runtime.extras import import_extra
from ...runtime.threads import MAX_THREADS, thread_count

_WAIT_SECONDS = 20
_PLUGIN_PREFIX = "ncnnq_plugin_"

# On a worker: the latest jobs by their token, each with its compiled models.
_jobs: dict[str, Any] = {}
_jobs_lock = threading.Lock()
_MOST_JOBS = 2


@contextmanager
def workers(scheduler: Any, threads: int | None = None) -> Iterator[tuple[Executor | None, int]]:
    """The `executor` and the `threads` for `map_merge`.

    `scheduler` is the address of a Dask scheduler, a `distributed.Client`, or None for threads.
    The workers need ncnnq, and the samples' files under the same absolute paths.
    """
    if not scheduler:
        yield None, thread_count(threads)
        return
    distributed = import_extra("distributed", "dask", "--scheduler")
    with ExitStack() as stack:
        client = scheduler
        try:
            if isinstance(scheduler, str):
                # A Client that fails on its address hangs when it is collected.
                distributed.comm.resolve_address(scheduler)
                client = distributed.Client(scheduler, timeout=_WAIT_SECONDS, set_as_default=False)
                stack.enter_context(client)
            client.wait_for_workers(1, timeout=_WAIT_SECONDS)
        except (OSError, ValueError, TypeError) as error:
            raise DataError(f"cannot use the Dask scheduler {scheduler}: {error}") from None
        try:
            yield _ClusterExecutor(client), min(sum(client.nthreads().values()), MAX_THREADS)
        except (distributed.KilledWorker, distributed.comm.CommClosedError) as error:
            raise DataError(f"the Dask cluster gave up: {error}") from None


class _ClusterExecutor(Executor):
    """Takes calls of the form `partial(function, job, ...)`, and sends each job only once."""

    def __init__(self, client: Any) -> None:
        self._client = client
        self._executor = client.get_executor(pure=False)
        self._sent: dict[Any, tuple[str, Any]] = {}

    def submit(self, call: Callable[..., Any], /, *_: Any, **__: Any) -> Future[Any]:
        assert isinstance(call, partial)
        job, *arguments = call.args
        with warnings.catch_warnings():
            # Dask advises scattering, but scattered data dies with the worker that holds it.
            warnings.filterwarnings("ignore", "Sending large graph")
            if job not in self._sent:
                held = self._client.submit(bytes, _pickled(job), pure=False)
                self._sent[job] = uuid.uuid4().hex, held
            return self._executor.submit(_run, *self._sent[job], _pickled((call.func, arguments)))


def _pickled(value: Any) -> bytes:
    """With absolute paths and with the code of plugins, as a worker has another folder."""
    import cloudpickle

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, item: Any) -> Any:
            if isinstance(item, Path):
                return Path, (os.fspath(item.absolute()),)
            return super().reducer_override(item)

    for name, module in list(sys.modules.items()):
        if name.startswith(_PLUGIN_PREFIX):
            cloudpickle.register_pickle_by_value(module)
    buffer = io.BytesIO()
    Pickler(buffer).dump(value)
    return buffer.getvalue()


def _run(token: str, job: bytes, call: bytes) -> Any:
    import cloudpickle

    with _jobs_lock:
        if token not in _jobs:
            if len(_jobs) >= _MOST_JOBS:
                del _jobs[next(iter(_jobs))]
            _jobs[token] = cloudpickle.loads(job)
        loaded = _jobs[token]
    function, arguments = cloudpickle.loads(call)
    return function(loaded, *arguments)
