"""Models for timing trials, as `ncnnoptimize` makes them: a section of one, or random weights."""

import math

import numpy as np

from ...runtime.errors import DataError, suggestion
from ...runtime.graph import Graph
from ...runtime.layers.wiring import Input

MAX_RANDOM_WEIGHTS = 2**28


def section(graph: Graph, first: str, last: str | None = None) -> Graph:
    """The layers from the one named `first` to `last`. What they read from before is an input."""
    layers = list(graph.copy())
    names = [layer.name for layer in layers]
    for name in filter(None, (first, last)):
        if name not in names:
            raise DataError(f"the model has no layer {name}{suggestion(name, names)}")
    layers = layers[names.index(first) : names.index(last) + 1 if last else None]
    if not layers:
        raise DataError(f"layer {last} comes before layer {first}")
    made = {blob for layer in layers for blob in layer.outputs}
    wanted = dict.fromkeys(blob for layer in layers for blob in layer.inputs if blob not in made)
    return Graph([*(Input(f"{blob}_input", [], [blob]) for blob in wanted), *layers])


def fill_with_random_weights(graph: Graph) -> None:
    """Give every layer seeded weights that keep its outputs near unit size."""
    rng = np.random.default_rng(0)
    total = 0
    for layer in graph:
        for name, shape, tagged, _ in layer.weight_layout():
            total += math.prod(shape)
            if min(shape) < 1 or total > MAX_RANDOM_WEIGHTS:
                raise layer.error(f"its {name} {shape} is empty, or passes {MAX_RANDOM_WEIGHTS}")
            draws = rng.random(shape, np.float32)
            reach = math.sqrt(3 / math.prod(shape[1:]))
            # The untagged arrays include variances and scales, which must be positive.
            layer.weights[name] = (2 * draws - 1) * reach if tagged else draws / 2 + 0.5
