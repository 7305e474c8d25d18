"""The float model while `auto` rewrites it, and the ways in which each layer could run."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from ...runtime.compatibility.rule import Shapes
from ...runtime.graph import Graph
from ...runtime.layer import Array, Layer, Shape
from ...runtime.layers.convolution import Convolution
from ...runtime.layers.products import SelfScaling
from ...runtime.layers.recurrent import Embed
from ...runtime.layers.weighted import Quantizable
from ...runtime.threads import Item, Result, ordered_map
from ..analysis.scoring import Scorer
from ..analysis.shapes import ranks_only
from ..calibration.collect import Statistics
from ..calibration.observer import Observation
from ..data.samples import Samples
from ..latency import DEFAULT_TARGET, TARGETS, Target
from ..parallel.mapping import Progress
from ..plan.decisions import Decision, FloatLayer, Int8Layer, calibrated_layers, plannable_layers
from ..plan.plan import Plan, make_plan
from .noise_model import NoiseModel, QParams, best_qparams
from .token_layer import Adapter, TokenLayer


@dataclass
class Problem:
    """A float model, what its samples showed, and what the user has settled."""

    graph: Graph
    shapes: dict[str, Shape]
    scorer: Scorer
    samples: Samples
    statistics: Statistics
    threads: int | None = None
    progress: Progress | None = None
    keep_blobs: Sequence[str] = ()
    # Decisions that are not open: layers kept float, and scales that came with the model.
    settled: Mapping[str, Decision] = field(default_factory=dict)
    # The layers that `auto` leaves float without a trial. They need no observation.
    screened: Mapping[str, FloatLayer] = field(default_factory=dict)
    int8_share: float | None = None
    # The newest ncnn that the model may need. None leaves it to `default_release`.
    release: int | None = None
    target: Target = TARGETS[DEFAULT_TARGET]

    @property
    def fixed_shapes(self) -> Shapes:
        """What holds for every sample."""
        return (
            self.shapes if len(set(self.statistics.sample_shapes)) <= 1 else ranks_only(self.shapes)
        )

    def plan(self, graph: Graph, decisions: Mapping[str, Decision]) -> Plan:
        """The final plan for the problem's graph, or a rewrite of it."""
        histograms, shapes = self.statistics.histograms, self.fixed_shapes
        return make_plan(graph, decisions, self.keep_blobs, histograms, shapes, self.release)

    def map(
        self, stage: str, function: Callable[[Item], Result], items: Iterable[Item]
    ) -> list[Result]:
        items, results = list(items), []
        for result in ordered_map(function, items, self.threads):
            results.append(result)
            if self.progress:
                self.progress(stage, len(results), len(items))
        return results


@dataclass(frozen=True, eq=False)
class Candidate:
    """One way to run a layer: its float form, its plan, and float layers that go round it."""

    layer: Layer
    decision: Decision
    before: tuple[Layer, ...] = ()
    after: tuple[Layer, ...] = ()
    # By name, the plans of those layers before it that have an int8 form.
    others: Mapping[str, Decision] = field(default_factory=dict)

    @property
    def decisions(self) -> dict[str, Decision]:
        return {**self.others, self.layer.name: self.decision}

    @property
    def layers(self) -> list[Layer]:
        """As they would be written. The last gives the outputs of the layer that they replace."""
        int8 = {name: x for name, x in self.decisions.items() if isinstance(x, Int8Layer)}
        layers = (*self.before, self.layer, *self.after)
        return [int8[x.name].apply(x) if x.name in int8 else x for x in layers]

    @classmethod
    def in_float(cls, layer: Layer) -> "Candidate":
        return cls(layer, FloatLayer("it is kept float"))

    @classmethod
    def unfitted(cls, layer: Layer) -> "Candidate":
        """Plain int8, with enough to tell what it would cost."""
        return cls(layer, Int8Layer((), 1.0))

    @property
    def is_int8(self) -> bool:
        return isinstance(self.decision, Int8Layer)

    def install(self, graph: Graph) -> None:
        layers = [layer.copy() for layer in (*self.before, self.layer, *self.after)]
        graph.replace(graph.producer(layers[-1].outputs[0]), *layers)


