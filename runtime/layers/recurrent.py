"""Layers for sequences: RNN, LSTM, GRU and Embed."""

import math
from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from ..layer import Array, Int, PartialShape, Shape, Weight, register
from .activations import sigmoid
from .primitives import lookup, matmul, scan, whole_numbers
from .products import ROWS, WHOLE, Matrix, SelfScaling, product

FORWARD, REVERSE, BIDIRECTIONAL = range(3)


class Recurrent(SelfScaling):
    """Takes (steps, features) and gives (steps, directions * num_output).

    The states may follow as further inputs and outputs, each (directions, size). The weights are
    `weight_xc`, `bias_c` and `weight_hc`, each with the direction as its first axis.
    """

    input_count = (1, 2)
    output_count = (1, 2)
    input_rank = 2
    gate_count: ClassVar[int]
    bias_count: ClassVar[int]

    num_output = Int(0)
    weight_data_size = Int(1)
    direction = Int(2)
    int8_scale_term = Int(8)

    @property
    def directions(self) -> int:
        return 2 if self.direction == BIDIRECTIONAL else 1

    @property
    def state_sizes(self) -> Shape:
        """The output state first. The last has the size of a gate."""
        return (self.num_output,)

    @property
    def gate_size(self) -> int:
        return self.state_sizes[-1]

    def check(self) -> None:
        if self.direction not in (FORWARD, REVERSE, BIDIRECTIONAL):
            raise self.error(f"unknown direction {self.direction}")
        rows = self.directions * self.gate_count * self.gate_size
        if min(self.weight_data_size, *self.state_sizes) < 1 or self.weight_data_size % rows:
            raise self.error(f"{self.weight_data_size} weights do not make {rows} rows")
        if not {len(self.inputs), len(self.outputs)} <= {1, 1 + len(self.state_sizes)}:
            raise self.error("it takes and gives all of its states, or none")

    def matrices(self) -> list[Matrix]:
        rows = self.gate_count * self.gate_size
        features = self.weight_data_size // (self.directions * rows)
        return [
            Matrix("weight_xc", (self.directions, rows, features), ROWS),
            Matrix("weight_hc", (self.directions, rows, self.num_output), ROWS),
        ]

    def float_layout(self) -> list[Weight]:
        for_input, for_state = self.matrices()
        bias = Weight("bias_c", (self.directions, self.bias_count, self.gate_size), tagged=True)
        return [for_input.weight, bias, for_state.weight]

    def weight_layout(self) -> list[Weight]:
        return self.float_layout() + self.scale_layout()

    def step(self, fed: Array, recalled: Array, states: list[Array], side: int) -> list[Array]:
        """The next states, from each gate's sums over the input and over the last output.

        `fed` includes the gates' biases. `side` is the direction's index in the weights.
        """
        raise NotImplementedError

    def _gate_sums(self, x: Array, matrix: Matrix, side: int) -> Array:
        sums = product(self.scaled(x, ROWS), self.stored(matrix).part(side).transposed())
        return sums.reshape(-1, self.gate_count, self.gate_size)

    def _scan(self, x: Array, states: list[Array], side: int) -> list[Array]:
        """One direction's outputs, followed by its last states."""
        for_input, for_state = self.matrices()
        fed = self._gate_sums(x, for_input, side) + self.weights["bias_c"][side, : self.gate_count]
        order = -1 if side or self.direction == REVERSE else 1
        ends = np.cumsum(self.state_sizes)[:-1]

        def advance(row: Array, joined: Array) -> Array:
            states = np.split(joined, ends, axis=1)
            recalled = self._gate_sums(states[0], for_state, side)[0]
            return np.concatenate(self.step(row, recalled, states, side), axis=1)

        history = scan(fed[::order], np.concatenate(states, axis=1), advance)
        return [history[::order, 0, : self.num_output], *np.split(history[-1], ends, axis=1)]

    def forward(self, *inputs: Array) -> Sequence[Array]:
        x = inputs[0].reshape(inputs[0].shape[-2:] if inputs[0].ndim > 1 else (1, -1))
        shapes = [(self.directions, size) for size in self.state_sizes]
        given = inputs[1:] or [np.zeros(shape, np.float32) for shape in shapes]
        states = [state.reshape(shape) for state, shape in zip(given, shapes, strict=True)]
        sides = [
            self._scan(x, [state[side : side + 1] for state in states], side)
            for side in range(self.directions)
        ]
        sequences, *last = zip(*sides, strict=True)
        joined = [np.concatenate(parts) for parts in last[: len(self.outputs) - 1]]
        return [np.concatenate(sequences, axis=1), *joined]

    def multiply_adds(self, inputs: Sequence[Shape], output: Shape) -> int:
        return output[0] * sum(math.prod(matrix.shape) for matrix in self.matrices())


