"""`auto`: from the survey of a float model to a rewritten float model and its plan."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np

from ...runtime.graph import Graph
from ...runtime.layer import Layer, Shape
from ...runtime.layers.convolution import ConvolutionDepthWise
from ...runtime.layers.weighted import Quantizable, Weighted
from ...runtime.threads import ordered_map
from ..analysis import costs
from ..analysis.scoring import Scorer
from ..analysis.sensitivity import Sensitivity, sensitivity_samples
from ..calibration.collect import Survey
from ..convert import int8_layer
from ..data.samples import Samples
from ..parallel.mapping import Progress
from ..plan.decisions import FloatLayer, Int8Layer, Plan, obstacle, plannable_layers
from ..plan.safety import safe_plan
from ..plan.weight_only import weight_scale_rows
from ..techniques.mixed_precision import Cost, Option, allocate
from .candidates import Form, Site, code_inputs
from .techniques import ALL, Technique

Item = TypeVar("Item")
Result = TypeVar("Result")

# Near level 127, fp16 has steps of 1/16. That stays under int8's own rounding through a Scale
# layer of this gain, and through a sum of this many terms.
_MOST_MAGNIFIED, _MOST_FP16_TERMS = 4, 256
# About what one wrong column of a small blob does to the outputs.
_WRONG_COLUMN_NOISE = 0.01


@dataclass
class Job:
    """A float model, its samples, and what the user has settled."""

    graph: Graph
    shapes: dict[str, Shape]
    scorer: Scorer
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
    layers = plannable_layers(job.graph)
    decisions = {**_barriers(job, layers), **job.settled}
    options = _Options(job, [x.name for x in layers if x.name not in decisions], unshifted=set())
    choices = options.choose()
    while True:
        forms = {name: x for name, x in choices.items() if isinstance(x, Form)}
        decisions |= {name: x.decision if isinstance(x, Form) else x for name, x in choices.items()}
        plan = Plan({layer.name: decisions[layer.name] for layer in layers}, job.survey.histograms)
        plan = safe_plan(_with_forms(options.graph, forms.values()), plan, job.keep_blobs)
        forms = {name: forms[name] for name in plan.int8_layers if name in forms}
        if not (unshifted := options.harmed_in_fp16(plan, forms)):
            return _with_forms(options.graph, forms.values()), plan
        # The same choices again, on a model without those shifts.
        decisions, options = (
            plan.layers,
            _Options(job, options.names, options.unshifted | unshifted),
        )
        choices = dict(options.refit(forms))


def _with_forms(graph: Graph, forms: Iterable[Form]) -> Graph:
    graph = graph.copy()
    for form in forms:
        form.install(graph)
    return graph


def _barriers(job: Job, layers: Sequence[Layer]) -> dict[str, FloatLayer]:
    """The layers that cannot be int8 whatever their scales are."""
    plan = Plan()
    for layer in layers:
        reason = obstacle(layer)
        if isinstance(layer, Quantizable) and layer.name not in job.survey.observations:
            reason = reason or "its input cannot be computed here, so it cannot be calibrated"
        plan.layers[layer.name] = FloatLayer(reason) if reason else Int8Layer((), 1.0)
    reasons = safe_plan(job.graph, plan, job.keep_blobs).float_reasons
    return {name: FloatLayer(reason) for name, reason in reasons.items()}


class _Options:
    """Each open layer can be int8 as it is, int8 behind a Scale layer, or float."""

    def __init__(self, job: Job, names: Sequence[str], unshifted: set[str]) -> None:
        """Rewrite a copy of the job's model, but leave the regions of `unshifted` blobs."""
        self.job, self.names, self.unshifted = job, names, unshifted
        self.graph = graph = job.graph.copy()
        self.layers = layers = [x for x in plannable_layers(graph) if x.name in names]
        self.work = sum(costs.multiply_adds(x, job.shapes) for x in plannable_layers(graph)) or 1
        self.time = costs.running_time(graph, job.shapes) or 1
        self.size = sum(map(costs.stored_bytes, graph)) - sum(map(costs.weight_count, layers)) or 1
        calibrated = [layer for layer in layers if isinstance(layer, Quantizable)]
        found = job.map("ranges", lambda x: Site(x, job.survey.observations[x.name]), calibrated)
        self.sites: dict[Layer, Site] = {site.layer: site for site in found}
        frozen = {x for x in graph if isinstance(job.settled.get(x.name), Int8Layer)}
        self.shifted = code_inputs(
            graph, job.shapes, self.sites, job.keep_blobs, frozen, job.techniques, unshifted
        )

    def harmed_in_fp16(self, plan: Plan, forms: Mapping[str, Form]) -> set[str]:
        """The shifted blobs beside which a phone's fp16 sums would cancel against a large bias."""

        def magnifies(form: Form) -> bool:
            factors = form.scale_layer.weights["scale"] if form.scale_layer else 0
            return bool(np.max(np.abs(factors)) > _MOST_MAGNIFIED)

        floats, blobs = plan.float_reasons, set()
        for region in self.shifted:
            for x in region.readers:
                if x.name in floats or (x.name in forms and magnifies(forms[x.name])):
                    blobs.add(x.inputs[0])
            for source in region.sources:
                if isinstance(source, Weighted) and source.name not in plan.int8_layers:
                    terms = math.prod(source.weight_shape[1:])
                    blobs.update(source.outputs if terms > _MOST_FP16_TERMS else ())
        return blobs

    def refit(self, forms: Mapping[str, Form]) -> dict[str, Form]:
        """Forms of the same kinds as these, which were made for another rewrite of the model."""

        def again(layer: Layer) -> Form:
            return (forms[layer.name].scale_layer and self._scaled(layer)) or self._plain(layer)

        layers = [layer for layer in self.layers if layer.name in forms]
        return {form.layer.name: form for form in self.job.map("rounding", again, layers)}

    def choose(self) -> dict[str, Form | FloatLayer]:
        faint = FloatLayer("its input is too small for a scale that fits in fp16")
        settled = {x.name: faint for x, site in self.sites.items() if site.is_too_faint}
        return {**settled, **self._choose([x for x in self.layers if x.name not in settled])}

    def _choose(self, layers: Sequence[Layer]) -> dict[str, Form | FloatLayer]:
        job, names = self.job, [layer.name for layer in layers]
        mixed = Technique.MIXED_PRECISION in job.techniques
        if not job.scorer.parts or not (mixed or Technique.SCALE_LAYERS in job.techniques):
            return dict(zip(names, job.map("rounding", self._plain, layers), strict=True))
        samples = sensitivity_samples(job.samples, job.shapes, len(names), job.survey.sample_shapes)
        prober = Sensitivity(self.graph, layers, job.scorer, samples, job.threads)
        tried = job.map("trying layers", lambda layer: self._try(layer, prober), layers)
        options = [[option for form, option in rows if form or mixed] for rows in tried]
        picks = allocate(options, job.int8_share)
        total = sum(rows[0].noise for rows in options)
        return {
            name: rows[pick][0] or FloatLayer(_reason(rows[0][1], rows[pick][1], total))
            for name, rows, pick in zip(names, tried, picks, strict=True)
        }

    def _plain(self, layer: Layer) -> Form:
        if layer in self.sites:
            return self.sites[layer].plain_form(self.job.techniques)
        return Form(layer, Int8Layer(tuple(weight_scale_rows(layer))))

    def _scaled(self, layer: Layer) -> Form | None:
        if layer not in self.sites or Technique.SCALE_LAYERS not in self.job.techniques:
            return None
        name = self.graph.unused_name(f"levels{self.layers.index(layer)}")
        shape = self.job.shapes[layer.inputs[0]]
        return self.sites[layer].scaled_form(name, shape, self.job.techniques)

    def _try(self, layer: Layer, prober: Sensitivity) -> list[tuple[Form | None, Option]]:
        """The layer's forms with their noise and cost. None stands for float."""
        shapes, plain = self.job.shapes, self._plain(layer)
        forms: list[tuple[Form | None, Cost]] = [(plain, Cost())]
        if (scaled := self._scaled(layer)) and scaled.scale_layer:
            time = costs.SCALE_TIME_PER_VALUE * math.prod(shapes[layer.inputs[0]])
            size = costs.stored_bytes(scaled.scale_layer)
            forms.append((scaled, Cost(size=size / self.size, time=time / self.time)))
        growth = costs.stored_bytes(layer) - costs.stored_bytes(int8_layer(layer, plain.decision))
        work, delay = costs.multiply_adds(layer, shapes), costs.float_delay(layer, shapes)
        forms.append((None, Cost(work / self.work, max(growth, 0) / self.size, delay / self.time)))
        noises = (
            prober.noise(layer.outputs, x.run(prober.inputs(layer)))
            if x
            else _float_noise(layer, shapes)
            for x, _ in forms
        )
        return [(x, Option(noise, cost)) for (x, cost), noise in zip(forms, noises, strict=True)]


def _float_noise(layer: Layer, shapes: Mapping[str, Shape]) -> float:
    """Float is exact, but for one kernel of ncnn's that phones use.

    In fp16, the 3x3 stride-2 depthwise convolution of channels packed by eight gets one column
    wrong when two or three are left over after the groups of four.
    """
    faulty = (
        isinstance(layer, ConvolutionDepthWise)
        and layer.groups == layer.num_output == layer.num_input
        and layer.groups % 8 == 0
        and (layer.kernel, layer.stride, layer.dilation) == ((3, 3), (2, 2), (1, 1))
        and shapes[layer.outputs[0]][-1] % 4 >= 2
    )
    return _WRONG_COLUMN_NOISE if faulty else 0


def _reason(as_int8: Option, as_float: Option, total_noise: float) -> str:
    return (
        f"in int8 it alone limits the outputs to {-10 * math.log10(as_int8.noise):.1f} dB "
        f"({as_int8.noise / total_noise:.1%} of the noise), "
        f"and it has {as_float.cost.float_work:.1%} of the multiply-adds"
    )
