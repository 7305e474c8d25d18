"""The parts of `auto` that are plain arithmetic."""

import numpy as np
import pytest

from ncnnq.quant.analysis.scoring import find_parts
from ncnnq.quant.auto.search import fit_layer
from ncnnq.quant.calibration.observer import Observer
from ncnnq.quant.data.samples import open_samples
from ncnnq.quant.data.split import hold_back
from ncnnq.quant.fitting.noise_model import NoiseModel, Tail, best_qparams
from ncnnq.quant.techniques import TECHNIQUES
from ncnnq.quant.techniques.gptq import (
    covariance,
    damped,
    join_blocks,
    round_compensated,
    split_blocks,
)
from ncnnq.quant.verification.fp16 import RoundToHalf
from ncnnq.runtime import Graph, Net
from ncnnq.runtime.layers.convolution import ConvolutionDepthWise
from ncnnq.runtime.layers.joining import Concat
from ncnnq.runtime.layers.shapes import Permute
from ncnnq.runtime.layers.wiring import Input
from support.graphs import graph_of, noise
from support.pipeline import conv
from support.wheel import assert_close, run_wheel


def observed(layer, images):
    observer = Observer([layer], len(images))
    return observer.joined([observer.observe(n, [x]) for n, x in enumerate(images)])[0]


@pytest.mark.parametrize("channels", [3, 37])
@pytest.mark.parametrize("order", [(0, 1, 2), (1, 2, 0)])
def test_an_observation_has_the_extremes_and_real_windows(channels, order):
    images = [noise((channels, side, side + 1), side) for side in (200, 5, 190)]
    laid_out = [x.transpose(order).copy().transpose(np.argsort(order)) for x in images]
    seen = observed(conv("c", "x", channels, 4, 1, pad_left=0), laid_out)
    np.testing.assert_array_equal(seen.highs, [x.max(axis=(1, 2)) for x in images])
    np.testing.assert_array_equal(seen.lows, [x.min(axis=(1, 2)) for x in images])
    pixels = [{tuple(pixel) for pixel in x.reshape(channels, -1).T} for x in images]
    windows = {tuple(window) for window in seen.windows[:, 0]}
    assert pixels[1] < windows <= set.union(*pixels)
    assert len(windows & pixels[0]) == len(windows & pixels[2]) > 500


