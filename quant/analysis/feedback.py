"""How much an error in a carried state harms the results of the steps that follow."""

from collections.abc import Container, Iterator

import numpy as np

from ...runtime.graph import Graph
from ...runtime.layer import Array
from ...runtime.net import Net
from ..data.samples import Samples
from .scoring import Scorer, find_parts

_MOST_STEPS = 128
# About the relative error of an int8 layer.
_DISTURBANCE = 0.01


def with_state_parts(
    scorer: Scorer, graph: Graph, runnable: Container[str], stretch: Samples
) -> Scorer:
    """A scorer of single steps that also counts each state, by what its error will do later.

    A KV cache is left out: the step that adds a key reads it too.
    """
    stretch, parts = stretch[:_MOST_STEPS], {part.blob: part for part in scorer.parts}
    states = [name for name in stretch.carry if name not in graph.cache_names]
    if not states:
        return scorer
    net = Net(graph, threads=1)
    expected = [scorer.prepare(net.run(inputs, scorer.blobs)) for inputs in stretch]
    signal = np.sum([scorer.signal(item) for item in expected], axis=0)
    for state in states:
        pairs = zip(expected, _disturbed(net, stretch, state, scorer.blobs), strict=True)
        noise = np.sum([scorer.noise(*pair) for pair in pairs], axis=0)
        gain = scorer.ratio(noise, signal) / _DISTURBANCE**2
        for part in find_parts(graph, [stretch.carry[state]], runnable):
            before = parts[part.blob].share if part.blob in parts else 0
            parts[part.blob] = part._replace(share=before + gain * part.share)
    return Scorer(list(parts.values()))


def _disturbed(
    net: Net, stretch: Samples, state: str, blobs: list[str]
) -> Iterator[dict[str, Array]]:
    """The float model's results when `state` gets a small error after each step."""
    rng, states = np.random.default_rng(0), dict[str, Array]()
    for position, inputs in enumerate(stretch):
        own = states if stretch.follows(position) else {}
        results = net.run(inputs | own, dict.fromkeys([*blobs, *stretch.carry.values()]))
        yield results
        states = {name: results[blob] for name, blob in stretch.carry.items()}
        # Rounded weights err alike at each step, and rounded inputs anew.
        shape = states[state].shape
        errors = np.random.default_rng(1).standard_normal(shape) + rng.standard_normal(shape)
        states[state] = (states[state] * (1 + _DISTURBANCE * errors / 2**0.5)).astype(np.float32)
