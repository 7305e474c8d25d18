"""Choosing for speed and accuracy together."""

import itertools

import numpy as np
import pytest

from ncnnq.quant import quantize
from ncnnq.quant.analysis import sensitivity
from ncnnq.quant.auto.allocation import Option, trade_offs
from ncnnq.quant.auto.curve import most_growth
from ncnnq.quant.auto.problem import measure, pose
from ncnnq.quant.auto.search import Search
from ncnnq.quant.convert import convert
from ncnnq.quant.data.samples import open_samples
from ncnnq.quant.fitting.settings import MOST_GROWTH, MOST_GROWTH_OF_SOUND
from ncnnq.quant.latency import TARGETS
from ncnnq.quant.latency.vulkan import falls_back
from ncnnq.quant.techniques import TECHNIQUES
from ncnnq.runtime import Net
from ncnnq.runtime.compatibility.rule import Off
from ncnnq.runtime.execution.reference import evaluate
from ncnnq.runtime.layers.arithmetic import BinaryOp
from ncnnq.runtime.layers.convolution import ConvolutionDepthWise
from support.graphs import graph_of, noise
from support.pipeline import conv
from support.uneven import RELU, smooth_images

SHAPE = (3, 32, 32)
IMAGES = smooth_images(12, SHAPE)


def mobile_model():
    return graph_of(
        conv("stem", "x", 3, 32, 3, stride_w=2, **RELU),
        conv("expand", "stem", 32, 192, **RELU),
        conv("depthwise", "expand", 192, 192, 5, ConvolutionDepthWise, group=192, **RELU),
        conv("project", "depthwise", 192, 192, **RELU),
        conv("head", "project", 192, 128),
    )


def seconds(graph, target):
    return TARGETS[target].model_seconds(graph, Net(graph).shapes({"x": SHAPE}))


@pytest.mark.parametrize("seed", range(10))
def test_trade_offs_keep_the_limit_and_none_is_beaten_without_one(seed):
    rng = np.random.default_rng(seed)
    options = [[Option(*rng.random(2), usage) for usage in (0, *rng.random(2))] for _ in range(5)]

    def totals(picks):
        return np.sum([row[pick] for row, pick in zip(options, picks, strict=True)], axis=0)

    assert all(totals(picks)[2] <= 0.7 for picks in trade_offs(options, 0.7))
    every = np.array([totals(picks)[:2] for picks in itertools.product(range(3), repeat=5)])
    curve = np.array([totals(picks)[:2] for picks in trade_offs(options, np.inf)])
    assert not any((every < point).all(axis=1).any() for point in curve)
    assert (curve[-1, 0], curve[0, 1]) == tuple(every.min(axis=0))


@pytest.mark.parametrize("target", ["arm", "x86"])
def test_a_layer_that_is_slower_in_int8_stays_float(target):
    graph = mobile_model()
    usual, forced = (quantize(graph, IMAGES, target=target, all_int8=x) for x in (False, True))
    assert usual.record.float_layers["depthwise"] == f"it is quicker in float on {target}"
    assert seconds(usual.graph, target) < min(seconds(x, target) for x in (graph, forced.graph))
    assert usual.record.bin_bytes <= (1 + MOST_GROWTH[target]) * forced.record.bin_bytes


def test_for_vulkan_no_layer_falls_back():
    result = quantize(mobile_model(), IMAGES, target="vulkan")
    assert not any(map(falls_back, result.graph))
    assert result.record.oldest_release == 20230816


def test_each_point_costs_what_its_model_does():
    graph = mobile_model()
    search = Search(
        measure(pose(graph, open_samples(IMAGES, graph)), "auto", TECHNIQUES), TECHNIQUES
    )
    assert len(search.curve) > 1
    for point in search.curve:
        plan = search.plan(point)
        ratio = seconds(convert(plan.graph, plan), "arm") / seconds(graph, "arm")
        assert point.time == pytest.approx(ratio, rel=0.01)


