"""Weights in blocks: each method's gain, the size budget, and the file in stock ncnn."""

import numpy as np
import pytest
from scipy.special import log_softmax

from ncnnq.quant import compare, quantize_weights
from ncnnq.quant.llm import layerwise
from ncnnq.quant.llm.budget import allocate, layer_size, measure_harm
from ncnnq.quant.llm.layers import block_layers, converted
from ncnnq.quant.llm.layerwise import fit_blocks, run_graph
from ncnnq.quant.llm.methods import METHODS, InputMoments, quantize_matrix
from ncnnq.quant.reports.inspection import inspect_graph
from ncnnq.runtime import Net
from ncnnq.runtime.errors import DataError, ModelError
from ncnnq.runtime.layers.blocks import BlockFormat, pack, unpack
from support.graphs import noise
from support.language import language_model, texts
from support.pipeline import layer_named, small_model, sqnr
from support.wheel import assert_close, extract, load_wheel, run_wheel

FOUR = BlockFormat(4, 64)


@pytest.mark.parametrize("bits", [4, 6, 8])
@pytest.mark.parametrize("width", [1, 2, 3, 4, 5, 77])
def test_levels_are_packed_low_bits_first(bits, width):
    half = 2 ** (bits - 1)
    levels = np.random.default_rng(width).integers(-half, half, (3, width), np.int8)
    digits = (levels[..., None] >> np.arange(bits) & 1).reshape(3, -1)
    expected = np.packbits(digits, axis=1, bitorder="little")
    assert np.array_equal(pack(levels, bits), expected)
    assert np.array_equal(unpack(expected, bits, width), levels)


def test_each_method_gains_on_inputs_that_it_has_not_seen():
    weights, sizes = noise((40, 150)), np.exp(noise(150, 1))
    tokens = (noise((2000, 30), 2) @ noise((30, 150), 3) + noise((2000, 150), 4)) * sizes
    seen, unseen = tokens[:1000], tokens[1000:]
    db = {}
    for name, method in METHODS.items():
        inputs = InputMoments([(seen, seen)], 150, method) if method.needs_data else None
        rounded = quantize_matrix(weights, FOUR, method, inputs).effective()
        db[name] = sqnr(unseen @ rounded.T, unseen @ weights.T)
    assert db["minmax"] < db["mseclip"] < db["awq"] - 1
    assert db["awq"] + 1 < db["gptq"] < db["auto"] - 1


@pytest.mark.parametrize("method", METHODS.values(), ids=METHODS)
@pytest.mark.parametrize("size", [0, 1e-12, 1, 1e12])
def test_zeros_and_extreme_sizes_give_finite_blocks(method, size):
    weights = noise((6, 70)) * np.float32(size)
    weights[0], weights[:, 64:] = 0, 0
    for tokens in (np.zeros((3, 70), np.float32), noise((1, 70))):
        inputs = InputMoments([(tokens, tokens)], 70, method) if method.needs_data else None
        blocks = quantize_matrix(weights, BlockFormat(8, 64), method, inputs)
        assert np.isfinite(blocks.scales).all() and blocks.scales.all()
        assert_close(blocks.effective(), weights, 0.1)


@pytest.mark.parametrize("bits, least_db", [(4, 21), (6, 31), (8, 33)])
def test_the_file_is_right_in_stock_ncnn(bits, least_db, tmp_path):
    model, (text,) = language_model(), texts(1, seed=1)
    result = quantize_weights(model, texts(12), bits=bits, output=tmp_path / "q.param")
    actual = extract(load_wheel(tmp_path / "q.param"), text, ["logits"])["logits"]
    assert sqnr(actual, run_wheel(model, text)["logits"]) > least_db
    # At 8 bits ncnn rounds the inputs too, and a rounding may fall the other way.
    assert sqnr(Net(result.graph, 1).run(text)["logits"], actual) > (45 if bits == 8 else 90)
    assert result.record.output_sqnr_db["logits"] > least_db
    assert not result.record.float_layers


def test_a_cache_changes_nothing():
    def weights(model):
        formats = dict.fromkeys(block_layers(model), FOUR)
        fitted = fit_blocks(model, formats, METHODS["auto"], texts(3))
        return [blocks.packed.tobytes() for own in fitted.values() for blocks in own]

    assert weights(language_model(cached=True)) == weights(language_model())


