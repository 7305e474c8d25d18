import numpy as np
import pytest

from ncnnq.quant import calibrate, read_table
from ncnnq.quant.convert import convert
from ncnnq.quant.plan.decisions import FloatLayer, Int8Layer, with_unique_names
from ncnnq.quant.plan.plan import make_plan
from ncnnq.runtime import ModelError, load_graph
from ncnnq.runtime.layers.convolution import ConvolutionDepthWise
from ncnnq.runtime.layers.elementwise import ReLU
from ncnnq.runtime.layers.pooling import Pooling
from ncnnq.runtime.layers.weighted import Quantizable
from ncnnq.runtime.layers.wiring import Split
from support.corpus import CORPUS, model_path, needs_corpus
from support.graphs import graph_of
from support.pipeline import arrays, conv, layer_named, small_model, sqnr
from support.wheel import run_wheel

DATA = arrays(10)


def fused(graph):
    return [layer.name for layer in graph if isinstance(layer, Quantizable) and layer.requantizes]


def assert_faithful(graph, int8, outputs=None):
    expected, actual = (run_wheel(g, {"data": DATA[4]}, outputs) for g in (graph, int8))
    for name in expected:
        assert sqnr(actual[name].ravel(), expected[name].ravel()) > 22


def test_convolutions_hand_on_int8_unless_the_blob_is_kept():
    graph = small_model()
    plan = calibrate(graph, DATA, method="minmax")
    assert fused(convert(graph, plan)) == ["first", "depthwise"]
    assert fused(convert(graph, make_plan(graph, plan.layers | {"last": FloatLayer("asked")}))) == [
        "first"
    ]
    int8 = convert(graph, make_plan(graph, plan.layers, ["first"]))
    assert fused(int8) == ["depthwise"]
    assert_faithful(graph, int8, ["first", "out"])
    assert not any(layer.weights["weight"].dtype == np.int8 for layer in graph if layer.weights)


@pytest.mark.parametrize("case", ["equal", "unequal", "float reader", "output", "kept copy"])
def test_fusion_across_a_split(case):
    second = {
        "float reader": [ReLU("b", ["right"], ["b"])],
        "output": [],
    }.get(case, [conv("b", "right", 4, 4)])
    graph = graph_of(
        conv("stem", "data", 3, 4),
        Split("split", ["stem"], ["left", "right"]),
        conv("a", "left", 4, 4),
        *second,
    )
    plan = calibrate(graph, DATA, method="minmax")
    if case == "unequal":
        plan.layers["b"] = Int8Layer(
            plan.layers["b"].weight_scales, plan.layers["b"].input_scale / 2
        )
    int8 = convert(graph, make_plan(graph, plan.layers, ["right"] if case == "kept copy" else []))
    assert fused(int8) == (["stem"] if case == "equal" else [])
    assert_faithful(graph, int8)


@pytest.mark.parametrize("handed_on", [True, False])
@pytest.mark.parametrize(
    ("inputs", "outputs", "group"), [(8, 8, 2), (16, 32, 2), (4, 8, 4), (4, 32, 4), (8, 24, 2)]
)
def test_grouped_convolutions_are_int8_only_where_ncnn_gets_them_right(
    inputs, outputs, group, handed_on
):
    graph = graph_of(
        conv("a", "data", 3, inputs),
        conv("b", "a", inputs, outputs, 3, ConvolutionDepthWise, group=group),
        conv("c", "b", outputs, outputs, 3, ConvolutionDepthWise, group=group),
        conv("d", "c", outputs, 4),
    )
    plan, kept = calibrate(graph, DATA, method="minmax"), [] if handed_on else ["c"]
    faulty = not handed_on and outputs // group % 8 == 0
    plan = make_plan(graph, plan.layers, kept)
    assert list(plan.float_reasons) == (["b", "c"] if faulty else [])
    assert_faithful(graph, convert(graph, plan))


@pytest.mark.parametrize("channels", [3, 16])
def test_convolutions_of_a_vector_stay_float(channels):
    graph = graph_of(
        conv("a", "data", 3, channels),
        Pooling("pool", ["a"], ["pool"], global_pooling=1),
        conv("b", "pool", channels, channels),
        conv("c", "b", channels, channels),
    )
    plan = calibrate(graph, DATA, method="minmax")
    assert list(plan.float_reasons) == ["b", "c"]
    assert_faithful(graph, convert(graph, plan))


def test_a_plan_may_bring_weights_and_a_bias():
    graph = graph_of(conv("only", "data", 3, 1, bias_term=0))
    decision = Int8Layer((np.float32([2]),), 10, np.int8([2, -4, 6]), np.float32([0.5]))
    int8 = convert(graph, make_plan(graph, {"only": decision}))
    result = run_wheel(int8, {"data": np.ones((3, 2, 2), np.float32)})["only"]
    np.testing.assert_allclose(result, 2.5, rtol=1e-6)


def test_repeated_names_matter_only_among_layers_with_scales():
    graph = graph_of(conv("a", "data", 3, 4), ReLU("a", ["a"], ["relu"]), conv("b", "relu", 4, 4))
    assert_faithful(graph, convert(graph, calibrate(graph, DATA, method="minmax")))
    layer_named(graph, "b").name = "a"
    with pytest.raises(ModelError, match="all named a"):
        calibrate(graph, DATA, method="kl")
    assert list(calibrate(with_unique_names(graph), DATA, method="kl").layers) == ["a", "a_1"]


@needs_corpus
@pytest.mark.parametrize("name", ["fastestdet", "mobilenetv3_small", "squeezenet"])
def test_a_golden_table_gives_the_golden_model(name):
    graph = load_graph(model_path(name))
    ours = convert(graph, read_table(graph, CORPUS / f"golden/{name}.kl.table"))
    theirs = load_graph(CORPUS / f"golden/{name}.int8.param")
    for source, actual, expected in zip(graph, ours, theirs, strict=True):
        assert repr(actual) == repr(expected)
        if isinstance(expected, Quantizable):
            assert actual.int8_scale_term == expected.int8_scale_term
            assert actual.weights.keys() == expected.weights.keys()
            finite = np.isfinite(expected.weights["weight_scales"])
            assert np.abs(source.weights["weight"][~finite]).max(initial=0) < 1e-36
            for key, array in expected.weights.items():
                rows = finite if key.startswith("weight") else slice(None)
                np.testing.assert_array_equal(actual.weights[key][rows], array[rows])
