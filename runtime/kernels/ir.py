"""A thin layer over LLVM IR, so that a kernel reads like the loop that it is.

It writes IR as text, which is several times quicker than building llvmlite's objects.
No fast-math flag is ever set: it would change the rounding.
"""

import struct
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Union

FLOAT, BOOL, I8, I16, I32, I64, PTR = "float", "i1", "i8", "i16", "i32", "i64", "ptr"
BYTES = {FLOAT: 4, I8: 1, I16: 2, I32: 4, I64: 8, PTR: 8}
CACHE_LINE = 64

Operand = Union["Value", int, float]


def _type(kind: str, width: int) -> str:
    return f"<{width} x {kind}>" if width else kind


class Value:
    """A scalar (`width` 0) or a vector. Operators emit instructions; integers are signed."""

    __slots__ = ("code", "kind", "name", "width")

    def __init__(self, code: "Code", name: str, kind: str, width: int = 0) -> None:
        self.code, self.name, self.kind, self.width = code, name, kind, width

    def __str__(self) -> str:
        return f"{_type(self.kind, self.width)} {self.name}"

    def like(self, other: Operand) -> "Value":
        if isinstance(other, Value):
            return other
        return self.code.constant(other, self.kind, self.width)

    def _binary(self, integer: str, real: str, other: Operand, kind: str = "") -> "Value":
        operation = real if self.kind == FLOAT else integer
        text = f"{operation} {self}, {self.like(other).name}"
        return self.code.value(text, kind or self.kind, self.width)

    def __add__(self, other: Operand) -> "Value":
        if self.kind == PTR:
            offset = other if isinstance(other, Value) else f"i64 {other}"
            return self.code.value(f"getelementptr i8, {self}, {offset}", PTR)
        return self._binary("add", "fadd", other)

    def __sub__(self, other: Operand) -> "Value":
        return self._binary("sub", "fsub", other)

    def __mul__(self, other: Operand) -> "Value":
        return self._binary("mul", "fmul", other)

    def __truediv__(self, other: Operand) -> "Value":
        return self._binary("", "fdiv", other)

    def __divmod__(self, other: Operand) -> tuple["Value", "Value"]:
        """For indices, which fit 32 bits: older CPUs are slow at 64-bit division."""
        quotient = self.to(I32)._binary("udiv", "", self.like(other).to(I32)).to(self.kind)
        return quotient, self - quotient * other

    def __neg__(self) -> "Value":
        return self.code.value(f"fneg {self}", FLOAT, self.width)

    def __and__(self, other: Operand) -> "Value":
        return self._binary("and", "", other)

    def __or__(self, other: Operand) -> "Value":
        return self._binary("or", "", other)

    def __xor__(self, other: Operand) -> "Value":
        return self._binary("xor", "", other)

    def __lshift__(self, other: Operand) -> "Value":
        return self._binary("shl", "", other)

    def __rshift__(self, other: Operand) -> "Value":
        return self._binary("ashr", "", other)

    def __lt__(self, other: Operand) -> "Value":
        return self._binary("icmp slt", "fcmp olt", other, BOOL)

    def __le__(self, other: Operand) -> "Value":
        return self._binary("icmp sle", "fcmp ole", other, BOOL)

    def __gt__(self, other: Operand) -> "Value":
        return self._binary("icmp sgt", "fcmp ogt", other, BOOL)

    def __ge__(self, other: Operand) -> "Value":
        return self._binary("icmp sge", "fcmp oge", other, BOOL)

    def equals(self, other: Operand) -> "Value":
        return self._binary("icmp eq", "fcmp oeq", other, BOOL)

    def differs(self, other: Operand) -> "Value":
        return self._binary("icmp ne", "fcmp une", other, BOOL)

    def select(self, chosen: "Value", otherwise: Operand) -> "Value":
        text = f"select {self}, {chosen}, {chosen.like(otherwise)}"
        return self.code.value(text, chosen.kind, chosen.width)

    def max(self, other: Operand) -> "Value":
        """A NaN in `self` is kept, so that calibration can report it."""
        if self.kind == FLOAT and self.code.family == "arm":
            return self.intrinsic("maximum", other)
        return (self < other).select(self.like(other), self)

    def min(self, other: Operand) -> "Value":
        if self.kind == FLOAT and self.code.family == "arm":
            return self.intrinsic("minimum", other)
        return (self > other).select(self.like(other), self)

    def intrinsic(self, name: str, *others: Operand) -> "Value":
        """An overloaded LLVM intrinsic whose operands and result all have this type."""
        element = "f32" if self.kind == FLOAT else self.kind
        suffix = f"v{self.width}{element}" if self.width else element
        operands = [self, *map(self.like, others)]
        return self.code.call(f"llvm.{name}.{suffix}", operands, self.kind, self.width)

    def multiply_add(self, factor: Operand, addend: Operand) -> "Value":
        """Rounded once on every CPU that has the instruction."""
        return self.intrinsic("fmuladd", factor, addend)

    def to(self, kind: str) -> "Value":
        """Convert each element. Floats are truncated towards zero, and true becomes 1."""
        if kind == self.kind:
            return self
        if self.kind == BOOL:
            operation = "uitofp" if kind == FLOAT else "zext"
        elif FLOAT in (kind, self.kind):
            operation = "sitofp" if kind == FLOAT else "fptosi"
        elif PTR in (kind, self.kind):
            operation = "inttoptr" if kind == PTR else "ptrtoint"
        else:
            operation = "sext" if BYTES[kind] > BYTES[self.kind] else "trunc"
        return self.code.value(f"{operation} {self} to {_type(kind, self.width)}", kind, self.width)

    def view(self, kind: str) -> "Value":
        """The same bits, as elements of another kind."""
        width = self.width * BYTES[self.kind] // BYTES[kind]
        return self.code.value(f"bitcast {self} to {_type(kind, width)}", kind, width)

    def shuffle(self, lanes: Iterable[int], other: "Value | None" = None) -> "Value":
        """Pick lanes of `self` followed by `other`."""
        picks = [f"i32 {lane}" for lane in lanes]
        second = other or f"{_type(self.kind, self.width)} undef"
        text = f"shufflevector {self}, {second}, <{len(picks)} x i32> <{', '.join(picks)}>"
        return self.code.value(text, self.kind, len(picks))

    def opaque(self) -> "Value":
        """The same value, at no cost, but LLVM no longer sees where it came from."""
        # A single one is moved off a loop's counter.
        frozen = self.code.value(f"freeze {self}", self.kind, self.width)
        return self.code.value(f"freeze {frozen}", self.kind, self.width)

    def head(self, width: int) -> "Value":
        return self.shuffle(range(width))

    def splat(self, width: int) -> "Value":
        return self.code.vector([self]).shuffle([0] * width)

    def lane(self, index: int) -> "Value":
        return self.code.value(f"extractelement {self}, i32 {index}", self.kind)

    def load(self, kind: str, width: int = 0) -> "Value":
        return self.code.value(f"load {_type(kind, width)}, {self}, align 1", kind, width)

    def word(self, index: "Value | int") -> "Value":
        """Entry `index` of the int64 table at this address."""
        return (self + index * 8).load(I64)

    def store(self, value: "Value") -> None:
        self.code.emit(f"store {value}, {self}, align 1")

    def prefetch(self) -> None:
        """Start to bring this address into the cache. It need not be a valid one."""
        hints = (self.code.constant(number, I32) for number in (0, 2, 1))
        self.code.call_void("llvm.prefetch.p0", self, *hints)

    def atomic_load(self) -> "Value":
        return self.code.value(f"load atomic i64, {self} seq_cst, align 8", I64)

    def atomic(self, operation: str, value: Operand) -> "Value":
        """Apply "add" or "xchg" to the int64 at this address, and give what it held."""
        operand = value if isinstance(value, Value) else f"i64 {value}"
        return self.code.value(f"atomicrmw {operation} {self}, {operand} seq_cst", I64)


