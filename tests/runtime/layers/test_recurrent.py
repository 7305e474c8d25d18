import numpy as np
import pytest

from ncnnq.runtime import Net
from ncnnq.runtime.errors import ModelError
from ncnnq.runtime.layers.recurrent import BIDIRECTIONAL, GRU, LSTM, RNN, Embed
from support.graphs import graph_of, noise
from support.self_scaling import as_int8, check_float_and_int8
from support.wheel import assert_close, run_wheel

FEATURES = 11


@pytest.mark.parametrize("with_states", [False, True])
@pytest.mark.parametrize("direction", [0, 1, BIDIRECTIONAL])
@pytest.mark.parametrize(
    "kind, params", [(RNN, {}), (GRU, {}), (LSTM, {}), (LSTM, {"hidden_size": 9})]
)
def test_recurrent_layers(kind, params, direction, with_states):
    layer = kind("cell", ["x"], ["out"], num_output=6, direction=direction, **params)
    layer.weight_data_size = layer.directions * layer.gate_count * layer.gate_size * FEATURES
    x = noise((4, FEATURES))
    states = [noise((layer.directions, size), size) for size in layer.state_sizes] * with_states
    layer.inputs += [f"first{index}" for index in range(len(states))]
    layer.outputs += [f"last{index}" for index in range(len(states))]
    check_float_and_int8(layer, x, *states)


def test_a_step_of_zeros_stays_finite_in_int8():
    layer = as_int8(GRU("cell", ["x"], ["out"], num_output=6, weight_data_size=18 * FEATURES))
    assert np.isfinite(Net(graph_of(layer)).run({"x": np.zeros((3, FEATURES))})["out"]).all()


def test_an_lstm_takes_both_states_or_neither():
    with pytest.raises(ModelError, match="states"):
        LSTM("cell", ["x", "h"], ["out"], num_output=2, weight_data_size=8).validate()


@pytest.mark.parametrize("int8", [False, True])
@pytest.mark.parametrize("bias_term", [0, 1])
def test_embed(bias_term, int8):
    layer = Embed("embed", ["x"], ["out"], num_output=5, input_dim=9, weight_data_size=45)
    layer.bias_term = bias_term
    graph = graph_of(as_int8(layer) if int8 else layer)
    indices = np.array([3, 0, 8, -2, 20], np.int32)
    expected = run_wheel(graph, {"x": indices})["out"]
    for given in (indices, indices.view(np.float32)):
        assert_close(Net(graph).run({"x": given})["out"], expected, 1e-6)
