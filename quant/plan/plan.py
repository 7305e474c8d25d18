"""A decision for each layer, checked against the faults of stock ncnn."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np

from ...runtime.compatibility.rule import KeepFloat, Shapes
from ...runtime.compatibility.rules import broken_rules
from ...runtime.errors import DataError
from ...runtime.graph import Graph
from ...runtime.layer import Layer
from ...runtime.layers.convolution import Convolution
from ...runtime.layers.products import SelfScaling
from ...runtime.layers.weighted import REQUANTIZE, Quantizable
from ...runtime.shapes import partial_shapes
from ..analysis.histogram import Histogram
from .decisions import Decision, FloatLayer, Int8Layer, plannable_layers


@dataclass(frozen=True)
class Plan:
    """`make_plan` makes one, so every Plan is final."""

    # The float model that it is for.
    graph: Graph = field(repr=False)
    # By layer name, in the model's order.
    layers: Mapping[str, Decision]
    # The convolutions that requantize, each with the input scale that all of its readers have.
    output_scales: Mapping[str, float]
    # What was measured at each layer's input, where that is known.
    histograms: Mapping[str, Histogram] = field(default_factory=dict, repr=False)

    @property
    def int8_layers(self) -> dict[str, Int8Layer]:
        return {name: item for name, item in self.layers.items() if isinstance(item, Int8Layer)}

    @property
    def float_reasons(self) -> dict[str, str]:
        return {n: item.reason for n, item in self.layers.items() if isinstance(item, FloatLayer)}

    def check_is_for(self, graph: Graph) -> None:
        mine, theirs = plannable_layers(self.graph), plannable_layers(graph)
        if len(mine) != len(theirs) or not all(map(_same_weights, mine, theirs)):
            raise DataError(
                "this plan is for another model. The plan of `quantize` belongs to a rewritten "
                "one: save its result, or use `calibrate` for the model as it is."
            )


def _same_weights(a: Layer, b: Layer) -> bool:
    if (a.name, a.weights.keys()) != (b.name, b.weights.keys()):
        return False
    return all(np.array_equal(array, b.weights[key]) for key, array in a.weights.items())


def make_plan(
    graph: Graph,
    decisions: Mapping[str, Decision],
    keep_blobs: Iterable[str] = (),
    histograms: Mapping[str, Histogram] | None = None,
    shapes: Shapes | None = None,
) -> Plan:
    """`decisions`, but float wherever stock ncnn would go wrong. `keep_blobs` stay float."""
    layers = plannable_layers(graph)
    final = {x.name: decisions.get(x.name, FloatLayer("it has no scales")) for x in layers}
    kept = {graph.origin(blob) for blob in (*keep_blobs, *graph.output_names)}
    shapes = {**partial_shapes(graph, {}), **(shapes or {})}
    # A layer that turns float stops the one before it from requantizing, which may break a rule.
    while True:
        int8 = {x: item for x in layers if isinstance(item := final[x.name], Int8Layer)}
        output_scales = _output_scales(graph, int8, kept)
        unsafe = {
            x.name: FloatLayer(rule.reason)
            for x, item in int8.items()
            for rule in broken_rules(_sketch(x, item, x.name in output_scales), shapes, KeepFloat)
        }
        if not unsafe:
            return Plan(graph, final, output_scales, histograms or {})
        final |= unsafe


def _output_scales(
    graph: Graph, int8: Mapping[Layer, Int8Layer], kept: set[str]
) -> dict[str, float]:
    scales: dict[Layer, float | None] = {
        x: item.input_scale for x, item in int8.items() if isinstance(x, Convolution)
    }
    found = {}
    for layer in scales:
        wanted = {scales.get(reader) for reader in graph.readers(layer.outputs[0])}
        if layer.outputs[0] not in kept and len(wanted) == 1 and (scale := wanted.pop()):
            found[layer.name] = scale
    return found


def _sketch(layer: Layer, decision: Int8Layer, requantizes: bool) -> Layer:
    """The layer with the keys and the input scale of its int8 form. Rounding weights is slow."""
    layer = layer.copy()
    assert isinstance(layer, Quantizable | SelfScaling)
    layer.int8_scale_term = REQUANTIZE + 1 if requantizes else 1
    layer.weights["input_scale"] = np.array([decision.input_scale or 1], np.float32)
    return layer
