"""RNN, GRU and LSTM."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from ....layer import Array
from ... import builder as ncnn
from ...builder import Operand, Value
from ..registry import operator, require

# Each sequence of a batch gets a layer of its own.
_MAX_BATCH = 8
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
    used: Sequence[bool],
) -> list[Value]:
    def time_first(item: Value) -> Value:
        return ncnn.transpose(item, (1, 0, 2)) if layout else item

    x = time_first(x)
    steps, count, size = x.shape[0], len(weight), recurrence.shape[-1]
    require(int(x.shape[1]) <= _MAX_BATCH, f"{kind} over a batch of more than {_MAX_BATCH}")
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
    initial = [initial_h, initial_c][: 1 + (kind == "LSTM")]
    states = []
    if any(isinstance(state, Value) or np.any(state) for state in initial):
        zeros = ncnn.as_value(x.builder, np.zeros((count, int(x.shape[1]), size)))
        states = [zeros if s is None else time_first(ncnn.as_value(x.builder, s)) for s in initial]
    weights = [by_gate(weight), bias, by_gate(recurrence)]
    runs = [
        _run(kind, [ncnn.crop(v, 1, n, n + 1) for v in (x, *states)], weights, direction, used)
        for n in range(int(x.shape[1]))
    ]
    y, *finals = (ncnn.concat(parts, -2) for parts in zip(*runs, strict=True))
    return [ncnn.transpose(y, (2, 0, 1, 3)) if layout else y, *map(time_first, finals)]


def _run(
    kind: str, inputs: list[Value], weights: list[Array], direction: str, used: Sequence[bool]
) -> list[Value]:
    """The outputs for one sequence."""
    builder, steps = inputs[0].builder, inputs[0].shape[0]
    count, _, size, _ = weights[0].shape
    sequence, *finals = builder.add(
        kind,
        [ncnn.arrange(x, [(0,), (2,)]).blob for x in inputs],
        weights,
        # ncnn gives both final states or none, and a blob that nothing reads is an output.
        output_count=3 if any(used[2:]) else 1,
        num_output=size,
        weight_data_size=weights[0].size,
        direction=_DIRECTIONS.index(direction),
    )
    y = builder.view(sequence, (steps, count * size), (steps, count, 1, size), [(0,), (1, 3)])
    if finals:
        return [
            y,
            *(builder.view(b, (count, size), (count, 1, size), [(0,), (2,)]) for b in finals),
        ]
    last_steps = {"forward": [-1], "reverse": [0], "bidirectional": [-1, 0]}[direction]
    ends = [ncnn.crop(ncnn.select(y, 0, step), 0, n, n + 1) for n, step in enumerate(last_steps)]
    return [y, ncnn.concat(ends, 0)]


for _kind in _GATES:
    operator(_kind)(partial(_recurrent, _kind))
