"""The elementwise work that is fused into a kernel: its loads, arithmetic and stores.

A kernel walks a domain whose last axis it handles in vectors. At each vector it runs the
program, handing it the value that it has just computed, if any, as the "root".
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

from .functions import apply, as_number
from .ir import BYTES, FLOAT, I8, I16, I32, PTR, Code, Value, Variable, interleave, join
from .quantizing import Clamp, Quantizer

# How a buffer holds its values. "u8" is int8 plus an offset; "s16" is int8 widened.
Encoding = Literal["f32", "i32", "s8", "u8", "s16"]
KIND: dict[Encoding, str] = {"f32": FLOAT, "i32": I32, "s8": I8, "u8": I8, "s16": I16}
_LONGEST_UNROLLED = 14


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
    """Its arguments are its access's, then the scale if it `scales`, and the offset of "u8"."""

    register: int
    access: Access
    quantizes: bool = False
    nonnegative: bool = False
    scales: bool = False


class Program(NamedTuple):
    """Instruction n defines register n. Arguments come in the order of the instructions.

    An instruction is ("root",), ("load", Access), ("scalar",), ("constant", number), or the name
    of a function with the registers of its operands.
    """

    instructions: tuple[tuple[Any, ...], ...]
    stores: tuple[Store, ...]

    @property
    def is_short(self) -> bool:
        """Writing it out for each of several vectors then pays, and compiles soon enough."""
        names = [name for name, *_ in self.instructions]
        return len(names) + len(self.stores) <= _LONGEST_UNROLLED and "exp" not in names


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


class Output(NamedTuple):
    register: int
    array: Array
    quantizer: Quantizer | None

    def encode(self, value: Value) -> Value:
        return self.quantizer(value, self.array.kind) if self.quantizer else value


class Channels(NamedTuple):
    """A vector's first inner index, and the registers that depend on it alone."""

    first: Value
    loaded: dict[int, Value]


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
        self.outputs = [self._output(store) for store in program.stores]
        self._all_arrays = [*self.arrays.values(), *(output.array for output in self.outputs)]

    def _output(self, store: Store) -> Output:
        array, register = Array(self.code, store.access), store.register
        if not store.quantizes:
            return Output(register, array, None)
        clamps: list[Clamp] = []
        while True:
            name, *operands = self.program.instructions[register]
            if name not in ("maximum", "minimum") or operands[1] not in self.fixed:
                scale = self.code.real() if store.scales else self.code.constant(1, FLOAT)
                offset = self.code.integer() if store.access.encoding == "u8" else None
                return Output(register, array, Quantizer(scale, clamps, store.nonnegative, offset))
            register = operands[0]
            clamps.insert(0, Clamp(name, self.fixed[operands[1]].lane(0)))

    def per_channel(self, index: Value) -> Channels:
        """Load what depends on the inner index alone, ahead of a loop over the outer axes."""
        steady = {n: array for n, array in self.arrays.items() if not array.varies}
        loaded = {n: array.read(array.base, index, self.width) for n, array in steady.items()}
        return Channels(index, loaded)

    def at(self, coordinates: Sequence[Value]) -> Callable[..., Value]:
        """Fix the outer coordinates. The result runs the program at an inner index."""
        return self._at_rows({array: array.row(coordinates) for array in self._all_arrays})

    def along(self, coordinates: Sequence[Value]) -> Iterator[Callable[..., Value]]:
        """As `at`, for these coordinates and then each next one on the last outer axis."""
        *outer, first = coordinates
        rows = {array: array.row(coordinates) for array in self._all_arrays}
        for count in itertools.count(1):
            yield self._at_rows(rows.copy())
            for array, row in rows.items():
                if array.access.outer[-1] == "stride":
                    rows[array] = row + array.outer_words[-1]
                elif array.access.outer[-1] == "table":
                    rows[array] = array.row([*outer, first + count])

    def run_along(
        self, roots: Iterable[Value], coordinates: Sequence[Value], channels: Channels
    ) -> None:
        """Run on each of these, along the last outer axis from `coordinates`."""
        if self.program.is_short:
            for root, run in zip(roots, self.along(coordinates), strict=False):
                run(channels.first, root, channels.loaded)
        else:
            tile = Tile.holding(roots)
            self.drain(tile, (0, tile.rows), coordinates, [channels])

    def drain(
        self,
        tile: "Tile",
        rows: tuple[Value | int, Value | int],
        coordinates: Sequence[Value],
        vectors: Sequence[Channels],
    ) -> None:
        """Run on a range of the tile's rows, along the last outer axis from `coordinates`."""
        *outer, first = coordinates
        position = Variable(first)
        cursors = {
            array: Variable(array.row(coordinates))
            for array in self._all_arrays
            if array.access.outer[-1] != "table"
        }
        start, stop = (tile.memory + row * tile.row_bytes for row in rows)
        with self.code.loop(start, stop, tile.row_bytes, as_written=True) as sums:
            here = [*outer, position.get()]
            run = self._at_rows(
                {x: cursors[x].get() if x in cursors else x.row(here) for x in self._all_arrays}
            )
            for n, (index, loaded) in enumerate(vectors):
                address = sums + n * tile.row_bytes // len(vectors)
                run(index, address.load(tile.kind, self.width), loaded)
            position.set(position.get() + 1)
            for array, cursor in cursors.items():
                if array.access.outer[-1] == "stride":
                    cursor.set(cursor.get() + array.outer_words[-1])

    def _at_rows(self, rows: dict[Array, Value]) -> Callable[..., Value]:
        def run(
            index: Value, root: Value | None = None, loaded: dict[int, Value] | None = None
        ) -> Value:
            values = self.fixed | (loaded or {})
            for register, (name, *operands) in enumerate(self.program.instructions):
                if register in values:
                    continue
                if name == "load":
                    array = self.arrays[register]
                    values[register] = array.read(rows[array], index, self.width)
                elif name == "root":
                    assert root is not None
                    values[register] = root
                else:
                    values[register] = apply(name, [values[n] for n in operands])
            for output in self.outputs:
                value = output.encode(as_number(values[output.register]))
                output.array.write(rows[output.array], index, value)
            return as_number(values[len(self.program.instructions) - 1])

        return run


class Tile:
    """A block of vectors on the stack.

    Kernels park their sums here and run the epilogue in a loop. Unrolled, a long one would be no
    quicker and would take several times as long to compile.
    """

    def __init__(self, code: Code, kind: str, rows: int, columns: int, lanes: int) -> None:
        self.kind, self.vector_bytes = kind, lanes * BYTES[kind]
        self.rows, self.row_bytes = rows, columns * self.vector_bytes
        self.memory = code.stack_bytes(rows * self.row_bytes)

    @classmethod
    def holding(cls, values: Iterable[Value]) -> "Tile":
        """A tile of one column."""
        vectors = list(values)
        tile = cls(vectors[0].code, vectors[0].kind, len(vectors), 1, vectors[0].width)
        tile.put(0, [[vector] for vector in vectors])
        return tile

    def put(self, first_row: Value | int, rows: Sequence[Sequence[Value]]) -> None:
        start = self.memory + first_row * self.row_bytes
        for n, vector in enumerate(vector for row in rows for vector in row):
            (start + n * self.vector_bytes).store(vector)

    def address(self, row: Value | int, column: int) -> Value:
        return self.memory + (row * self.row_bytes + column * self.vector_bytes)
