"""`quantize` mends what its check finds, or writes nothing."""

import numpy as np
import pytest

from ncnnq.quant import quantize
from ncnnq.quant.auto import selection
from ncnnq.quant.auto.search import Search
from ncnnq.quant.verification.check import Checker, Score
from ncnnq.quant.verification.fp16 import as_on_phones
from ncnnq.runtime import DataError, ModelError, Net
from ncnnq.runtime.compatibility.rule import Off
from ncnnq.runtime.execution.ncnn_wheel import StockNet
from ncnnq.runtime.formats.imported import Imported
from ncnnq.runtime.layer import layer_type
from ncnnq.runtime.layers.arithmetic import Binary, BinaryOp
from ncnnq.runtime.layers.convolution import InnerProduct
from support.graphs import graph_of, noise
from support.pipeline import conv, layer_named, sqnr
from support.uneven import RELU, smooth_images, uneven_model, wheel_sqnr
from support.wheel import run_wheel

IMAGES = smooth_images(24)


def quantized(graph, images=IMAGES, **options):
    return quantize(graph, images, threads=1, **options)


def scalar(name, source, op_type, value):
    return BinaryOp(name, [source], [name], op_type=op_type, with_scalar=1, b=value)


def test_a_blob_that_keeps_its_name_keeps_its_values():
    graph, inputs = uneven_model(), {"data": IMAGES[0]}
    for method in ("auto", "minmax"):
        int8 = quantized(graph, method=method, all_int8=True, keep_blobs=["project"]).graph
        kept = [blob for blob in graph.blob_names if int8.has_blob(blob)]
        assert {"project", "head"} <= set(kept) < set(graph.blob_names)
        expected, actual = run_wheel(graph, inputs, kept), run_wheel(int8, inputs, kept)
        assert min(sqnr(actual[blob], expected[blob]) for blob in kept[1:]) > 5


@pytest.mark.parametrize("factor", [6e4, 1e-8])
def test_fp16_is_masked_as_far_as_it_would_ruin_the_model(factor):
    graph = graph_of(
        conv("a", "x", 3, 16),
        scalar("up", "a", Binary.MUL, factor),
        layer_type("AbsVal")("abs", ["up"], ["abs"]),
        layer_type("UnaryOp")("root", ["abs"], ["root"], op_type=5),
        scalar("down", "root", Binary.MUL, factor**-0.5),
        layer_type("TanH")("tanh", ["down"], ["tanh"]),
        conv("b", "tanh", 16, 16),
    )
    int8, inputs = quantized(graph, [3 * x for x in IMAGES]).graph, {"x": 3 * IMAGES[0]}
    assert layer_named(int8, "abs").feature_mask & Off.FP16 == Off.FP16
    assert not layer_named(int8, "b").feature_mask & Off.FP16_STORAGE
    assert sqnr(Net(as_on_phones(int8)).run(inputs)["b"], Net(graph).run(inputs)["b"]) > 22


def test_fp16_rounds_constants_too():
    graph = graph_of(scalar("guard", "x", Binary.MAX, 1e-38), scalar("y", "guard", Binary.RDIV, 0))
    assert np.isnan(Net(as_on_phones(graph)).run({"x": np.zeros(4)})["y"]).all()


def chaotic(gain):
    layers = [conv("a", "x", 3, 16), scalar("up", "a", Binary.MUL, gain)]
    return graph_of(*layers, layer_type("UnaryOp")("y", ["up"], ["y"], op_type=9))


def test_a_poor_model_is_refused_unless_it_is_forced(tmp_path):
    with pytest.raises(ModelError, match=r"nothing .* written"):
        quantized(chaotic(300), output=tmp_path / "m.param")
    assert not list(tmp_path.iterdir())
    for options in ({"all_int8": True}, {"method": "minmax"}):
        assert "POOR" in quantized(chaotic(300), **options).record.notes[0]


def test_more_is_kept_float_until_the_check_is_sound(monkeypatch):
    scores = []

    def harsh(self, model, samples):
        scores.append(self.scores({"": model}, samples)[""])
        return scores[-1] if len(scores) > 1 else Score(12, {})

    monkeypatch.setattr(Checker, "score", harsh)
    monkeypatch.setattr(selection, "BASELINES", ())
    layers = [conv(f"b{n + 1}", f"b{n}", 64, 64, **RELU) for n in range(8)]
    record = quantized(graph_of(conv("b0", "x", 3, 64, **RELU), *layers)).record
    assert record.score_db["auto"] == scores[1].overall_db > scores[0].overall_db + 2


