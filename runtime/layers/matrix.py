"""Matrix products: Gemm, MatMul and Einsum."""

import itertools
import math
import re
from collections.abc import Sequence
from typing import Self

import numpy as np

from ..layer import Array, Float, Int, Ints, Layer, PartialShape, Shape, Weight, register
from .blocks import BlockQuantizable
from .primitives import matmul
from .products import ROWS, WHOLE, Matrix, Operand, product

# As `constant_broadcast_type_C`: there is no C at all.
NO_C = -1


@register
class Gemm(BlockQuantizable):
    """alpha * (A @ B + beta * C). Each of `A`, `B` and `C` is a weight or the next input."""

    input_count = (1, 3)
    input_rank = 2

    alpha = Float(0, 1.0)
    beta = Float(1, 1.0)
    transA = Int(2)
    transB = Int(3)
    constantA = Int(4)
    constantB = Int(5)
    constantC = Int(6)
    constantM = Int(7)
    constantN = Int(8)
    constantK = Int(9)
    constant_broadcast_type_C = Int(10)
    output_N1M = Int(11)
    output_elempack = Int(12)
    output_elemtype = Int(13)
    output_transpose = Int(14)
    constant_TILE_M = Int(20)
    constant_TILE_N = Int(21)
    constant_TILE_K = Int(22)

    def check(self) -> None:
        super().check()
        if self.constantC and not NO_C <= self.constant_broadcast_type_C <= 4:
            raise self.error(f"unknown constant_broadcast_type_C {self.constant_broadcast_type_C}")
        if self.is_blocked and (
            self.constantA or self.transA or not self.constantB or not self.transB
        ):
            raise self.error("block-quantized weights must be a constant, transposed B")
        factors = (not self.constantA) + (not self.constantB)
        if not factors <= len(self.inputs) <= factors + (not self.constantC):
            raise self.error(f"its constants do not leave room for {len(self.inputs)} inputs")

    def matrices(self) -> list[Matrix]:
        m, n, k = self.constantM, self.constantN, self.constantK
        a = Matrix("A", (k, m), (-2,)) if self.transA else Matrix("A", (m, k), ROWS)
        b = Matrix("B", (n, k) if self.transB else (k, n), WHOLE)
        return [a] * bool(self.constantA) + [b] * bool(self.constantB)

    def weight_layout(self) -> list[Weight]:
        layout = [self.matrix_layout(matrix) for matrix in self.matrices()]
        if self.constantC and self.constant_broadcast_type_C != NO_C:
            m, n = self.constantM, self.constantN
            shape = [(1, 1), (m, 1), (m, 1), (m, n), (1, n)][self.constant_broadcast_type_C]
            layout.append(Weight("C", shape, tagged=True))
        return layout + self.scale_layout()

    def _blob_operand(self, x: Array, axes: Shape) -> Operand:
        # ncnn takes the channels of a (c, 1, w) blob as rows, and a vector as one row.
        if x.ndim > 3 or (x.ndim == 3 and x.shape[1] != 1):
            raise self.error(f"it takes matrices, but an input is {x.shape}")
        return self.scaled(x.reshape(-1, x.shape[-1]), axes)

    def _product(self, blobs: list[Array]) -> Array:
        """A @ B. It takes the factors that are inputs off `blobs`."""
        if self.is_blocked:
            tokens = self._blob_operand(blobs.pop(0), ROWS).values
            return self.block_product(tokens, self.matrices()[0])
        stored = {matrix.name: self.stored(matrix) for matrix in self.matrices()}
        a = stored.get("A") or self._blob_operand(blobs.pop(0), (-2,) if self.transA else ROWS)
        b = stored.get("B") or self._blob_operand(blobs.pop(0), WHOLE)
        a = a.transposed() if self.transA else a
        b = b.transposed() if self.transB else b
        # The kernels take their weights on the right.
        return product(b.transposed(), a.transposed()).T if self.constantA else product(a, b)

    def forward(self, *inputs: Array) -> Array:
        blobs = list(inputs)
        y = self._product(blobs)
        c = blobs[0] if blobs else self.weights.get("C")
        if c is not None:
            if c.ndim == 1 and c.shape[0] != y.shape[1]:
                c = c.reshape(-1, 1)
            sizes = zip(c.shape[::-1], y.shape[::-1], strict=False)
            if c.ndim > y.ndim or any(size not in (1, wanted) for size, wanted in sizes):
                raise self.error(f"its C is {c.shape}, but the product is {y.shape}")
            y = y + (c if self.beta == 1 else c * self.beta)
        y = y if self.alpha == 1 else y * self.alpha
        y = y.T if self.output_transpose else y
        return np.expand_dims(y, 1) if self.output_N1M else y

    def partial_shape(self, inputs: Sequence[PartialShape]) -> PartialShape:
        width = self.constantN if self.constantB and not self.output_transpose else None
        return (None, None, width) if self.output_N1M else (None, width)

    def multiply_adds(self, inputs: Sequence[Shape], output: Shape) -> int:
        if self.constantA or self.constantB:
            return math.prod(output) * self.constantK
        return math.prod(output) * inputs[0][0 if self.transA else -1]

    def weight_scales(self) -> list[Array]:
        """A table has no rows for it."""
        return []

    def to_int8(self, scales: Sequence[Array], input_scale: float | None = None) -> Self:
        # The summed axis of each constant goes last, as in upstream's converter.
        layer = self.copy()
        if layer.constantA and layer.transA:
            layer.weights["A"], layer.transA = np.ascontiguousarray(layer.weights["A"].T), 0
        if layer.constantB and not layer.transB:
            layer.weights["B"], layer.transB = np.ascontiguousarray(layer.weights["B"].T), 1
        return layer.quantized(layer.peak_scales())


