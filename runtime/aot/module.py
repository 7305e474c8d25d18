"""Many functions as one LLVM module, and that as a position-independent object."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from ..kernels.ir import CACHE_LINE, I8, PTR, Code, Value
from ..kernels.jit import Kernel, foreign_object
from ..kernels.target import Target
from ..threads import COMPILER_LOCK
from .platforms import Platform

# Unwind tables let a crash reporter or a profiler see through to the app's own frames.
_ATTRIBUTES = 'uwtable "no-stack-arg-probe" "no-builtins"'


class Function(Code):
    """A function with parameters of its own, where a kernel has the fixed five."""

    def __init__(self, family: str, kinds: Sequence[str]) -> None:
        super().__init__(family)
        self.parameters = [Value(self, f"%p{n}", kind) for n, kind in enumerate(kinds)]

    def symbol(self, name: str) -> Value:
        """The address of a function or a constant of this module."""
        return Value(self, f"@{name}", PTR)

    def outside(self, name: str, result: str) -> Value:
        """The address of a function of the C library that takes nothing."""
        self._declarations[name] = f"declare {result} @{name}()"
        return self.symbol(name)

    def null(self) -> Value:
        return Value(self, "null", PTR)

    def give(self, result: Value | None = None) -> None:
        self.emit(f"ret {result or 'void'}")
        self.start(self.label())

    def give_if(self, condition: Value, result: Value | None = None) -> None:
        with self.when(condition):
            self.give(result)

    def definition(self, linkage: str, result: str, name: str) -> list[str]:
        """The declarations that it needs, then itself."""
        parameters = ", ".join(map(str, self.parameters))
        head = f"define {linkage} {result} @{name}({parameters}) nounwind {_ATTRIBUTES} {{"
        end = "ret void" if result == "void" else "unreachable"
        body = "\n".join([head, *self._prologue, *self._lines, end, "}"])
        return [*self._declarations.values(), body]


class Module:
    """Its own names start with `ncnnq.`, which no C function can, and are not exported."""

    def __init__(self, platform: Platform) -> None:
        self.platform = platform
        # A dict keeps the order, and drops the declarations that functions repeat.
        self._entries: dict[str, None] = {}

    def add_text(self, *entries: str) -> None:
        self._entries.update(dict.fromkeys(entries))

    @contextmanager
    def function(self, name: str, result: str, *kinds: str) -> Iterator[Function]:
        code = Function(self.platform.family, kinds)
        yield code
        linkage = "internal" if name.startswith("ncnnq.") else "dso_local"
        self.add_text(*code.definition(linkage, result, name))

    def add_bytes(self, name: str, content: bytes | bytearray) -> None:
        escaped = "\\" + content.hex("\\")
        kind = f"[{len(content)} x {I8}]"
        self.add_text(f'@{name} = internal constant {kind} c"{escaped}", align {CACHE_LINE}')

    def add_words(self, name: str, words: object) -> None:
        self.add_bytes(name, np.array(words, "<i8").tobytes())

    def add_addresses(self, name: str, symbols: Sequence[str]) -> None:
        items = ", ".join(f"ptr @{symbol}" for symbol in symbols)
        self.add_text(f"@{name} = internal constant [{len(symbols)} x ptr] [{items}]")

    def add_kernel(self, name: str, kernel: Kernel) -> None:
        """One that every CPU of the platform runs."""
        target = self.platform.baseline
        self._define_kernel(name, _emitted(kernel, target), target.features)

    def add_kernels(self, name: str, kernels: Iterable[tuple[Kernel, Target]]) -> None:
        """A table of their addresses.

        Targets that differ only in how they multiply bytes have most kernels in common. Those are
        compiled once, with the features that all of them have.
        """
        numbers: dict[tuple[str, int, int], int] = {}
        codes: list[Code] = []
        features: list[set[str]] = []
        table = []
        for kernel, target in kernels:
            code = _emitted(kernel, target)
            key = code.module("", ""), target.lanes, target.registers
            number = numbers.setdefault(key, len(numbers))
            if number == len(codes):
                codes.append(code)
                features.append(set(target.features))
            features[number] &= set(target.features)
            table.append((f"ncnnq.{type(kernel).__name__}.{number}", number))
        for symbol, number in dict(table).items():
            self._define_kernel(symbol, codes[number], sorted(features[number]))
        self.add_addresses(name, [symbol for symbol, _ in table])

    def _define_kernel(self, name: str, code: Code, features: Sequence[str]) -> None:
        enabled = ",".join(f"+{feature}" for feature in features)
        text = code.module(name, f'{_ATTRIBUTES} "target-features"="{enabled}"')
        declarations, _, definition = text.partition("define ")
        self.add_text(*declarations.splitlines(), f"define internal {definition}")

    def object_file(self) -> bytes:
        with COMPILER_LOCK:
            text = "\n".join(self._entries)
            return foreign_object(text, self.platform.triple, self.platform.baseline.features)


def _emitted(kernel: Kernel, target: Target) -> Code:
    code = Code(target.family)
    kernel.emit(code, target)
    return code
