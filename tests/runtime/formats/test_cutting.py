"""Taking a part of a model: `outputs`, `inputs` and `constants`."""

import numpy as np
import onnx
import pytest

from ncnnq.runtime import DataError, Layer, ModelError, Net, load_graph, write_ncnn
from ncnnq.runtime.layer import LAYER_TYPES
from support.exports import DETECT
from support.graphs import noise
from support.onnx_models import parse, run_onnxruntime
from support.wheel import assert_close, run_wheel

BODY = "a = Conv(x, w) b = Tanh(a) c = Conv(b, w) d = Add(c, b) y = Mul(d, gain)"
X, GAIN = noise((1, 4, 3, 5)), np.float32([2])


@pytest.fixture(params=["model.onnx", "model.param"])
def path(request, tmp_path):
    signature = "(float[1,4,3,5] x, float[1] gain) => (float y, float b)"
    model = parse(signature, BODY, w=(4, 4, 1, 1))
    expected = run_onnxruntime(model, {"x": X, "gain": GAIN})
    del model.graph.output[1]
    onnx.save(model, tmp_path / "model.onnx")
    write_ncnn(load_graph(tmp_path / "model.onnx"), tmp_path / "model.param")
    return tmp_path / request.param, {name: y[0] for name, y in expected.items()}


def test_a_model_starts_at_an_inner_tensor_with_an_input_fixed(path):
    file, expected = path
    graph = load_graph(file, inputs=["b"], constants={"gain": 2})
    assert graph.input_names == ["b"]
    assert_close(run_wheel(graph, {"b": expected["b"]})["y"], expected["y"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"inputs": ["bb"]}, "bb"),
        ({"constants": {"gains": 1}}, "no input gains.*gain"),
        ({"constants": {"gain": [1, 2]}}, "2 value"),
    ],
)
def test_a_wrong_name_or_value_is_refused(path, options, message):
    with pytest.raises((DataError, ModelError), match=message):
        load_graph(path[0], **options)


def test_a_constant_is_as_long_as_the_input_whose_size_it_shares(tmp_path):
    body = "a = Gather(words, ids) b = Gather(types, kind) y = Add(a, b)"
    model = parse(
        "(int64[B,T] ids, int64[B,T] kind) => (float y)", body, words=(9, 4), types=(2, 4)
    )
    onnx.save(model, tmp_path / "model.onnx")
    graph, ids = load_graph(tmp_path / "model.onnx", constants={"kind": 1}), np.int64([[3, 8, 0]])
    expected = run_onnxruntime(model, {"ids": ids, "kind": np.ones_like(ids)})["y"][0]
    assert_close(run_wheel(graph, {"ids": np.int32(ids[0])})["y"], expected)
    with pytest.raises(DataError, match="int64"):
        load_graph(tmp_path / "model.onnx", constants={"kind": 0.5})


@pytest.fixture
def with_unknown_ends(tmp_path):
    lines = ["Input in 0 1 in", "my.Front f 1 1 in a", "Scale s 1 1 a b 0=2", "my.Tail t 1 1 b out"]
    (tmp_path / "m.param").write_text("\n".join(["7767517", "4 4", *lines]))
    (tmp_path / "m.bin").write_bytes(np.float32([2, 3]).tobytes())
    return tmp_path / "m.param"


def test_what_is_cut_off_need_not_be_known(with_unknown_ends):
    graph = load_graph(with_unknown_ends, inputs=["a"], outputs=["b"])
    assert run_wheel(graph, {"a": np.float32([1, 1])})["b"].tolist() == [2, 3]
    with pytest.raises(ModelError, match=r"m\.param:4: unknown layer type my\.Front"):
        load_graph(with_unknown_ends, outputs=["b"])


def test_unknown_layers_may_have_weights_only_after_the_needed_ones(with_unknown_ends):
    with_unknown_ends.with_suffix(".bin").write_bytes(np.float32([2, 3, 4]).tobytes())
    with pytest.raises(ModelError, match="too long"):
        load_graph(with_unknown_ends, inputs=["a"], outputs=["b"])
    with_unknown_ends.write_text(with_unknown_ends.read_text().replace("my.Front", "ReLU"))
    graph = load_graph(with_unknown_ends, outputs=["b"])
    assert run_wheel(graph, {"in": np.float32([1, -1])})["b"].tolist() == [2, 0]


def test_a_plugin_may_have_a_dot_in_its_name(with_unknown_ends, monkeypatch):
    class Tail(Layer, name="my.Tail"):
        def forward(self, x):
            return -x

    monkeypatch.setitem(LAYER_TYPES, Tail.__name__, Tail)
    graph = load_graph(with_unknown_ends, inputs=["a"])
    assert graph.producer("out").type_name == "my.Tail"
    assert Net(graph).run({"a": np.float32([1, 1])})["out"].tolist() == [-2, -3]


def test_a_detector_without_nms_ends_before_it_picks_its_best_boxes(tmp_path):
    body = """table = Reshape(x, rows) boxes, scores = Split<axis=2>(table, parts)
        y, places = TopK<axis=1>(scores, most)"""
    model = parse(
        "(float[1,3,32,48] x) => (float y)", body, rows=[1, -1, 6], parts=[4, 2], most=[5]
    )
    onnx.save(model, tmp_path / "plain.onnx")
    with pytest.raises(ModelError, match="--outputs scores"):
        load_graph(tmp_path / "plain.onnx")
    facts = {key: str(value) for key, value in (DETECT | {"end2end": True}).items()}
    onnx.helper.set_model_props(model, facts)
    onnx.save(model, tmp_path / "yolo.onnx")
    assert load_graph(tmp_path / "yolo.onnx").output_names == ["table"]
