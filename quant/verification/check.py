"""Scoring finished models against the model as it was read."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ...runtime.execution.remembering import RememberingNet
from ...runtime.graph import Graph
from ...runtime.layer import Array
from ...runtime.net import Net
from ..analysis.errors import measure_errors
from ..analysis.metrics import decibels
from ..analysis.scoring import Scorer
from ..data.samples import Samples
from ..data.streams import StreamRunner
from ..parallel.mapping import Progress, Sample, map_samples


class Score(NamedTuple):
    """Signal over noise in dB: the scorer's figure, and the plain one of each output."""

    overall_db: float
    blob_db: dict[str, float]


@dataclass
class Checker:
    original: Graph
    scorer: Scorer
    outputs: list[str]
    threads: int | None = None
    progress: Progress | None = None
    # The original, if it has run already.
    reference: RememberingNet | None = None

    def __post_init__(self) -> None:
        self._reference = self.reference or RememberingNet(Net(self.original, threads=1))
        self._blobs = list(dict.fromkeys([*self.scorer.blobs, *self.outputs]))

    def score(self, model: Graph | RememberingNet, samples: Samples) -> Score:
        return self.scores({"": model}, samples)[""]

    def scores(
        self, models: Mapping[str, Graph | RememberingNet], samples: Samples
    ) -> dict[str, Score]:
        """A Graph runs in ncnnq's runtime. Each model carries its own states."""
        nets = [Net(x, threads=1) if isinstance(x, Graph) else x for x in models.values()]
        runners = [StreamRunner(net, samples.carry) for net in nets]
        blobs, scorer, parts = self._blobs, self.scorer, len(self.scorer.blobs)

        def energies(sample: Sample) -> Array:
            """For each model and blob: signal and noise, plain and as the scorer takes them."""
            exact = self._reference.run(sample.inputs, blobs)
            expected = scorer.prepare(exact)
            sums = np.zeros((len(nets), 4, len(blobs)))
            for rows, runner in zip(sums, runners, strict=True):
                actual = runner.run(sample.inputs, blobs, samples.follows(sample.position))
                errors = measure_errors(self.original, sample.inputs, exact, actual, blobs)
                rows[:2] = errors.energies[:, ::2].T
                rows[2:, :parts] = scorer.signal(expected), scorer.noise(expected, actual)
                rows[1::2] += math.inf if errors.non_finite else 0
            return sums

        threads = 1 if samples.carry else self.threads
        found = map_samples(energies, samples, threads, self.progress, "checking")
        scores = {}
        for name, rows in zip(models, np.sum(list(found), axis=0), strict=True):
            signal, noise, part_signal, part_noise = rows
            plain = dict(zip(blobs, map(decibels, signal, noise), strict=True))
            overall = decibels(1, scorer.ratio(part_noise[:parts], part_signal[:parts]))
            scores[name] = Score(round(overall, 2), {x: round(plain[x], 2) for x in self.outputs})
        return scores
