"""Each command that writes a model keeps clear of ncnn's faults, for the release of `--ncnn`."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest

from ncnnq.cli import main
from ncnnq.cli.dropin import ncnn2int8, ncnn2table, ncnnoptimize, onnx2ncnn
from ncnnq.quant.record import saved_preprocessing
from ncnnq.runtime import load_graph, write_ncnn
from ncnnq.runtime.layer import layer_type
from ncnnq.runtime.layers.wiring import Input
from support.graphs import graph_of, noise
from support.onnx_models import kinds, parse, run_onnxruntime
from support.pipeline import conv, gemm_model, invoke, save_pictures, small_model, sqnr
from support.wheel import extract, load_wheel

PAIRS = "m.param m.bin out.param out.bin"
QUANTIZE = "quantize m.param --data x.npy -o out.param --threads 1"


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def succeed(command, line):
    result = invoke(command.app, *line.split())
    assert result.exit_code == 0, result.output
    return result.stdout


def in_wheel(param, x, name="x"):
    return extract(load_wheel(param), {name: x}, ["y"])["y"]


@pytest.mark.parametrize(
    ("command", "line"), [(main, QUANTIZE), (ncnn2int8, PAIRS)], ids=["quantize", "ncnn2int8"]
)
def test_an_int8_gemm_needs_its_release_and_is_guarded(command, line):
    write_ncnn(gemm_model(), "m.param")
    np.save("x.npy", x := noise((6, 8, 16)))
    older = invoke(command.app, *line.split(), "--ncnn", "20240820")
    assert older.exit_code == 1 and "--ncnn 20241226" in older.output
    assert not Path("out.param").exists()

    assert "ncnn: 20241226 or newer" in succeed(command, line)
    assert Path("out.param").read_text().count("needs_ncnn_20241226 ") == 1
    net, graph = load_wheel("out.param"), load_graph("out.param")
    assert (net.input_names(), net.output_names()) == (["x"], ["y"])
    assert (graph.input_names, graph.output_names) == (["x"], ["y"])
    assert sqnr(in_wheel("out.param", x[0]), in_wheel("m.param", x[0])) > 35


@pytest.mark.parametrize(
    ("option", "mask", "oldest"), [("", 1, 20230816), ("--ncnn 1.0.20241226", 0, 20241226)]
)
def test_ncnnoptimize_spares_a_remedy_that_the_release_does_not_need(option, mask, oldest):
    scale = layer_type("Scale")("y", ["x", "factors"], ["y"], scale_data_size=-233)
    write_ncnn(graph_of(scale), "m.param")
    assert f"ncnn: {oldest} or newer" in succeed(ncnnoptimize, f"{PAIRS} 0 {option}")
    assert load_graph("out.param").producer("y").feature_mask == mask


def test_ncnnoptimize_refuses_a_release_that_lacks_a_layer():
    write_ncnn(graph_of(layer_type("Flip")("y", ["x"], ["y"], axes=[0])), "m.param")
    result = invoke(ncnnoptimize.app, *f"{PAIRS} 0 --ncnn 20241226".split())
    assert result.exit_code == 1 and "needs --ncnn 20250916" in result.output


@pytest.mark.parametrize(("option", "count"), [("", 0), ("--ncnn latest", 1)])
def test_onnx2ncnn_takes_a_newer_layer_only_on_request(option, count):
    body = "y = Slice(x, last, far, last, last)"
    onnx.save(parse("(float[1,2,3,4] x) => (float y)", body, last=[-1], far=[-99]), "m.onnx")
    succeed(onnx2ncnn, f"m.onnx out.param {option}")
    assert kinds(load_graph("out.param"))["Flip"] == count
    x = noise((2, 3, 4))
    np.testing.assert_allclose(in_wheel("out.param", x), x[..., ::-1], atol=1e-6)


@pytest.mark.parametrize("shape", [(4, 12, 16), (4, 9, 11)])
def test_same_padding_with_a_short_window_is_right_at_any_size(shape):
    body = 'y = Conv<strides=[2,2], auto_pad="SAME_UPPER">(x, w)'
    model = parse("(float[1,4,H,W] x) => (float y)", body, w=(8, 4, 3, 1))
    onnx.save(model, "m.onnx")
    np.save("x.npy", noise((6, 4, 12, 16)))
    succeed(main, QUANTIZE.replace("m.param", "m.onnx"))
    x = noise(shape, 1)
    assert sqnr(in_wheel("out.param", x), run_onnxruntime(model, {"x": x[None]})["y"][0]) > 30


@pytest.mark.parametrize("size", [{"c": 16, "h": 6, "w": 6}, {}], ids=["stated", "free"])
def test_a_vector_that_squeeze_makes_is_found_on_the_way_through_a_table(size):
    graph = graph_of(
        Input("x", [], ["x"], **size),
        conv("first", "x", 16, 16, 3),
        layer_type("Pooling")("pool", ["first"], ["pool"], adaptive_pooling=1, out_w=1),
        layer_type("Squeeze")("vector", ["pool"], ["vector"], squeeze_w=1, squeeze_h=1),
        conv("y", "vector", 16, 8),
    )
    write_ncnn(graph, "m.param")
    np.save("x.npy", x := noise((4, 16, 6, 6)))
    Path("list.txt").write_text("x.npy\n")
    succeed(ncnn2table, "m.param m.bin list.txt m.table shape=[6,6,16] type=1 method=minmax")
    succeed(ncnn2int8, f"{PAIRS} m.table")
    assert [layer.name for layer in load_graph("out.param") if layer.is_int8] == ["first"]
    assert sqnr(in_wheel("out.param", x[0]), in_wheel("m.param", x[0])) > 25


def test_both_engines_take_token_ids():
    embed = layer_type("Embed")(
        "y", ["x"], ["y"], num_output=16, input_dim=99, weight_data_size=1584
    )
    write_ncnn(graph_of(embed), "m.param")
    np.savez("ids.npz", x=np.int32([5, 98, 0, 41]))
    succeed(ncnn2table, "m.param m.bin m.table")
    succeed(ncnn2int8, f"{PAIRS} m.table")
    line = "compare m.param out.param --data ids.npz --json --engine"
    ours, stock = (json.loads(succeed(main, f"{line} {x}"))["outputs"] for x in ("ncnnq", "ncnn"))
    assert 35 < ours[0]["sqnr_db"] < 60
    assert stock[0]["sqnr_db"] == pytest.approx(ours[0]["sqnr_db"], abs=0.01)


def test_a_record_does_not_speak_for_files_that_replaced_its_own():
    write_ncnn(small_model(), "m.param")
    save_pictures(Path("photos"))
    succeed(main, "quantize m.param --data photos --norm 1/255 --method kl -o out.param")
    assert saved_preprocessing("out.param")
    succeed(ncnn2table, "m.param m.bin photos m.table norm=[1] method=kl")
    succeed(ncnn2int8, f"{PAIRS} m.table")
    assert not saved_preprocessing("out.param")
    result = invoke(main.app, "run", "out.param", "photos")
    assert result.exit_code == 1 and "--norm" in result.output
