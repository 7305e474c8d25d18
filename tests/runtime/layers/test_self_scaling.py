import numpy as np
import pytest

from ncnnq.runtime.errors import ModelError
from ncnnq.runtime.layers.attention import SDPA, MultiHeadAttention
from ncnnq.runtime.layers.matrix import Gemm
from ncnnq.runtime.layers.recurrent import GRU, LSTM, RNN, Embed
from support.graphs import fill_weights, graph_of, noise
from support.self_scaling import as_int8
from support.wheel import assert_close, run_wheel


def make(kind, **params):
    return fill_weights([kind("layer", ["x"] * (3 if kind is SDPA else 1), ["out"], **params)])[0]


def lstm():
    return make(LSTM, num_output=4, hidden_size=5, direction=2, weight_data_size=40 * 8)


CASES = [
    (make(Gemm, constantB=1, constantN=5, constantK=8), []),
    (make(Gemm, constantA=1, transA=1, constantM=5, constantK=6), []),
    (make(SDPA), []),
    (make(MultiHeadAttention, embed_dim=8, num_heads=2, weight_data_size=64), [8, 8, 8, 1]),
    (make(RNN, num_output=4, weight_data_size=4 * 8), [4, 4]),
    (make(GRU, num_output=4, direction=2, weight_data_size=24 * 8), [24, 24]),
    (lstm(), [40, 40]),
    (make(Embed, num_output=4, input_dim=9, weight_data_size=36), [1]),
]


@pytest.mark.parametrize("layer, lengths", CASES, ids=lambda value: type(value).__name__)
def test_int8_stays_near_float_in_stock_ncnn(layer, lengths):
    rows = layer.weight_scales()
    assert [len(row) for row in rows] == lengths
    int8 = layer.to_int8(rows)
    assert (layer.int8_scale_term, int8.int8_scale_term) == (0, 2)
    assert all(np.abs(int8.weights[matrix.name]).max() == 127 for matrix in int8.matrices())
    inputs = {"x": np.arange(6, dtype=np.int32) if isinstance(layer, Embed) else noise((6, 8))}
    expected = run_wheel(graph_of(layer), inputs)["out"]
    assert_close(run_wheel(graph_of(int8), inputs)["out"], expected, 0.04)


def test_the_tables_scales_are_used_and_broken_ones_mended():
    own = lstm().weight_scales()
    stated = own[0] / 2
    stated[:3] = np.inf, 0, np.nan
    scales = lstm().to_int8([stated, own[1]]).weights["weight_xc_scales"].ravel()
    np.testing.assert_array_equal(scales, [*own[0][:3], *stated[3:]])


@pytest.mark.parametrize("size", [0, 1e-25, 1e-42])
def test_tiny_weights_get_finite_scales(size):
    layer = lstm()
    layer.weights["weight_xc"] = layer.weights["weight_xc"] * size
    assert np.isfinite(layer.weight_scales()).all()
    inputs = {"x": noise((3, 8))}
    expected = run_wheel(graph_of(layer), inputs)["out"]
    assert_close(run_wheel(graph_of(as_int8(layer)), inputs)["out"], expected, 0.04)


@pytest.mark.parametrize("lengths", [[], [40], [40, 39], [40, 40, 1]])
def test_rows_of_the_wrong_length_are_refused(lengths):
    with pytest.raises(ModelError, match=r"layer layer \(LSTM\): it needs rows of \[40, 40\]"):
        lstm().to_int8([np.ones(length) for length in lengths])


def test_an_int8_layer_is_refused():
    with pytest.raises(ModelError, match="already quantized"):
        as_int8(as_int8(lstm()))
