"""Each int8 layer's error: its own, accumulated, and as it arrives at the model's outputs."""

import glob
import shlex
from collections.abc import Iterable, Sequence

import numpy as np
from msgspec.structs import replace

from ....runtime.layer import Array, Layer
from ....runtime.layers.primitives import INT8_MAX, quantize
from ....runtime.net import Net
from ....runtime.threads import ordered_map
from ...analysis.costs import multiply_adds
from ...analysis.histogram import Histogram
from ...analysis.metrics import decibels, energy
from ...analysis.scoring import Scorer, find_parts
from ...analysis.sensitivity import Sensitivity, sensitivity_samples
from ...data.samples import Samples
from ...parallel.mapping import Progress, map_samples
from ...reports.findings import LayerAnalysis, LayerError
from ..checks import clipped_count
from ..pair import Pair
from .alignment import AlignedLayer, Aligner, Blobs, noise_ratio, weights_differ
from .dequantization import dequantized, input_scales, with_clips, with_float_outputs
from .matching import float_name, match_blobs

HISTOGRAM_BINS = 96
# Both models' blobs are held, several times over.
_MOST_VALUES = 2**27
# The list of layers to keep float ends at this many, at a layer with less than this share of the
# noise, or when this share of the noise is left.
_MOST_KEPT, _LEAST_BLAME, _ENOUGH_LEFT = 8, 0.04, 0.25


