"""The threads of a compiled model, on POSIX and on Windows, as calls in generated code."""

from collections.abc import Iterator
from contextlib import contextmanager

from ..kernels.ir import I32, I64, PTR, Value
from .module import Function
from .platforms import Platform

# Room for a lock or a condition variable of any of the systems.
OPAQUE_BYTES = 128
_INFINITE = -1
_PAGE_BYTES = 4096
_DEEPEST_STACK_BYTES = 64 * 1024


class Posix:
    """`lock` and `alarm` are the addresses of a mutex and of a condition variable."""

    def __init__(self, code: Function, lock: Value, alarm: Value) -> None:
        self.code, self.lock, self.alarm = code, lock, alarm

    def _call(self, name: str, *operands: Value) -> Value:
        return self.code.call(name, operands, I32, 0)

    def prepare(self) -> Value:
        """Whether the lock and the alarm could be made. If so, they must be released."""
        code = self.code
        has_lock = self._call("pthread_mutex_init", self.lock, code.null()).equals(0)
        has_alarm = self._call("pthread_cond_init", self.alarm, code.null()).equals(0)
        with code.when(has_lock.differs(has_alarm)):
            with code.when(has_lock):
                self._call("pthread_mutex_destroy", self.lock)
            with code.when(has_alarm):
                self._call("pthread_cond_destroy", self.alarm)
        return has_lock & has_alarm

    def release(self) -> None:
        self._call("pthread_cond_destroy", self.alarm)
        self._call("pthread_mutex_destroy", self.lock)

    @contextmanager
    def locked(self) -> Iterator[None]:
        self._call("pthread_mutex_lock", self.lock)
        yield
        self._call("pthread_mutex_unlock", self.lock)

    def sleep(self) -> None:
        self._call("pthread_cond_wait", self.alarm, self.lock)

    def wake_all(self) -> None:
        self._call("pthread_cond_broadcast", self.alarm)

    def start(self, handle: Value, function: Value, argument: Value) -> Value:
        """Whether the thread started. Its handle is stored at `handle`."""
        return self._call("pthread_create", handle, self.code.null(), function, argument).equals(0)

    def join(self, handle: Value) -> None:
        self._call("pthread_join", handle.load(PTR), self.code.null())

    def yield_function(self) -> Value:
        return self.code.outside("sched_yield", I32)

    def reserve_stack(self) -> None:
        """Make sure that the kernels' frames can be used."""


class Windows(Posix):
    def prepare(self) -> Value:
        # Zeros are a free lock and an idle condition variable.
        return self.code.constant(0).equals(0)

    def release(self) -> None:
        pass

    @contextmanager
    def locked(self) -> Iterator[None]:
        self.code.call_void("AcquireSRWLockExclusive", self.lock)
        yield
        self.code.call_void("ReleaseSRWLockExclusive", self.lock)

    def sleep(self) -> None:
        forever, flags = (self.code.constant(n, I32) for n in (_INFINITE, 0))
        self._call("SleepConditionVariableSRW", self.alarm, self.lock, forever, flags)

    def wake_all(self) -> None:
        self.code.call_void("WakeAllConditionVariable", self.alarm)

    def start(self, handle: Value, function: Value, argument: Value) -> Value:
        code = self.code
        operands = code.null(), code.constant(0), function, argument, code.constant(0, I32)
        handle.store(code.call("CreateThread", [*operands, code.null()], PTR, 0))
        return handle.load(I64).differs(0)

    def join(self, handle: Value) -> None:
        self._call("WaitForSingleObject", handle.load(PTR), self.code.constant(_INFINITE, I32))
        self._call("CloseHandle", handle.load(PTR))

    def yield_function(self) -> Value:
        return self.code.outside("SwitchToThread", I32)

    def reserve_stack(self) -> None:
        """A stack grows only page by page, and MSVC and MinGW name their helpers for it apart."""
        top = self.code.stack(I64)
        with self.code.loop(0, _DEEPEST_STACK_BYTES, _PAGE_BYTES) as depth:
            self.code.value(f"load volatile i64, {top + depth * -1}", I64)


def threads_of(platform: Platform) -> type[Posix]:
    return Windows if platform.system == "windows" else Posix