class Variable:
    """A value that changes in a loop. LLVM keeps it in a register."""

    def __init__(self, initial: Value) -> None:
        self.kind, self.width = initial.kind, initial.width
        self.slot = initial.code.stack(_type(self.kind, self.width))
        self.set(initial)

    def get(self) -> Value:
        return self.slot.load(self.kind, self.width)

    def set(self, value: Value) -> None:
        self.slot.store(value)


class Code:
    """The body of one function `void (ptr args, ptr bases, i64 begin, i64 end, ptr scratch)`.

    A kernel does the units of work from `begin` up to `end`. It finds its arguments in the int64
    table `args`, where an address is two words: an index into the table `bases`, and an offset.
    """

    def __init__(self, family: str) -> None:
        self.family = family
        self._prologue: list[str] = []
        self._lines: list[str] = []
        self._declarations: dict[str, str] = {}
        self._count = 0
        self._next_argument = 0
        self.args, self.bases = Value(self, "%args", PTR), Value(self, "%bases", PTR)
        self.begin, self.end = Value(self, "%begin", I64), Value(self, "%end", I64)
        self.scratch = Value(self, "%scratch", PTR)

    def module(self, name: str, attributes: str) -> str:
        parameters = ", ".join(
            map(str, (self.args, self.bases, self.begin, self.end, self.scratch))
        )
        head = f"define void @{name}({parameters}) nounwind {attributes} {{"
        body = [*self._prologue, *self._lines, "ret void", "}"]
        return "\n".join([*self._declarations.values(), head, *body])

    def emit(self, text: str) -> None:
        self._lines.append(text)

    def _fresh(self, stem: str) -> str:
        self._count += 1
        return f"{stem}{self._count}"

    def value(self, text: str, kind: str, width: int = 0) -> Value:
        name = self._fresh("%v")
        self.emit(f"{name} = {text}")
        return Value(self, name, kind, width)

    def constant(self, number: float, kind: str = I64, width: int = 0) -> Value:
        text = str(int(number)) if kind != FLOAT else _float_text(number)
        return Value(self, f"splat ({kind} {text})" if width else text, kind, width)

    def vector(self, scalars: Sequence[Value]) -> Value:
        result = Value(self, "poison", scalars[0].kind, len(scalars))
        for index, scalar in enumerate(scalars):
            text = f"insertelement {result}, {scalar}, i32 {index}"
            result = self.value(text, result.kind, result.width)
        return result

    def stack(self, type_text: str) -> Value:
        name = self._fresh("%s")
        self._prologue.append(f"{name} = alloca {type_text}, align {CACHE_LINE}")
        return Value(self, name, PTR)

    def stack_bytes(self, size: int) -> Value:
        return self.stack(f"[{size} x i8]")

    def call(
        self, function: str | Value, operands: Sequence[Value], kind: str, width: int
    ) -> Value:
        result = _type(kind, width)
        return self.value(self._call_text(function, operands, result), kind, width)

    def call_void(self, function: str | Value, *operands: Value) -> None:
        self.emit(self._call_text(function, operands, "void"))

    def _call_text(self, function: str | Value, operands: Sequence[Value], result: str) -> str:
        if isinstance(function, str):
            types = ", ".join(_type(operand.kind, operand.width) for operand in operands)
            self._declarations[function] = f"declare {result} @{function}({types})"
        callee = f"@{function}" if isinstance(function, str) else function.name
        return f"call {result} {callee}({', '.join(map(str, operands))})"

    def integer(self) -> Value:
        """The next argument."""
        self._next_argument += 1
        return self.args.word(self._next_argument - 1)

    def integers(self, count: int) -> list[Value]:
        return [self.integer() for _ in range(count)]

    def real(self) -> Value:
        return self.integer().to(I32).view(FLOAT)

    def address(self) -> Value:
        return (self.bases.word(self.integer()) + self.integer()).to(PTR)

    def label(self) -> str:
        return self._fresh("b")

    def jump(self, label: str) -> None:
        self.emit(f"br label %{label}")

    def start(self, label: str) -> None:
        self.emit(f"{label}:")

    def branch(self, condition: Value, then: str, otherwise: str) -> None:
        self.emit(f"br {condition}, label %{then}, label %{otherwise}")

    @contextmanager
    def when(self, condition: Value, rarely: bool = False) -> Iterator[None]:
        body, after = self.label(), self.label()
        self.branch(condition, body, after)
        if rarely:
            self._lines[-1] += ', !prof !{!"branch_weights", i32 1, i32 1000}'
        self.start(body)
        yield
        self.jump(after)
        self.start(after)

    @contextmanager
    def loop(
        self, start: Value | int, stop: Value | int, step: Value | int = 1, as_written: bool = False
    ) -> Iterator[Value]:
        """`for index in range(start, stop, step)`, for a range that is never empty.

        `as_written` keeps LLVM from trading the counter for others.
        """
        counter = Variable(self.begin.like(start))
        body, after = self.label(), self.label()
        self.jump(body)
        self.start(body)
        yield counter.get()
        following = counter.get() + step
        counter.set(following.opaque() if as_written else following)
        self.branch(counter.get() < stop, body, after)
        self.start(after)

    @contextmanager
    def forever(self) -> Iterator[str]:
        """A loop that ends only through `leave_if` with the label that this gives."""
        body, after = self.label(), self.label()
        self.jump(body)
        self.start(body)
        yield after
        self.jump(body)
        self.start(after)

    def leave_if(self, condition: Value, label: str) -> None:
        rest = self.label()
        self.branch(condition, label, rest)
        self.start(rest)

    @contextmanager
    def vectors(self, start: Value | int, stop: Value, size: Value, width: int) -> Iterator[Value]:
        """Loop over an axis of `size` in steps of `width`.

        The last step moves back to end at `size` and does some elements again. So no kernel
        needs a second body for the remainder, and none reads or writes past the end.
        """
        last = size - width
        with self.loop(start, stop, width) as index:
            yield index.min(last)


