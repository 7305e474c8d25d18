"""RNN, GRU and LSTM."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from ....layer import Array
from ... import builder as ncnn
from ...builder import Operand, Value
from ..registry import operator, require

_DIRECTIONS = ("forward", "reverse", "bidirectional")
# Where each of ncnn's gates lies among ONNX's, and the only activations that ncnn has.
_GATES = {"RNN": [0], "GRU": [1, 0, 2], "LSTM": [0, 2, 1, 3]}
_ACTIVATIONS = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}


def _recurrent(
    kind: str,
    x: Value,
    weight: Array,
    recurrence: Array,
    bias: Array | None = None,
    sequence_lens: Sequence[ncnn.Dim] = (),
    initial_h: Operand | None = None,
    initial_c: Operand | None = None,
    peepholes: Array | None = None,
    *,
    activations: Sequence[str] = (),
    direction: str = "forward",
    hidden_size: int = 0,
    input_forget: int = 0,
    layout: int = 0,
    linear_before_reset: int = 0,
) -> list[Value]:
    def time_first(item: Value) -> Value:
        return ncnn.transpose(item, (1, 0, 2)) if layout else item

    x = time_first(x)
    steps, count, size = x.shape[0], len(weight), recurrence.shape[-1]
    require(x.shape[1] == 1, f"{kind} over a batch")
    require(set(sequence_lens) <= {steps}, "sequence lengths")
    require(peepholes is None or not peepholes.any(), "peepholes")
    require(not input_forget, "coupled input and forget gates")
    require(kind != "GRU" or linear_before_reset, "GRU without linear_before_reset")
    require(list(activations) in ([], _ACTIVATIONS[kind] * count), f"{kind} with {activations}")

    def by_gate(array: Array) -> Array:
        return array.reshape(count, len(_GATES[kind]), size, -1)[:, _GATES[kind]]

    bias = np.zeros((count, 2 * weight.shape[1])) if bias is None else bias
    input_bias, hidden_bias = map(by_gate, np.split(bias, 2, axis=1))
    bias = input_bias + hidden_bias
    if kind == "GRU":
        # The reset gate comes between the candidate's two biases.
        bias = np.concatenate([bias[:, :2], input_bias[:, 2:], hidden_bias[:, 2:]], axis=1)
    inputs = [ncnn.arrange(x, [(0,), (2,)])]
    states = [initial_h, initial_c][: 1 + (kind == "LSTM")]
    if any(isinstance(state, Value) or np.any(state) for state in states):
        zeros = np.zeros((1, count, size) if layout else (count, 1, size))
        for state in states:
            value = ncnn.as_value(x.builder, zeros if state is None else state)
            inputs.append(ncnn.arrange(time_first(value), [(0,), (2,)]))
    sequence, *finals = x.builder.add(
        kind,
        [item.blob for item in inputs],
        [by_gate(weight), bias, by_gate(recurrence)],
        output_count=1 + len(states),
        num_output=size,
        weight_data_size=weight.size,
        direction=_DIRECTIONS.index(direction),
    )
    y = x.builder.view(sequence, (steps, count * size), (steps, count, 1, size), [(0,), (1, 3)])
    return [
        ncnn.transpose(y, (2, 0, 1, 3)) if layout else y,
        *(
            time_first(x.builder.view(blob, (count, size), (count, 1, size), [(0,), (2,)]))
            for blob in finals
        ),
    ]


for _kind in _GATES:
    operator(_kind)(partial(_recurrent, _kind))
