import numpy as np
import pytest

from ncnnq.runtime import Net
from ncnnq.runtime.errors import ModelError
from ncnnq.runtime.execution.reference import run_layer
from ncnnq.runtime.layers.attention import SDPA, MultiHeadAttention, RotaryEmbed
from support.graphs import check_against_wheel, graph_of, noise
from support.self_scaling import check_block_quantized, check_float_and_int8
from support.wheel import assert_close, run_wheel


def attention(kind, shapes, **params):
    outputs = ["out", "keys", "values"] if params.get("kv_cache") else ["out"]
    layer = kind("attention", [f"in{index}" for index in range(len(shapes))], outputs, **params)
    return layer, *(noise(shape, seed) for seed, shape in enumerate(shapes))


def multi_head(shapes, **params):
    sizes = {"embed_dim": 12, "num_heads": 3, "weight_data_size": 12 * shapes[0][-1]}
    return attention(MultiHeadAttention, shapes, **sizes, **params)


@pytest.mark.parametrize(
    "shapes, params",
    [
        ([(5, 12)], {}),
        ([(5, 12)], {"scale": 0.9}),
        ([(5, 12), (7, 12)], {}),
        ([(5, 10), (7, 9), (7, 6)], {"kdim": 9, "vdim": 6}),
        ([(5, 12), (5, 5)], {"attn_mask": 1}),
        ([(5, 12), (7, 12), (3, 5, 7)], {"attn_mask": 1}),
    ],
)
def test_multi_head_attention(shapes, params):
    check_float_and_int8(*multi_head(shapes, **params))


@pytest.mark.parametrize("term", [400, 611, 812])
def test_multi_head_attention_with_block_quantized_weights(term):
    layer, *arrays = multi_head([(5, 70), (4, 33), (4, 70)], kdim=33, vdim=70)
    check_block_quantized(layer, term, *arrays)


@pytest.mark.parametrize(
    "whole, cached, shapes, growing",
    [
        (multi_head([(6, 12)]), multi_head([(6, 12)] * 3, kv_cache=1), [(6, 12)], 1),
        (multi_head([(6, 12)] * 2), multi_head([(6, 12)] * 4, kv_cache=1), [(6, 12), (4, 12)], 1),
        (attention(SDPA, [()] * 3), attention(SDPA, [()] * 5, kv_cache=1), [(2, 6, 8)] * 3, 3),
    ],
)
def test_a_cache_continues_the_sequence(whole, cached, shapes, growing):
    """The wheel packs its caches in a private layout, so the oracle is its run without one."""
    arrays = [noise(shape, seed) for seed, shape in enumerate(shapes)]
    expected = run_wheel(graph_of(whole[0]), dict(zip(whole[0].inputs, arrays, strict=True)))
    cached[0].weights = whole[0].weights
    caches = [np.zeros(0, np.float32)] * 2
    for tokens in (slice(5), slice(5, None)):
        fresh = [x[..., tokens, :] for x in arrays[:growing]]
        y, *caches = run_layer(cached[0], [*fresh, *arrays[growing:], *caches])
    assert_close(y, expected["out"][..., 5:, :], 1e-5)


@pytest.mark.parametrize(
    "shapes, params",
    [
        ([(3, 5, 8), (3, 7, 8), (3, 7, 6)], {}),
        ([(6, 5, 8), (2, 7, 8), (2, 7, 6)], {"scale": 0.7}),
        ([(5, 8), (7, 8), (7, 6)], {}),
        ([(3, 5, 8), (3, 7, 8), (3, 7, 6), (5, 7)], {"attn_mask": 1}),
        ([(6, 5, 8), (2, 7, 8), (2, 7, 6), (6, 5, 7)], {"attn_mask": 1}),
    ],
)
def test_sdpa(shapes, params):
    check_float_and_int8(*attention(SDPA, shapes, **params))


def test_one_input_names_the_caches_and_they_start_empty():
    net = Net(threads=1)
    net.load_param(
        b"7767517\n4 9\nInput q 0 1 q\nInput caches 0 2 ck cv\nSplit s 1 3 q a b c\n"
        b"SDPA t 5 3 a b c ck cv out keys values 7=1\n"
    )
    x = noise((2, 6, 8))
    whole = run_wheel(net.graph, {"q": x}, ["out"])["out"]
    assert net.shapes({"q": x.shape})["keys"] == x.shape
    assert_close(net.run({"q": x, "ck": np.zeros((2, 0, 8)), "cv": []})["out"], whole, 1e-5)
    first = net.run({"q": x[:, :5]})
    step = net.run({"q": x[:, 5:], "ck": first["keys"], "cv": first["values"]})
    assert_close(step["out"], whole[:, 5:], 1e-5)
    with net.create_extractor() as extractor:
        extractor.input("q", x)
        assert_close(extractor.extract("out")[1], whole, 1e-5)


@pytest.mark.parametrize("interleaved", [0, 1])
@pytest.mark.parametrize("table", [(5, 6), (9, 6), (5, 12)])
def test_rotary_embed(interleaved, table):
    check_against_wheel(
        *attention(RotaryEmbed, [(3, 5, 12), table, table], interleaved=interleaved)
    )


@pytest.mark.parametrize("params", [{"attn_mask": 1}, {"kv_cache": 1}, {"int8_scale_term": 500}])
def test_contradictions_are_refused(params):
    with pytest.raises(ModelError, match="layer attention"):
        multi_head([(5, 12)], **params)[0].validate()