def test_cuts_give_about_the_sensitivity_of_the_whole_tail(monkeypatch):
    layers = [conv("b0", "x", 3, 8)]
    for n in range(1, 31):
        layers += [conv(f"c{n}", f"b{n - 1}", 8, 8, **RELU), conv(f"d{n}", f"c{n}", 8, 8)]
        layers += [BinaryOp(f"b{n}", [f"b{n - 1}", f"d{n}"], [f"b{n}"])]
    graph = graph_of(*layers)
    for layer in layers[2::3]:
        layer.weights["weight"] /= 4
    problem = pose(graph, open_samples(IMAGES[:4], graph))
    tried = layers[2:40:6]

    def noises():
        found = sensitivity.Sensitivity(graph, layers, problem.scorer, problem.samples, 1)
        for layer in tried:
            exact = [layer.forward(*x.values()) for x in found.inputs(layer)]
            wrong = [{layer.name: y + 0.01 * noise(y.shape)} for y in exact]
            yield found.noise(layer.outputs, wrong)

    whole = list(noises())
    monkeypatch.setattr(sensitivity, "_EXACT_DEPTH", 10)
    monkeypatch.setattr(sensitivity, "_CUT_SPACING", 4)
    by_cuts = list(noises())
    assert by_cuts != whole
    assert np.abs(10 * np.log10(np.divide(by_cuts, whole))).max() < 2


def test_trials_that_share_the_rest_of_the_model_give_the_noise_at_its_output():
    layers = [conv("b0", "x", 3, 8)]
    for n in range(1, 9):
        layers += [conv(f"c{n}", f"b{n - 1}", 8, 8, **RELU)]
        layers += [BinaryOp(f"b{n}", [f"b{n - 1}", f"c{n}"], [f"b{n}"])]
    graph = graph_of(*layers)
    problem = pose(graph, open_samples(IMAGES[:1], graph))
    found = sensitivity.Sensitivity(graph, layers, problem.scorer, problem.samples, 1)
    inputs = problem.samples[0]
    exact = evaluate(graph, inputs, graph.blob_names)
    signal = problem.scorer.signal(exact)[0]
    for layer in layers[1::2]:
        y = exact[layer.name]
        trials = [{layer.name: y + size * noise(y.shape, n)} for n, size in enumerate((0.01, 0.02))]
        errors = [evaluate(graph, inputs | x, ["b8"])["b8"] - exact["b8"] for x in trials]
        first, second = found.noises(layer.outputs, [[x] for x in trials])
        assert first == pytest.approx(np.square(errors[0]).sum() / signal, rel=0.01)
        assert second == pytest.approx(np.square(errors[1]).sum() / signal, rel=0.25)


@pytest.mark.parametrize(
    ("kernel_h", "growth"), [(1, MOST_GROWTH_OF_SOUND), (3, MOST_GROWTH["arm"])]
)
def test_a_model_that_runs_along_time_may_grow_more(kernel_h, growth):
    graph = graph_of(conv("out", "x", 3, 8, 3))
    layer = graph.producer("out")
    layer.kernel_h, layer.weights["weight"] = kernel_h, layer.weights["weight"][:, :, :kernel_h]
    layer.weight_data_size = layer.weights["weight"].size
    assert most_growth(pose(graph, open_samples(IMAGES, graph))) == growth


def test_for_x86_a_wide_layer_on_a_small_image_leaves_winograd():
    graph = graph_of(conv("wide", "x", 512, 512, 3))
    samples = [noise((512, 7, 7), seed) for seed in range(8)]
    results = {target: quantize(graph, samples, target=target) for target in ("arm", "x86")}
    masks = {name: x.graph.producer("wide").feature_mask for name, x in results.items()}
    assert masks == {"arm": 0, "x86": Off.WINOGRAD}
    assert results["x86"].record.output_sqnr_db == results["arm"].record.output_sqnr_db


def test_for_our_own_kernels_no_layer_stays_float_for_speed():
    usual, compiled = (
        quantize(mobile_model(), IMAGES, target=x).record for x in ("arm", "compiled")
    )
    assert compiled.int8_share > usual.int8_share
    assert not any("quicker" in reason for reason in compiled.float_layers.values())
