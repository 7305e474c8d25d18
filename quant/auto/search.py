"""`auto`: from the survey of a float model to a rewritten float model and its plan."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np

from ...runtime.graph import Graph
from ...runtime.layer import Layer, Shape
from ...runtime.layers.weighted import Quantizable
from ..convert import int8_layer
from ..parallel import Progress, ordered_map
from ..plan import FloatLayer, Int8Layer, Plan, obstacle, plannable_layers
from ..samples import Samples
from ..weight_only import weight_scale_rows
from . import costs
from .forms import Form, Site, code_inputs
from .judge import Judge
from .noise import MAX_SCALE, NoiseModel
from .precision import Cost, Option, budget_for, choose_options
from .sensitivity import Prober, probe_samples
from .survey import Survey
from .techniques import ALL, Technique

Item = TypeVar("Item")
Result = TypeVar("Result")

# The expected ratio of noise to signal above which a capped input scale is of no use.
_RUINED = 0.01


@dataclass
class Job:
    """A float model, its samples, and what the user has settled."""

    graph: Graph
    shapes: dict[str, Shape]
    judge: Judge
    samples: Samples
    survey: Survey
    threads: int | None = None
    progress: Progress | None = None
    # Decisions that are not open: layers kept float, and scales that came with the model.
    settled: Mapping[str, Int8Layer | FloatLayer] = field(default_factory=dict)
    keep_blobs: Sequence[str] = ()
    int8_share: float | None = None
    techniques: frozenset[Technique] = ALL

    def map(
        self, stage: str, function: Callable[[Item], Result], items: Iterable[Item]
    ) -> list[Result]:
        items, results = list(items), []
        for result in ordered_map(function, items, self.threads):
            results.append(result)
            if self.progress:
                self.progress(stage, len(results), len(items))
        return results


def search(job: Job) -> tuple[Graph, Plan]:
    graph = job.graph.copy()
    layers = plannable_layers(graph)
    decisions = {x.name: FloatLayer(reason) for x in layers if (reason := _barrier(job, x))}
    plan = Plan(decisions | dict(job.settled), job.survey.histograms)
    sites = _code(job, graph, [layer for layer in layers if layer.name not in plan.layers])
    for name, site in sites.items():
        if (
            site.coding.scale >= MAX_SCALE
            and site.coding.noise > _RUINED
            and site.model.peak(site.gain)
        ):
            plan.layers[name] = FloatLayer("its input is too small for a scale that fits in fp16")
    open_layers = [layer for layer in layers if layer.name not in plan.layers]
    options = _Options(job, graph, open_layers, sites)
    for name, choice in options.choose().items():
        if isinstance(choice, Form):
            choice.install(graph)
            plan.layers[name] = choice.decision
        else:
            plan.layers[name] = choice
    plan.layers = {layer.name: plan.layers[layer.name] for layer in layers}
    return graph, plan


def _barrier(job: Job, layer: Layer) -> str | None:
    if isinstance(layer, Quantizable) and not obstacle(layer):
        seen = layer.name in job.survey.observations
        return None if seen else "its input cannot be computed here, so it cannot be calibrated"
    return obstacle(layer)


def _code(job: Job, graph: Graph, layers: Sequence[Layer]) -> dict[str, Site]:
    def site(layer: Quantizable) -> Site:
        seen = job.survey.observations[layer.name]
        return Site(layer, seen, NoiseModel(layer, seen), np.ones(seen.channels, np.float32))

    sites = job.map("ranges", site, [layer for layer in layers if isinstance(layer, Quantizable)])
    frozen = {x for x in graph if isinstance(job.settled.get(x.name), Int8Layer)}
    code_inputs(graph, job.shapes, sites, job.survey, job.keep_blobs, frozen, job.techniques)
    return {site.layer.name: site for site in sites}


class _Options:
    """Each open layer can be int8 as it is, int8 behind a Scale layer, or float."""

    def __init__(
        self, job: Job, graph: Graph, layers: Sequence[Layer], sites: Mapping[str, Site]
    ) -> None:
        self.job, self.graph, self.layers, self.sites = job, graph, layers, sites
        self.work = sum(costs.multiply_adds(x, job.shapes) for x in plannable_layers(graph)) or 1
        self.time = costs.running_time(graph, job.shapes) or 1
        self.size = sum(map(costs.stored_bytes, graph)) - sum(map(costs.weight_count, layers)) or 1

    def choose(self) -> dict[str, Form | FloatLayer]:
        job = self.job
        mixed = Technique.MIXED_PRECISION in job.techniques
        if not mixed and Technique.SCALE_LAYERS not in job.techniques:
            return dict(job.map("rounding", lambda x: (x.name, self._plain(x)), self.layers))
        samples = probe_samples(job.samples, job.survey.sample_shapes, job.shapes, len(self.layers))
        prober = Prober(self.graph, self.layers, job.judge, samples, job.threads)
        tried = job.map("trying layers", lambda layer: self._try(layer, prober), self.layers)
        options = {
            layer.name: [option for _, option in rows[: None if mixed else -1]]
            for layer, rows in zip(self.layers, tried, strict=True)
        }
        self.debug = options
        _Options.last = self
        picks = choose_options(options, budget_for(job.int8_share))
        self.picks = picks
        total = sum(rows[0].noise for rows in options.values())
        choices: dict[str, Form | FloatLayer] = {}
        for (name, pick), rows in zip(picks.items(), tried, strict=True):
            choices[name] = rows[pick][0] or FloatLayer(_reason(rows[0][1], rows[pick][1], total))
        return choices

    def _plain(self, layer: Layer) -> Form:
        if layer.name in self.sites:
            return self.sites[layer.name].plain_form(self.job.techniques)
        return Form(layer, Int8Layer(tuple(weight_scale_rows(layer))))

    def _try(self, layer: Layer, prober: Prober) -> list[tuple[Form | None, Option]]:
        """The layer's forms with their noise and cost. The last, None, is float."""
        job, plain = self.job, self._plain(layer)
        rows: list[tuple[Form | None, Option]] = [
            (plain, Option(prober.noise(layer, plain), Cost()))
        ]
        site = self.sites.get(layer.name)
        if site and Technique.SCALE_LAYERS in job.techniques:
            if private := site.could_use_scale_layer(job.shapes):
                name = self.graph.unused_name(f"levels{self.layers.index(layer)}")
                scaled = site.scaled_form(name, *private, job.techniques)
                time = costs.SCALE_TIME_PER_VALUE * math.prod(job.shapes[layer.inputs[0]])
                cost = Cost(size=8 * len(site.gain) / self.size, time=time / self.time)
                rows.append((scaled, Option(prober.noise(layer, scaled), cost)))
        growth = costs.stored_bytes(layer) - costs.stored_bytes(int8_layer(layer, plain.decision))
        cost = Cost(costs.multiply_adds(layer, job.shapes) / self.work, max(growth, 0) / self.size)
        return [*rows, (None, Option(0, cost))]


def _reason(as_int8: Option, as_float: Option, total_noise: float) -> str:
    return (
        f"in int8 it alone limits the outputs to {-10 * math.log10(as_int8.noise):.1f} dB "
        f"({as_int8.noise / total_noise:.1%} of the noise), "
        f"and it has {as_float.cost.float_work:.1%} of the multiply-adds"
    )
