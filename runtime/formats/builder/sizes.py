"""Sizes that are known only at run time, such as the width of a text line."""

import math
import operator
from collections.abc import Callable, Iterable
from typing import Any

from ...errors import ModelError


class Inexpressible(ModelError):
    """ncnn's layers cannot do this."""


class NeedsShape(Inexpressible):
    """ncnn's layers could do this if the input size were fixed."""

    def __init__(self) -> None:
        super().__init__("ncnn cannot do this at a size that varies")


# The operators of ncnn's shape expressions.
_OPERATORS: dict[str, Callable[..., Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": lambda a, b: a / (b or 1),
    "//": lambda a, b: int(a / (b or 1)),
    "min": min,
    "max": max,
    "floor": math.floor,
    "ceil": math.ceil,
    "trunc": math.trunc,
}
# Unrelated input sizes, round and odd. Two Sizes that agree at all of them are the same size.
_TRIALS = ((1024, 512), (331, 74), (1550, 133), (4099, 1001), (717, 190))


class Size:
    """A size as a formula over the sizes of blobs, with its value at each trial input size.

    `formula` is ("blob", name, axis letter), or an operator followed by its operands.
    """

    def __init__(self, samples: Iterable[Any], formula: tuple[Any, ...] = ()) -> None:
        self.samples = tuple(samples)
        self.formula = formula

    @classmethod
    def free(cls, index: int) -> "Size":
        """The `index`th independent size of a model's inputs."""
        return cls(first + index * step for first, step in _TRIALS)

    def blobs(self) -> list[str]:
        """The blobs that the formula reads."""
        if self.formula[:1] == ("blob",):
            return [self.formula[1]]
        return [blob for item in self.formula if isinstance(item, Size) for blob in item.blobs()]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Size) and self.samples == other.samples

    def __hash__(self) -> int:
        return hash(self.samples)

    def __repr__(self) -> str:
        return "?"

    def __index__(self) -> int:
        raise NeedsShape

    def __add__(self, other: "Dim") -> "Dim":
        return self if other == 0 else calculate("+", self, other)

    def __mul__(self, other: "Dim") -> "Dim":
        if other == 0:
            return other
        return self if other == 1 else calculate("*", self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __sub__(self, other: "Dim") -> "Dim":
        return calculate("-", self, other)

    def __rsub__(self, other: "Dim") -> "Dim":
        return calculate("-", other, self)

    def __floordiv__(self, other: "Dim") -> "Dim":
        return self if other == 1 else calculate("//", self, other)

    def __rfloordiv__(self, other: "Dim") -> "Dim":
        return calculate("//", other, self)


Dim = int | Size
Dims = tuple[Dim, ...]


def is_fixed(*dims: Any) -> bool:
    return not any(isinstance(dim, Size) for dim in dims)


def product(dims: Iterable[Dim]) -> Dim:
    result: Dim = 1
    for dim in dims:
        result = result * dim
    return result


def derived(function: Callable[..., Any], *dims: Any) -> Any:
    """`function` of the sizes. A varying result has no formula until a blob has that size."""
    if is_fixed(*dims):
        return function(*dims)
    columns = [dim.samples if isinstance(dim, Size) else (dim,) * len(_TRIALS) for dim in dims]
    return Size(map(function, *columns))


def decided(test: Callable[..., Any], *dims: Any) -> bool:
    """The answer to `test`, which must be the same at every input size."""
    answer = derived(test, *dims)
    answers = set(map(bool, answer.samples if isinstance(answer, Size) else [answer]))
    if len(answers) > 1:
        raise NeedsShape
    return answers.pop()


def calculate(name: str, *operands: Any) -> Any:
    """Apply an operator of ncnn's shape expressions to sizes and numbers."""
    result = derived(_OPERATORS[name], *operands)
    if not isinstance(result, Size):
        return result
    cancels = name in ("-", "/", "//") and all(isinstance(item, Size) for item in operands)
    if cancels and len(set(result.samples)) == 1:
        return result.samples[0]
    return Size(result.samples, (name, *operands))


def expression(dims: Iterable[Any], blobs: list[str]) -> str:
    """ncnn's text for a list of sizes. The blobs that it refers to are added to `blobs`."""

    def spell(dim: Any) -> str:
        if not isinstance(dim, Size):
            return f"{dim:.8f}" if isinstance(dim, float) else str(dim)
        if not dim.formula:
            raise NeedsShape
        name, *operands = dim.formula
        if name != "blob":
            return f"{name}({','.join(map(spell, operands))})"
        if operands[0] not in blobs:
            blobs.append(operands[0])
        return f"{blobs.index(operands[0])}{operands[1]}"

    text = ",".join(map(spell, dims))
    # ncnn reads strings of 255 bytes, and blob numbers of one digit.
    if len(text) > 255 or len(blobs) > 10:
        raise NeedsShape
    return text
