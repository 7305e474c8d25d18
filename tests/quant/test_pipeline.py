"""`quantize` and `calibrate`, judged in stock ncnn."""

from functools import partial

import numpy as np
import pytest

from ncnnq.quant import calibrate, quantize
from ncnnq.quant.auto.problem import measure, pose
from ncnnq.quant.auto.search import fit_layer
from ncnnq.quant.calibration.methods import METHODS
from ncnnq.quant.convert import convert
from ncnnq.quant.data.samples import open_samples
from ncnnq.quant.fitting.draft import Draft
from ncnnq.quant.plan.table import format_table, read_table
from ncnnq.quant.record import read_record
from ncnnq.quant.techniques import TECHNIQUES
from ncnnq.quant.techniques.scale_layers import ScaleLayers
from ncnnq.runtime import DataError, ModelError, Net, load_graph
from ncnnq.runtime.formats.imported import Imported, StoredScales
from ncnnq.runtime.layers.convolution import ConvolutionDepthWise, InnerProduct
from ncnnq.runtime.layers.elementwise import Sigmoid, UnaryOp
from ncnnq.runtime.layers.matrix import Gemm
from ncnnq.runtime.layers.recurrent import LSTM
from support.graphs import graph_of, noise
from support.pipeline import conv, layer_named
from support.uneven import RELU, smooth_images, uneven_model, wheel_sqnr
from support.wheel import assert_close, run_wheel

IMAGES = smooth_images(24)


def quantized(graph, images=IMAGES, **options):
    return quantize(graph, images, **{"threads": 1, **options})


def test_auto_rescues_a_model_that_kl_ruins():
    graph = uneven_model()
    result = quantized(graph, all_int8=True)
    assert (result.record.chosen, result.record.int8_share) == ("auto", 1)
    assert not result.record.added_layers
    by_kl = wheel_sqnr(graph, quantized(graph, method="kl").graph)
    assert by_kl < 15 < 30 < wheel_sqnr(graph, result.graph)


@pytest.mark.parametrize("technique", ["equalization", "wide-weights", "rounding"])
def test_each_technique_gains(technique):
    graph = uneven_model()
    # A technique's gain shows when no other hides the noise that it removes.
    hiding = {"rounding": ["wide-weights"], "wide-weights": ["rounding"]}
    off = ["scale-layers", *hiding.get(technique, [])]
    with_it, without = (
        wheel_sqnr(graph, quantized(graph, all_int8=True, without=names).graph)
        for names in (off, [*off, technique])
    )
    assert with_it > without + 0.5


def test_across_swish_it_takes_a_scale_layer_or_float():
    graph = uneven_model(swish=True)
    scaled = quantized(graph, all_int8=True)
    assert layer_named(scaled.graph, "depthwise").inputs[0] in scaled.record.added_layers
    mixed = quantized(graph, without=["scale-layers"])
    assert "depthwise" in mixed.record.float_layers
    assert mixed.record.int8_share > 0.7
    neither = quantized(graph, all_int8=True, without=["scale-layers"])
    worst = wheel_sqnr(graph, neither.graph)
    assert min(wheel_sqnr(graph, x.graph) for x in (scaled, mixed)) > worst + 10


def test_a_padded_layer_takes_a_shifted_zero_behind_a_padding_layer():
    graph = graph_of(conv("a", "x", 3, 16, 3, **RELU), conv("b", "a", 16, 16, 3))
    problem = measure(pose(graph, open_samples(smooth_images(32), graph), threads=1), "auto")
    draft = Draft(problem, ["a", "b"], partial(fit_layer, TECHNIQUES))
    candidate = ScaleLayers().candidate(draft, draft.layers[1])
    border, scale = candidate.before
    assert border.type_name == "Padding" and scale.weights["bias"].max() < 0
    candidate.install(draft.graph)
    assert wheel_sqnr(graph, draft.graph) > 90


def test_the_share_trades_accuracy():
    graph = uneven_model()
    results = {share: quantized(graph, int8_share=share) for share in (1, 0.9, 0.7)}
    assert all(result.record.int8_share >= share for share, result in results.items())
    scores = [wheel_sqnr(graph, result.graph) for result in results.values()]
    assert scores[0] < scores[1] < scores[2]


