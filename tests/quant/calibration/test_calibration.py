import functools

import numpy as np
import pytest

from ncnnq.quant import calibrate, quantize, read_table
from ncnnq.quant.calibration.collect import MOST_SAMPLES_RUN_TWICE, Statistics
from ncnnq.quant.calibration.methods import decide
from ncnnq.quant.calibration.thresholds import THRESHOLDS
from ncnnq.quant.convert import convert
from ncnnq.quant.plan.table import format_table
from ncnnq.runtime import ModelError, load_graph
from ncnnq.runtime.preprocess import Preprocessing
from support.corpus import CORPUS, DATA, ROOT, about, model_path, needs_corpus
from support.graphs import graph_of
from support.pipeline import arrays, conv, layer_named, small_model, sqnr
from support.wheel import run_wheel

GOLDEN = ["fastestdet", "mobilenetv3_small", "resnet18", "squeezenet", "yolov5n"]


def sqnr_in_ncnn(graph, plan, x):
    expected, actual = (run_wheel(g, {"data": x}) for g in (graph, convert(graph, plan)))
    return min(sqnr(np.float64(actual[name]), np.float64(expected[name])) for name in expected)


@pytest.mark.parametrize("method", THRESHOLDS)
def test_each_method_gives_a_good_model_in_ncnn(method):
    graph, data = small_model(), arrays(60)
    plan = calibrate(graph, data, method=method)
    assert list(plan.int8_layers) == ["first", "depthwise", "last", "fc"]
    assert sqnr_in_ncnn(graph, plan, data[2]) > 20


@pytest.mark.parametrize("count", [5, MOST_SAMPLES_RUN_TWICE + 5])
def test_the_table_is_the_same_for_any_threads_and_order(count):
    graph, data = small_model(), arrays(count)
    tables = {
        format_table(graph, calibrate(graph, order, method="kl", threads=threads))
        for order, threads in ((data, 1), (data[::-1], 2), (data[3:] + data[:3], 7))
    }
    assert len(tables) == 1


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("size", [0, 1e-25, 1e-40])
@pytest.mark.parametrize("whole_layer", [False, True])
def test_zero_and_tiny_filters(size, whole_layer):
    graph, data = small_model(), arrays(10)
    for array in layer_named(graph, "first").weights.values():
        array[slice(None) if whole_layer else 2] *= np.float32(size)
    plan = calibrate(graph, data, method="kl")
    for decision in plan.int8_layers.values():
        assert 0 < decision.input_scale <= 65504
        assert np.isfinite(decision.weight_scales[0]).all()
    assert list(plan.float_reasons) == (["depthwise"] if whole_layer and size == 1e-25 else [])
    assert sqnr_in_ncnn(graph, plan, data[2]) > 20


def test_a_pad_value_keeps_its_layer_float():
    graph = graph_of(conv("padded", "data", 3, 4, 3, pad_value=2.5))
    assert "pad value" in calibrate(graph, arrays(1), method="kl").float_reasons["padded"]


def test_an_int8_model_is_refused():
    graph = small_model()
    int8 = convert(graph, calibrate(graph, arrays(1), method="minmax"))
    with pytest.raises(ModelError, match=r"layer first .* already int8"):
        calibrate(int8, arrays(1), method="kl")


@pytest.mark.parametrize("method", ["kl", "aciq"])
def test_the_small_model_gets_upstreams_table(method):
    graph = load_graph(DATA / "small.param")
    settings = Preprocessing((48, 32, 3), (104,), (1 / 128,), "RGB")
    ours = calibrate(graph, ROOT / "calibration_data", settings, method=method).int8_layers
    theirs = read_table(graph, DATA / f"small.upstream-{method}.table").int8_layers
    assert len(ours) == len(theirs) == 5
    for name, decision in theirs.items():
        assert ours[name].input_scale == pytest.approx(decision.input_scale, rel=0.002)
        np.testing.assert_allclose(ours[name].weight_scales[0], decision.weight_scales[0], 1e-5)


@pytest.mark.parametrize("count", [11, MOST_SAMPLES_RUN_TWICE + 5])
@pytest.mark.parametrize("method", ["kl", "eq", "percentile"])
def test_quantize_finds_the_scales_of_the_table(method, count):
    graph, data = small_model(), arrays(count)
    plan = quantize(graph, data, method=method, threads=1).plan
    table = format_table(graph, calibrate(graph, data, method=method, threads=2))
    assert format_table(plan.graph, plan) == table


@functools.cache
def measured(name):
    graph, facts = load_graph(model_path(name)), about(name)
    settings = Preprocessing(facts["shape"], facts["mean"], facts["norm"], facts["pixel"])
    return graph, calibrate(graph, CORPUS / "images/photos", settings, method="kl").histograms


@needs_corpus
@pytest.mark.parametrize("method", ["kl", "aciq"])
@pytest.mark.parametrize("name", GOLDEN)
def test_scales_agree_with_upstream(name, method):
    graph, histograms = measured(name)
    ours = decide(graph, Statistics(histograms, {}, []), method)
    lines = (CORPUS / f"golden/{name}.{method}.table").read_text().splitlines()
    theirs = {key: np.array(scales, float) for key, *scales in map(str.split, lines)}
    assert len(theirs) == 2 * len(ours)
    for layer, decision in ours.items():
        expected = theirs[f"{layer}_param_0"]
        finite = np.isfinite(expected)
        np.testing.assert_allclose(decision.weight_scales[0][finite], expected[finite], rtol=1e-4)
    errors = np.array([abs(ours[layer].input_scale / theirs[layer][0] - 1) for layer in ours])
    assert errors.max() < (0.15 if method == "kl" else 0.001)
    assert np.mean(errors < 0.02) >= 0.9
