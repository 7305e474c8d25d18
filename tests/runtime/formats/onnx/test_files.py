"""ONNX files as users have them, sound and broken."""

import numpy as np
import onnx
import pytest
from onnx import helper

from ncnnq.runtime import DataError, ModelError, NcnnqError, Net, load_graph, write_ncnn
from ncnnq.runtime.formats import model_files
from ncnnq.runtime.formats.onnx import OPERATORS, import_onnx
from support.graphs import noise
from support.onnx_models import check_import, parse, run_onnxruntime
from support.wheel import assert_close, run_wheel

IMAGE = "(float[1,3,6,6] x) => (float y)"
X = noise((1, 3, 6, 6))


def small_model():
    body = "a = Conv<pads=[1,1,1,1]>(x, w) b = Relu(a) c = Reshape(b, rows) y = Softmax(c)"
    return parse(IMAGE, body, w=(4, 3, 3, 3), rows=[1, 4, -1])


def save_with_external_data(model, path):
    onnx.save(model, path, save_as_external_data=True, location="weights.data", size_threshold=0)


def test_external_data(tmp_path):
    path = tmp_path / "模型 1.ONNX"
    save_with_external_data(small_model(), path)
    assert model_files(path) == [path, tmp_path / "weights.data"]
    expected = run_onnxruntime(small_model(), {"x": X})["y"][0]
    assert_close(Net.load(path).run({"x": X[0]})["y"], expected)
    (tmp_path / "weights.data").write_bytes(b"short")
    with pytest.raises(ModelError, match="external data"):
        load_graph(path)
    (tmp_path / "weights.data").unlink()
    with pytest.raises(ModelError, match=r"weights\.data"):
        load_graph(path)


@pytest.mark.parametrize("absolute", [False, True])
def test_external_data_stays_inside_the_folder(tmp_path, absolute):
    model = small_model()
    save_with_external_data(model, tmp_path / "model.onnx")
    for tensor in model.graph.initializer:
        tensor.external_data[0].value = str(tmp_path if absolute else "..") + "/weights.data"
    (tmp_path / "inner").mkdir()
    (tmp_path / "inner" / "model.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(ModelError, match="external data"):
        load_graph(tmp_path / "inner" / "model.onnx")


def test_an_fp16_model():
    weight = noise((4, 3, 3, 3)).astype(np.float16)
    model = parse(IMAGE, "h = Cast<to=10>(x) a = Conv(h, w) y = Cast<to=1>(a)", w=weight)
    check_import(model, tolerance=2e-3)


def test_an_input_of_bytes():
    body = "t = Transpose<perm=[0,3,1,2]>(x) f = Cast<to=1>(t) y = Conv(f, w)"
    model = parse("(uint8[1,6,6,3] x) => (float y)", body, w=(4, 3, 3, 3))
    x = np.arange(108, dtype=np.uint8).reshape(1, 6, 6, 3)
    actual = run_wheel(import_onnx(model).graph, {"x": np.float32(x[0].transpose(2, 0, 1))})
    assert_close(actual["y"], run_onnxruntime(model, {"x": x})["y"][0])


def test_unsorted_nodes_and_awkward_names():
    model = small_model()
    expected = run_onnxruntime(model, {"x": X})["y"][0]
    model.graph.node.reverse()
    for node in model.graph.node:
        node.name = "the same name " * 30
    model.graph.node[0].output[0] = model.graph.output[0].name = "class scores"
    graph = import_onnx(model).graph
    assert len({layer.name for layer in graph}) == len(graph)
    assert_close(run_wheel(graph, {"x": X[0]})["class_scores"], expected)


def test_local_functions_are_inlined():
    model = parse(IMAGE, "y = mine.Twice(x)")
    model.opset_import.append(helper.make_opsetid("mine", 1))
    text = '<domain: "mine", opset_import: ["": 13]> Twice (a) => (b) { b = Add(a, a) }'
    model.functions.append(onnx.parser.parse_function(text))
    check_import(model)


def test_every_obstacle_is_listed_with_a_place_to_cut():
    body = """a = Relu(x) [first] b = NonZero(a) c = Cast<to=1>(b) [second] d = Hardmax(c)
        [third] e = mine.Thing(d) [fourth] y = Hardmax(e)"""
    with pytest.raises(ModelError) as refusal:
        import_onnx(parse(IMAGE, body))
    for part in ("NonZero", "first", "second, fourth", "mine.Thing", "third", "--outputs a"):
        assert part in str(refusal.value)
    assert import_onnx(parse(IMAGE, body), outputs=["a"]).graph.output_names == ["a"]


def test_the_check_catches_a_wrong_converter(monkeypatch):
    monkeypatch.setitem(OPERATORS, "Relu", OPERATORS["Abs"])
    with pytest.raises(ModelError, match="the output y differs"):
        import_onnx(small_model())
    assert import_onnx(small_model(), check=False).difference is None


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (parse(IMAGE, "a = Add(x, y) y = Relu(a)"), "cycle"),
        (parse(IMAGE, "y = Add(x, lost)"), "no node makes the tensor lost"),
        (parse(IMAGE, "y = Conv(x, w)", w=(4, 5, 1, 1)), "takes 5 channels"),
        (parse(IMAGE, "y = Conv(x, x)"), "weight` to be a constant"),
        (parse(IMAGE, "c = ConstantOfShape(n) y = Add(x, c)", n=[10**6, 10**6]), "limit"),
        (parse(IMAGE, "y = Tile(x, n)", n=[1, 1, 10**5, 10**5]), "values"),
        (parse(IMAGE, 'y = Pad<mode="reflect">(x, n)', n=[0] * 7 + [2**33]), "values"),
        (parse("(float[1,3,99999,99999] x) => (float y)", "y = Relu(x)"), "limit"),
    ],
)
def test_a_senseless_model_is_refused(model, message):
    with pytest.raises(ModelError, match=message):
        import_onnx(model)


