"""PNNX's RNN, GRU and LSTM, of any number of layers."""

from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np

from ...layer import Array
from .. import builder as ops
from ..builder import Operand, Value
from .registry import operator, require
from .tensors import transpose
from .text import Output

# Where each of ncnn's gates lies among PyTorch's.
_GATES = {"RNN": [0], "GRU": [0, 1, 2], "LSTM": [0, 1, 3, 2]}


def _cell(kind: str, arrays: Mapping[str, Array], level: int, count: int, size: int) -> ops.Cell:
    def stacked(name: str) -> Array:
        return np.stack([arrays[f"{name}_l{level}{side}"] for side in ("", "_reverse")[:count]])

    def by_gate(name: str) -> Array:
        gates = _GATES[kind]
        if f"{name}_l{level}" not in arrays:
            return np.zeros((count, len(gates), size, 1), np.float32)
        return stacked(name).reshape(count, len(gates), size, -1)[:, gates]

    parts = map(by_gate, ("weight_ih", "weight_hh", "bias_ih", "bias_hh"))
    weight, recurrence, input_bias, hidden_bias = parts
    projection = stacked("weight_hr") if f"weight_hr_l{level}" in arrays else None
    return ops.Cell(kind, weight, recurrence, input_bias, hidden_bias, projection)


def recurrent(
    kind: str,
    x: Value,
    *initial: Operand,
    hidden_size: int,
    num_layers: int = 1,
    batch_first: bool = False,
    bidirectional: bool = False,
    nonlinearity: str = "tanh",
    input_size: int = 0,
    proj_size: int = 0,
    outputs: Sequence[Output],
    arrays: Mapping[str, Array],
) -> list[Value]:
    require(nonlinearity == "tanh", f"an RNN with {nonlinearity}")
    require(x.ndim == 3, f"{kind} without a batch axis")
    require(f"weight_ih_l{num_layers - 1}" in arrays, f"{kind} without its weights")
    count, direction = (2, "bidirectional") if bidirectional else (1, "forward")
    x = transpose(x, 0, 1) if batch_first else x
    # pnnx leaves out the results that nothing reads, so only its shape tells what the first is.
    states_shape = (num_layers * count, x.shape[1], proj_size or hidden_size)
    stated = outputs[0].stated
    is_whole = len(outputs) == 2 + (kind == "LSTM")
    skipped = int(not is_whole and stated is not None and stated.shape == states_shape)
    is_ambiguous = not batch_first and not bidirectional and x.shape[0] == num_layers > 1
    require(not (skipped and is_ambiguous), f"{kind} with as many steps as layers")
    used = [False] * skipped + [output.is_read for output in outputs]
    finals = []
    for level in range(num_layers):
        first, end = level * count, (level + 1) * count
        states = [
            ops.crop(state, 0, first, end)
            if isinstance(state, Value)
            else np.asarray(state)[first:end]
            for state in initial
        ]
        cell = _cell(kind, arrays, level, count, hidden_size)
        needed = [used[0] or level < num_layers - 1, *used[1:]]
        y, *last = ops.recurrent(cell, x, states, direction, needed)
        x = ops.reshape(transpose(y, 1, 2), (y.shape[0], y.shape[2], count * y.shape[3]))
        finals.append(last)
    y = transpose(x, 0, 1) if batch_first else x
    return [y, *(ops.concat(parts, 0) for parts in zip(*finals, strict=True))][skipped:]


for _kind in _GATES:
    operator(f"nn.{_kind}")(partial(recurrent, _kind))