def _float_text(number: float) -> str:
    # LLVM spells a float as the bits of the equal double.
    rounded = struct.unpack("f", struct.pack("f", number))[0]
    return "0x" + struct.pack(">d", rounded).hex()


def unravel(index: Value, sizes: Sequence[Value]) -> list[Value]:
    """The coordinates of a flat index, the last axis running fastest."""
    coordinates = []
    for size in reversed(sizes[1:]):
        index, coordinate = divmod(index, size)
        coordinates.append(coordinate)
    return [index, *reversed(coordinates)][: len(sizes)]


def join(vectors: Sequence[Value]) -> Value:
    """Vectors end to end. None is wider than the first."""
    if len(vectors) == 1:
        return vectors[0]
    # By halves, the joins fall on the borders of registers.
    half = 1 << ((len(vectors) - 1).bit_length() - 1)
    first, second = join(vectors[:half]), join(vectors[half:])
    return first.shuffle(range(first.width + second.width), split(second, first.width)[0])


def split(vector: Value, width: int) -> list[Value]:
    """Vectors of this width. Lanes past the end are undefined."""
    return [
        vector.shuffle(min(lane, vector.width) for lane in range(start, start + width))
        for start in range(0, vector.width, width)
    ]


def zipped(first: Value, second: Value) -> Value:
    """Their lanes in turn, as one vector."""
    return first.shuffle((n // 2 + n % 2 * first.width for n in range(2 * first.width)), second)


def interleave(vectors: Sequence[Value]) -> list[Value]:
    """Lane 0 of each vector, then lane 1 of each and so on, in vectors of the same width."""
    count, width = len(vectors), vectors[0].width
    if count & (count - 1):
        joined = join(vectors)
        picks = [index % count * width + index // count for index in range(count * width)]
        return [joined.shuffle(picks[at : at + width]) for at in range(0, len(picks), width)]
    # A perfect shuffle per bit of the count: each is one instruction on most CPUs.
    picks = [index % 2 * width + index // 2 for index in range(2 * width)]
    for _ in range(count.bit_length() - 1):
        pairs = zip(vectors[: count // 2], vectors[count // 2 :], strict=True)
        vectors = [a.shuffle(half, b) for a, b in pairs for half in (picks[:width], picks[width:])]
    return list(vectors)
