"""Checking finished models against the float one, on samples that played no part in making them."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from ...runtime.graph import Graph
from ...runtime.layer import FP16_MAX, FP16_SMALLEST_NORMAL, Array, Layer
from ...runtime.layers.wiring import Split
from ...runtime.net import Net
from ..analysis.metrics import decibels, energy
from ..analysis.scoring import Scorer
from ..calibration.histogram import non_finite_error
from ..data.samples import Samples
from ..parallel.mapping import Progress, Sample, map_samples


class Score(NamedTuple):
    """Signal over noise in dB: the judge's figure, and the plain one of each blob asked for."""

    judged_db: float
    blob_db: dict[str, float]


def score_models(
    original: Graph,
    models: Mapping[str, Graph],
    scorer: Scorer,
    samples: Samples,
    blobs: list[str],
    threads: int | None,
    progress: Progress | None = None,
) -> dict[str, Score]:
    wanted = list(dict.fromkeys([*scorer.blobs, *blobs]))
    reference = Net(original, threads=1)
    nets = [Net(graph, threads=1) for graph in models.values()]

    def energies(sample: Sample) -> Array:
        """A row of signals, then a row of noises for each model."""
        exact = reference.run(sample.inputs, wanted)
        for blob in scorer.blobs:
            if not np.isfinite(exact[blob]).all():
                raise non_finite_error(original, sample.inputs, blob)
        expected = scorer.prepare(exact)
        rows = [[*scorer.signal(expected), *(energy(exact[blob]) for blob in blobs)]]
        for net in nets:
            actual = net.peek(sample.inputs, wanted)
            errors = (energy(actual[blob] - exact[blob]) for blob in blobs)
            rows.append([*scorer.noise(expected, actual), *errors])
        return np.array(rows)

    signal, *noises = np.sum(list(map_samples(energies, samples, threads, progress, "checking")), 0)
    count = len(scorer.blobs)
    scores = {}
    for name, noise in zip(models, noises, strict=True):
        ratios = (round(decibels(*x), 2) for x in zip(signal[count:], noise[count:], strict=True))
        judged = round(decibels(1, scorer.ratio(noise[:count], signal[:count])), 2)
        scores[name] = Score(judged, dict(zip(blobs, ratios, strict=True)))
    return scores


class RoundToHalf(Layer):
    """What storing a float blob in fp16 does to it."""

    traced = True

    def forward(self, *inputs: Array) -> Array:
        x = inputs[0]
        if x.dtype == np.int8:
            return x
        # Veltkamp's split keeps 11 bits. Adding 0.75 leaves the steps of fp16's subnormals.
        spread_out = x * 8193.0
        normal, subnormal = spread_out - (spread_out - x), (x + 0.75) - 0.75
        size = np.abs(x)
        finite = np.where(size < FP16_SMALLEST_NORMAL, subnormal, normal)
        return np.where(size > FP16_MAX, x * 1e38, finite)


def as_on_phones(graph: Graph) -> Graph:
    """A copy that keeps its blobs and its input scales in fp16, as ncnn on ARM does by default."""
    layers: list[Layer] = []
    for original in graph:
        layers.append(layer := original.copy())
        if "input_scale" in layer.weights:
            scale = layer.weights["input_scale"]
            layer.weights["input_scale"] = scale.astype(np.float16).astype(np.float32)
        if layer.inputs and layer.traced and not isinstance(layer, Split):
            # No blob's name has a space in it.
            layer.outputs = [f"{blob} exact" for blob in original.outputs]
            layers += [RoundToHalf(blob, [f"{blob} exact"], [blob]) for blob in original.outputs]
    return Graph(layers)
