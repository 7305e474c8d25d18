"""Seeded weights, for a graph that is only to be timed or tested."""

import math
from collections.abc import Iterable

import numpy as np

from .layer import Layer

MAX_RANDOM_WEIGHTS = 2**28


def fill_with_random_weights(layers: Iterable[Layer], seed: int = 0) -> None:
    """Give each missing weight values that keep the layer's outputs near unit size."""
    rng, total = np.random.default_rng(seed), 0
    for layer in layers:
        for weight in layer.weight_layout():
            name, shape = weight.name, weight.shape
            if name in layer.weights:
                continue
            total += math.prod(shape)
            if min(shape) < 1 or total > MAX_RANDOM_WEIGHTS:
                raise layer.error(f"its {name} {shape} is empty, or passes {MAX_RANDOM_WEIGHTS}")
            if weight.tagged:
                values = rng.standard_normal(shape, np.float32) / math.sqrt(math.prod(shape[1:]))
            else:
                # Variances and scales must be positive.
                low, high = (-0.2, 0.2) if "bias" in name else (0.5, 1.5)
                values = rng.uniform(low, high, shape).astype(np.float32)
            layer.weights[name] = values