@pytest.mark.parametrize("method", METHODS)
def test_every_method_reports_what_stock_ncnn_gives(method):
    graph = graph_of(conv("a", "x", 3, 16, 3, **RELU), conv("b", "a", 16, 8))
    result = quantized(graph, method=method, all_int8=True)
    measured = wheel_sqnr(graph, result.graph, [sample["x"] for sample in result.held_back])
    assert measured == pytest.approx(result.record.output_sqnr_db["b"], abs=0.2)
    assert measured > 15


def test_same_bytes_for_any_thread_count(tmp_path):
    graph = uneven_model(swish=True)
    files = [quantized(graph, threads=count).files(tmp_path / "m.param") for count in (1, 3)]
    assert files[0] == files[1]


def test_the_model_given_is_left_alone():
    graph, inputs = uneven_model(), {"data": IMAGES[0]}
    before = run_wheel(graph, inputs)["head"]
    quantized(graph)
    np.testing.assert_array_equal(run_wheel(graph, inputs)["head"], before)


def test_files_and_record(tmp_path):
    result = quantized(uneven_model(), output=tmp_path / "m.int8.param")
    assert read_record(tmp_path / "m.int8.ncnnq.json") == result.record
    assert (tmp_path / "m.int8.bin").stat().st_size == result.record.bin_bytes
    inputs = {"data": IMAGES[0]}
    reloaded = Net(load_graph(tmp_path / "m.int8.param")).run(inputs)
    np.testing.assert_array_equal(reloaded["head"], Net(result.graph).run(inputs)["head"])


def test_keep_float_and_keep_blob():
    graph = uneven_model()
    result = quantized(graph, all_int8=True, keep_float="ex*", keep_blobs=["project"])
    assert result.record.float_layers == {"expand": "kept float on request"}
    assert not layer_named(result.graph, "project").requantizes
    assert wheel_sqnr(graph, result.graph, blob="project") > 30


def test_scales_that_came_with_the_model_stay():
    graph = uneven_model()
    stored = StoredScales(np.full(32, 100, np.float32), 20.0)
    project = layer_named(quantized(Imported(graph, scales={"project": stored})).graph, "project")
    np.testing.assert_array_equal(project.weights["weight_scales"], stored.weight)
    assert project.weights["input_scale"] == stored.input


def scaled(graph, name, factor, bias=0.0):
    layer = layer_named(graph, name)
    layer.weights["weight"] = layer.weights["weight"] * np.float32(factor)
    layer.weights["bias"] = layer.weights["bias"] * np.float32(bias)
    return graph


def three_layers():
    return graph_of(conv("a", "x", 3, 8, 3, **RELU), conv("b", "a", 8, 8, 3), conv("c", "b", 8, 8))