@pytest.mark.parametrize(
    "params",
    [
        {},
        {"stride_w": 2, "stride_h": 1, "kernel_h": 1},
        {"dilation_w": 2, "pad_left": 0, "pad_bottom": 3},
        {"pad_left": -233, "stride_w": 2},
        {"kind": ConvolutionDepthWise, "group": 2},
    ],
)
def test_windows_times_filters_are_the_convolution(params):
    layer = conv("c", "x", 4, 6, 3, bias_term=0, **params)
    layer.weight_data_size = layer.weight_data_size * layer.kernel_h // 3
    x = noise((4, 7, 8))
    expected = run_wheel(graph_of(layer), {"x": x})["c"]
    filters = layer.weights["weight"].reshape(layer.groups, 6 // layer.groups, -1)
    actual = filters @ observed(layer, [x]).rows(layer.groups).swapaxes(1, 2)
    assert_close(actual.reshape(expected.shape), expected, 1e-5)


@pytest.mark.parametrize("shape", [(1, 3, 5), (2, 3, 641), (1, 2, 2000)])
def test_blocks_join_again(shape):
    values = noise(shape)
    np.testing.assert_array_equal(join_blocks(split_blocks(values), shape), values)


@pytest.mark.parametrize(("groups", "width"), [(1, 50), (6, 25), (1, 700)])
def test_compensated_rounding_beats_nearest_on_unseen_inputs(groups, width):
    def correlated(seed):
        return 20 * noise((groups, 4000, width), seed).cumsum(axis=2) / np.sqrt(width)

    weights = 20 * noise((groups, 16, width), 2)
    levels = round_compensated(weights, damped(covariance(correlated(0)), 4000))
    errors = [correlated(1) @ (q - weights).swapaxes(1, 2) for q in (levels, np.rint(weights))]
    assert errors[0].var() < errors[1].var() / 4


@pytest.mark.parametrize("techniques", [TECHNIQUES, [x for x in TECHNIQUES if x.fits_table]])
def test_wide_weights_survive_winograd_on_the_worst_input(techniques):
    layer = conv("c", "x", 128, 16, 3, pad_left=0)
    graph = graph_of(layer)
    decision = fit_layer(techniques, layer, observed(layer, [noise((128, 12, 12))]), 127.0)
    graph.replace(layer, int8 := decision.apply(layer))
    levels = int8.weights["weight"]
    assert np.abs(levels).max(axis=(1, 2, 3)).min() > 62
    for levels_of_filter in levels[:3]:
        worst = {"x": np.tile(np.sign(levels_of_filter), (1, 3, 3)).astype(np.float32)}
        assert_close(
            run_wheel(graph, worst, winograd=True)["c"], run_wheel(graph, worst)["c"], 1e-5
        )


def test_bias_makes_up_for_clipping():
    layer = conv("c", "x", 8, 4)
    graph, x = graph_of(layer), np.abs(noise((8, 30, 30)))
    expected = run_wheel(graph, {"x": x})["c"]
    graph.replace(layer, fit_layer(TECHNIQUES, layer, observed(layer, [x]), 127.0).apply(layer))
    error = run_wheel(graph, {"x": x})["c"] - expected
    assert np.abs(error.mean(axis=(1, 2))).max() < 1e-4 < error.std()


def test_expected_noise_is_the_measured_noise():
    layer = conv("c", "x", 16, 16, bias_term=0)
    graph_of(layer)
    images = [noise((16, 20, 20), seed) for seed in range(20)]
    qparams = best_qparams([(NoiseModel(layer, observed(layer, images)), np.ones(16))])
    assert 3.5 < 127 / qparams.scale < 5.5
    x = noise((16, 5000), 99)
    weight = layer.weights["weight"][:, :, 0, 0]
    error = weight @ (np.rint(x * qparams.scale).clip(-127, 127) / qparams.scale - x)
    # Each output counts relative to its variance plus the average one.
    assert error.var() / (weight @ x).var() == pytest.approx(2 * qparams.noise, rel=0.3)


def test_a_quiet_channel_gets_headroom_once_another_has_fired():
    peaks = np.abs(noise((100, 50))) + 1
    calm = Tail(peaks).reach(pixels=1)
    peaks[17, 3] = 80
    assert calm[0] < 15
    assert Tail(peaks).reach(pixels=1)[0] > 80


def test_no_headroom_beyond_a_limit():
    assert Tail(np.minimum(4 * np.abs(noise((30, 20))), 6)).reach(pixels=1).max() == 6


def test_joined_boxes_and_scores_are_scored_apart():
    graph = graph_of(
        conv("boxes", "x", 4, 4),
        conv("scores", "x", 4, 2, activation_type=4),
        Concat("joined", ["boxes", "scores"], ["joined"]),
        Permute("rows", ["joined"], ["rows"], order_type=3),
        conv("mask", "x", 4, 1),
    )
    parts = find_parts(graph, graph.output_names, Net(graph).shapes({"x": (4, 2, 2)}))
    assert parts == [("boxes", 0.25, False), ("scores", 0.25, True), ("mask", 0.5, False)]


def test_round_to_half_is_fp16():
    x = noise((4000,)) * np.geomspace(1e-9, 1e6, 4000, dtype=np.float32)
    graph = Graph([Input("x", [], ["x"]), RoundToHalf("y", ["x"], ["y"])])
    with np.errstate(over="ignore"):
        expected = x.astype(np.float16).astype(np.float32)
    np.testing.assert_array_equal(Net(graph, threads=1).run({"x": x})["y"], expected)


@pytest.mark.parametrize(("count", "held"), [(2, 1), (8, 3), (200, 33), (1000, 64)])
def test_held_back_samples_are_not_fitted(count, held):
    graph = Graph([Input("x", [], ["x"], w=1)])
    fitted, held_back = hold_back(open_samples([np.ones(1)] * count, graph))
    assert (len(fitted), len(held_back)) == (count - held, held)
    assert not set(fitted.names) & set(held_back.names)
