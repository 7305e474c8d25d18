"""Each int8 layer's error: its own, accumulated, and as it arrives at the model's outputs."""

import glob
import shlex
from collections.abc import Iterable, Iterator, Sequence
from functools import partial

import numpy as np
from msgspec.structs import replace

from ....runtime.layer import Array
from ....runtime.layers.primitives import INT8_MAX, quantize
from ....runtime.net import Net
from ....runtime.threads import ordered_map
from ...analysis.costs import multiply_adds
from ...analysis.errors import finite
from ...analysis.histogram import Histogram
from ...analysis.metrics import decibels
from ...analysis.scoring import Scorer, find_parts
from ...analysis.sensitivity import Budget, Sensitivity, sensitivity_samples
from ...data.samples import Samples, open_samples
from ...parallel.mapping import Progress, map_samples
from ...reports.findings import LayerAnalysis, LayerError
from ..checks import clipped_count
from ..pair import Pair
from .alignment import AlignedLayer, Aligner, noise_ratio, weights_differ
from .cropping import CROPS, crop_size, cropped
from .dequantization import dequantized, input_scales, with_clips, with_float_outputs
from .matching import as_rewritten, float_name, match_blobs, name_as_read
from .stepping import Blobs, Stepper, net_of

HISTOGRAM_BINS = 96
# The sensitivity holds about this many of the float model's values. A larger picture is cropped.
_MOST_VALUES = 2**26
_BUDGET = Budget(4, _MOST_VALUES, _MOST_VALUES)
# The list of layers to keep float ends at this many, at a layer with less than this share of the
# noise, or when this share of the noise is left.
_MOST_KEPT, _LEAST_BLAME, _ENOUGH_LEFT = 8, 0.04, 0.25


class _Analyser:
    def __init__(self, pair: Pair, samples: Samples, threads: int) -> None:
        self.pair, self.threads = pair, threads
        graph, first, in_float = pair.float_graph, samples[0], dequantized(pair.int8_graph)
        sizes = {name: x.shape for name, x in first.items()}
        self.shapes = Net(in_float, 1).shapes({pair.int8_names[k]: v for k, v in sizes.items()})
        needed = pair.int8_graph.needed_for(pair.int8_names[name] for name in pair.measured)
        self.layers = [x for x in needed if x.is_quantized and x.outputs[0] in self.shapes]
        self.matches = match_blobs(pair, in_float, [x.outputs[0] for x in self.layers], first)
        sources = {mine: graph.producer(blob) for mine, blob in self.matches.items()}
        int8 = with_clips(pair.int8_graph, sources, pair.int8_inputs(first))
        self.alone, self.scales = with_float_outputs(int8), input_scales(pair.int8_graph)
        chosen = sensitivity_samples(samples, self.shapes, len(self.layers), _BUDGET)
        self.inputs = list(map_samples(lambda x: x.inputs, chosen, threads))
        self.aligner = Aligner(pair, dequantized(int8), self.layers, self.matches, threads)
        self.rescaled = self.aligner.rescaled_blobs(self.inputs)
        scorer = Scorer(find_parts(graph, pair.outputs, Net(graph, 1).shapes(sizes)))
        self.sensitivity = Sensitivity(graph, list(sources.values()), scorer, chosen, threads)
        # For each layer so far, what it misses by its weights alone.
        self.misses: list[float] = []

    def measure_all(self) -> Iterator[LayerError]:
        """In running order. Each `blame` is still a noise ratio, not yet a share of all layers'."""
        inputs = [self.pair.int8_inputs(x) for x in self.inputs]
        read = (blob for layer in self.layers for blob in layer.inputs)
        actual = Stepper(self.pair.int8_graph, inputs, read, self.threads)
        for aligned in self.aligner.align(self.inputs, self.rescaled):
            self.misses.append(aligned.miss)
            yield self._measure(aligned, actual.take(aligned.layer.inputs))

    def _run_alone(self, aligned: AlignedLayer, net: Net, inputs: Blobs) -> Array:
        """The layer's output in int8 arithmetic, and in the float model's values."""
        layer, name = aligned.layer, aligned.layer.inputs[0]
        is_other = layer in self.scales and self.scales[layer] != layer.weights["input_scale"][0]
        if is_other and inputs[name].dtype != np.int8:
            inputs = {name: quantize(inputs[name], self.scales[layer])}
        return aligned.back(finite(net.peek(inputs, layer.outputs[:1])[layer.outputs[0]]))

    def _measure(self, aligned: AlignedLayer, actual_inputs: Sequence[Blobs]) -> LayerError:
        layer, truths = aligned.layer, aligned.truths
        own = accumulated = effect = None
        if blob := self.matches.get(layer.outputs[0]):
            run = partial(self._run_alone, aligned, net_of([self.alone.producer(layer.outputs[0])]))
            noise = noise_ratio(truths, ordered_map(run, actual_inputs, self.threads))
            found = list(ordered_map(run, aligned.inputs, self.threads))
            own, accumulated = decibels(1, noise_ratio(truths, found)), decibels(1, noise)
            shaped = ({blob: y.reshape(x.shape)} for x, y in zip(truths, found, strict=True))
            effect = self.sensitivity.noise([blob], shaped)
        histogram, clipped, scale = Histogram(), 0, self.scales.get(layer)
        for inputs in aligned.inputs:
            values = finite(inputs[layer.inputs[0]])
            histogram.add(values)
            clipped += clipped_count(values * np.float32(scale)) if scale else 0
        counts = histogram.rebinned(HISTOGRAM_BINS) if histogram.peak else np.zeros(HISTOGRAM_BINS)
        return LayerError(
            name=layer.name,
            type=layer.type_name,
            float_name=float_name(self.pair.float_graph, layer, blob),
            multiply_adds=multiply_adds(layer, self.shapes),
            own_sqnr_db=own,
            accumulated_sqnr_db=accumulated,
            effect_sqnr_db=None if effect is None else decibels(1, effect),
            blame=effect or 0,
            threshold=INT8_MAX / scale if scale else None,
            peak=histogram.peak,
            clipped=clipped / max(histogram.total, 1),
            histogram=counts.round().astype(int).tolist(),
        )


