"""Checking finished models against the float one, on samples that played no part in making them."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from ...runtime.graph import Graph
from ...runtime.layer import Array
from ...runtime.net import Net
from ..data.samples import Samples
from ..parallel.mapping import Progress, Sample, map_samples
from .errors import measure_errors
from .metrics import decibels
from .scoring import Scorer


class Score(NamedTuple):
    """Signal over noise in dB: the scorer's figure, and the plain one of each blob asked for."""

    overall_db: float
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
        """For each model and blob: signal and noise, plain and as the scorer takes them."""
        exact = reference.run(sample.inputs, wanted)
        expected = scorer.prepare(exact)
        sums = np.zeros((len(nets), 4, len(wanted)))
        for rows, net in zip(sums, nets, strict=True):
            actual = net.peek(sample.inputs, wanted)
            errors = measure_errors(original, sample.inputs, exact, actual, wanted)
            rows[:2] = errors.energies[:, ::2].T
            rows[2:, :count] = scorer.signal(expected), scorer.noise(expected, actual)
            rows[1::2] += math.inf if errors.non_finite else 0
        return sums

    count = len(scorer.blobs)
    totals = np.sum(list(map_samples(energies, samples, threads, progress, "checking")), axis=0)
    scores = {}
    for name, (signal, noise, scored_signal, scored_noise) in zip(models, totals, strict=True):
        plain = dict(zip(wanted, map(decibels, signal, noise), strict=True))
        overall = decibels(1, scorer.ratio(scored_noise[:count], scored_signal[:count]))
        scores[name] = Score(round(overall, 2), {blob: round(plain[blob], 2) for blob in blobs})
    return scores
