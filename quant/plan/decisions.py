"""The decision for each layer, as data: its scales, or the reason it stays float."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING

import numpy as np

from ...runtime.errors import DataError, ModelError, suggestion
from ...runtime.graph import Graph
from ...runtime.layer import Array, Layer
from ...runtime.layers.convolution import Convolution
from ...runtime.layers.weighted import Quantizable
from .weight_only import WEIGHT_ONLY_TYPES

if TYPE_CHECKING:
    from ..calibration.histogram import Histogram


@dataclass(frozen=True, eq=False)
class Int8Layer:
    # The table's rows NAME_param_0, NAME_param_1 ... Convolutions and inner products have one,
    # with a scale per filter (ConvolutionDepthWise: per group).
    weight_scales: tuple[Array, ...]
    # None for the types that scale their input at run time.
    input_scale: float | None = None
    # What a table cannot say: int8 weights that are already rounded, and a corrected bias.
    weight: Array | None = None
    bias: Array | None = None


@dataclass(frozen=True)
class FloatLayer:
    reason: str


@dataclass
class Plan:
    """Decisions by layer name, in the model's order. A layer without one stays float."""

    layers: dict[str, Int8Layer | FloatLayer] = field(default_factory=dict)
    # What was measured at each layer's input, by layer name, where that is known.
    histograms: "dict[str, Histogram]" = field(default_factory=dict, repr=False)

    @property
    def int8_layers(self) -> dict[str, Int8Layer]:
        return {name: item for name, item in self.layers.items() if isinstance(item, Int8Layer)}

    @property
    def float_reasons(self) -> dict[str, str]:
        return {n: item.reason for n, item in self.layers.items() if isinstance(item, FloatLayer)}

    def keeping_float(self, names: Iterable[str], reason: str) -> "Plan":
        """A copy in which these layers stay float."""
        return Plan(self.layers | dict.fromkeys(names, FloatLayer(reason)), self.histograms)


def has_int8_form(layer: Layer) -> bool:
    return isinstance(layer, (Quantizable, *WEIGHT_ONLY_TYPES))


def is_int8(layer: Layer) -> bool:
    return bool(getattr(layer, "int8_scale_term", 0))


def plannable_layers(graph: Graph) -> list[Layer]:
    """The layers that a plan decides on. It refuses a model that a plan cannot describe."""
    check_float(graph)
    layers = [layer for layer in graph if has_int8_form(layer)]
    for name, count in Counter(layer.name for layer in layers).items():
        if count > 1:
            raise ModelError(
                f"{count} layers that need scales are all named {name}, so a table cannot tell "
                "them apart. Rename them in the .param, or use `ncnnq quantize`."
            )
    return layers


def with_unique_names(graph: Graph) -> Graph:
    """A copy in which no two layers with an int8 form share a name."""
    graph, seen = graph.copy(), set()
    for layer in filter(has_int8_form, graph):
        if layer.name in seen:
            layer.name = graph.unused_name(layer.name)
        seen.add(layer.name)
    return graph


def check_float(graph: Graph) -> None:
    for layer in graph:
        if is_int8(layer) or any(array.dtype == np.int8 for array in layer.weights.values()):
            raise layer.error("it is already int8. Start from the float model")


def obstacle(layer: Layer) -> str | None:
    """Why stock ncnn could not run this layer correctly in int8, if there is a reason."""
    if isinstance(layer, Quantizable) and not layer.has_stored_weight:
        return "its weights arrive at run time"
    if isinstance(layer, Convolution) and layer.pad_value and any(map(any, layer.pads)):
        return "ncnn does not scale a pad value other than 0"
    return None


def matching_layers(layers: Iterable[Layer], patterns: Iterable[str]) -> list[str]:
    """The names of the layers whose name or type fits a pattern, such as `head.*` or `Gemm`."""
    labels = [(layer.name, layer.type_name) for layer in layers]
    found: list[str] = []
    for pattern in patterns:
        names = [
            pair[0] for pair in labels if any(x == pattern or fnmatchcase(x, pattern) for x in pair)
        ]
        if not names and pattern not in [kind.__name__ for kind in WEIGHT_ONLY_TYPES]:
            hint = suggestion(pattern, [label for pair in labels for label in pair])
            raise DataError(f"no layer that could be int8 has the name or type {pattern}{hint}")
        found += names
    return list(dict.fromkeys(found))
