"""The elementwise work that is fused into a kernel: its loads, arithmetic and stores.

A kernel walks a domain whose last axis it handles in vectors. At each vector it runs the
program, handing it the value that it has just computed, if any, as the "root".
"""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

from ..layers.primitives import INT8_MAX
from .functions import apply, as_number
from .ir import BYTES, FLOAT, I8, I16, I32, PTR, Code, Value, interleave, join

# How a buffer holds its values. "u8" is int8 plus 128; "s16" is int8 widened.
Encoding = Literal["f32", "i32", "s8", "u8", "s16"]
KIND: dict[Encoding, str] = {"f32": FLOAT, "i32": I32, "s8": I8, "u8": I8, "s16": I16}
UNSIGNED_OFFSET = 128


class Access(NamedTuple):
    """How an array is addressed. Its arguments are its address, then a word for each axis.

    That word is a stride in bytes or, for a "table" axis, the address of a table of offsets.
    """

    encoding: Encoding
    outer: tuple[Literal["same", "stride", "table"], ...]
    # "dense": adjacent. "every": each `step`th. "woven": taken in turn from `step` dense runs,
    # which the word says how far apart they are. "stride" and "table" go element by element.
    inner: Literal["same", "dense", "every", "woven", "stride", "table"]
    step: int = 1


class Store(NamedTuple):
    """Its arguments are its access's, then the scale if it quantizes."""

    register: int
    access: Access
    quantizes: bool = False
    nonnegative: bool = False


class Program(NamedTuple):
    """Instruction n defines register n. Arguments come in the order of the instructions.

    An instruction is ("root",), ("load", Access), ("scalar",), ("constant", number), or the name
    of a function with the registers of its operands.
    """

    instructions: tuple[tuple[Any, ...], ...]
    stores: tuple[Store, ...]


class Array:
    """An `Access` with its arguments."""

    def __init__(self, code: Code, access: Access) -> None:
        self.access, self.kind = access, KIND[access.encoding]
        self.base = code.address()
        *self.outer_words, self.inner_word = code.integers(len(access.outer) + 1)
        self.varies = any(mode != "same" for mode in access.outer)

    def row(self, coordinates: Sequence[Value]) -> Value:
        """The address of the inner axis at these outer coordinates."""
        address = self.base
        for mode, word, index in zip(self.access.outer, self.outer_words, coordinates, strict=True):
            if mode != "same":
                address += _offset(mode, word, index)
        return address

    def read(self, row: Value, index: Value, width: int) -> Value:
        kind, size, mode, step = self.kind, BYTES[self.kind], self.access.inner, self.access.step
        if mode == "same":
            return row.load(kind).splat(width)
        if mode == "dense":
            return (row + index * size).load(kind, width)
        if mode == "woven":
            first = row + divmod(index, step)[0] * size
            runs = [(first + self.inner_word * n).load(kind, width // step) for n in range(step)]
            return join(interleave(runs))
        if mode == "every":
            # The last vector starts early, so as to end on the last element that is wanted.
            last = (width - 1) * (step - 1)
            first = row + index * (step * size)
            starts = [*range(0, last, width), last]
            joined = join([(first + start * size).load(kind, width) for start in starts])
            shift = (len(starts) - 1) * width - last
            return joined.shuffle(n + shift * (n >= last) for n in range(0, width * step, step))
        return row.code.vector([self._element(row, index + n).load(kind) for n in range(width)])

    def write(self, row: Value, index: Value, vector: Value) -> None:
        if self.access.inner in ("dense", "same"):
            (row + index * BYTES[self.kind]).store(vector)
        else:
            for n in range(vector.width):
                self._element(row, index + n).store(vector.lane(n))

    def _element(self, row: Value, index: Value) -> Value:
        return row + _offset(self.access.inner, self.inner_word, index)


def _offset(mode: str, word: Value, index: Value) -> Value:
    return word.to(PTR).word(index) if mode == "table" else word * index


def encode(x: Value, scale: Value, store: Store) -> Value:
    """ncnn's rounding, as `primitives.quantize` states it. A NaN becomes 127."""
    x = x * scale.splat(x.width)
    x = (x < INT8_MAX).select(x, INT8_MAX)
    if store.nonnegative:
        x += 0.5
    else:
        x = x.max(-INT8_MAX)
        x += x.like(0.5).intrinsic("copysign", x)
    # This clamp changes nothing, but it lets LLVM narrow with the CPU's saturating packs.
    kind = KIND[store.access.encoding]
    limit = 2 ** (8 * BYTES[kind] - 1)
    whole = x.to(I32).min(limit - 1).max(-limit).to(kind)
    return whole ^ -UNSIGNED_OFFSET if store.access.encoding == "u8" else whole


class Epilogue:
    """A `Program` with its arguments, ready to be emitted inside a kernel's loops."""

    def __init__(self, code: Code, program: Program, width: int) -> None:
        self.code, self.program, self.width = code, program, width
        self.arrays: dict[int, Array] = {}
        self.fixed: dict[int, Value] = {}
        for register, (name, *operands) in enumerate(program.instructions):
            if name == "load":
                self.arrays[register] = Array(code, operands[0])
            elif name == "scalar":
                self.fixed[register] = code.real().splat(width)
            elif name == "constant":
                self.fixed[register] = code.constant(operands[0], FLOAT, width)
        self.outputs = [
            (store, Array(code, store.access), code.real() if store.quantizes else None)
            for store in program.stores
        ]

    def per_channel(self, index: Value) -> dict[int, Value]:
        """Load what depends on the inner index alone, ahead of a loop over the outer axes."""
        steady = {n: array for n, array in self.arrays.items() if not array.varies}
        return {n: array.read(array.base, index, self.width) for n, array in steady.items()}

    def at(self, coordinates: Sequence[Value]) -> Callable[..., Value]:
        """Fix the outer coordinates. The result runs the program at an inner index."""
        rows = {n: array.row(coordinates) for n, array in self.arrays.items()}
        output_rows = [array.row(coordinates) for _, array, _ in self.outputs]

        def run(
            index: Value, root: Value | None = None, loaded: dict[int, Value] | None = None
        ) -> Value:
            values = self.fixed | (loaded or {})
            for register, (name, *operands) in enumerate(self.program.instructions):
                if register in values:
                    continue
                if name == "load":
                    values[register] = self.arrays[register].read(rows[register], index, self.width)
                elif name == "root":
                    assert root is not None
                    values[register] = root
                else:
                    values[register] = apply(name, [values[n] for n in operands])
            for (store, array, scale), row in zip(self.outputs, output_rows, strict=True):
                value = as_number(values[store.register])
                array.write(row, index, encode(value, scale, store) if scale else value)
            return as_number(values[len(self.program.instructions) - 1])

        return run


class Tile:
    """A block of vectors on the stack.

    Kernels park their sums here and run the epilogue in a loop. Unrolled, it would be no quicker
    and would take several times as long to compile.
    """

    def __init__(self, rows: Sequence[Sequence[Value]]) -> None:
        sample = rows[0][0]
        self.kind, self.vector_bytes = sample.kind, sample.width * BYTES[sample.kind]
        self.row_bytes = len(rows[0]) * self.vector_bytes
        self.memory = sample.code.stack_bytes(len(rows) * self.row_bytes)
        for n, vector in enumerate(vector for row in rows for vector in row):
            (self.memory + n * self.vector_bytes).store(vector)

    def get(self, row: Value, column: int, width: int) -> Value:
        return (self.memory + row * self.row_bytes + column * self.vector_bytes).load(
            self.kind, width
        )
