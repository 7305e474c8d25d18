"""Every layer type with random parameters: what loads either runs or is refused by name."""

import random

import numpy as np
import pytest

from ncnnq.runtime import NcnnqError, Net
from ncnnq.runtime.formats.param import read_param
from ncnnq.runtime.layer import LAYER_TYPES, Floats, Ints, Text
from support.graphs import fill_weights, noise

NUMBERS = [0, 1, 1, 1, 2, 2, 3, 4, 4, 8, 16, 36, 144, -1, -2, -233, 70000, 2**31 - 1]
SHAPES = [(4,), (1,), (4, 4), (3, 8), (4, 4, 4), (1, 1, 1), (4, 6, 9), (2, 2, 3, 4)]
MOST_WEIGHTS = 10**6


def random_line(rng, name):
    kind = LAYER_TYPES[name]
    inputs, outputs = (
        rng.randint(fewest, min(most or 3, fewest + 2))
        for fewest, most in (kind.input_count, kind.output_count)
    )
    words = [name, "fuzzed", inputs, outputs, *"abc"[:inputs], *"xyz"[:outputs]]
    for key, param in kind.declared_params.items():
        if rng.random() < (0.9 if key < 3 else 0.35) and not isinstance(param, Text):
            count = rng.randint(1, 3) if isinstance(param, Ints | Floats) else 1
            words.append(f"{key}=" + ",".join(map(str, rng.choices(NUMBERS, k=count))))
    return " ".join(map(str, words))


def try_layer(rng, name):
    """Whether it ran. Any failure but a NcnnqError is raised."""
    lines = [*(f"Input {blob} 0 1 {blob}" for blob in "abc"), random_line(rng, name)]
    try:
        graph = read_param("\n".join(["7767517", "4 6", *lines]).encode())
        layer = list(graph)[-1]
        sizes = [weight.shape for weight in layer.weight_layout()]
        if any(min(shape) < 1 or np.prod(shape, dtype=float) > MOST_WEIGHTS for shape in sizes):
            return False
        inputs = {blob: noise(rng.choice(SHAPES)) for blob in "abc"}
        Net(fill_weights(graph), threads=1).run(inputs, layer.outputs)
    except NcnnqError:
        return False
    except Exception as error:
        error.add_note(lines[-1])
        raise
    return True


@pytest.mark.parametrize("seed", range(2))
def test_random_parameters(seed):
    rng = random.Random(seed)
    ran = {name for name in sorted(LAYER_TYPES) for _ in range(12) if try_layer(rng, name)}
    assert len(ran) > len(LAYER_TYPES) / 2
