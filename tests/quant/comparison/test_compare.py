import json
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from ncnnq.quant import compare
from ncnnq.runtime import DataError, ModelError, Net, write_ncnn
from ncnnq.runtime.layers.detection import Yolov3DetectionOutput
from ncnnq.runtime.layers.shuffles import YoloV5Focus
from ncnnq.runtime.preprocess import Preprocessing
from support.comparing import corpus_data, to_int8
from support.corpus import CORPUS, model_path, needs_corpus
from support.graphs import graph_of, noise
from support.pipeline import arrays, conv, layer_named, save_pictures, small_model, sqnr
from support.wheel import extract, load_wheel, run_wheel

MODEL, DATA = small_model(), arrays(10)
INT8 = to_int8(MODEL, DATA)


def stacked(run, graph):
    return np.array([run(graph, {"data": x})["out"] for x in DATA], np.float64)


@pytest.mark.parametrize(
    ("engine", "run"),
    [("ncnnq", lambda graph, inputs: Net(graph, 1).run(inputs)), ("ncnn", run_wheel)],
)
def test_figures_are_those_of_the_models_run_by_hand(engine, run):
    expected, actual = stacked(run, MODEL), stacked(run, INT8)
    labels = [0, 1, 2, 3, 4] * 2
    result = compare(MODEL, INT8, DATA, labels=labels, engine=engine, threads=1)
    (output,) = result.outputs
    assert output.sqnr_db == pytest.approx(sqnr(actual, expected), abs=1e-3)
    lengths = np.linalg.norm(expected) * np.linalg.norm(actual)
    assert output.cosine == pytest.approx((expected * actual).sum() / lengths, abs=1e-6)
    assert output.max_error == pytest.approx(np.abs(actual - expected).max(), rel=1e-3)
    assert result.metrics["agreement"] == 100 * np.mean(expected.argmax(1) == actual.argmax(1))
    assert result.metrics["top1_int8"] == 100 * np.mean(actual.argmax(1) == labels)
    assert (result.int8_model.int8_layers, result.int8_model.int8_share) == (4, 1)


def test_the_thread_count_changes_no_figure():
    one, three = (compare(MODEL, INT8, DATA, layers=True, threads=n).to_dict() for n in (1, 3))
    for key in ("metrics", "outputs", "worst", "analysis"):
        assert one[key] == three[key]


def test_the_order_of_the_samples_changes_no_figure():
    labels = [0, 1, 2, 3, 4] * 2
    forth, back = (
        compare(MODEL, INT8, DATA[::x], labels=labels[::x], layers=True) for x in (1, -1)
    )
    assert back.metrics == pytest.approx(forth.metrics)
    assert back.analysis == forth.analysis
    assert [9 - x.position for x in back.worst] == [x.position for x in forth.worst]


def types_by_key(content):
    if isinstance(content, dict):
        return {key: types_by_key(value) for key, value in content.items()}
    if isinstance(content, list):
        return [types_by_key(value) for value in content[:1]]
    return "number" if type(content) in (int, float) else type(content)


def test_the_json_has_all_that_release_0_1_0_wrote():
    old = json.loads((Path(__file__).parent / "compare-0.1.0.json").read_bytes())
    result = compare(MODEL, INT8, DATA, labels=[0, 1, 2, 3, 4] * 2, layers=True)
    new = json.loads(result.to_json())
    assert new == result.to_dict()
    assert new["analysis"].pop("crop") is None
    assert new.pop("speed") is None
    assert types_by_key(new) == types_by_key(old)
    assert new["metrics"] == pytest.approx(old["metrics"], rel=0.01)


def test_a_model_against_itself_has_finite_figures():
    content = json.loads(compare(MODEL, MODEL, DATA, layers=True).to_json())
    assert content["version"] == 1
    assert content["metrics"] == {"agreement": 100, "sqnr_db": 150, "cosine": 1}
    assert [warning["name"] for warning in content["warnings"]] == ["not-quantized"]


def test_sizes_are_those_of_the_files(tmp_path):
    write_ncnn(MODEL, tmp_path / "a.param")
    write_ncnn(INT8, tmp_path / "b.param")
    result = compare(tmp_path / "a.param", str(tmp_path / "b.param"), DATA[:1])
    assert result.int8_model.bytes == sum(file.stat().st_size for file in tmp_path.glob("b.*"))
    assert result.float_model.bytes > 3 * result.int8_model.bytes


def test_renamed_inputs_and_outputs_are_paired():
    renamed = INT8.copy()
    renamed.rename_blob("data", "in0")
    renamed.rename_blob("out", "out0")
    assert compare(MODEL, renamed, DATA).metrics == compare(MODEL, INT8, DATA).metrics


def test_swapped_or_unrelated_models_are_refused():
    with pytest.raises(ModelError, match=r"first is int8.*swapped"):
        compare(INT8, MODEL, DATA)
    with pytest.raises(ModelError, match="same network"):
        compare(MODEL, graph_of(conv("out", "data", 3, 2)), DATA)


