"""What can be decided for one layer, and which layers there are to decide on."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

import numpy as np

from ...runtime.errors import DataError, ModelError, suggestion
from ...runtime.graph import Graph
from ...runtime.layer import LAYER_TYPES, Array, Layer
from ...runtime.layers.primitives import INT8_MAX
from ...runtime.layers.weighted import MAX_WEIGHT_SCALE, Quantizable, Weighted
from ..data.labels import some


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
    # The same for the types with several matrices, by the name of each weight.
    fitted: Mapping[str, Array] = field(default_factory=dict)

    def apply(self, layer: Layer) -> Layer:
        """The int8 form of `layer`. It takes and gives float blobs."""
        layer = layer.to_int8(self.weight_scales, self.input_scale)
        for name, values in self.fitted.items():
            layer.weights[name] = values.reshape(layer.weights[name].shape)
        if self.weight is not None:
            layer.weights["weight"] = self.weight.reshape(layer.weights["weight"].shape)
        if self.bias is not None and isinstance(layer, Quantizable):
            layer.bias_term, layer.weights["bias"] = 1, np.asarray(self.bias, np.float32)
        return layer


@dataclass(frozen=True)
class FloatLayer:
    reason: str


Decision = Int8Layer | FloatLayer


def input_scale(threshold: float) -> float:
    """The scale for a threshold. An input that was always zero is given the range ±1."""
    return float(np.float32(min(INT8_MAX / (threshold or 1), MAX_WEIGHT_SCALE)))


def calibrated_layers(layers: Iterable[Layer]) -> list[Quantizable]:
    """Those whose int8 form needs an input scale."""
    return [x for x in layers if isinstance(x, Quantizable) and x.has_stored_weight]


def plannable_layers(graph: Graph) -> list[Layer]:
    """The layers that a plan decides on. It refuses a model that a plan cannot describe."""
    check_float(graph)
    layers = [layer for layer in graph if layer.has_int8_form]
    for name, count in Counter(layer.name for layer in layers).items():
        if count > 1:
            raise ModelError(
                f"{count} layers that need scales are all named {name}, so a table cannot tell "
                "them apart. Rename them in the .param, or use `ncnnq quantize`."
            )
    return layers


def group_reasons(reasons: Mapping[str, str]) -> dict[str, list[str]]:
    """The names of the float layers by their reason, from the commonest on."""
    groups: dict[str, list[str]] = {}
    for name, reason in reasons.items():
        # Each layer that is too noisy has its own figure.
        shared = "int8 costs too much accuracy" if reason.endswith(" dB") else reason
        groups.setdefault(shared, []).append(name)
    return dict(sorted(groups.items(), key=lambda item: -len(item[1])))


def float_lines(reasons: Mapping[str, str]) -> list[str]:
    """A line for each reason, with its first few layers."""
    return [f"float: {some(names)}: {reason}" for reason, names in group_reasons(reasons).items()]


def with_unique_names(graph: Graph) -> Graph:
    """A copy in which no two layers with an int8 form share a name."""
    graph, seen = graph.copy(), set()
    for layer in (layer for layer in graph if layer.has_int8_form):
        if layer.name in seen:
            layer.name = graph.unused_name(layer.name)
        seen.add(layer.name)
    return graph


def check_float(graph: Graph) -> None:
    for layer in graph:
        if layer.is_quantized or any(x.dtype == np.int8 for x in layer.weights.values()):
            raise layer.error("it is already int8. Start from the float model")


def matching_layers(
    layers: Iterable[Layer], patterns: Iterable[str], source_types: Mapping[str, str] | None = None
) -> list[str]:
    """The names of the layers whose name or type fits a pattern, such as `head.*` or `Gemm`."""
    # The optimizer may give a weighted layer a type that has an int8 form.
    weighted = [x for x in layers if x.has_int8_form or isinstance(x, Weighted)]
    types = source_types or {}
    labels = {x.name: (x.name, x.type_name, types.get(x.name, x.name)) for x in weighted}
    # A script may name these for any model, as older releases lack their int8 form.
    optional = [k for k, x in LAYER_TYPES.items() if x.has_int8_form and not x.needs_calibration]
    found: list[str] = []
    for pattern in patterns:
        names = [
            name
            for name, words in labels.items()
            if any(word == pattern or fnmatchcase(word, pattern) for word in words)
        ]
        if not names and pattern not in optional:
            hint = suggestion(pattern, [word for words in labels.values() for word in words])
            raise DataError(f"no layer that could be int8 has the name or type {pattern}{hint}")
        found += names
    return list(dict.fromkeys(found))
