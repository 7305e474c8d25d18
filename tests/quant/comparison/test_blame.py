import shlex
import weakref

import numpy as np
import pytest

from ncnnq.quant import calibrate, compare, quantize, read_table
from ncnnq.quant.comparison.layers import blame
from ncnnq.quant.comparison.layers.blame import keep_float_arguments
from ncnnq.quant.comparison.layers.stepping import Stepper
from ncnnq.quant.convert import convert
from ncnnq.quant.optimize import optimize
from ncnnq.quant.plan.decisions import matching_layers
from ncnnq.quant.plan.plan import make_plan
from ncnnq.runtime import Net, load_graph
from ncnnq.runtime.layers.activations import Activation
from ncnnq.runtime.layers.elementwise import ReLU
from ncnnq.runtime.layers.normalization import BatchNorm
from ncnnq.runtime.layers.recurrent import LSTM
from ncnnq.runtime.layers.shapes import Reshape
from support.comparing import analyse, corpus_data, spoiled, to_int8
from support.corpus import model_path, needs_corpus
from support.graphs import graph_of, noise
from support.pipeline import arrays, conv, layer_named, small_model, sqnr

DATA = arrays(6)
MODEL = graph_of(*list(small_model())[:-1], conv("out", "last", 4, 8, 3))
PLAN = calibrate(MODEL, DATA, method="minmax")


def blobs(graph, name):
    net = Net(graph, 1)
    return np.array([net.run({"data": x}, [name])[name] for x in DATA])


def figures(analysis):
    return [(x.own_sqnr_db, x.accumulated_sqnr_db, x.effect_sqnr_db) for x in analysis.layers]


def test_figures_are_those_of_models_built_for_each_layer():
    plan = spoiled(PLAN, "depthwise", inputs=4)
    whole = convert(MODEL, make_plan(MODEL, plan.layers, ["first", "depthwise", "last"]))
    analysis = analyse(MODEL, convert(MODEL, plan), DATA)
    assert not analysis.rescaled
    for found in analysis.layers:
        layer = layer_named(MODEL, found.name)
        alone = convert(MODEL, make_plan(MODEL, {found.name: plan.layers[found.name]}))
        (blob,), inputs = layer.outputs, np.abs(blobs(MODEL, layer.inputs[0]))
        expected = blobs(MODEL, blob)
        assert found.own_sqnr_db == pytest.approx(sqnr(blobs(alone, blob), expected), abs=0.05)
        assert found.accumulated_sqnr_db == pytest.approx(sqnr(blobs(whole, blob), expected), 1e-3)
        out, moved = blobs(MODEL, "out"), blobs(alone, "out")
        mean = out.mean(axis=(1, 2, 3), keepdims=True)
        assert found.effect_sqnr_db == pytest.approx(sqnr(moved - mean, out - mean), abs=0.1)
        scale = plan.layers[found.name].input_scale
        assert found.clipped == pytest.approx(np.mean(inputs * scale >= 127.5), abs=1e-3)
        assert (found.threshold, found.peak) == pytest.approx((127 / scale, inputs.max()), 1e-4)
        assert sum(found.histogram) == pytest.approx(np.count_nonzero(inputs), rel=0.01)
    assert sum(layer.blame for layer in analysis.layers) == pytest.approx(1)


@pytest.mark.parametrize("name", ["first", "depthwise", "last", "out"])
@pytest.mark.parametrize("slip", [{"inputs": 20}, {"inputs": 0.05}, {"weights": 20}])
def test_a_spoiled_layer_ranks_first(name, slip):
    assert analyse(MODEL, convert(MODEL, spoiled(PLAN, name, **slip)), DATA).keep_float == [name]


@pytest.mark.parametrize("key", ["input_scale", "weight_scales"])
def test_a_scale_spoiled_in_the_bin_is_not_taken_for_a_rescaling(key):
    int8 = convert(MODEL, PLAN)
    weights = layer_named(int8, "depthwise").weights
    weights[key] = weights[key] * 20
    analysis = analyse(MODEL, int8, DATA)
    assert (analysis.rescaled, analysis.keep_float) == (False, ["depthwise"])


@pytest.mark.parametrize(
    "slip", [{"inputs": 20}, {"inputs": 0.05}, {"weights": 20}, {"weights": 0.05}]
)
def test_an_odd_scale_is_named(slip):
    int8 = convert(MODEL, spoiled(PLAN, "last", **slip))
    (warning,) = compare(MODEL, int8, DATA, layers=True).warnings
    assert (warning.name, "of last" in warning.message) == ("odd-scale", True)


