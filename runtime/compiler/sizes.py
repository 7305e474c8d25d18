"""Sizes that may change from run to run, so that one trace serves many.

A `Size` acts as the int of the run that is being traced, and records the arithmetic that is done
with it. Whenever code looks at its value, by a comparison or by handing it to `range` or NumPy,
the outcome is recorded as a guard. For other sizes the record is replayed. If every guard holds,
the trace would have taken the same path, so its results are the replayed ones.

Code that knows nothing of this is therefore still right, but it may narrow the sizes that a trace
serves, at worst to one. `per_size` keeps a computation from doing that.
"""

import functools
import math
import operator
from collections.abc import Callable, Hashable, Sequence
from types import NoneType
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np

from ..layer import Array

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])


# Where its result goes, a function, and what picks its operands from the values. A plain tuple
# unpacks twice as quickly as a named one.
_Operation = tuple[int, Callable[..., Any], Callable[[list[Any]], Sequence[Any]]]


class Recording:
    """Operations on a table of values, which starts with the sizes of the inputs."""

    def __init__(self, sizes: Sequence[int]) -> None:
        self._values: list[Any] = list(sizes)
        self._operations: list[_Operation] = []
        self._guards: set[int] = set()
        self._constants: dict[Hashable, int] = {}
        # Layers repeat each other's arithmetic, which is recorded once.
        self._results: dict[Hashable, Symbol] = {}
        self.answers: dict[Hashable, Any] = {}
        self.inputs = [cast(int, Size(self, slot, size)) for slot, size in enumerate(sizes)]

    def apply(self, function: Callable[..., Any], operands: Sequence[Any]) -> "Symbol":
        slots = tuple([x.slot if isinstance(x, Symbol) else self._constant(x) for x in operands])
        if (result := self._results.get((function, slots))) is None:
            value = function(*[self._values[slot] for slot in slots])
            kind = Size if isinstance(value, int | float) else Symbol
            result = self._results[function, slots] = kind(self, len(self._values), value)
            self._values.append(value)
            picked = slots if len(slots) > 1 else [slice(slots[0], slots[0] + 1)]
            self._operations.append((result.slot, function, operator.itemgetter(*picked)))
        return result

    def _constant(self, value: Hashable) -> int:
        slot = self._constants.setdefault((type(value), value), len(self._values))
        if slot == len(self._values):
            self._values.append(value)
        return slot

    def guard(self, symbol: "Symbol") -> Any:
        self._guards.add(symbol.slot)
        return symbol.value

    def replay(self, sizes: Sequence[int]) -> "Values | None":
        """The values for these sizes, or None if a guard fails."""
        values, guards = self._values.copy(), self._guards
        if any(slot in guards and size != values[slot] for slot, size in enumerate(sizes)):
            return None
        values[: len(sizes)] = sizes
        for result, function, operands in self._operations:
            value = function(*operands(values))
            if result in guards and value != values[result]:
                return None
            values[result] = value
        return Values(values)


class Values(NamedTuple):
    table: list[Any]

    def of(self, item: T) -> T:
        """`item` with a value for each symbol, in nested tuples too."""
        if isinstance(item, Symbol):
            return cast(T, self.table[item.slot])
        if isinstance(item, tuple):
            return cast(T, tuple.__new__(type(item), [self.of(part) for part in item]))
        return item


class Symbol:
    """Anything that is computed from sizes. `value` is what it is in the run being traced."""

    __slots__ = ("recording", "slot", "value")

    def __init__(self, recording: Recording, slot: int, value: Any) -> None:
        self.recording, self.slot, self.value = recording, slot, value


def _operator(
    function: Callable[[Any, Any], Any], neutral: int | None = None, reflected: bool = False
) -> Callable[["Size", Any], Any]:
    def compute(self: "Size", other: Any) -> Any:
        other = other.item() if isinstance(other, np.integer) else other
        if type(other) is int and other == neutral:
            return self
        if not isinstance(other, int | float):
            # Such as an array, or a list to repeat.
            return function(other, settled(self)) if reflected else function(settled(self), other)
        result = self.recording.apply(function, (other, self) if reflected else (self, other))
        return settled(result) if isinstance(result.value, bool) else result

    def method(self: "Size", other: Any) -> Any:
        # Nearly all calls repeat an earlier one, and they are most of what a trace does.
        if type(other) is int:
            key: Hashable = (method, self.slot, other)
        elif type(other) is Size:
            key = (method, self.slot, None, other.slot)
        else:
            return compute(self, other)
        answers = self.recording.answers
        if key not in answers:
            answers[key] = compute(self, other)
        return answers[key]

    return method