@register
class MatMul(Layer):
    input_count = (2, 2)
    traced = True

    transB = Int(0)

    def forward(self, *inputs: Array) -> Array:
        a, b = inputs
        if b.ndim == 1:
            return matmul(a, b.reshape(-1, 1)).reshape(a.shape[:-1] or (1,))
        b = b.swapaxes(-1, -2) if self.transB else b
        return matmul(a.reshape(1, -1), b).squeeze(-2) if a.ndim == 1 else matmul(a, b)

    def multiply_adds(self, inputs: Sequence[Shape], output: Shape) -> int:
        return math.prod(output) * inputs[0][-1]


# An array with a letter for each of its axes.
_Term = tuple[Array, str]


def _diagonal(x: Array, letters: str) -> _Term:
    """The term with each letter once: where one repeats, only the diagonal is left."""
    for last in reversed(range(len(letters))):
        if (first := letters.index(letters[last])) != last:
            shape = [size if axis in (first, last) else 1 for axis, size in enumerate(x.shape)]
            x = (x * np.eye(x.shape[first], dtype=np.float32).reshape(shape)).sum(axis=last)
            letters = letters[:last] + letters[last + 1 :]
    return x, letters


def _arranged(term: _Term, wanted: str) -> Array:
    """The term with the axes `wanted`, in that order, and summed over the others."""
    x, letters = term
    if summed := tuple(axis for axis, letter in enumerate(letters) if letter not in wanted):
        x = x.sum(axis=summed)
    left = [letter for letter in letters if letter in wanted]
    return x.transpose([left.index(letter) for letter in wanted])


def _contract(a: _Term, b: _Term, needed: str, sizes: dict[str, int]) -> _Term:
    """The product of two terms as one batched matmul, keeping the letters still `needed`."""
    batch = "".join(letter for letter in a[1] if letter in b[1] and letter in needed)
    inner = "".join(letter for letter in a[1] if letter in b[1] and letter not in needed)
    rows = "".join(letter for letter in a[1] if letter not in b[1] and letter in needed)
    columns = "".join(letter for letter in b[1] if letter not in a[1] and letter in needed)

    def stack(term: _Term, *groups: str) -> Array:
        shape = [math.prod(sizes[letter] for letter in group) for group in groups]
        return _arranged(term, "".join(groups)).reshape(shape)

    y = matmul(stack(a, batch, rows, inner), stack(b, batch, inner, columns))
    letters = batch + rows + columns
    return y.reshape([sizes[letter] for letter in letters]), letters


@register
class Einsum(Layer):
    """`equation` holds character codes. ncnn's output axes are always i, j, k, l in that order."""

    input_count = (1, None)
    traced = True

    equation = Ints(0)

    def _subscripts(self) -> tuple[list[str], str]:
        text = "".join(chr(code % 256) for code in self.equation)
        if text == "ii":
            return [text], ""
        match = re.fullmatch(r"([i-x,]+)->(i|ij|ijk|ijkl)", text)
        if not match or not set(match[2]) <= set(match[1]):
            raise self.error(f"ncnn cannot run the equation {text!r}")
        return match[1].split(","), match[2]

    def check(self) -> None:
        if (count := len(self._subscripts()[0])) != len(self.inputs):
            raise self.error(f"it has {len(self.inputs)} inputs, but its equation has {count}")

    def forward(self, *inputs: Array) -> Array:
        subscripts, output = self._subscripts()
        sizes: dict[str, int] = {}
        for x, letters in zip(inputs, subscripts, strict=True):
            if x.shape != tuple(map(sizes.setdefault, letters, x.shape)) or x.ndim != len(letters):
                raise self.error(f"its input {x.shape} does not fit the subscripts {letters}")
        result, *others = map(_diagonal, inputs, subscripts)
        for index, term in enumerate(others):
            result = _contract(result, term, output + "".join(subscripts[index + 2 :]), sizes)
        y = _arranged(result, output)
        return y if output else y.reshape(1)

    def multiply_adds(self, inputs: Sequence[Shape], output: Shape) -> int:
        sizes = dict(zip("".join(self._subscripts()[0]), itertools.chain(*inputs), strict=True))
        return math.prod(sizes.values()) if len(inputs) > 1 else 0
