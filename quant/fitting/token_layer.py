"""Gemm, attention and Embed on their way to int8. They scale their inputs as they run."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from ...runtime.layer import Array, Layer
from ...runtime.layers.arithmetic import Binary, BinaryOp
from ...runtime.layers.attention import MultiHeadAttention
from ...runtime.layers.convolution import InnerProduct
from ...runtime.layers.joining import MemoryData
from ...runtime.layers.matrix import Gemm
from ...runtime.layers.products import WHOLE, SelfScaling
from ..calibration.observer import Observation
from ..calibration.tokens import Tokens
from ..optimize.matrices import set_gemm_bias
from ..plan.decisions import Int8Layer

# With no input scale, the layer finds one for each token.
Fit = Callable[[InnerProduct, Observation, None], Int8Layer]


@dataclass
class TokenLayer:
    """A float layer, what its matrices see, and the layers that undo what was done to it."""

    layer: SelfScaling
    seen: Tokens
    new_name: Callable[[str], str]
    before: list[Layer] = field(default_factory=list)
    after: list[Layer] = field(default_factory=list)

    def copy(self) -> "TokenLayer":
        return TokenLayer(self.layer.copy(), dict(self.seen), self.new_name)

    @property
    def sources(self) -> dict[int, list[str]]:
        """For each input that holds tokens, the matrices that read it."""
        if not isinstance(self.layer, MultiHeadAttention):
            return {0: list(self.seen)} if self.seen else {}
        found: dict[int, list[str]] = {}
        for index, matrix in enumerate(self.layer.matrices()[:3]):
            found.setdefault(self.layer.source(index), []).append(matrix.name)
        return found

    def weight(self, matrix: str) -> Array:
        """As (outputs, inputs)."""
        return self.layer.weights[matrix]

    def bias(self, matrix: str) -> Array:
        zeros = np.zeros(len(self.weight(matrix)), np.float32)
        return self.layer.weights.get(_bias_name(matrix), zeros).ravel()

    def outputs(self, matrix: str, most: int = 256) -> Array:
        """For some of the tokens that were seen."""
        rows = self.seen[matrix]
        return rows[:: len(rows) // most + 1] @ self.weight(matrix).T + self.bias(matrix)

    def map_input(self, matrix: str, gain: Array, mean: Array) -> None:
        """Keep the matrix's results, now that it reads `(x - mean) * gain` for x."""
        weight = self.weight(matrix)
        self._set(matrix, weight / gain, self.bias(matrix) + weight @ mean.astype(np.float64))
        self.seen[matrix] = ((self.seen[matrix] - mean) * gain).astype(np.float32)

    def map_output(self, matrix: str, gain: Array, mean: Array | float = 0) -> None:
        """Make the matrix give `(y - mean) * gain` for y."""
        self._set(matrix, self.weight(matrix) * gain[:, None], (self.bias(matrix) - mean) * gain)

    def _set(self, matrix: str, weight: Array, bias: Array) -> None:
        self.layer.weights[matrix] = weight.astype(np.float32)
        if not isinstance(self.layer, Gemm):
            self.layer.weights[_bias_name(matrix)] = bias.astype(np.float32)
        elif bias.any() or "C" in self.layer.weights:
            set_gemm_bias(self.layer, bias)

    def prepend(self, index: int, operation: Binary, row: Array) -> None:
        """Put an operation with one number per column before an input."""
        name = self.new_name(f"{self.layer.outputs[0]}_in{index}_{operation.name.lower()}")
        self.before += self._by_column(self.layer.inputs[index], name, operation, row)
        self.layer.inputs[index] = name

    def append(self, factors: Array) -> None:
        """Multiply the columns of the first output, which keeps its name."""
        output = self.layer.outputs[0]
        self.layer.outputs[0] = self.new_name(f"{output}_evened")
        self.after += self._by_column(self.layer.outputs[0], output, Binary.MUL, factors)

    def _by_column(self, source: str, output: str, operation: Binary, row: Array) -> list[Layer]:
        # A matrix of one row: ncnn would lay a vector along the tokens, if they were as many.
        name, data = self.new_name(f"{output}_row"), row.astype(np.float32).reshape(1, -1)
        constant = MemoryData(name, [], [name], {"data": data}, w=row.size, h=1)
        name = self.new_name(f"{output}_by_column")
        return [constant, BinaryOp(name, [source, constant.name], [output], op_type=operation)]

    def decision(self, fit: Fit) -> Int8Layer:
        """Each matrix is fitted as the InnerProduct that does the same to a token."""
        weights = {}
        for matrix in (x for x in self.layer.matrices() if x.name in self.seen):
            rows, weight = self.seen[matrix.name], self.weight(matrix.name)
            terms = {"weight": weight, "bias": self.bias(matrix.name)}
            kind = _OneScale if matrix.axes == WHOLE else InnerProduct
            product = kind(self.layer.name, weights=terms)
            product.num_output, product.weight_data_size = len(weight), weight.size
            seen = Observation(rows[:, None], rows.max(0)[None], rows.min(0)[None], len(rows))
            fitted = fit(product, seen, None)
            assert fitted.weight is not None
            weights[matrix.name] = fitted.weight
            weights[matrix.scales.name] = fitted.weight_scales[0]
            if fitted.bias is not None and _bias_name(matrix.name) in self.layer.weights:
                weights[_bias_name(matrix.name)] = fitted.bias
        return Int8Layer(tuple(self.layer.weight_scales()), fitted=weights)


class Adapter:
    """The steps of a technique that only such layers have."""

    def adapt_inputs(self, item: TokenLayer) -> None:
        """Change a layer that will be int8, and put layers before it that keep its results."""

    def adapt_output(self, item: TokenLayer) -> None:
        """The same with layers after it."""


class _OneScale(InnerProduct):
    def scale_groups(self) -> Array:
        return self.weights["weight"].reshape(1, -1)


def _bias_name(matrix: str) -> str:
    return "C" if matrix == "B" else matrix.replace("weight", "bias")