class Size(Symbol):
    """A number. It is not an `int`, since C would then read it without leaving a guard."""

    __slots__ = ()

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Python code that asks `isinstance` must take the same path as with the number."""
        return type(self.value)

    __add__ = _operator(operator.add, 0)
    __sub__ = _operator(operator.sub, 0)
    __mul__ = _operator(operator.mul, 1)
    __floordiv__ = _operator(operator.floordiv)
    __truediv__ = _operator(operator.truediv)
    __mod__ = _operator(operator.mod)
    __radd__ = _operator(operator.add, 0, reflected=True)
    __rsub__ = _operator(operator.sub, reflected=True)
    __rmul__ = _operator(operator.mul, 1, reflected=True)
    __rfloordiv__ = _operator(operator.floordiv, reflected=True)
    __rtruediv__ = _operator(operator.truediv, reflected=True)
    __rmod__ = _operator(operator.mod, reflected=True)
    __lt__, __le__ = _operator(operator.lt), _operator(operator.le)
    __gt__, __ge__ = _operator(operator.gt), _operator(operator.ge)
    _equals = _operator(operator.eq)

    def __eq__(self, other: Any) -> Any:
        if other is self or type(other) in (tuple, str, NoneType):
            return other is self
        equal = self._equals(other)
        if type(other) is Size and equal and type(self.value) is type(other.value):
            # From here on they are one, and so is all that is computed from either.
            self.slot = other.slot = min(self.slot, other.slot)
        return equal

    def __ne__(self, other: Any) -> Any:
        return (self == other) ^ True

    def __hash__(self) -> int:
        """Unlike the int's, so that a cache never gives one for the other."""
        return hash((id(self.recording), self.value))

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __neg__(self) -> Any:
        return 0 - self

    def __abs__(self) -> Any:
        return self.recording.apply(abs, [self])

    def __ceil__(self) -> Any:
        return self.recording.apply(math.ceil, [self])

    def __floor__(self) -> Any:
        return self.recording.apply(math.floor, [self])

    def __trunc__(self) -> Any:
        return self.recording.apply(math.trunc, [self])

    def __index__(self) -> int:
        return operator.index(self.recording.guard(self))

    def __int__(self) -> int:
        return int(self.recording.guard(self))

    def __float__(self) -> float:
        return float(self.recording.guard(self))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.recording.guard(self), dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> Any:
        # NumPy gives a Python number the type of the array that it meets.
        return getattr(ufunc, method)(*map(settled, operands), **options)

    def __repr__(self) -> str:
        return repr(self.recording.guard(self))


def is_free(number: object) -> bool:
    return isinstance(number, Symbol)


def settled(item: T) -> T:
    """The plain value. The trace then serves only sizes for which it comes out the same."""
    return cast(T, item.recording.guard(item)) if isinstance(item, Symbol) else item


def example(item: T) -> T:
    """The plain value, with no guard: for choices that affect nothing but speed."""
    return item.value if isinstance(item, Symbol) else item


def per_size(function: F) -> F:
    """Let a pure function of hashable arguments run anew for each size, rather than be traced."""

    @functools.wraps(function)
    def call(*arguments: Any) -> Any:
        for argument in arguments:
            if isinstance(argument, Symbol):
                return argument.recording.apply(function, arguments)
        return function(*arguments)

    return cast(F, call)


smaller, larger = per_size(min), per_size(max)


@per_size
def if_larger(size: int, other: int, then: int, otherwise: int) -> int:
    return then if size > other else otherwise


def int64_array(*words: Any) -> Array:
    """Most words are the same for all sizes, and the others repeat, so a replay sets only a few."""
    free = {at: word for at, word in enumerate(words) if type(word) is Size}
    fixed = np.array(list(map(example, words)) if free else words, np.int64)
    if not free:
        return fixed
    distinct = {word.slot: word for word in free.values()}
    order = {slot: index for index, slot in enumerate(distinct)}
    places, picks = np.array([(at, order[x.slot]) for at, x in free.items()]).T

    @per_size
    def filled(*values: Any) -> Array:
        array = fixed.copy()
        array[places] = np.array(values, np.int64)[picks]
        return array

    return filled(*distinct.values())


def surely_equal(first: Sequence[object], second: Sequence[object]) -> bool:
    """Sizes that differ in the traced run leave no guard: for where a "no" is always safe."""
    return list(map(example, first)) == list(map(example, second)) and first == second
