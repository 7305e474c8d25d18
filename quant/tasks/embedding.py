"""Embeddings: the cosine between the two models' vectors."""

from collections.abc import Mapping

import numpy as np

from ...runtime.layer import Array
from ..data.labels import read_labels
from ..parallel.mapping import Sample
from .classification import Classification
from .metrics import (
    Counts,
    Metric,
    Verdict,
    change_verdict,
    graded,
    paired_shares,
)
from .probes import Outputs
from .task import SampleScore, Task, TaskContext

# Embeddings have round widths such as 128, 512 or 768; class counts seldom do.
_ROUND_WIDTH = 64
_ROWS_AT_ONCE = 256


class Embedding(Task):
    name = "embedding"

    def __init__(self, context: TaskContext) -> None:
        super().__init__(context)
        self.output, vector = next(iter(context.outputs.items()))
        self.details = f"{vector.size} values in {self.output}"
        self.truth = None
        if context.labels is not None:
            self.truth = np.array([x.text for x in read_labels(context.labels, context.samples)])

    @classmethod
    def suits(cls, context: TaskContext) -> bool:
        if not Classification.suits(context):
            return False
        (vector,) = context.outputs.values()
        is_unit = vector.min() < 0 and abs(np.linalg.norm(vector) - 1) < 1e-3
        is_round = vector.size % _ROUND_WIDTH == 0 and vector.size > _ROUND_WIDTH
        has_classes = context.labels is not None or context.options.names
        is_softmax = vector.min() >= 0 and abs(vector.sum() - 1) < 1e-3
        return bool(is_unit or (is_round and not has_classes and not is_softmax))

    def observe(self, sample: Sample, expected: Outputs, actual: Outputs) -> SampleScore:
        before, after = _unit(expected[self.output]), _unit(actual[self.output])
        cosine = min(float(before @ after), 1) if before.any() or after.any() else 1
        counts: Counts = {"cosines": [cosine]}
        if self.truth is not None:
            counts["vectors"] = [np.array([before, after], np.float32)]
        return SampleScore(counts, -cosine, f"cosine {cosine:.5f}")

    def metrics(self, counts: Counts) -> list[Metric]:
        cosines = counts["cosines"]
        figures = [
            Metric("cosine_mean", "mean cosine of a sample", float(np.mean(cosines)), "cosine"),
            Metric("cosine_min", "lowest cosine of a sample", min(cosines), "cosine"),
        ]
        if self.truth is None:
            return figures
        truth = self.truth[: len(cosines)]
        right = [truth[_nearest(x)] == truth for x in np.stack(counts["vectors"], axis=1)]
        title = "nearest sample has the same label"
        return [*paired_shares("nearest", title, np.transpose(right)), *figures]

    def verdict(self, metrics: Mapping[str, Metric]) -> Verdict:
        sentence = "The two models' embeddings have a cosine similarity of {} (1 is the same)."
        verdict = graded(metrics["cosine_mean"], 0.99, 0.95, sentence)
        return change_verdict(metrics, "nearest", "Nearest-neighbour accuracy", verdict)


def _unit(values: Array) -> Array:
    vector = values.ravel().astype(np.float64)
    return vector / (np.linalg.norm(vector) or 1)


def _nearest(vectors: Array) -> Array:
    """For each vector, the index of the most similar other one."""
    found = []
    for start in range(0, len(vectors), _ROWS_AT_ONCE):
        similarity = vectors[start : start + _ROWS_AT_ONCE] @ vectors.T
        np.fill_diagonal(similarity[:, start:], -np.inf)
        found.append(similarity.argmax(axis=1))
    return np.concatenate(found)
