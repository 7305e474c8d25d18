"""How a fault of stock ncnn is declared: a condition, the builds, and a remedy."""

import itertools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import IntFlag
from functools import cached_property
from typing import Any

from ..graph import Graph
from ..layer import Layer, PartialShape
from ..layers.wiring import Input
from ..shapes import id_blobs, partial_shapes
from .limits import exceeds_fp16
from .releases import OLDEST_RELEASE

Shapes = Mapping[str, PartialShape]


class Off(IntFlag):
    """What key 31, a layer's `feature_mask`, switches off."""

    FP16_ARITHMETIC = 1
    FP16_STORAGE = 2
    BF16_STORAGE = 4
    VULKAN = 16
    SGEMM = 32
    WINOGRAD = 64
    # Without fp16 storage a layer cannot read fp16, so all layers before it need this too.
    FP16 = FP16_ARITHMETIC | FP16_STORAGE | VULKAN


class Context:
    """What a condition may ask about the model around a layer."""

    def __init__(
        self, graph: Graph, shapes: Shapes | None = None, release: int | None = None
    ) -> None:
        """A `release` that the user names is the oldest that has to run the model."""
        self.graph, self.release = graph, release or OLDEST_RELEASE
        self._shapes = {**partial_shapes(graph, {}), **(shapes or {})}

    def shape(self, blob: str) -> PartialShape:
        return self._shapes.get(blob) or self._shapes.get(self.graph.origin(blob), ())

    def width(self, layer: Layer) -> int | None:
        """Of its output."""
        return self.shape(layer.outputs[0])[-1]

    def readers(self, layer: Layer) -> list[Layer]:
        return self.graph.readers(layer.outputs[0])

    def input_rank(self, layer: Layer) -> int:
        """0 where it is unknown."""
        return len(self.shape(layer.inputs[0]))

    @cached_property
    def ahead_of_int8(self) -> set[Layer]:
        """In a model that the GPU cannot run whole, the layers before the first calibrated one."""
        if not any(x.is_int8 or x.feature_mask & Off.VULKAN for x in self.graph if x.inputs):
            return set()
        layers = (layer for layer in self.graph if not isinstance(layer, Input))
        return set(itertools.takewhile(lambda x: not (x.is_int8 and x.needs_calibration), layers))

    @cached_property
    def id_blobs(self) -> set[str]:
        return id_blobs(self.graph)

    @cached_property
    def exceeds_fp16(self) -> bool:
        return any(map(exceeds_fp16, self.graph))


@dataclass(frozen=True)
class KeepFloat:
    description: str = "it stays float"


@dataclass(frozen=True)
class Avoid:
    """Whatever makes such layers steers clear of the fault, as `description` says."""

    description: str


@dataclass(frozen=True)
class Mask:
    bits: Off

    @property
    def description(self) -> str:
        return f"it sets `31={int(self.bits)}`"


@dataclass(frozen=True)
class Rewrite:
    """`layers` gives those that do the same as the faulty one. The last has its outputs."""

    description: str
    layers: Callable[[Any, Context], list[Layer]]


@dataclass(frozen=True)
class Needs:
    """The file names this as its oldest release. With an older `--ncnn`, int8 stays float."""

    release: int

    @property
    def description(self) -> str:
        return f"the file needs {self.release}"


@dataclass(frozen=True)
class Rule:
    # What a model holds, what then happens, and in which builds.
    construct: str
    fault: str
    builds: str
    remedy: KeepFloat | Avoid | Mask | Rewrite | Needs
    layer_types: type[Layer] | tuple[type[Layer], ...]
    condition: Callable[[Any, Context], object]
    # The first release without the fault.
    fixed_in: int | None = None

    def applies(self, layer: Layer, context: Context) -> bool:
        if not isinstance(layer, self.layer_types) or context.release >= (
            self.fixed_in or math.inf
        ):
            return False
        if isinstance(self.remedy, Mask) and self.remedy.bits in Off(layer.feature_mask & 127):
            return False
        return bool(self.condition(layer, context))

    @property
    def reason(self) -> str:
        return f"{self.construct}: {self.fault} ({self.builds})"
