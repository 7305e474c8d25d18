"""A decision for each layer, checked against the faults of stock ncnn."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from ...runtime.compatibility.releases import DEFAULT_RELEASE
from ...runtime.compatibility.remedies import layer_release
from ...runtime.compatibility.rule import Context, KeepFloat, Rewrite, Shapes
from ...runtime.compatibility.rules import broken_rules
from ...runtime.errors import DataError
from ...runtime.graph import Graph
from ...runtime.layer import Layer
from ...runtime.layers.convolution import Convolution
from ...runtime.layers.products import SelfScaling
from ...runtime.layers.weighted import REQUANTIZE, Quantizable
from ..analysis.costs import multiply_adds, weight_count
from ..analysis.histogram import Histogram
from ..analysis.shapes import stated_shapes
from .decisions import Decision, FloatLayer, Int8Layer, plannable_layers

# A default may need a newer ncnn for the sake of this share of the weights or multiply-adds.
_WORTH_A_RELEASE = 0.2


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
    shapes: Shapes = field(default_factory=dict, repr=False)
    # The release that the user asked for.
    release: int | None = None
    # The blobs whose values are not those of the user's model.
    rescaled: frozenset[str] = frozenset()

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
    release: int | None = None,
) -> Plan:
    """`decisions`, but float wherever stock ncnn would go wrong. `keep_blobs` stay float.

    Layers are int8 only if `release` runs them so. None stands for `default_release`.
    """
    layers = plannable_layers(graph)
    final = {x.name: decisions.get(x.name, FloatLayer("it has no scales")) for x in layers}
    kept = {graph.origin(blob) for blob in (*keep_blobs, *graph.output_names)}
    shapes = shapes or stated_shapes(graph)
    context = Context(graph, shapes)
    newest = release or default_release(context, shapes)
    # What will be rewritten may no longer read its input directly.
    kept |= {graph.origin(x.inputs[0]) for x in layers if any(broken_rules(x, context, Rewrite))}
    # A layer that turns float stops the one before it from requantizing, which may break a rule.
    while True:
        int8 = {x: item for x in layers if isinstance(item := final[x.name], Int8Layer)}
        output_scales = _output_scales(graph, int8, kept)
        unsafe = {
            x.name: FloatLayer(reason)
            for x, item in int8.items()
            if (reason := _obstacle(sketch(x, item, x.name in output_scales), context, newest))
        }
        if not unsafe:
            return Plan(graph, final, output_scales, histograms or {}, shapes, release)
        final |= unsafe


def default_release(context: Context, shapes: Shapes) -> int:
    """The model's own oldest release, unless a newer one lets much of it be int8."""
    graph = context.graph
    own = max(layer_release(layer, context) for layer in graph)
    int8 = Int8Layer((), 1.0)
    needs = {x: layer_release(sketch(x, int8), context) for x in graph if x.has_int8_form}
    newer = [x for x, release in needs.items() if own < release <= DEFAULT_RELEASE]
    known = {blob: tuple(filter(None, x)) for blob, x in shapes.items() if x and all(x)}
    for measure in (weight_count, partial(multiply_adds, shapes=known)):
        if sum(map(measure, newer)) > _WORTH_A_RELEASE * sum(map(measure, graph)):
            return max(needs[layer] for layer in newer)
    return own


def _obstacle(layer: Layer, context: Context, release: int) -> str | None:
    if rule := next(broken_rules(layer, context, KeepFloat), None):
        return rule.reason
    if (needed := layer_release(layer, context)) > release:
        return f"in int8 it needs ncnn {needed}: allow that with --ncnn {needed}"
    return None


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


def sketch(layer: Layer, decision: Int8Layer, requantizes: bool = False) -> Layer:
    """The layer with the keys and the input scale of its int8 form. Rounding weights is slow."""
    layer = layer.copy()
    assert isinstance(layer, Quantizable | SelfScaling)
    layer.int8_scale_term = REQUANTIZE + 1 if requantizes else 1
    layer.weights["input_scale"] = np.array([decision.input_scale or 1], np.float32)
    return layer
