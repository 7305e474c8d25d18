"""Language models: perplexity, and how far the next token's distribution moves."""

import math
from collections.abc import Mapping

import numpy as np

from ...runtime.errors import ModelError
from ...runtime.graph import Graph
from ...runtime.layer import Array
from ...runtime.layers.recurrent import Embed
from ..parallel.mapping import Sample
from .metrics import Counts, Metric, Verdict, share
from .probes import Outputs
from .task import SampleScore, Task, TaskContext

# Exports often fill the vocabulary up to a round size on one side only.
_MOST_PADDING = 1.05
# The mean KL divergence up to which the result is good, and fair. It is about the share by which
# perplexity rises.
_GOOD, _FAIR = 0.03, 0.15


def _ids_input(graph: Graph, vocabulary: int) -> str | None:
    """The input whose tokens are looked up in a table of about this many."""
    for name in graph.input_names:
        for layer in graph.readers(name):
            if isinstance(layer, Embed):
                low, high = sorted((layer.input_dim, vocabulary))
                if high <= low * _MOST_PADDING and layer.num_output != vocabulary:
                    return name
    return None


def logits_name(graph: Graph, outputs: Outputs) -> str | None:
    """The output that scores each word of the model's own vocabulary."""
    return next((name for name, x in outputs.items() if _ids_input(graph, x.shape[-1])), None)


def _log_probabilities(logits: Array) -> Array:
    rows = logits.reshape(-1, logits.shape[-1])
    rows = rows - rows.max(axis=1, keepdims=True)
    rows -= np.log(np.exp(rows).sum(axis=1, keepdims=True))
    return rows


def divergences(expected: Array, actual: Array) -> Array:
    """For each token, the KL divergence of the second logits from the first, in nats."""
    return _divergences(_log_probabilities(expected), _log_probabilities(actual))


def _divergences(before: Array, after: Array) -> Array:
    chances = np.exp(before)
    # Words that the model rules out have a logit of minus infinity.
    gaps = np.subtract(before, after, np.zeros_like(before), where=chances > 0)
    return np.einsum("tv,tv->t", chances, gaps).clip(0)


class Language(Task):
    name = "language"

    def __init__(self, context: TaskContext) -> None:
        super().__init__(context)
        widest = max(context.outputs, key=lambda name: context.outputs[name].shape[-1])
        self.output = logits_name(context.graph, context.outputs) or widest
        vocabulary = context.outputs[self.output].shape[-1]
        if vocabulary < 2:
            raise ModelError(f"this task needs logits, but the model gives {context.shapes}")
        # Without ids, as where the app looks the tokens up itself, there is no perplexity.
        self.ids = _ids_input(context.graph, vocabulary)
        self.details = f"logits of {vocabulary} tokens in {self.output}"

    @classmethod
    def suits(cls, context: TaskContext) -> bool:
        return logits_name(context.graph, context.outputs) is not None

    def observe(self, sample: Sample, expected: Outputs, actual: Outputs) -> SampleScore:
        before, after = (_log_probabilities(x[self.output]) for x in (expected, actual))
        divergence = float(_divergences(before, after).sum())
        agreed = int((before.argmax(axis=1) == after.argmax(axis=1)).sum())
        counts: Counts = {"tokens": len(before), "agreed": agreed, "divergence": divergence}
        counts |= {"predicted": 0, "surprise": np.zeros(2)}
        if self.ids and sample.inputs[self.ids].size == len(before):
            # Each row of logits is about the token after it.
            following = sample.inputs[self.ids].ravel()[1:].astype(int).clip(0, before.shape[1] - 1)
            places = np.arange(len(following))
            counts["predicted"] = len(following)
            counts["surprise"] -= [x[places, following].sum() for x in (before, after)]
        mean = divergence / len(before)
        return SampleScore(counts, mean, f"KL {mean:.4f}; {agreed} of {len(before)} tokens agree")

    def metrics(self, counts: Counts) -> list[Metric]:
        divergence = counts["divergence"] / counts["tokens"]
        figures = [
            Metric("kl_divergence", "KL divergence per token", divergence, "nats"),
            share("agreement", "same next token as float", counts["agreed"], counts["tokens"]),
        ]
        if not counts["predicted"]:
            return figures
        # A ruined model's perplexity still has to be a number.
        before, after = (math.exp(min(x / counts["predicted"], 50)) for x in counts["surprise"])
        return [
            Metric("perplexity_float", "perplexity, float", before, "perplexity"),
            Metric("perplexity_int8", "perplexity, quantized", after, "perplexity"),
            Metric("perplexity_rise", "perplexity, rise", 100 * (after / before - 1), "rise"),
            *figures,
        ]

    def verdict(self, metrics: Mapping[str, Metric]) -> Verdict:
        divergence = metrics["kl_divergence"]
        reason = (
            f"The quantized model picks the float model's next token at "
            f"{metrics['agreement'].text} of the places (a KL divergence of {divergence.text})."
        )
        value = divergence.value or 0
        return Verdict("good" if value <= _GOOD else "fair" if value <= _FAIR else "poor", reason)

    def describe(self, sample: Sample, outputs: Outputs, count: int | None) -> list[str]:
        """The likeliest tokens after the last one."""
        logits = outputs[self.output]
        chances = np.exp(_log_probabilities(logits.reshape(-1, logits.shape[-1])[-1])[0])
        names = dict(enumerate(self.options.names))
        likeliest = np.argsort(-chances)[: count or 5].tolist()
        return [f"{chances[token]:7.2%}  {names.get(token, token)}" for token in likeliest]
