"""`carry`: states that are fed back from each sample to the next."""

import numpy as np
import pytest
from PIL import Image

from ncnnq.cli.main import app
from ncnnq.quant import compare, quantize
from ncnnq.quant.analysis.feedback import with_state_parts
from ncnnq.quant.analysis.scoring import Part, Scorer
from ncnnq.quant.data.samples import open_samples
from ncnnq.quant.data.split import hold_back
from ncnnq.quant.data.streams import StreamRunner
from ncnnq.runtime import Net, write_ncnn
from ncnnq.runtime.execution.ncnn_wheel import StockNet
from ncnnq.runtime.layer import layer_type
from ncnnq.runtime.layers.wiring import Input
from support.graphs import graph_of, noise
from support.pipeline import RAW, invoke, sqnr
from support.streams import CARRY, FRAME, recurrent_model, stream_in_wheel
from support.wheel import assert_close


def frames(count, seed=0):
    return noise((count, *FRAME), seed)


def adder(**size):
    """Its state is the sum of the samples so far."""
    size = size or {"w": 1}
    return graph_of(
        Input("x", [], ["x"], **size),
        Input("state", [], ["state"], **size),
        layer_type("BinaryOp")("sum", ["x", "state"], ["next"]),
    )


def states(data, graph=None, **options):
    samples = open_samples(data, graph or adder(), RAW, carry=CARRY, **options)
    return [sample["state"].flat[0] for sample in samples]


def test_each_stack_is_a_stream_in_the_order_given(tmp_path):
    np.save(tmp_path / "b.npy", [[1], [2], [3]])
    np.save(tmp_path / "a.npy", [[10], [20]])
    assert states([tmp_path / "b.npy", tmp_path / "a.npy"], most=2) == [0, 1, 3, 0, 10]
    assert states([np.ones((3, 1)), np.ones((2, 1))]) == [0, 1, 2, 0, 1]
    assert states(np.ones(1) for _ in range(3)) == [0, 1, 2]


def test_each_folder_is_a_stream_in_the_order_of_its_numbers(tmp_path):
    for folder in ("one", "two"):
        (tmp_path / folder).mkdir()
        for number in (9, 10, 11):
            np.save(tmp_path / folder / f"step{number}.npy", [number])
    assert states(tmp_path) == [0, 9, 19] * 2


def test_a_long_clip_gives_consecutive_frames(tmp_path):
    first, *others = (Image.new("L", (2, 2), level) for level in range(250))
    first.save(tmp_path / "clip.gif", save_all=True, append_images=others)
    assert np.diff(states(tmp_path, adder(c=3, h=2, w=2))).tolist() == list(range(199))


def test_the_data_may_give_the_first_state():
    assert states({"x": np.ones((3, 1)), "state": np.full((3, 1), 5)}) == [5, 6, 7]
    assert states({"x": np.ones((3, 1)), "state": "zeros"}) == [0, 1, 2]


@pytest.mark.parametrize("lengths", [[100], [30, 2, 30], [10] * 20])
def test_stretches_are_held_back(lengths):
    samples = open_samples([np.ones((n, 1)) for n in lengths], adder(), carry=CARRY)
    fitted, held = hold_back(samples)
    assert sorted(fitted.names + held.names) == sorted(samples.names)
    assert len(held) == len(samples) // 5
    assert sum(not held.follows(index) for index in range(len(held))) <= 4


def test_a_state_counts_by_how_long_its_errors_last():
    def share(memory):
        graph, scorer = recurrent_model(memory), Scorer([Part("clean", 1, False)])
        samples = open_samples(frames(60), graph, carry=CARRY)
        return with_state_parts(scorer, graph, graph.blob_names, samples).parts[1].share

    # Fresh errors add up to m^2 / (1 - m^2).
    assert 0.005 < share(0.1) < 0.02
    assert 4 < share(0.95) < 20