def test_upstreams_all_zero_filters_are_not_odd():
    int8 = convert(MODEL, PLAN)
    weights = layer_named(int8, "depthwise").weights
    weights["weight"][:4] = -127
    weights["weight_scales"] = np.where(np.arange(8) < 4, np.inf, weights["weight_scales"])
    assert "odd-scale" not in [x.name for x in compare(MODEL, int8, DATA, layers=True).warnings]


def rescale(int8):
    """Powers of two, undone by the weight scales, leave the int8 arithmetic as it was."""
    for maker, reader, gain in (("first", "depthwise", 8), ("depthwise", "last", -0.25)):
        made, read = (layer_named(int8, name).weights for name in (maker, reader))
        made["weight_scales"], made["bias"] = made["weight_scales"] / gain, made["bias"] * gain
        read["input_scale"] = read["input_scale"] / gain
        read["weight_scales"] = read["weight_scales"] * gain


def test_rescaled_channels_are_mapped_back():
    int8 = convert(MODEL, make_plan(MODEL, PLAN.layers, ["first", "depthwise", "last"]))
    plain = analyse(MODEL, int8, DATA)
    rescale(int8)
    mapped = analyse(MODEL, int8, DATA)
    assert mapped.rescaled
    np.testing.assert_allclose(figures(mapped), figures(plain), atol=1)


def test_only_the_blobs_that_are_named_as_rescaled_are_mapped_back():
    int8 = convert(MODEL, make_plan(MODEL, PLAN.layers, ["first", "depthwise", "last"]))
    plain = analyse(MODEL, int8, DATA)
    rescale(int8)
    int8.rename_blob("first", "first_rescaled")
    int8.rename_blob("depthwise", "depthwise_rescaled_1")
    norm = BatchNorm("inserted", ["depthwise_rescaled_1"], ["inserted"], channels=8)
    norm.weights = {key: np.zeros(8, np.float32) for key in ("mean", "bias")}
    norm.weights |= {key: np.ones(8, np.float32) for key in ("slope", "var")}
    int8.insert_before(last := layer_named(int8, "last"), norm)
    int8.set_input(last, 0, "inserted")
    mapped = analyse(MODEL, int8, DATA)
    assert mapped.rescaled
    np.testing.assert_allclose(figures(mapped), figures(plain), atol=1)

    last.weights["weight_scales"] = last.weights["weight_scales"] * 20
    assert analyse(MODEL, int8, DATA).keep_float == ["last"]


def chain(depth):
    layers = (conv(f"c{index}", f"c{index - 1}", 8, 8) for index in range(1, depth))
    return graph_of(conv("c0", "data", 3, 8), *layers)


def test_a_stepper_gives_a_models_blobs_and_holds_only_those_in_use():
    graph, names = chain(12), [f"c{index}" for index in range(12)]
    expected = Net(graph, 1).run({"data": DATA[0]}, names)
    stepper = Stepper(graph, [{"data": DATA[0]}], names, threads=1)
    alive = []
    for name in ["c1", "c0", *names[2:]]:
        (blobs,) = stepper.take([name])
        np.testing.assert_allclose(blobs[name], expected[name], rtol=1e-4, atol=1e-5)
        alive.append(weakref.ref(blobs[name]))
        assert sum(blob() is not None for blob in alive) <= 2


def test_a_large_picture_is_measured_in_its_middle_if_the_model_allows(monkeypatch):
    monkeypatch.setattr(blame, "_MOST_VALUES", 2 * 19 * 64 * 128)
    graph, picture = chain(2), noise((3, 128, 256))
    int8 = to_int8(graph, [picture])
    result = compare(graph, int8, [picture], layers=True, threads=1)
    assert result.analysis.crop == [128, 64]
    assert "middle 128x64" in str(result)
    assert figures(result.analysis) == figures(analyse(graph, int8, [picture[:, 32:96, 64:192]]))
    graph.append(Reshape("fixed", ["c1"], ["fixed"], w=128 * 256, h=8))
    assert analyse(graph, to_int8(graph, [picture]), [picture]).crop is None