class _Analyser:
    def __init__(self, pair: Pair, samples: Samples, threads: int) -> None:
        self.pair, self.threads = pair, threads
        graph, first = pair.float_graph, samples[0]
        self.matches = match_blobs(pair, dequantized(pair.int8_graph), first)
        sources = {mine: graph.producer(blob) for mine, blob in self.matches.items()}
        int8 = with_clips(pair.int8_graph, sources, pair.int8_inputs(first))
        self.dequantized, self.alone = Net(dequantized(int8), 1), Net(with_float_outputs(int8), 1)
        self.scales = input_scales(pair.int8_graph)
        sizes = {name: x.shape for name, x in first.items()}
        self.shapes = self.dequantized.shapes({pair.int8_names[k]: v for k, v in sizes.items()})
        needed = pair.int8_graph.needed_for(pair.int8_names[name] for name in pair.measured)
        self.layers = [x for x in needed if x.is_int8 and x.outputs[0] in self.shapes]
        self.samples = sensitivity_samples(
            samples, self.shapes, len(self.layers), most_values=_MOST_VALUES
        )
        scorer = Scorer(find_parts(graph, pair.outputs, Net(graph, 1).shapes(sizes)))
        self.sensitivity = Sensitivity(graph, list(sources.values()), scorer, self.samples, threads)
        net, wanted = Net(graph, 1), list(dict.fromkeys(self.matches.values()))
        self.inputs = list(map_samples(lambda x: x.inputs, self.samples, threads))
        self.expected = list(ordered_map(lambda x: net.run(x, wanted), self.inputs, threads))

    def align(self) -> tuple[bool, list[AlignedLayer]]:
        pair, graph = self.pair, self.dequantized.graph
        truths = {mine: [x[blob] for x in self.expected] for mine, blob in self.matches.items()}
        pinned = {graph.origin(pair.int8_names[name]) for name in pair.measured}
        inputs = [pair.int8_inputs(x) for x in self.inputs]
        return Aligner(self.dequantized, self.layers, inputs, truths, pinned, self.threads).align()

    def run_alone(self, layer: Layer, inputs: Blobs) -> Array:
        """The layer's float output in int8 arithmetic."""
        name = layer.inputs[0]
        is_other = layer in self.scales and self.scales[layer] != layer.weights["input_scale"][0]
        if is_other and inputs[name].dtype != np.int8:
            inputs = {name: quantize(inputs[name], self.scales[layer])}
        return np.nan_to_num(self.alone.run(inputs, layer.outputs[:1])[layer.outputs[0]])

    def accumulated(self, alignment: Sequence[AlignedLayer]) -> dict[str, float]:
        """The SQNR of each matched layer's output within the whole int8 model."""
        net = Net(self.pair.int8_graph, 1)
        wanted = list(dict.fromkeys(name for layer in self.layers for name in layer.inputs))

        def energies(index: int) -> dict[str, tuple[float, float]]:
            blobs, sums = net.run(self.pair.int8_inputs(self.inputs[index]), wanted), {}
            for layer, aligned in zip(self.layers, alignment, strict=True):
                if blob := self.matches.get(layer.outputs[0]):
                    found = aligned.back(self.run_alone(layer, {x: blobs[x] for x in layer.inputs}))
                    truth = self.expected[index][blob].reshape(found.shape)
                    sums[layer.outputs[0]] = energy(truth), energy(found - truth)
            return sums

        rows = list(ordered_map(energies, range(len(self.inputs)), self.threads))
        return {name: decibels(*map(float, np.sum([x[name] for x in rows], 0))) for name in rows[0]}

    def measure(
        self, layer: Layer, aligned: AlignedLayer, accumulated: dict[str, float]
    ) -> LayerError:
        """Its `blame` is still its own noise ratio, not yet a share of all layers'."""
        blob = self.matches.get(layer.outputs[0])
        own = effect = None
        if blob:
            found = [aligned.back(self.run_alone(layer, x)) for x in aligned.inputs]
            own = decibels(1, noise_ratio([x[blob] for x in self.expected], found))
            shaped = (
                {blob: y.reshape(x[blob].shape)} for x, y in zip(self.expected, found, strict=True)
            )
            effect = self.sensitivity.noise([blob], shaped)
        histogram, clipped, scale = Histogram(), 0, self.scales.get(layer)
        for inputs in aligned.inputs:
            values = np.nan_to_num(inputs[layer.inputs[0]], posinf=0, neginf=0)
            histogram.add(values)
            clipped += clipped_count(values * np.float32(scale)) if scale else 0
        counts = histogram.rebinned(HISTOGRAM_BINS) if histogram.peak else np.zeros(HISTOGRAM_BINS)
        return LayerError(
            name=layer.name,
            type=layer.type_name,
            float_name=float_name(self.pair.float_graph, layer, blob),
            multiply_adds=multiply_adds(layer, self.shapes),
            own_sqnr_db=own,
            accumulated_sqnr_db=accumulated.get(layer.outputs[0]),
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
    if not any(x.is_int8 for x in pair.int8_graph):
        return LayerAnalysis(0, False, False, [], [], "", 0, 0)
    analyser = _Analyser(pair, samples, threads)
    report = progress or (lambda *_: None)
    report("layers", 0, len(analyser.layers))
    rescaled, alignment = analyser.align()
    accumulated, layers = analyser.accumulated(alignment), []
    jobs = zip(analyser.layers, alignment, strict=True)
    for layer in ordered_map(lambda job: analyser.measure(*job, accumulated), jobs, threads):
        layers.append(layer)
        report("layers", len(layers), len(alignment))
    total = sum(layer.blame for layer in layers) or 1
    layers = [replace(layer, blame=layer.blame / total) for layer in layers]
    kept = _worth_keeping(layers)
    names = list(dict.fromkeys(layer.float_name for layer in kept if layer.float_name))
    work = sum(multiply_adds(x, analyser.shapes) for x in pair.int8_graph if x.has_int8_form)
    return LayerAnalysis(
        samples=len(analyser.samples),
        rescaled=rescaled,
        other_weights=weights_differ(alignment),
        layers=layers,
        keep_float=names,
        keep_float_arguments=keep_float_arguments(names),
        expected_gain_db=decibels(1, 1 - sum(layer.blame for layer in kept)),
        keep_float_share=sum(layer.multiply_adds for layer in kept) / max(work, 1),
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