def test_the_check_and_compare_give_what_an_app_gets():
    graph, unseen = recurrent_model(0.97), frames(40, seed=1)
    result = quantize(graph, frames(200), carry=CARRY, all_int8=True, threads=2)
    assert (result.record.carry, result.record.checked_samples) == (CARRY, 40)
    by_hand = sqnr(stream_in_wheel(result.graph, unseen), stream_in_wheel(graph, unseen))
    assert by_hand > 25
    assert result.record.output_sqnr_db == {"clean": pytest.approx(by_hand, abs=2)}
    for engine in ("ncnnq", "ncnn"):
        found = compare(graph, result.graph, unseen, carry=CARRY, engine=engine, threads=2)
        assert [output.name for output in found.outputs] == ["clean"]
        assert found.metrics["sqnr_db"] == pytest.approx(by_hand, abs=0.3)
    single_steps = list(open_samples(unseen, graph, carry=CARRY))
    assert compare(graph, result.graph, single_steps).metrics["sqnr_db"] > by_hand + 4


def test_kv_caches_start_empty_and_are_paired_up():
    sizes = {"embed_dim": 64, "num_heads": 2, "weight_data_size": 64 * 64, "kv_cache": 1}
    attention = layer_type("MultiHeadAttention")("a", ["x", "k", "v"], ["y", "k2", "v2"], **sizes)
    graph, texts = graph_of(attention), [noise((4, 1, 64), seed) for seed in range(5)]
    samples = open_samples(texts, graph, carry={"k": "k2"})
    assert [sample["v"].size for sample in samples[:5]] == [0, 64, 128, 192, 0]
    result = quantize(graph, samples, all_int8=True, threads=1)
    assert 25 < result.record.output_sqnr_db["y"] < 60
    ours, stock = (compare(graph, result.graph, samples, engine=x) for x in ("ncnnq", "ncnn"))
    assert stock.metrics["sqnr_db"] == pytest.approx(ours.metrics["sqnr_db"], abs=2)


def test_a_step_does_not_pay_for_keys_that_are_cached():
    sizes = {"embed_dim": 8, "num_heads": 2, "weight_data_size": 64, "kv_cache": 1}
    cross = layer_type("MultiHeadAttention")("a", ["x", "m", "k", "v"], ["y", "k2", "v2"], **sizes)
    first, later = (
        cross.multiply_adds([(1, 8), (100, 8), cache, cache], (1, 8))
        for cache in ((0,), (2, 100, 4))
    )
    assert (later, first - later) == (2 * 64 + 2 * 100 * 8, 2 * 100 * 64)


def test_stock_ncnn_gets_its_caches_back_untouched():
    inputs, carry = ["q", "key", "value", "k", "v"], {"k": "k2", "v": "v2"}
    graph = graph_of(layer_type("SDPA")("a", inputs, ["y", "k2", "v2"], kv_cache=1))
    runners = [StreamRunner(net, carry) for net in (Net(graph, threads=1), StockNet(graph))]
    for step in range(4):
        sample = dict(zip(inputs, noise((3, 6, 1, 64), step), strict=False)) | graph.empty_caches()
        ours, stock = (runner.run(sample, ["y"], follows=step > 0)["y"] for runner in runners)
        assert_close(stock, ours)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("", "--carry STATE=OUTPUT"),
        ("--carry state", "takes STATE=OUTPUT"),
        ("--carry stat=next", "no input stat"),
        ("--carry state=nxt", "no output nxt"),
        ("--carry state=next --carry state=clean", "both next and clean"),
        ("--carry state=next --carry frame=clean", "every input is carried"),
        ("--carry state=next --shape state=8,4,3", "Step 0 of its stream"),
    ],
)
def test_mistakes_are_named(tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    write_ncnn(recurrent_model(), "m.param")
    np.save("x.npy", frames(3))
    result = invoke(app, "run", "m.param", "x.npy", *options.split())
    assert result.exit_code == 1 and message in result.output
