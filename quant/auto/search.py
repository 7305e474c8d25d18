"""`auto`: rewrite the float model, try each layer's candidates, and take those that pay."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from ...runtime.errors import DataError
from ...runtime.graph import Graph
from ...runtime.layer import Layer
from ...runtime.layers.weighted import Quantizable
from ...runtime.layers.wiring import Input
from ...runtime.net import Net
from ..analysis.costs import multiply_adds
from ..analysis.metrics import decibels
from ..analysis.sensitivity import Sensitivity, sensitivity_samples
from ..calibration.observer import Observation
from ..fitting import settings
from ..fitting.draft import Candidate, Draft, Problem
from ..fitting.layer_fit import LayerFit
from ..fitting.technique import Technique
from ..plan.decisions import Decision, FloatLayer, Int8Layer, plannable_layers
from ..plan.plan import Plan
from .allocation import RESCUES, Option, allocate, choose_options, total_noise


class Trial(NamedTuple):
    """One of a layer's candidates, and the technique that offered it. None offers plain int8."""

    technique: Technique | None
    candidate: Candidate
    noise: float


class Search:
    """It measures each candidate once. Plans for any budget then cost little."""

    def __init__(self, problem: Problem, techniques: Sequence[Technique]) -> None:
        self.problem, self.techniques = problem, techniques
        self.settled = {**_barriers(problem), **problem.settled}
        self.draft = self._new_draft(vetoed=set())
        faint = FloatLayer("its input is too small for a scale that fits in fp16")
        self.settled |= {x.name: faint for x in self.draft.inputs if _is_too_faint(self.draft, x)}
        layers = [layer for layer in self.draft.layers if layer.name not in self.settled]
        shapes = problem.statistics.sample_shapes
        samples = sensitivity_samples(problem.samples, problem.shapes, len(layers), shapes)
        sensitivity = Sensitivity(
            self.draft.graph, layers, problem.scorer, samples, problem.threads
        )
        tried = problem.map("trying layers", partial(self._try, sensitivity), layers)
        self.trials = {layer.name: trials for layer, trials in zip(layers, tried, strict=True)}

    def plans(self) -> Iterator[Plan]:
        """The best plan for the usual budget, and then ever more accurate ones."""
        options = [[Option(x.noise, x.candidate.cost) for x in row] for row in self.trials.values()]
        picks = allocate(options, self._float_work_left())
        yield self._plan(picks)
        for budget in RESCUES if self.problem.int8_share is None else ():
            more = choose_options(options, budget)
            if total_noise(options, more) < total_noise(options, picks):
                yield self._plan(picks := more)

    def _float_work_left(self) -> float | None:
        if (share := self.problem.int8_share) is None:
            return None
        int8 = {name for name, x in self.settled.items() if isinstance(x, Int8Layer)}
        floats = [x for x in self.draft.graph if x.name not in {*self.trials, *int8}]
        fixed = self.draft.cost(sum(multiply_adds(x, self.draft.shapes) for x in floats)).float_work
        if share > 1 - fixed + 1e-9:
            raise DataError(
                f"an int8 share of {share} is out of reach: {fixed:.1%} of the multiply-adds are "
                "in layers that are kept float, or cannot be int8"
            )
        return max(1 - fixed - share, 0)

    def _new_draft(self, vetoed: set[str]) -> Draft:
        names = [x.name for x in plannable_layers(self.problem.graph) if x.name not in self.settled]
        draft = Draft(self.problem, names, partial(fit_layer, self.techniques), vetoed)
        for technique in self.techniques:
            technique.rewrite(draft)
        return draft

    def _try(self, sensitivity: Sensitivity, layer: Layer) -> list[Trial]:
        offers: dict[Technique | None, Candidate | None] = {None: self.draft.plain_int8(layer)}
        offers |= {x: x.candidate(self.draft, layer) for x in self.techniques}
        return [
            Trial(x, item, _noise(sensitivity, layer, item)) for x, item in offers.items() if item
        ]

    def _plan(self, picks: Sequence[int]) -> Plan:
        picked = {
            name: row[pick] for (name, row), pick in zip(self.trials.items(), picks, strict=True)
        }
        draft, decisions = self.draft, dict(self.settled)
        for name, trial in picked.items():
            if isinstance(trial.candidate.decision, FloatLayer):
                decisions[name] = FloatLayer(self._reason(name, trial))
        chosen = {name: x.candidate for name, x in picked.items() if name not in decisions}
        while True:
            graph = draft.graph.copy()
            for candidate in chosen.values():
                candidate.install(graph)
            fitted = {name: x.decision for name, x in chosen.items()}
            plan = self.problem.plan(graph, decisions | fitted)
            if ruled_out := plan.float_reasons.keys() & chosen.keys():
                decisions |= {name: plan.layers[name] for name in ruled_out}
                chosen = {name: x for name, x in chosen.items() if name not in ruled_out}
            elif vetoed := {blob for x in self.techniques for blob in x.vetoes(draft, chosen)}:
                # The same kinds of candidate again, on a model without those rewrites.
                draft = self._new_draft(draft.vetoed | vetoed)
                layers = [layer for layer in draft.layers if layer.name in chosen]
                again = self.problem.map("rounding", partial(_refit, draft, picked), layers)
                chosen = {candidate.layer.name: candidate for candidate in again}
            else:
                return replace(plan, rescaled=frozenset(draft.rescaled))

    def _reason(self, name: str, as_float: Trial) -> str:
        noise, total = self.trials[name][0].noise, sum(x[0].noise for x in self.trials.values())
        return (
            f"in int8 it alone limits the outputs to {decibels(1, noise):.1f} dB "
            f"({noise / total:.1%} of the noise), "
            f"and it has {as_float.candidate.cost.float_work:.1%} of the multiply-adds"
        )


def _barriers(problem: Problem) -> dict[str, FloatLayer]:
    """The layers that cannot be int8 whatever their scales are."""
    unseen = FloatLayer("its input cannot be computed here, so it cannot be calibrated")
    decisions: dict[str, Decision] = {
        layer.name: Int8Layer((), 1.0) if layer.inputs[0] in problem.shapes else unseen
        for layer in plannable_layers(problem.graph)
    }
    plan = problem.plan(problem.graph, {**decisions, **problem.settled})
    return {name: FloatLayer(reason) for name, reason in plan.float_reasons.items()}


def fit_layer(
    techniques: Sequence[Technique], layer: Quantizable, seen: Observation, input_scale: float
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


def _noise(sensitivity: Sensitivity, layer: Layer, candidate: Candidate) -> float:
    if isinstance(candidate.decision, FloatLayer):
        return 0
    layers: list[Layer] = [Input(blob, [], [blob]) for blob in dict.fromkeys(layer.inputs)]
    net = Net(Graph([*layers, *candidate.layers]), threads=1)
    return sensitivity.noise(layer.outputs, map(net.run, sensitivity.inputs(layer)))


def _refit(draft: Draft, picked: Mapping[str, Trial], layer: Layer) -> Candidate:
    technique = picked[layer.name].technique
    return (technique and technique.candidate(draft, layer)) or draft.plain_int8(layer)
