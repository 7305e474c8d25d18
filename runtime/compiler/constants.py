"""Things computed from weights, kept for as long as the weights live."""

import weakref
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import numpy as np

from ..kernels.calling import address_of
from ..kernels.ir import CACHE_LINE
from ..layer import Array, Shape

T = TypeVar("T")

_by_owner: dict[int, dict[Hashable, Any]] = {}


def derived(weight: Array, purpose: Hashable, make: Callable[[], T]) -> T:
    """`make()`, computed once for all plans and Nets that see the same memory in the same way.

    The result must not be a view of `weight`, or neither would ever be freed.
    """
    owner = weight.base if isinstance(weight.base, np.ndarray) else weight
    if id(owner) not in _by_owner:
        _by_owner[id(owner)] = {}
        weakref.finalize(owner, _by_owner.pop, id(owner), None)
    known = _by_owner[id(owner)]
    key = (address_of(weight), weight.shape, weight.strides, purpose)
    if key not in known:
        known[key] = make()
    return known[key]


def freeze(weight: Array) -> None:
    """Make writing into it an error, since what was derived from it would not follow."""
    weight.flags.writeable = False
    if isinstance(weight.base, np.ndarray):
        weight.base.flags.writeable = False


def aligned_empty(shape: Shape, dtype: Any) -> Array:
    """An array that starts on a cache line, so that no vector straddles two."""
    size = np.dtype(dtype).itemsize
    for length in shape:
        size *= length
    memory = np.empty(size + CACHE_LINE, np.uint8)
    return np.ndarray(shape, dtype, memory, -address_of(memory) % CACHE_LINE)