def analyse_layers(
    pair: Pair, samples: Samples, threads: int, progress: Progress | None = None
) -> LayerAnalysis:
    """Measure each int8 layer on a few of the samples."""
    if not any(x.is_quantized for x in pair.int8_graph):
        return LayerAnalysis(0, False, False, [], [], "", 0, 0)
    if crop := crop_size(pair, samples[0], _MOST_VALUES):
        crops = map_samples(lambda x: cropped(x.inputs, crop), samples[:CROPS], threads)
        samples = open_samples(list(crops), pair.float_graph)
    analyser = _Analyser(as_rewritten(pair, samples[0]), samples, threads)
    report = progress or (lambda *_: None)
    report("layers", 0, len(analyser.layers))
    layers = []
    for layer in analyser.measure_all():
        layers.append(replace(layer, float_name=name_as_read(layer.float_name, pair.float_graph)))
        report("layers", len(layers), len(analyser.layers))
    total = sum(layer.blame for layer in layers) or 1
    layers = [replace(layer, blame=layer.blame / total) for layer in layers]
    kept = _worth_keeping(layers)
    names = list(dict.fromkeys(layer.float_name for layer in kept if layer.float_name))
    work = sum(multiply_adds(x, analyser.shapes) for x in pair.int8_graph if x.has_int8_form)
    return LayerAnalysis(
        samples=len(analyser.inputs),
        rescaled=bool(analyser.rescaled),
        other_weights=weights_differ(analyser.misses),
        layers=layers,
        keep_float=names,
        keep_float_arguments=keep_float_arguments(names),
        expected_gain_db=decibels(1, 1 - sum(layer.blame for layer in kept)),
        keep_float_share=sum(layer.multiply_adds for layer in kept) / max(work, 1),
        crop=crop and list(crop),
    )


def _worth_keeping(layers: Iterable[LayerError]) -> list[LayerError]:
    """The few that give most of the noise. One layer at least is left in int8."""
    ranked = sorted(layers, key=lambda layer: -layer.blame)[:-1]
    kept, left = [], 1.0
    for layer in ranked[:_MOST_KEPT]:
        if layer.float_name and layer.blame >= _LEAST_BLAME and left > _ENOUGH_LEFT:
            kept.append(layer)
            left -= layer.blame
    return kept


def keep_float_arguments(names: Iterable[str]) -> str:
    """For a POSIX shell. The option takes patterns, so a name's own `*`, `?` or `[` is escaped."""
    return shlex.join(f"--keep-float={glob.escape(name)}" for name in names)