def uneven_model():
    graph = graph_of(
        conv("a", "data", 3, 8, 3),
        BatchNorm("norm", ["a"], ["norm"], channels=8),
        ReLU("relu", ["norm"], ["relu"]),
        conv("b", "relu", 8, 8, 3, activation_type=Activation.RELU),
        conv("out", "b", 8, 8),
    )
    gains = np.geomspace(0.03, 30, 8, dtype=np.float32)
    norm, reader = layer_named(graph, "norm").weights, layer_named(graph, "b").weights
    norm["slope"], norm["bias"] = norm["slope"] * gains, norm["bias"] * gains
    reader["weight"] = reader["weight"] / gains[:, None, None]
    return graph


def test_a_fused_and_equalized_model_adds_up_to_its_measured_error():
    graph = uneven_model()
    int8 = quantize(graph, arrays(24), int8_share=1, threads=1).graph
    analysis = analyse(graph, int8, DATA)
    assert analysis.rescaled
    assert [layer.float_name for layer in analysis.layers] == ["a", "b", "out"]
    assert min(layer.own_sqnr_db for layer in analysis.layers) > 28
    total = -10 * np.log10(sum(10 ** (-layer.effect_sqnr_db / 10) for layer in analysis.layers))
    expected = blobs(graph, "out")
    mean = expected.mean(axis=(1, 2, 3), keepdims=True)
    assert total == pytest.approx(sqnr(blobs(int8, "out") - mean, expected - mean), abs=1)

    weights = layer_named(int8, "b").weights
    weights["input_scale"] = weights["input_scale"] * 20
    assert analyse(graph, int8, DATA).keep_float == ["b"]


def test_a_model_of_another_converter_is_matched_by_its_values():
    graph = uneven_model()
    fused = optimize(graph)
    int8 = convert(fused, spoiled(calibrate(fused, DATA, method="minmax"), "b", inputs=0.05))
    expected = analyse(graph, int8, DATA)
    for number, layer in enumerate(int8):
        layer.name = f"layer{number}"
        int8.rename_blob(layer.outputs[0], str(number))
    found = analyse(graph, int8, DATA)
    assert found.keep_float == expected.keep_float == ["b"]
    assert figures(found) == figures(expected)


def test_another_checkpoint_is_named_and_not_taken_for_a_rescaling():
    trained = MODEL.copy()
    for layer in list(trained)[1:]:
        weight = layer.weights["weight"]
        layer.weights["weight"] = weight * (1.2 + 0.4 * noise(weight.shape, 9))
    result = compare(MODEL, to_int8(trained, DATA), DATA, layers=True)
    assert ([x.name for x in result.warnings], result.analysis.rescaled) == (
        ["other-weights"],
        False,
    )


def test_a_layer_without_a_counterpart_is_named():
    other = graph_of(conv("wide", "data", 3, 11), conv("out", "wide", 11, 8))
    result = compare(MODEL, to_int8(other, DATA), DATA, layers=True)
    assert [x.name for x in result.warnings] == ["unmatched-layers"]
    assert figures(result.analysis)[0] == (None, None, None)
    assert "n/a" in result.to_html()


def test_a_layer_that_scales_at_run_time_has_no_threshold():
    graph = graph_of(LSTM("lstm", ["data"], ["out"], num_output=8, weight_data_size=8 * 4 * 6))
    data = [noise((5, 6), seed) for seed in range(3)]
    (layer,) = analyse(graph, to_int8(graph, data), data).layers
    assert (layer.threshold, layer.clipped) == (None, 0)
    assert 25 < layer.own_sqnr_db == pytest.approx(layer.accumulated_sqnr_db)


@pytest.mark.parametrize("name", ["$(reboot)", "a'b;c", "head.*", "x[0]", "--help", "层"])
def test_the_list_names_exactly_its_layers_in_a_shell(name):
    layers = [conv(label, "data", 3, 1) for label in (name, "head.1", "x0")]
    (word,) = shlex.split(keep_float_arguments([name]))
    assert matching_layers(layers, [word.removeprefix("--keep-float=")]) == [name]


@needs_corpus
@pytest.mark.parametrize(
    "name", ["squeezenet", "resnet18", "mobilenetv2", "ultraface_rfb", "yolov5n"]
)
def test_a_spoiled_layer_of_a_real_model_ranks_first(name):
    graph = load_graph(model_path(name))
    plan = read_table(graph, model_path(name).with_name("upstream-kl.table"))
    layer = list(plan.int8_layers)[len(plan.int8_layers) // 4]
    int8 = convert(graph, spoiled(plan, layer, inputs=20))
    assert analyse(graph, int8, *corpus_data(name, 2)).ranked[0].name == layer