def test_nan_in_the_float_model_names_the_layer_and_the_sample():
    broken = MODEL.copy()
    layer_named(broken, "last").weights["bias"] = np.full(4, np.nan, np.float32)
    with pytest.raises(ModelError, match=r"sample 0: layer last.*NaN"):
        compare(broken, INT8, DATA, threads=1)


def test_nan_in_the_int8_model_is_a_poor_verdict():
    broken = INT8.copy()
    layer_named(broken, "fc").weights["weight_scales"] = np.full(5, np.nan, np.float32)
    result = compare(MODEL, broken, DATA, layers=True)
    assert result.verdict.grade == "poor"
    assert [warning.name for warning in result.warnings] == ["non-finite"]
    assert json.loads(result.to_json())["analysis"]["keep_float"] == ["fc"]


@pytest.mark.parametrize(
    ("calibrated", "tested", "names"),
    [(1 / 255, 1, ["input-saturated"]), (1, 1 / 255, ["input-underused"]), (1, 1, [])],
)
def test_a_wrong_norm_is_named(tmp_path, calibrated, tested, names):
    pictures = save_pictures(tmp_path)
    int8 = to_int8(MODEL, pictures, Preprocessing(norm=calibrated))
    warnings = compare(MODEL, int8, pictures, Preprocessing(norm=tested)).warnings
    assert [warning.name for warning in warnings] == names
    assert all("first" in warning.message for warning in warnings)


def test_a_scale_beyond_fp16_is_named():
    tiny = [x * 1e-5 for x in DATA]
    int8 = to_int8(MODEL, DATA)
    layer_named(int8, "first").weights["input_scale"] = np.float32([1e6])
    assert "fp16-overflow" in [x.name for x in compare(MODEL, int8, tiny).warnings]


def test_limits():
    result = compare(MODEL, INT8, DATA, fail_under={"sqnr_db": 99, "cosine": 0.5})
    assert [line.split()[0] for line in result.failures] == ["sqnr_db"]
    with pytest.raises(DataError, match="did you mean agreement"):
        compare(MODEL, INT8, DATA, fail_under={"agrement": 90})


@pytest.mark.parametrize("engine", ["ncnnq", "ncnn"])
def test_a_list_of_detections_is_measured_where_it_is_made(engine):
    settings = {"num_class": 2, "num_box": 1, "biases": (8, 8), "mask": (0,), "anchors_scale": (1,)}
    graph = graph_of(
        conv("head", "data", 3, 7),
        Yolov3DetectionOutput("nms", ["head"], ["rows"], confidence_threshold=0.6, **settings),
    )
    data = [*arrays(3), np.zeros_like(DATA[0])]
    result = compare(graph, to_int8(graph, data), data, engine=engine, layers=True, threads=1)
    assert (result.task, [output.name for output in result.outputs]) == ("detection", ["head"])
    rows = sum(len(Net(graph, 1).run({"data": x})["rows"]) for x in data)
    assert result.metrics["boxes_kept"] + result.metrics["boxes_lost"] == rows > 0
    assert result.analysis.layers[0].blame == 1


def test_stock_ncnn_runs_the_focus_layer():
    graph = graph_of(YoloV5Focus("focus", ["data"], ["focus"]), conv("out", "focus", 12, 8))
    int8 = to_int8(graph, DATA)
    ours, stock = (compare(graph, int8, DATA, engine=x).outputs[0] for x in ("ncnnq", "ncnn"))
    assert stock.sqnr_db == pytest.approx(ours.sqnr_db, abs=0.01)


def test_memory_does_not_grow_with_the_samples():
    graph, sample = graph_of(conv("out", "data", 3, 16)), noise((3, 64, 64))
    int8, peaks = to_int8(graph, [sample]), []
    for count in (8, 8, 200):
        tracemalloc.start()
        compare(graph, int8, [sample] * count, threads=1)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] - peaks[1] < 3 * 16 * 64 * 64 * 4


@needs_corpus
def test_a_real_classifier_scores_as_in_stock_ncnn():
    files, settings = corpus_data("squeezenet", 12)
    models = model_path("squeezenet"), CORPUS / "golden" / "squeezenet.int8.param"
    labels = CORPUS / "images" / "imagenet-eval.labels"
    metrics = compare(*models, files, settings, labels=labels, engine="ncnn", threads=1).metrics
    expected, actual = (
        np.array([extract(net, {"data": settings.load(x)}, ["prob"])["prob"] for x in files])
        for net in (load_wheel(model, winograd=True) for model in models)
    )
    truth = [int(file.name[:3]) for file in files]
    assert metrics["sqnr_db"] == pytest.approx(sqnr(actual, expected), abs=1e-3)
    assert metrics["top1_float"] == pytest.approx(100 * np.mean(expected.argmax(1) == truth))
    assert metrics["top1_int8"] == pytest.approx(100 * np.mean(actual.argmax(1) == truth))
