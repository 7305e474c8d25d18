"""How a fault of stock ncnn is declared: a condition, the builds, and a remedy."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from ..layer import Layer, PartialShape

Shapes = Mapping[str, PartialShape]


@dataclass(frozen=True)
class KeepFloat:
    """The layer is not made int8."""

    description: str = "it stays float"


@dataclass(frozen=True)
class Avoid:
    """Whatever makes such layers steers clear of the fault, as `description` says."""

    description: str


Remedy = KeepFloat | Avoid


@dataclass(frozen=True)
class Rule:
    # What a model holds, what then happens, and in which builds.
    construct: str
    fault: str
    builds: str
    remedy: Remedy
    layer_type: type[Layer]
    condition: Callable[[Any, Shapes], object]

    def applies(self, layer: Layer, shapes: Shapes) -> bool:
        return isinstance(layer, self.layer_type) and bool(self.condition(layer, shapes))

    @property
    def reason(self) -> str:
        return f"{self.construct}: {self.fault} ({self.builds})"