def test_wrong_arguments_are_refused():
    with pytest.raises(DataError, match="has the shape 6,6,3, not 8,8,3"):
        import_onnx(small_model(), shapes=(3, 8, 8))
    with pytest.raises(DataError, match="no input z"):
        import_onnx(small_model(), shapes={"z": (3, 6, 6)})
    with pytest.raises(DataError, match=r"no tensor bb \(did you mean b"):
        import_onnx(small_model(), outputs=["bb"])


@pytest.mark.parametrize("name", ["model.bin", "model.pt", "model"])
def test_another_kind_of_file_is_refused(name):
    with pytest.raises(ModelError, match=r"must be an ncnn \.param"):
        load_graph(name)


def test_an_ncnn_model_is_cut_and_sized_too(tmp_path):
    write_ncnn(import_onnx(small_model()).graph, tmp_path / "model.param")
    graph = load_graph(tmp_path / "model.param", shapes=(3, 9, 7), outputs=["a", "b"])
    assert sorted(graph.output_names) == ["a", "b"]
    assert graph.producer("x").shape == (3, 9, 7)
    results = run_wheel(graph, {"x": X[0]})
    assert_close(results["b"], np.maximum(results["a"], 0))


def test_a_damaged_file_converts_or_gets_a_message(tmp_path):
    content, path = small_model().SerializeToString(), tmp_path / "model.onnx"
    rng = np.random.default_rng(0)
    refused = 0
    for trial in range(400):
        damaged = bytearray(content if trial % 8 else content[: rng.integers(1, len(content))])
        damaged[rng.integers(len(damaged))] = rng.integers(256)
        path.write_bytes(damaged)
        try:
            write_ncnn(load_graph(path), tmp_path / "model.param")
        except NcnnqError:
            refused += 1
    assert 50 < refused < 400
