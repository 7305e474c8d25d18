"""The AArch64 kernels, under qemu, give the very numbers of the NumPy references."""

import functools

import numpy as np
import pytest

from ncnnq.runtime.aot import compile_model
from ncnnq.runtime.execution.reference import evaluate
from ncnnq.runtime.layer import layer_type
from support.graphs import graph_of
from support.linking import TOOLCHAINS, link_program, require, run_program

# channels, outputs, kernel height and width, stride, dilation, groups
SHAPES = [
    (3, 24, 3, 3, 2, 1, 1),
    (37, 21, 1, 1, 1, 1, 1),
    (20, 32, 2, 2, 1, 2, 2),
    (8, 3, 3, 1, 1, 1, 1),
    (19, 19, 3, 3, 1, 1, 19),
    (12, 12, 5, 5, 2, 1, 12),
    (5, 5, 1, 2, 1, 2, 5),
]
# Each way of clamping, as (activation type, parameters).
ACTIVATIONS = [(0, ()), (1, ()), (3, (-2.5, 6.0))]


def int8_convolution(number, rng):
    channels, outputs, height, width, stride, dilation, groups = SHAPES[number]
    activation, bounds = ACTIVATIONS[number % len(ACTIVATIONS)]
    weight = rng.choice(np.int8([-127, 127, 3, -50]), (outputs, channels // groups, height, width))
    layer = layer_type("ConvolutionDepthWise")(
        *(f"layer{number}", [f"x{number}"], [f"int8_{number}"]),
        **{"num_output": outputs, "kernel_h": height, "kernel_w": width, "group": groups},
        **{"stride_w": stride, "dilation_w": dilation, "weight_data_size": weight.size},
        **{"activation_type": activation, "activation_params": bounds, "int8_scale_term": 102},
    )
    # Powers of two make many ties.
    scales = {"weight_scales": 4096, "input_scale": 1, "output_scale": 8}
    weights = {"weight": weight} | {name: np.float32([x]) for name, x in scales.items()}
    return layer, weights


@functools.cache
def case():
    rng, layers, weights, inputs = np.random.default_rng(0), [], {}, {}
    for number, (channels, *_) in enumerate(SHAPES):
        layer, weights[f"layer{number}"] = int8_convolution(number, rng)
        as_float = layer_type("Cast")(
            f"cast{number}", layer.outputs, [f"y{number}"], type_from=3, type_to=1
        )
        layers += [layer, as_float]
        inputs[f"x{number}"] = rng.choice(np.float32([-127, 127, 64, -0.5]), (channels, 9, 23))
    layers.append(layer_type("Gemm")("product", ["a", "b"], ["ab"], int8_scale_term=2))
    for name, shape in (("a", (7, 22)), ("b", (22, 19))):
        inputs[name] = rng.choice(np.float32([-127, 127, 9]), shape)
    graph = graph_of(*layers)
    for layer in graph:
        layer.weights.update(weights.get(layer.name, {}))
    shapes = {name: array.shape for name, array in inputs.items()}
    expected = evaluate(graph, inputs, graph.output_names).values()
    compiled = compile_model(graph, [shapes], platform="linux-arm64")
    return compiled, inputs, np.concatenate([y.ravel() for y in expected])


@pytest.mark.parametrize("cpu", ["cortex-a53", "cortex-a76", "max"])
def test_int8_layers_are_exact(tmp_path, cpu):
    require("qemu-aarch64", TOOLCHAINS["linux-arm64"][0][0])
    compiled, inputs, expected = case()
    assert len(np.unique(expected)) > 200
    link_program(compiled, tmp_path, "linux-arm64")
    _, actual = run_program(tmp_path, [inputs], ["qemu-aarch64", "-cpu", cpu])
    np.testing.assert_array_equal(actual, expected)