def test_nothing_to_quantize_is_refused():
    with pytest.raises(ModelError, match="nothing would be int8"):
        quantized(graph_of(layer_type("Sigmoid")("s", ["x"], ["y"])))


def test_a_crash_of_ncnn_is_an_error_of_ours():
    net = StockNet(graph_of(conv("a", "x", 3, 8)))
    net._children[0].kill()
    with pytest.raises(ModelError, match="stock ncnn crashes"):
        net.run({"x": IMAGES[0]})


def test_outputs_that_never_change_are_refused():
    low = [scalar("low", "a", Binary.SUB, 500), layer_type("ReLU")("r", ["low"], ["r"])]
    graph = graph_of(conv("a", "x", 3, 4), *low, conv("last", "r", 4, 4))
    with pytest.raises(DataError, match=r"never change.*layer last.*preprocessing"):
        quantized(graph)
    graph.append(conv("alive", "x", 3, 64))
    graph_of(*list(graph)[1:])
    assert "last is zero on every sample" in quantized(graph, all_int8=True).record.notes[0]


def test_one_sample_is_noted():
    assert "one sample" in quantized(uneven_model(), IMAGES[:1]).record.notes[0]


def test_what_reads_a_state_of_zeros_stays_float():
    layers = [conv("c", "x", 3, 32), conv("s", "state", 32, 32)]
    graph = graph_of(*layers, BinaryOp("next", ["c", "s"], ["next"]))
    data = [{"x": x, "state": np.zeros((32, 12, 12))} for x in IMAGES]
    result, inputs = (
        quantized(graph, data, all_int8=True),
        data[0] | {"state": 9 * noise((32, 12, 12))},
    )
    assert list(result.record.float_layers) == ["s"]
    assert sqnr(*(run_wheel(x, inputs)["next"] for x in (result.graph, graph))) > 40


def test_the_share_counts_layers_without_an_int8_form():
    square = layer_type("MatMul")("square", ["a", "a"], ["y"])
    record = quantized(graph_of(conv("a", "x", 3, 8), square), all_int8=True).record
    assert record.int8_share == pytest.approx(3 / (3 + 12))
    assert record.float_layers == {"square": "ncnn has no int8 MatMul"}


def test_the_share_allows_for_what_is_kept_float():
    assert (
        quantized(uneven_model(), int8_share=0.45, keep_float="project").record.int8_share >= 0.45
    )
    with pytest.raises(DataError, match="out of reach"):
        quantized(uneven_model(), int8_share=0.45, keep_float="head")


def test_keep_float_goes_by_the_sources_type_too():
    head = InnerProduct("fc", ["a"], ["y"], num_output=8, weight_data_size=8 * 8 * 144)
    source = Imported(graph_of(conv("a", "x", 3, 8, **RELU), head), source_types={"fc": "Gemm"})
    record = quantized(source, keep_float="Gemm", all_int8=True).record
    assert record.float_layers == {"fc": "kept float on request"}


def test_a_baseline_does_not_win_on_the_held_back_samples_alone(monkeypatch):
    scores = Checker.scores

    def flattering(self, models, samples):
        found = scores(self, models, samples)
        return found | ({"kl": Score(99, {})} if "minmax" in models and "kl" in models else {})

    monkeypatch.setattr(Checker, "scores", flattering)
    assert quantized(uneven_model()).record.chosen == "auto"


def test_a_clearly_better_baseline_is_kept(monkeypatch):
    def sabotaged(search):
        plan = selection.plan_by(search.problem, "minmax")
        plan.layers["b"].weight_scales[0][:] *= 50
        yield search.usual, plan

    monkeypatch.setattr(Search, "plans", sabotaged)
    graph = graph_of(conv("a", "x", 3, 8), conv("b", "a", 8, 8))
    result = quantized(graph)
    assert result.record.chosen != "auto"
    assert wheel_sqnr(graph, result.graph) > 20
