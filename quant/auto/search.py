"""`auto`: rewrite the float model, try each layer's candidates, and take those that pay."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

from ...runtime.graph import Graph
from ...runtime.layer import Array, Layer
from ...runtime.layers.weighted import Quantizable
from ...runtime.net import Net
from ..analysis.metrics import decibels
from ..analysis.sensitivity import Budget, Sensitivity, kept_results, sensitivity_samples
from ..calibration.observer import Observation
from ..fitting import settings
from ..fitting.draft import Candidate, Draft, Problem
from ..fitting.layer_fit import LayerFit
from ..fitting.technique import Technique
from ..plan.decisions import FloatLayer, Int8Layer, plannable_layers
from ..plan.plan import Plan
from .curve import Choices, Point, Trial
from .pricing import Pricer
from .screening import barriers, needed_in_int8, quicker_in_float

_BUDGET = Budget(trials_per_sample=1.5, spare_values=2**26)
# Their probabilities move only in the few samples that they are unsure of.
_BUDGET_OF_CLASSIFIERS = Budget(trials_per_sample=4, spare_values=2**28)


class Search:
    """It measures each candidate once. Every point of the trade-off then costs little."""

    def __init__(self, problem: Problem, techniques: Sequence[Technique]) -> None:
        self.problem, self.techniques, self.pricer = problem, techniques, Pricer(problem)
        self.settled = {**barriers(problem), **problem.settled}
        self.pinned = needed_in_int8(problem, self.settled)
        self.settled |= problem.screened
        names = [x.name for x in plannable_layers(problem.graph) if x.name not in self.settled]
        self.draft = Draft(problem, names, partial(fit_layer, techniques), techniques)
        for technique in techniques:
            technique.rewrite(self.draft)
        faint = FloatLayer("its input is too small for a scale that fits in fp16")
        self.settled |= {x.name: faint for x in self.draft.inputs if _is_too_faint(self.draft, x)}
        layers = [layer for layer in self.draft.layers if layer.name not in self.settled]
        shapes, budget = problem.statistics.sample_shapes, _budget(problem)
        samples = sensitivity_samples(problem.samples, problem.shapes, len(layers), budget, shapes)
        sensitivity = Sensitivity(
            self.draft.graph, layers, problem.scorer, samples, problem.threads
        )
        tried = problem.map("trying layers", partial(self._try, sensitivity), layers)
        self.trials = {layer.name: trials for layer, trials in zip(layers, tried, strict=True)}
        self.choices = Choices(problem, self.pricer, self.trials)
        self.curve, self.usual = self.choices.curve()

    def plans(self) -> Iterator[tuple[Point, Plan]]:
        """The usual plan, and then ever more accurate ones."""
        last = self.usual
        yield last, self.plan(last)
        for point in self.curve:
            if decibels(last.noise, point.noise) >= settings.RETRY_DB and point.noise < last.noise:
                yield (last := point), self.plan(point)

    def _try(self, sensitivity: Sensitivity, layer: Layer) -> list[Trial]:
        offers = [self.draft.plain_int8(layer)]
        if layer.name not in self.pinned:
            offers += filter(None, (x.candidate(self.draft, layer) for x in self.techniques))
        int8 = [candidate for candidate in offers if candidate.is_int8]
        outputs = (_results(layer, x, sensitivity.inputs(layer)) for x in int8)
        noises = dict(zip(int8, sensitivity.noises(layer.outputs, outputs), strict=True))
        return [Trial(candidate, noises.get(candidate, 0)) for candidate in offers]

    def plan(self, point: Point) -> Plan:
        choice, decisions = self.choices.chosen(point.picks), dict(self.settled)
        chosen = {name: choice[name] for name in self.trials if choice[name].is_int8}
        decisions |= {x: self._reason(x, choice) for x in self.trials if x not in chosen}
        while True:
            graph = self.draft.graph.copy()
            for candidate in chosen.values():
                candidate.install(graph)
            fitted = {name: x for item in chosen.values() for name, x in item.decisions.items()}
            plan = self.problem.plan(graph, decisions | fitted)
            # A layer that ncnn cannot run in int8 here needs none of the layers around it.
            if not (ruled_out := plan.float_reasons.keys() & chosen.keys()):
                for layer in plan.graph:
                    if mask := self.pricer.mask(layer.name, chosen):
                        layer.feature_mask |= mask
                return replace(plan, rescaled=frozenset(self.draft.rescaled))
            decisions |= {name: plan.layers[name] for name in ruled_out}
            chosen = {name: x for name, x in chosen.items() if name not in ruled_out}

    def _reason(self, name: str, choice: dict[str, Candidate]) -> FloatLayer:
        plain = self.trials[name][0]
        as_int8, as_float = self.pricer.alternatives(name, [plain.candidate, choice[name]], choice)
        if as_float <= as_int8:
            return quicker_in_float(self.problem)
        return FloatLayer(
            f"in int8 it alone limits the outputs to {decibels(1, plain.noise):.1f} dB"
        )


def _budget(problem: Problem) -> Budget:
    shapes = (problem.shapes[x.blob] for x in problem.scorer.parts if x.is_probability)
    classifies = any(max(shape) == math.prod(shape) for shape in shapes)
    return _BUDGET_OF_CLASSIFIERS if classifies else _BUDGET


def fit_layer(
    techniques: Sequence[Technique],
    layer: Quantizable,
    seen: Observation,
    input_scale: float | None,
) -> Int8Layer:
    fit = LayerFit(layer, seen, input_scale)
    for technique in techniques:
        technique.fit(fit)
    return fit.decision()


def _is_too_faint(draft: Draft, layer: Layer) -> bool:
    """Whether the largest scale that phones can hold still rounds the input away."""
    item, qparams = draft.inputs[layer], draft.qparams[layer]
    is_ruined = qparams.scale >= settings.MAX_SCALE and qparams.noise > settings.RUINED_LAYER
    return is_ruined and item.model.peak(item.gain) > 0


def _results(
    layer: Layer, candidate: Candidate, samples: Sequence[Mapping[str, Array]]
) -> Iterator[dict[str, Array]]:
    """What the int8 candidate gives in the place of `layer`."""
    net = Net(Graph.fed_by(dict.fromkeys(layer.inputs), candidate.layers), threads=1)
    return (kept_results(net, inputs, layer.outputs) for inputs in samples)
