"""Calling a kernel from Python. The GIL is released while it runs."""

import ctypes
import functools
from collections.abc import Callable

import numpy as np

from ..layer import Array
from ..threads import COMPILER_LOCK
from .jit import Kernel, function_address
from .target import Target, current_target, host_targets

_POINTER, _INTEGER = ctypes.c_void_p, ctypes.c_int64
_PROTOTYPE = ctypes.CFUNCTYPE(None, _POINTER, _POINTER, _INTEGER, _INTEGER, _POINTER)
# The first base address is always 0, which makes an offset from it an ordinary address.
ABSOLUTE = 0
_ONLY_ABSOLUTE = (_INTEGER * 1)(0)


@functools.lru_cache(maxsize=None, typed=True)
def native(kernel: Kernel, target: Target) -> Callable[..., None]:
    return _PROTOTYPE(function_address(kernel, target))


@functools.cache
def _probe_cpu() -> None:
    """The first look at the CPU loads LLVM, which a fork must not interrupt."""
    with COMPILER_LOCK:
        host_targets()


def address_of(array: Array) -> int:
    return array.ctypes.data


def argument_words(argument: int | float | Array) -> tuple[int, ...]:
    """An array is passed as an address, and a float as its float32 bits."""
    if isinstance(argument, int):
        return (argument,)
    if isinstance(argument, float):
        return (int(np.float32(argument).view(np.int32)),)
    return ABSOLUTE, address_of(argument)


def call(
    kernel: Kernel, *arguments: int | float | Array, units: int = 1, target: Target | None = None
) -> None:
    """Run a kernel on this thread."""
    words = [word for argument in arguments for word in argument_words(argument)]
    _probe_cpu()
    function = native(kernel, target or current_target())
    function((_INTEGER * len(words))(*words), _ONLY_ABSOLUTE, 0, units, None)
