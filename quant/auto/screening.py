"""The layers that `auto` need not try. Nothing has to be measured to tell them."""

from collections.abc import Container, Sequence

from ...runtime.compatibility.releases import NEWEST_RELEASE
from ...runtime.layers.attention import Attention
from ..fitting.draft import Candidate, Problem
from ..fitting.technique import Technique
from ..plan.decisions import Decision, FloatLayer, Int8Layer, calibrated_layers, plannable_layers
from ..techniques.mixed_precision import MixedPrecision
from .curve import Choices, Trial, most_growth
from .pricing import Pricer


def slow_in_int8(problem: Problem, techniques: Sequence[Technique]) -> dict[str, FloatLayer]:
    """The layers that are not worth fitting. They leave half of the bytes to the others."""
    if problem.int8_share is not None or all(x.name != MixedPrecision.name for x in techniques):
        return {}
    settled, cached = {**barriers(problem), **problem.settled}, _with_caches(problem)
    closed = {*settled, *cached}
    layers = [x for x in plannable_layers(problem.graph) if x.name not in closed]
    rows, pinned = {}, needed_in_int8(problem, settled)
    for layer in layers:
        as_float = [] if layer.name in pinned else [Trial(Candidate.in_float(layer))]
        rows[layer.name] = [Trial(Candidate.unfitted(layer)), *as_float]
    choices = Choices(problem, Pricer(problem), rows)
    (picks,) = choices.trade_offs(choices.all_int8, most_growth(problem) / 2)
    if all(picks):
        # Something has to be int8, so the choice is left to the measured noise.
        return cached
    slow = (name for name, pick in zip(rows, picks, strict=True) if pick)
    return cached | dict.fromkeys(slow, quicker_in_float(problem))


def quicker_in_float(problem: Problem) -> FloatLayer:
    return FloatLayer(f"it is quicker in float on {problem.target.name}")


def needed_in_int8(problem: Problem, settled: Container[str]) -> set[str]:
    """For the GPU, the first layer: older releases need all before an int8 one on the CPU."""
    if problem.target.name != "vulkan" or (problem.release or 0) >= NEWEST_RELEASE:
        return set()
    return {x.name for x in calibrated_layers(problem.graph)[:1] if x.name not in settled}


def _with_caches(problem: Problem) -> dict[str, FloatLayer]:
    """Samples are whole texts, which hide what each later token costs."""
    slow = FloatLayer("in int8 it would round its whole cache again for each token")
    return {x.name: slow for x in problem.graph if isinstance(x, Attention) and x.kv_cache}


def barriers(problem: Problem) -> dict[str, FloatLayer]:
    """The layers that cannot be int8 whatever their scales are."""
    unseen = FloatLayer("its input cannot be computed here, so it cannot be calibrated")
    decisions: dict[str, Decision] = {
        layer.name: Int8Layer((), 1.0) if layer.inputs[0] in problem.shapes else unseen
        for layer in plannable_layers(problem.graph)
    }
    plan = problem.plan(problem.graph, {**decisions, **problem.settled})
    return {name: FloatLayer(reason) for name, reason in plan.float_reasons.items()}
