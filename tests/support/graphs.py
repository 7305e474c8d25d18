"""Small seeded models."""

import numpy as np

from ncnnq.runtime import Graph, Net
from ncnnq.runtime.execution.reference import evaluate
from ncnnq.runtime.layers.wiring import Input
from ncnnq.runtime.random_weights import fill_with_random_weights
from support.wheel import assert_close, run_wheel


def noise(shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, dtype=np.float32)


def fill_weights(layers, seed=0):
    fill_with_random_weights(layers, seed)
    return layers


def graph_of(*layers, seed=0):
    """A graph of `layers`, with seeded weights and an Input for each blob that none makes."""
    made = {blob for layer in layers for blob in layer.outputs}
    wanted = dict.fromkeys(blob for layer in layers for blob in layer.inputs if blob not in made)
    return fill_weights(Graph([*(Input(blob, [], [blob]) for blob in wanted), *layers]), seed)


def check_against_wheel(layer, *arrays, tolerance=1e-4, **wheel_options):
    """Both the layer's reference and its compiled form give what stock ncnn gives."""
    graph = graph_of(layer)
    inputs = dict(zip(layer.inputs, arrays, strict=True))
    expected = run_wheel(graph, inputs, layer.outputs, **wheel_options)
    for actual in (evaluate(graph, inputs, layer.outputs), Net(graph, threads=1).run(inputs)):
        for name in layer.outputs:
            assert_close(actual[name], expected[name], tolerance)
