"""RNN, GRU and LSTM, over a tensor of (steps, batch, features)."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ...layer import Array
from .axes import concat, crop, expand, select, split
from .core import Operand, Value, apply
from .dense import linear
from .elementwise import binary
from .layout import arrange, as_value, reshape, unsqueeze
from .sizes import Inexpressible, is_fixed

# A layer runs one sequence. So a batch gets a layer for each, or else a product for each step.
_MAX_COPIES = 16
_DIRECTIONS = ("forward", "reverse", "bidirectional")


@dataclass(frozen=True)
class Cell:
    """The weights, each (directions, gates, outputs, inputs). A bias has one input.

    The gates are in ncnn's order: reset, update, new for a GRU; input, forget, output, cell for
    an LSTM.
    """

    kind: str
    weight: Array
    recurrence: Array
    input_bias: Array
    hidden_bias: Array
    # An LSTM's (directions, outputs, hidden size).
    projection: Array | None = None
    # ONNX's default GRU resets the state before its product, which ncnn's layer cannot.
    resets_first: bool = False

    @property
    def state_sizes(self) -> tuple[int, ...]:
        hidden, outputs = self.recurrence.shape[-2:]
        return (outputs, hidden) if self.kind == "LSTM" else (outputs,)


def recurrent(
    cell: Cell, x: Value, initial: Sequence[Operand | None], direction: str, used: Sequence[bool]
) -> list[Value]:
    """The outputs as (steps, directions, batch, features), and then the final states.

    States are (directions, batch, features), and None is zeros. `used` says of each result whether
    anything reads it; an LSTM's cell state is left out unless it is.
    """
    steps, batch = x.shape[:2]
    states = [
        None if state is None or _is_zero(state) else as_value(x.builder, state)
        for state in [*initial, None, None][: len(cell.state_sizes)]
    ]
    is_wide = not is_fixed(batch) or (is_fixed(steps) and int(steps) < int(batch))
    by_step = is_wide or cell.resets_first
    if (copies := int(steps if by_step else batch)) > _MAX_COPIES:
        raise Inexpressible(f"ncnn has no such {cell.kind}, and this would take {copies} layers")
    if by_step:
        runs = [_unrolled(cell, x, states, side, direction) for side in range(len(cell.weight))]
        return [concat(parts, -3) for parts in zip(*runs, strict=True)]
    inputs = [x]
    for state, size in zip(states, cell.state_sizes, strict=True) if any(states) else ():
        inputs.append(state or as_value(x.builder, np.zeros((len(cell.weight), copies, size))))
    runs = [
        _layer(cell, [crop(v, 1, n, n + 1) for v in inputs], direction, used) for n in range(copies)
    ]
    return [concat(parts, -2) for parts in zip(*runs, strict=True)]


def _is_zero(state: Operand) -> bool:
    return not isinstance(state, Value) and not np.any(state)


def _layer(cell: Cell, inputs: list[Value], direction: str, used: Sequence[bool]) -> list[Value]:
    """The results for one sequence."""
    builder, steps = inputs[0].builder, inputs[0].shape[0]
    count, size = len(cell.weight), cell.state_sizes[0]
    bias = cell.input_bias + cell.hidden_bias
    if cell.kind == "GRU":
        # The reset gate comes between the candidate's two biases.
        bias = np.concatenate(
            [bias[:, :2], cell.input_bias[:, 2:], cell.hidden_bias[:, 2:]], axis=1
        )
    weights = [cell.weight, bias, cell.recurrence]
    params = {"num_output": size, "weight_data_size": cell.weight.size}
    if cell.projection is not None:
        weights.append(cell.projection)
        params["hidden_size"] = cell.state_sizes[1]
    blobs = [arrange(x, [(0,), (2,)]).blob for x in inputs]
    # ncnn gives both final states or none.
    results = 3 if any(used[2:]) else 1
    side = _DIRECTIONS.index(direction)
    sequence, *finals = builder.add(cell.kind, blobs, weights, results, direction=side, **params)
    y = builder.view(sequence, (steps, count * size), (steps, count, 1, size), [(0,), (1, 3)])
    if not finals:
        last_steps = {"forward": [-1], "reverse": [0], "bidirectional": [-1, 0]}[direction]
        return [
            y,
            concat([crop(select(y, 0, t), 0, n, n + 1) for n, t in enumerate(last_steps)], 0),
        ]
    h, c = (
        builder.view(blob, (count, width), (count, 1, width), [(0,), (2,)])
        for blob, width in zip(finals, cell.state_sizes, strict=True)
    )
    # A blob that nothing reads is an output. So those are joined to the cell state, and cut off.
    if unread := [
        reshape(v, [-1]) for v, is_used in zip((y, h), used, strict=False) if not is_used
    ]:
        joined = concat([reshape(c, [-1]), *unread], 0)
        c = reshape(crop(joined, 0, 0, count * cell.state_sizes[1]), c.shape)
    return [y, h, c]


def _unrolled(
    cell: Cell, x: Value, initial: Sequence[Value | None], side: int, direction: str
) -> list[Value]:
    """One direction's results, with all sequences as the rows of each product."""
    states = [
        select(state, 0, side)
        if state
        else expand(as_value(x.builder, np.zeros(size)), (x.shape[1], size))
        for state, size in zip(initial, cell.state_sizes, strict=True)
    ]
    steps = range(int(x.shape[0]))
    outputs = {}
    for step in steps[::-1] if side or direction == "reverse" else steps:
        states = _step(cell, side, select(x, 0, step), states)
        outputs[step] = unsqueeze(states[0], [0, 1])
    sequence = concat([outputs[step] for step in steps], 0)
    return [sequence, *(unsqueeze(state, [0]) for state in states)]


def _step(cell: Cell, side: int, x: Value, states: list[Value]) -> list[Value]:
    """The states after one step, each (batch, features)."""
    h, recurrence, hidden_bias = states[0], cell.recurrence[side], cell.hidden_bias[side]
    fed = _gates(x, cell.weight[side], cell.input_bias[side])
    recalled = _gates(h, recurrence, hidden_bias)
    sums = [binary("add", a, b) for a, b in zip(fed, recalled, strict=True)]
    gates = [apply("Sigmoid", total) for total in sums[:-1]]
    if cell.kind == "RNN":
        return [apply("TanH", sums[0])]
    if cell.kind == "LSTM":
        entering, forget, output = gates
        new = binary("mul", entering, apply("TanH", sums[3]))
        c = binary("add", binary("mul", forget, states[1]), new)
        h = binary("mul", output, apply("TanH", c))
        return [h if cell.projection is None else linear(h, cell.projection[side]), c]
    reset, update = gates
    if cell.resets_first:
        [past] = _gates(binary("mul", reset, h), recurrence[2:], hidden_bias[2:])
    else:
        past = binary("mul", reset, recalled[2])
    new = apply("TanH", binary("add", fed[2], past))
    return [binary("add", new, binary("mul", update, binary("sub", h, new)))]


def _gates(x: Value, weight: Array, bias: Array) -> list[Value]:
    count, size, width = weight.shape
    return split(linear(x, weight.reshape(-1, width), bias.ravel()), 1, [size] * count)
