"""The operators that can be converted. Each is a function with PyTorch's argument names."""

from collections.abc import Callable
from typing import Any, TypeVar

from ..builder import Inexpressible

Converter = TypeVar("Converter", bound=Callable[..., Any])

OPERATORS: dict[str, Callable[..., Any]] = {}


def operator(*names: str) -> Callable[[Converter], Converter]:
    """Register a function under these names. A `*` in one stands for 1, 2 and 3."""

    def register(converter: Converter) -> Converter:
        OPERATORS.update({name.replace("*", rank): converter for name in names for rank in "123"})
        return converter

    return register


def require(condition: object, feature: str) -> None:
    if not condition:
        raise Inexpressible(f"ncnn cannot do {feature}")


def per_axis(value: Any, rank: int = 1) -> tuple[Any, ...]:
    """A setting that may be given once for all axes, as a tuple."""
    values = tuple(value) if isinstance(value, tuple | list) else (value,)
    return values * rank if len(values) == 1 else values