@register
class RNN(Recurrent):
    gate_count = bias_count = 1

    def step(self, fed: Array, recalled: Array, states: list[Array], side: int) -> list[Array]:
        return [np.tanh(fed + recalled)]


@register
class GRU(Recurrent):
    """Gates: reset, update, new. The fourth bias joins the new gate's sums before the reset."""

    gate_count, bias_count = 3, 4

    def step(self, fed: Array, recalled: Array, states: list[Array], side: int) -> list[Array]:
        gates = sigmoid(fed[:2] + recalled[:2])
        reset, update = gates[:1], gates[1:]
        new = np.tanh(fed[2:] + reset * (recalled[2:] + self.weights["bias_c"][side, 3:]))
        return [(1.0 - update) * new + update * states[0]]


@register
class LSTM(Recurrent):
    """Gates: input, forget, output, cell. `weight_hr` projects hidden_size to num_output."""

    input_count = (1, 3)
    output_count = (1, 3)
    gate_count = bias_count = 4

    hidden_size = Int(3, follows="num_output")

    @property
    def state_sizes(self) -> Shape:
        return (self.num_output, self.hidden_size)

    def float_layout(self) -> list[Weight]:
        projection = Weight("weight_hr", (self.directions, *self.state_sizes), tagged=True)
        return super().float_layout() + [projection] * (self.num_output != self.hidden_size)

    def step(self, fed: Array, recalled: Array, states: list[Array], side: int) -> list[Array]:
        sums = fed + recalled
        cell = sigmoid(sums[1:2]) * states[1] + sigmoid(sums[:1]) * np.tanh(sums[3:])
        hidden = sigmoid(sums[2:3]) * np.tanh(cell)
        if self.num_output != self.hidden_size:
            hidden = matmul(hidden, self.weights["weight_hr"][side].T)
        return [hidden, cell]


@register
class Embed(SelfScaling):
    """Looks up a row of `weight` for each index. Indices out of range are clamped."""

    input_rank = 1

    num_output = Int(0)
    input_dim = Int(1)
    bias_term = Int(2)
    weight_data_size = Int(3)

    def check(self) -> None:
        if self.input_dim * self.num_output != self.weight_data_size:
            raise self.error("weight_data_size must be input_dim times num_output")

    def matrices(self) -> list[Matrix]:
        return [Matrix("weight", (self.input_dim, self.num_output), WHOLE)]

    def weight_layout(self) -> list[Weight]:
        bias = [Weight("bias", (self.num_output,))] if self.bias_term else []
        return [self.matrices()[0].weight, *bias, *self.scale_layout()]

    def partial_shape(self, inputs: Sequence[PartialShape]) -> PartialShape:
        return (None, self.num_output)

    def forward(self, *inputs: Array) -> Array:
        table, scale = self.stored(self.matrices()[0])
        indices = whole_numbers(inputs[0].astype(np.float32)).reshape(inputs[0].shape[-1])
        rows = lookup(indices, table)
        rows = rows if scale is None else rows * (1 / scale)
        return rows + self.weights["bias"] if self.bias_term else rows
