"""`auto`: rewrite the float model, try each layer's candidates, and take those that pay."""

from collections.abc import Mapping, Sequence
from functools import partial

from ...runtime.compatibility.rules import broken_rules
from ...runtime.graph import Graph
from ...runtime.layer import Layer
from ...runtime.layers.weighted import Quantizable
from ...runtime.layers.wiring import Input
from ...runtime.net import Net
from ..analysis.metrics import decibels
from ..analysis.sensitivity import Sensitivity, sensitivity_samples
from ..calibration.observer import Observation
from ..fitting import settings
from ..fitting.draft import Candidate, Draft, Problem
from ..fitting.layer_fit import LayerFit
from ..fitting.technique import Technique
from ..plan.decisions import Decision, FloatLayer, Int8Layer, plannable_layers
from ..plan.plan import Plan, make_plan
from .allocation import Option, allocate


def search(problem: Problem, techniques: Sequence[Technique]) -> Plan:
    """A plan for a rewritten model that has the same results as the problem's."""
    settled = {**_barriers(problem), **problem.settled}
    names = [x.name for x in plannable_layers(problem.graph) if x.name not in settled]
    draft = _draft(problem, techniques, names, vetoed=set())
    chosen, sources = _choose(draft, techniques)
    while True:
        plan = _plan(draft, chosen, settled)
        if ruled_out := plan.float_reasons.keys() & chosen.keys():
            originals = (x for x in draft.layers if x.name in ruled_out)
            chosen |= {x.name: Candidate(x, plan.layers[x.name]) for x in originals}
        vetoed = {blob for technique in techniques for blob in technique.vetoes(draft, chosen)}
        if not vetoed:
            return _plan(draft, chosen, settled) if ruled_out else plan
        # The same kinds of candidate again, on a model without those rewrites.
        draft = _draft(problem, techniques, names, draft.vetoed | vetoed)
        again = problem.map("rounding", partial(_refit, draft, plan, sources), draft.layers)
        chosen = {candidate.layer.name: candidate for candidate in again}


def _barriers(problem: Problem) -> dict[str, FloatLayer]:
    """The layers that cannot be int8 whatever their scales are."""
    unseen = FloatLayer("its input cannot be computed here, so it cannot be calibrated")
    decisions: dict[str, Decision] = {
        layer.name: Int8Layer((), 2.0) if layer.inputs[0] in problem.shapes else unseen
        for layer in plannable_layers(problem.graph)
    }
    plan = make_plan(problem.graph, decisions, problem.keep_blobs, shapes=problem.shapes)
    return {name: FloatLayer(reason) for name, reason in plan.float_reasons.items()}


def fit_layer(
    techniques: Sequence[Technique], layer: Quantizable, seen: Observation, input_scale: float
) -> Int8Layer:
    fit = LayerFit(layer, seen, input_scale)
    for technique in techniques:
        technique.fit(fit)
    return fit.decision()


def _draft(
    problem: Problem, techniques: Sequence[Technique], names: list[str], vetoed: set[str]
) -> Draft:
    draft = Draft(problem, names, partial(fit_layer, techniques), vetoed)
    for technique in techniques:
        technique.rewrite(draft)
    return draft


def _choose(
    draft: Draft, techniques: Sequence[Technique]
) -> tuple[dict[str, Candidate], dict[str, Technique | None]]:
    """By layer name, its candidate and the technique that offered it. None offers plain int8."""
    problem = draft.problem
    faint = FloatLayer("its input is too small for a scale that fits in fp16")
    chosen = {x.name: Candidate(x, faint) for x in draft.inputs if _is_too_faint(draft, x)}
    layers = [layer for layer in draft.layers if layer.name not in chosen]
    shapes = problem.statistics.sample_shapes
    samples = sensitivity_samples(problem.samples, problem.shapes, len(layers), shapes)
    sensitivity = Sensitivity(draft.graph, layers, problem.scorer, samples, problem.threads)

    def offers(layer: Layer) -> tuple[dict[Technique | None, Candidate], list[Option]]:
        found: dict[Technique | None, Candidate] = {None: draft.plain_int8(layer)}
        found |= {x: item for x in techniques if (item := x.candidate(draft, layer))}
        return found, [Option(_noise(draft, sensitivity, layer, x), x.cost) for x in found.values()]

    tried = problem.map("trying layers", offers, layers)
    picks = allocate([options for _, options in tried], problem.int8_share)
    total = sum(options[0].noise for _, options in tried)
    sources = {}
    for layer, (found, options), pick in zip(layers, tried, picks, strict=True):
        sources[layer.name], candidate = list(found.items())[pick]
        if isinstance(candidate.decision, FloatLayer):
            reason = (
                f"in int8 it alone limits the outputs to {decibels(1, options[0].noise):.1f} dB "
                f"({options[0].noise / total:.1%} of the noise), "
                f"and it has {candidate.cost.float_work:.1%} of the multiply-adds"
            )
            candidate = candidate._replace(decision=FloatLayer(reason))
        chosen[layer.name] = candidate
    return chosen, sources


def _is_too_faint(draft: Draft, layer: Layer) -> bool:
    """Whether the largest scale that phones can hold still rounds the input away."""
    item, qparams = draft.inputs[layer], draft.qparams[layer]
    is_ruined = qparams.scale >= settings.MAX_SCALE and qparams.noise > settings.RUINED_LAYER
    return is_ruined and item.model.peak(item.gain) > 0


def _noise(draft: Draft, sensitivity: Sensitivity, layer: Layer, candidate: Candidate) -> float:
    if isinstance(candidate.decision, FloatLayer):
        return settings.FAULT_NOISE if any(broken_rules(layer, draft.shapes)) else 0
    layers: list[Layer] = [Input(blob, [], [blob]) for blob in dict.fromkeys(layer.inputs)]
    layers += [candidate.before] if candidate.before else []
    net = Net(Graph([*layers, candidate.decision.apply(candidate.layer)]), threads=1)
    return sensitivity.noise(layer.outputs, map(net.run, sensitivity.inputs(layer)))


def _plan(draft: Draft, chosen: Mapping[str, Candidate], settled: Mapping[str, Decision]) -> Plan:
    problem, graph = draft.problem, draft.graph.copy()
    for candidate in chosen.values():
        candidate.install(graph)
    decisions = {**settled, **{name: x.decision for name, x in chosen.items()}}
    histograms = problem.statistics.histograms
    return make_plan(graph, decisions, problem.keep_blobs, histograms, problem.shapes)


def _refit(
    draft: Draft, plan: Plan, sources: Mapping[str, Technique | None], layer: Layer
) -> Candidate:
    if isinstance(decision := plan.layers[layer.name], FloatLayer):
        return Candidate(layer, decision)
    source = sources[layer.name]
    return (source and source.candidate(draft, layer)) or draft.plain_int8(layer)