class LayerInput:
    """For the input x that was observed, a layer now reads `x * gain`."""

    def __init__(self, layer: Quantizable, seen: Observation) -> None:
        self.layer, self.seen = layer, seen
        self.model = NoiseModel(layer, seen)
        self.gain: Array = np.ones(seen.channels, np.float32)


class Draft:
    """A copy of the problem's model. Techniques may rewrite it, but never change its results."""

    def __init__(
        self,
        problem: Problem,
        names: Iterable[str],
        fit: Callable[[Quantizable, Observation, float | None], Int8Layer],
        adapters: Sequence[Adapter] = (),
    ) -> None:
        self.problem, self.shapes, self.fit = problem, problem.shapes, fit
        self.graph = graph = problem.graph.copy()
        # The blobs whose values a technique has changed.
        self.rescaled: set[str] = set()
        # The layers that are open, and those whose weights must stay as their scales expect.
        names = set(names)
        self.layers = [x for x in plannable_layers(graph) if x.name in names]
        self.frozen = {x for x in graph if isinstance(problem.settled.get(x.name), Int8Layer)}
        seen, calibrated = problem.statistics.observations, calibrated_layers(self.layers)
        inputs = problem.map("ranges", lambda x: LayerInput(x, seen[x.name]), calibrated)
        self.inputs: dict[Layer, LayerInput] = {item.layer: item for item in inputs}
        self.adapters, tokens = adapters, problem.statistics.tokens
        self.tokens: dict[Layer, TokenLayer] = {
            x: TokenLayer(x, dict(tokens.get(x.name, {})), graph.unused_name)
            for x in self.layers
            if isinstance(x, SelfScaling) and (x.name in tokens or isinstance(x, Embed))
        }

    @cached_property
    def qparams(self) -> dict[Layer, QParams]:
        """Each calibrated layer's, for the gains at the time when they are first asked for.

        Convolutions that read one convolution share a scale, so that it can hand them int8.
        Upstream's ncnn2int8 gives them all the first one's scale in any case.
        """
        groups: dict[object, list[LayerInput]] = {}
        for layer, item in self.inputs.items():
            origin = self.graph.origin(layer.inputs[0])
            family = [self.graph.producer(origin), *self.graph.readers(origin)]
            fusable = all(isinstance(member, Convolution) for member in family)
            groups.setdefault(origin if fusable else layer, []).append(item)
        chosen: dict[Layer, QParams] = {}
        for group in groups.values():
            best = best_qparams([(item.model, item.gain) for item in group])
            chosen |= {item.layer: item.model.with_noise(item.gain, best) for item in group}
        return chosen

    def adapted(self, layer: Layer) -> TokenLayer:
        """A copy of one of `tokens`, behind any layers that suit its inputs to int8."""
        item = self.tokens[layer].copy()
        for adapter in self.adapters:
            adapter.adapt_inputs(item)
        return item

    def fit_tokens(self, item: TokenLayer) -> Candidate:
        for adapter in self.adapters:
            adapter.adapt_output(item)
        return Candidate(item.layer, item.decision(self.fit), (*item.before,), (*item.after,))

    def plain_int8(self, layer: Layer) -> Candidate:
        if layer in self.tokens:
            return self.fit_tokens(self.adapted(layer))
        if not (item := self.inputs.get(layer)):
            return Candidate(layer, Int8Layer(tuple(layer.weight_scales())))
        seen = item.seen.mapped(item.gain, 0)
        scale = float(np.float32(self.qparams[layer].scale))
        return Candidate(layer, self.fit(item.layer, seen, scale))
