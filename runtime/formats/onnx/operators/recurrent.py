"""RNN, GRU and LSTM."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from ....layer import Array
from ... import builder as ncnn
from ...builder import Operand, Value
from ..registry import operator, require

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
    def time_first(item: Any) -> Any:
        if not layout or item is None:
            return item
        return ncnn.transpose(item, (1, 0, 2)) if isinstance(item, Value) else item.swapaxes(0, 1)

    x = time_first(x)
    steps, count, size = x.shape[0], len(weight), recurrence.shape[-1]
    require(set(sequence_lens) <= {steps}, "sequence lengths")
    require(peepholes is None or not peepholes.any(), "peepholes")
    require(not input_forget, "coupled input and forget gates")
    require(list(activations) in ([], _ACTIVATIONS[kind] * count), f"{kind} with {activations}")

    def by_gate(array: Array) -> Array:
        return array.reshape(count, len(_GATES[kind]), size, -1)[:, _GATES[kind]]

    bias = np.zeros((count, 2 * weight.shape[1])) if bias is None else bias
    input_bias, hidden_bias = map(by_gate, np.split(bias, 2, axis=1))
    resets_first = kind == "GRU" and not linear_before_reset
    cell = ncnn.Cell(
        kind, by_gate(weight), by_gate(recurrence), input_bias, hidden_bias, None, resets_first
    )
    initial = [time_first(initial_h), time_first(initial_c)]
    y, *finals = ncnn.recurrent(cell, x, initial, direction, used)
    return [ncnn.transpose(y, (2, 0, 1, 3)) if layout else y, *map(time_first, finals)]


for _kind in _GATES:
    operator(_kind)(partial(_recurrent, _kind))