EXTREMES = {
    "zero input": lambda: scaled(three_layers(), "a", 0),
    "zero filters": lambda: scaled(three_layers(), "b", 0, bias=1),
    "tiny filters": lambda: scaled(three_layers(), "b", 1e-25, bias=1),
    "some tiny filters": lambda: scaled(three_layers(), "a", [[[[1e-25]]], [[[1]]]] * 4, bias=1),
    "tiny blob": lambda: scaled(three_layers(), "a", 1e-25),
    "tiny blob that matters": lambda: scaled(scaled(three_layers(), "a", 1e-25), "b", 1e25, 1),
    "tiny output": lambda: scaled(three_layers(), "c", 1e-25),
    "huge blob": lambda: scaled(scaled(three_layers(), "a", 1e12), "b", 1e-12, 1),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("method", ["auto", "eq"])
@pytest.mark.parametrize("case", EXTREMES)
def test_extreme_sizes_give_finite_scales_and_right_outputs(case, method):
    graph = EXTREMES[case]()
    # A model whose outputs never change would be refused.
    graph.append(Sigmoid("live", ["x"], ["live"]))
    # `auto` holds back every sixth picture itself.
    data = IMAGES if method == "auto" else [x for n, x in enumerate(IMAGES) if n % 6 != 3]
    result = quantized(graph, data, method=method)
    for layer in result.graph:
        assert all(np.isfinite(array).all() for array in layer.weights.values())
        assert 0 < layer.weights.get("input_scale", 1) <= 65504
    inputs = {"x": IMAGES[0]}
    actual = run_wheel(result.graph, inputs, winograd=True)["c"]
    assert_close(actual, run_wheel(graph, inputs)["c"], 0.03 if method == "auto" else 0.2)


def test_grouped_convolution_that_ncnn_corrupts_is_split():
    grouped = conv("b", "a", 16, 64, 3, ConvolutionDepthWise, group=2)
    graph = graph_of(conv("a", "x", 3, 16, **RELU), grouped)
    result = quantized(graph, all_int8=True, keep_float=["a"])
    assert [x.type_name for x in result.graph if x.is_int8] == ["Convolution"] * 2
    assert wheel_sqnr(graph, result.graph) > 35


def test_sequence_layers_and_varying_lengths():
    gemm = {"constantB": 1, "constantN": 12, "constantK": 16, "transB": 1}
    graph = graph_of(
        InnerProduct("embed", ["x"], ["a"], num_output=16, weight_data_size=16 * 8),
        LSTM("lstm", ["a"], ["b"], num_output=16, weight_data_size=4 * 16 * 16),
        Gemm("gemm", ["b"], ["y"], **gemm),
    )
    data = [{"x": noise((5 + n % 3, 8), n)} for n in range(12)]
    result = quantized(graph, data, all_int8=True, ncnn=20241226)
    assert result.record.int8_layers == 3
    assert result.record.oldest_release == 20241226
    assert wheel_sqnr(graph, result.graph, [noise((9, 8), 50)]) > 30


def test_nan_after_the_last_weighted_layer_names_layer_and_sample():
    graph = graph_of(conv("a", "x", 3, 4, bias_term=0), UnaryOp("root", ["a"], ["y"], op_type=5))
    images = [IMAGES[0], *[0 * IMAGES[0]] * 11]
    with pytest.raises(ModelError, match=r"sample 0: layer root .*NaN"):
        quantized(graph, images)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "automatic"}, "method must be one of"),
        ({"keep_float": ["haed"]}, "did you mean head"),
        ({"int8_share": 0.5, "all_int8": True}, "int8 share"),
        ({"int8_share": 80}, "int8 share"),
        ({"output": "model.bin"}, "named like"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(DataError, match=message):
        quantized(uneven_model(), **options)


def test_int8_model_is_refused():
    with pytest.raises(ModelError, match="already int8"):
        quantized(quantized(three_layers()).graph)


def test_a_table_holds_all_of_its_plan_and_beats_kl():
    graph = uneven_model()
    plan = calibrate(graph, IMAGES, threads=1)
    assert "depthwise" in plan.float_reasons
    from_table = convert(graph, read_table(graph, format_table(graph, plan).encode()))
    score = wheel_sqnr(graph, from_table)
    assert score == wheel_sqnr(graph, convert(graph, plan))
    assert score > wheel_sqnr(graph, convert(graph, calibrate(graph, IMAGES, method="kl"))) + 10


def test_a_table_gives_siblings_one_scale():
    graph = graph_of(conv("a", "x", 3, 128), conv("b", "a", 128, 128), conv("c", "a", 128, 128))
    layer_named(graph, "b").weights["weight"][:, 1:] = 0
    layers = calibrate(graph, IMAGES, threads=1).int8_layers
    assert layers["b"].input_scale == layers["c"].input_scale


def test_eq_improves_on_kl():
    graph = three_layers()
    eq, kl = (convert(graph, calibrate(graph, IMAGES, method=name)) for name in ("eq", "kl"))
    assert wheel_sqnr(graph, eq, IMAGES[:8]) > wheel_sqnr(graph, kl, IMAGES[:8])


def test_beyond_the_observed_samples_the_rest_still_count():
    data = [noise((3, 4, 4), seed) for seed in range(1300)]
    graph = graph_of(conv("a", "x", 3, 8, **RELU), conv("b", "a", 8, 8))
    assert calibrate(graph, data, threads=1).histograms["a"].total > 48 * 1024
    result = quantized(graph, data, all_int8=True)
    assert result.plan.histograms["a"].total == 48 * result.record.fitted_samples
    assert result.record.output_sqnr_db["b"] > 33


def test_the_plan_of_quantize_is_not_for_the_model_given():
    graph = uneven_model()
    plan = quantized(graph).plan
    for use in (convert, format_table):
        with pytest.raises(DataError, match="for another model"):
            use(graph, plan)
