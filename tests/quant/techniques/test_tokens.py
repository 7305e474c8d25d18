"""The techniques for Gemm, attention and Embed."""

import itertools
from functools import cache, partial

import numpy as np
import pytest

from ncnnq.quant import quantize
from ncnnq.quant.auto.problem import measure, pose
from ncnnq.quant.auto.search import fit_layer
from ncnnq.quant.convert import convert
from ncnnq.quant.data.samples import open_samples
from ncnnq.quant.fitting.draft import Draft
from ncnnq.quant.optimize.attention import split_attention
from ncnnq.quant.plan.decisions import plannable_layers
from ncnnq.quant.techniques import techniques_without
from ncnnq.quant.techniques.smoothing import smoothing_gains
from ncnnq.quant.techniques.split_attention import SplitAttention
from ncnnq.runtime import Net
from ncnnq.runtime.execution.reference import evaluate
from ncnnq.runtime.formats.onnx import import_onnx
from ncnnq.runtime.layers.attention import MultiHeadAttention
from support.graphs import graph_of, noise
from support.language import language_model, texts
from support.pipeline import sqnr
from support.text_encoder import HEADS, WIDTH, sentence, sentences, text_encoder
from support.wheel import assert_close, run_wheel

OUTPUT = "last_hidden_state"


@cache
def measured():
    graph = import_onnx(text_encoder()).graph
    return measure(pose(graph, open_samples(sentences(32), graph), threads=1), "auto")


def fitted(problem, without=(), split=False):
    """The rewritten float model and the int8 model, with every layer in int8."""
    techniques = techniques_without(without)
    names = [layer.name for layer in plannable_layers(problem.graph)]
    draft = Draft(problem, names, partial(fit_layer, techniques), techniques)
    for technique in techniques:
        technique.rewrite(draft)
    graph, decisions = draft.graph.copy(), {}
    for layer in draft.layers:
        candidate = (split and SplitAttention().candidate(draft, layer)) or draft.plain_int8(layer)
        candidate.install(graph)
        decisions |= candidate.decisions
    return graph, convert(graph, problem.plan(graph, decisions))


def score(int8, length=200):
    unseen = sentence(length, seed=99)
    expected = evaluate(measured().graph, unseen, [OUTPUT])[OUTPUT]
    return sqnr(run_wheel(int8, unseen)[OUTPUT], expected)


@pytest.mark.parametrize("split", [False, True])
def test_the_rewrites_keep_the_results_at_any_length(split):
    rewritten, _ = fitted(measured(), split=split)
    # ncnn broadcasts by sizes, so lengths that equal another size are the hard ones.
    for length in (1, HEADS, 7, WIDTH):
        expected = run_wheel(measured().graph, sentence(length))[OUTPUT]
        assert_close(run_wheel(rewritten, sentence(length))[OUTPUT], expected, 1e-4)


@pytest.mark.parametrize(("technique", "gain"), [("smoothing", 6), ("column-scales", 3)])
def test_each_technique_gains(technique, gain):
    assert score(fitted(measured())[1]) > score(fitted(measured(), [technique])[1]) + gain


def test_split_attention_has_int8_projections_and_is_more_accurate():
    (_, whole), (_, split) = fitted(measured()), fitted(measured(), split=True)
    assert [x.is_int8 for x in split if x.type_name == "Gemm"] == [True] * 6
    assert not {"MultiHeadAttention", "SDPA"} & {x.type_name for x in split}
    assert score(split) > score(whole)


@pytest.mark.parametrize(
    ("sources", "mask", "sdpa"),
    list(itertools.product((1, 2, 3), (None, (4, 4), (4, 4, 4)), (False, True))),
)
def test_attention_in_parts_is_the_same(sources, mask, sdpa):
    inputs = {f"x{n}": noise((4, 8), n) for n in range(sources)}
    inputs |= {"mask": noise(mask, 9)} if mask else {}
    sizes = {"embed_dim": 16, "num_heads": 4, "weight_data_size": 128, "kdim": 8, "vdim": 8}
    layer = MultiHeadAttention("a", list(inputs), ["y"], attn_mask=bool(mask), scale=0.7, **sizes)
    graph = graph_of(layer)
    expected = run_wheel(graph, inputs)["y"]
    projections, core, last = split_attention(layer, graph.unused_name, sdpa)
    graph.replace(layer, *projections, *core, last)
    assert_close(run_wheel(graph, inputs)["y"], expected, 1e-4)


def test_smoothing_undoes_gains_that_the_weights_make_up_for():
    gains = np.exp(0.4 * noise(32, 2)).astype(float)
    found = smoothing_gains(noise((2000, 32)) * gains, noise((500, 32), 1) / gains)
    assert np.log(found * gains).std() < 0.1


def test_a_kept_blob_is_not_smoothed():
    result = quantize(import_onnx(text_encoder()), sentences(8), keep_blobs=["y"], threads=1)
    unseen = sentence(9, seed=99)
    expected = evaluate(measured().graph, unseen, ["y"])["y"]
    assert sqnr(run_wheel(result.graph, unseen, ["y"])["y"], expected) > 30


def test_a_decoder_keeps_its_cache_float_behind_int8_projections():
    graph = language_model(cached=True)
    result = quantize(graph, texts(8), threads=1)
    assert result.graph.output_names == graph.output_names
    assert list(result.record.output_sqnr_db) == ["logits"]
    assert [x.is_int8 for x in result.graph if x.type_name == "SDPA"] == [False]

    (text,) = texts(1, seed=99)
    net, ids, mask = Net(result.graph, threads=1), text["ids"], text["mask"]
    first = net.run({"ids": ids[:-1], "mask": mask[:-1, :-1]})
    caches = {"old_keys": first["keys"], "old_values": first["values"]}
    last = net.run({"ids": ids[-1:], "mask": mask[-1:], **caches})["logits"]
    assert sqnr(last, Net(graph, threads=1).run(text)["logits"][-1:]) > 25