def test_samples_are_dropped_rather_than_outgrow_the_memory(monkeypatch):
    monkeypatch.setattr(layerwise, "_LEAST_MEMORY", 3e5)
    model = language_model()
    layers = layerwise.layers_for(model, ["logits"])
    front = layerwise.Wavefront(model, layers, texts(100))
    for layer in layers:
        front.advance(layer, layer.copy())
        held = {id(x): x.nbytes for pair in front.pairs for blobs in pair for x in blobs.values()}
        assert sum(held.values()) <= 3e5
    assert 1 < len(front.pairs) < 10


def test_harm_is_what_each_layer_does_alone():
    model, (text,) = language_model(), texts(1)
    layer_named(model, "down").weights["B"] *= np.float32(0.1)
    fitted = fit_blocks(model, dict.fromkeys(block_layers(model), FOUR), METHODS["minmax"])
    before = log_softmax(run_graph(model, text, ["logits"])["logits"], axis=1)
    for layer, harm in measure_harm(model, fitted, text).items():
        alone = run_graph(converted(model, {layer: fitted[layer]}), text, ["logits"])
        divergence = (np.exp(before) * (before - log_softmax(alone["logits"], axis=1))).sum(1)
        assert harm == pytest.approx(divergence.mean(), rel=0.4)


def test_spare_bytes_go_to_the_layer_that_needs_them():
    _, up, down, _ = block_layers(language_model())
    six = BlockFormat(6, 64)
    spare = layer_size(up, six) - layer_size(up, FOUR)
    assert allocate({up: 1, down: 9}, FOUR, [FOUR, six], spare) == {up: FOUR, down: six}
    assert allocate({up: 9, down: 1}, FOUR, [FOUR, six], spare) == {up: six, down: FOUR}


def test_a_size_budget_is_kept_and_used():
    model, found = language_model(), []
    for size in (36_000, 44_000, 52_000):
        result = quantize_weights(model, texts(8), max_size=size)
        assert 0.95 * size < len(result.weights) <= size
        found.append(result.record.output_sqnr_db["logits"])
    assert found[0] + 2 < found[1] < found[2] - 2


def test_compare_gives_perplexity_divergence_and_agreement():
    model, samples = language_model(), texts(3, seed=1)
    quantized = quantize_weights(model, bits=4).graph
    before, after = (
        np.stack([log_softmax(run_wheel(x, text)["logits"], axis=1) for text in samples])
        for x in (model, quantized)
    )
    following = np.stack([text["ids"][1:, None] for text in samples])
    found = compare(model, quantized, samples, threads=1).metrics
    for name, chances in (("perplexity_float", before), ("perplexity_int8", after)):
        surprise = -np.take_along_axis(chances[:, :-1], following, axis=2).mean()
        assert found[name] == pytest.approx(np.exp(surprise), rel=1e-4)
    divergence = (np.exp(before) * (before - after)).sum(axis=2).mean()
    assert found["kl_divergence"] == pytest.approx(divergence, rel=1e-3)
    assert found["agreement"] == pytest.approx(100 * np.mean(before.argmax(2) == after.argmax(2)))


def test_the_reports_know_blocks_and_caches():
    model = language_model(cached=True)
    quantized = quantize_weights(model, bits=4, keep_float=["Embed", "up"]).graph
    precisions = {x.name: x.precision for x in inspect_graph(quantized).layers}
    assert (precisions["up"], precisions["down"]) == ("float", "4-bit")
    layers = compare(model, quantized, texts(2), layers=True, threads=1).analysis.layers
    assert [x.name for x in layers] == ["attention", "down", "logits"]
    assert all(15 < x.own_sqnr_db < 30 for x in layers)


def test_layers_are_kept_float_on_request():
    result = quantize_weights(language_model(), bits=6, keep_float=["up", "Embed"])
    assert list(result.record.float_layers) == ["embed", "up"]
    assert [x.name for x in block_layers(result.graph)] == ["up"]


@pytest.mark.parametrize(
    "options, message",
    [
        ({}, "give the bits"),
        ({"bits": 5}, "bits must be one of 4, 6, 8"),
        ({"bits": 4, "method": "kl"}, "method must be one of"),
        ({"bits": 4, "ncnn": 20260526}, "takes 20261020"),
        ({"max_size": 1000}, "at least 0.03 MB"),
        ({"max_size": 1e6, "data": None}, "needs sample inputs"),
        ({"bits": 4, "data": [texts(1)[0] | {"mask": np.full((48, 48), np.inf)}]}, "NaN"),
    ],
)
def test_bad_requests_are_refused(options, message):
    with pytest.raises(DataError, match=message):
        quantize_weights(language_model(), **{"data": texts(2)} | options)


def test_a_model_without_matrices_is_refused():
    with pytest.raises(ModelError, match="no layer would be in blocks"):
        quantize_weights(small_model(), bits=4)
