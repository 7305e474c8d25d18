"""Published models and graphs give what stock ncnn gives."""

import json

import numpy as np
import pytest

from ncnnq.runtime import ModelError, Net
from ncnnq.runtime.execution.reference import run_layer
from ncnnq.runtime.formats.param import read_param
from ncnnq.runtime.layers.detection import DetectionOutput
from ncnnq.runtime.layers.reduction import Softmax
from ncnnq.runtime.layers.weighted import Weighted
from ncnnq.runtime.preprocess import Preprocessing
from support.corpus import CORPUS, about, model_path, ncnn_model_names, needs_corpus
from support.graphs import fill_weights, noise
from support.wheel import assert_close, extract, load_wheel, run_wheel

pytestmark = needs_corpus

PHOTO = CORPUS / "images" / "coco-calib" / "000000000139.jpg"
FLOAT_MODELS = [name for name in ncnn_model_names() if name not in ("enet", "yolov5_lite_int8")]
GRAPHS = sorted(path.stem for path in CORPUS.glob("params/*.param") if path.stem != "cait_xxs36")


def model_inputs(name):
    facts = about(name)
    if "input_shapes" in facts:
        return {blob: noise(shape[::-1]) for blob, shape in facts["input_shapes"].items()}
    settings = {key: facts[key] for key in ("shape", "pixel", "mean", "norm")}
    return {facts["inputs"][0]: Preprocessing.from_dict(settings).load(PHOTO)}


def both_results(name):
    net, inputs = Net.load(model_path(name), threads=1), model_inputs(name)
    expected = extract(load_wheel(model_path(name)), inputs, net.output_names)
    return [(y, expected[blob]) for blob, y in net.run(inputs).items()]


@pytest.mark.parametrize("name", FLOAT_MODELS)
def test_float_model(name):
    for actual, expected in both_results(name):
        assert expected.size
        assert_close(actual, expected)


def test_third_party_int8_model():
    # Single flipped roundings grow through a whole int8 model, so only the overall error counts.
    for actual, expected in both_results("yolov5_lite_int8"):
        assert np.linalg.norm(actual - expected) < 0.1 * np.linalg.norm(expected)


def test_enet_is_refused():
    with pytest.raises(ModelError, match=r"Add_42 .*\(16, 128, 128\) and \(64, 128, 128\)"):
        Net.load(model_path("enet")).run(model_inputs("enet"))


def seeded_graph(name, shape=None):
    graph = fill_weights(read_param(CORPUS / "params" / f"{name}.param"))
    stated = json.loads((CORPUS / "params" / "about.json").read_text())[f"{name}.param"]["shape"]
    return graph, {graph.input_names[0]: noise(shape or stated[::-1])}


def keep_the_signal_alive(graph, inputs):
    """Rescale the weights. Random ones fade the input away, and leave only biases to compare."""
    blobs = dict(inputs)
    for layer in graph.needed_for(graph.output_names, known=inputs):
        sources = [blobs.pop(blob) for blob in layer.inputs]
        results = run_layer(layer, sources)
        if isinstance(layer, Weighted):
            layer.weights["weight"] = layer.weights["weight"] / np.sqrt(np.mean(results[0] ** 2))
            results = run_layer(layer, sources)
        blobs.update(zip(layer.outputs, results, strict=True))


@pytest.mark.parametrize("name", GRAPHS)
def test_graph_with_seeded_weights(name):
    is_fixed = name.endswith(("_ultralytics", "_layout", "_worldv2")) or "yolo" not in name
    graph, inputs = seeded_graph(name, None if is_fixed else (3, 96, 128))
    if name != "vision_transformer":
        keep_the_signal_alive(graph, inputs)
    outputs = graph.output_names
    last = graph.producer(outputs[-1])
    if isinstance(last, DetectionOutput):
        outputs = last.inputs
    elif isinstance(last, Softmax):
        outputs += last.inputs
    expected = run_wheel(graph, inputs, outputs)
    for blob, actual in Net(graph, threads=1).run(inputs, outputs).items():
        assert_close(actual, expected[blob])


def test_cait_matches_up_to_its_malformed_layer():
    # Its converter dropped a Permute. ncnn reads past this layer's weights, and gives NaN.
    graph, inputs = seeded_graph("cait_xxs36")
    net = Net(graph, threads=1)
    assert_close(net.run(inputs, ["20"])["20"], run_wheel(graph, inputs, ["20"])["20"])
    with pytest.raises(ModelError, match=r"linear_155 .*4 values.*\(4, 576, 576\)"):
        net.run(inputs)
