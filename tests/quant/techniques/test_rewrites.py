"""Equalization leaves the float model's results in stock ncnn as they were."""

import numpy as np
import pytest

from ncnnq.quant.auto.problem import measure, pose
from ncnnq.quant.data.samples import open_samples
from ncnnq.quant.fitting.channels import FIXED, channel_classes
from ncnnq.quant.fitting.draft import Draft
from ncnnq.quant.techniques import TECHNIQUES
from ncnnq.quant.techniques.equalization import balance
from ncnnq.runtime import Net
from ncnnq.runtime.layer import layer_type
from ncnnq.runtime.layers.convolution import ConvolutionDepthWise
from support.graphs import graph_of
from support.pipeline import conv
from support.uneven import RELU, smooth_images
from support.wheel import assert_close, run_wheel

SHAPE = (3, 8, 8)


def make(kind, inputs, *outputs, **params):
    return layer_type(kind)(outputs[0], inputs.split(), outputs, **params)


def one(kind, **params):
    return lambda x, y: [make(kind, x, y, **params)]


def residual(x, y):
    add = make("BinaryOp", f"{x} {y}c", f"{y}s")
    return [conv(f"{y}c", x, 16, 16, 3), add, make("ReLU", f"{y}s", y)]


def halves_swapped(x, y):
    cut = make("Slice", x, f"{y}a", f"{y}b", slices=(6, -233))
    return [cut, conv(f"{y}c", f"{y}b", 10, 10, **RELU), make("Concat", f"{y}c {y}a", y)]


def cropped_and_joined(x, y):
    crop = make("Crop", x, f"{y}a", starts=(4,), ends=(12,), axes=(0,))
    return [crop, conv(f"{y}c", x, 16, 8, **RELU), make("Concat", f"{y}a {y}c", y)]


def squeeze_excite(x, y):
    mean = make("Pooling", x, f"{y}m", pooling_type=1, global_pooling=1)
    gate = make("InnerProduct", f"{y}m", f"{y}g", num_output=16, weight_data_size=256)
    gate.activation_type = 4
    return [mean, gate, make("BinaryOp", f"{x} {y}g", y, op_type=2)]


# Each takes and gives 16 channels. With it: whether gains pass through it.
BLOCKS = {
    "max pooling": (one("Pooling", kernel_w=3, pad_left=1), True),
    "padded average": (
        one("Pooling", pooling_type=1, kernel_w=3, pad_left=1, avgpool_count_include_pad=1),
        True,
    ),
    "shuffle": (one("ShuffleChannel", group=4), True),
    "interp": (one("Interp", resize_type=2, output_height=6, output_width=10), True),
    "reflection": (one("Padding", top=1, left=1, type=2), True),
    "zero border": (one("Padding", top=1, left=1), True),
    "other border": (one("Padding", top=1, left=1, value=0.5), False),
    "prelu": (one("PReLU", num_slope=16), True),
    "relu6": (one("Clip", min=0, max=0.6), False),
    "hard swish": (one("HardSwish"), False),
    "added constant": (one("BinaryOp", with_scalar=1, b=0.5), False),
    "constant factor": (one("BinaryOp", op_type=2, with_scalar=1, b=-2), True),
    "transpose": (one("Permute", order_type=1), False),
    "rows joined": (lambda x, y: [make("Concat", f"{x} {x}", y, axis=1)], False),
    "instance norm": (one("InstanceNorm", channels=16), False),
    "residual": (residual, True),
    "slice": (halves_swapped, True),
    "crop": (cropped_and_joined, True),
    "squeeze-excite": (squeeze_excite, True),
    "depthwise": (
        lambda x, y: [conv(y, x, 16, 16, 3, ConvolutionDepthWise, group=16, **RELU)],
        True,
    ),
    "grouped": (lambda x, y: [conv(y, x, 16, 16, 3, ConvolutionDepthWise, group=4)], True),
    "own border": (lambda x, y: [conv(y, x, 16, 16, 3, pad_value=0.5)], False),
    "same padding": (lambda x, y: [conv(y, x, 16, 16, 3, pad_left=-233, **RELU)], True),
    "deconvolution": (
        one("Deconvolution", num_output=16, kernel_w=2, weight_data_size=1024),
        True,
    ),
}


def model(names, last_kernel=1, seed=0):
    layers = [conv("b0", "data", 3, 16, 3, **RELU)]
    for index, name in enumerate(names):
        layers += BLOCKS[name][0](f"b{index}", f"b{index + 1}")
    return graph_of(*layers, conv("out", f"b{len(names)}", 16, 8, last_kernel), seed=seed)


def rewritten(graph, kept=()):
    problem = measure(pose(graph, open_samples(smooth_images(6, SHAPE), graph), kept, 1), "auto")
    draft = Draft(problem, problem.statistics.observations, fit=None)
    for technique in TECHNIQUES:
        technique.rewrite(draft)
    return draft.graph, {layer.name: item for layer, item in draft.inputs.items()}


def assert_same_results(before, after, blobs=("out",)):
    # Far beyond the calibrated range: the rewrites hold for any input.
    inputs = {"data": 5 * smooth_images(1, SHAPE, seed=1)[0]}
    expected, actual = (run_wheel(graph, inputs, blobs) for graph in (before, after))
    for blob in blobs:
        assert_close(actual[blob], expected[blob], 1e-4)


@pytest.mark.parametrize("name", BLOCKS)
def test_what_passes_through_each_block(name):
    graph = model([name])
    shapes = Net(graph).shapes({"data": SHAPE})
    scalable = (channel_classes(graph, shapes, (), ())["b0"] != FIXED).all()
    assert scalable == BLOCKS[name][1]
    assert_same_results(graph, rewritten(graph)[0])


@pytest.mark.parametrize("seed", range(12))
def test_random_chains(seed):
    rng = np.random.default_rng(seed)
    graph = model(rng.choice(list(BLOCKS), 4), int(rng.choice([1, 3])), seed)
    assert_same_results(graph, rewritten(graph)[0])


def test_kept_blobs_keep_their_values():
    graph = model(["shuffle", "depthwise"])
    after, inputs = rewritten(graph, kept=["b1"])
    assert_same_results(graph, after, ["b1", "out"])
    assert (inputs["out"].gain != 1).any()


def test_balance_evens_out_free_channels_and_respects_fixed_ones():
    extents = np.array([4.0, 0.1, 30.0, 1.0])
    gains = balance([np.array([FIXED, 1, 2, 3])], [extents], [1 / extents**2])
    assert gains[FIXED] == 1
    np.testing.assert_allclose(gains * extents, 4, rtol=0.02)
