"""The elementwise work of a group, bound to the buffers that it reads and writes."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

from ..kernels.program import Access, Program, Store
from .layout import Layout, Step
from .sizes import settled
from .steps import Argument, Place, Table

# Other numbers are arguments, so that layers which differ only in them share a kernel.
_BUILT_IN_NUMBERS = (0.0, 1.0)
# A larger step is quicker to load element by element than to pick out of whole vectors.
LARGEST_PICKED_STEP = 4


class Work:
    """A program under construction. Its places all have the shape of the kernel's domain."""

    def __init__(self) -> None:
        self._instructions: list[tuple[Any, ...]] = []
        self._stores: list[tuple[int, bool, bool]] = []
        self._loads: dict[Place, int] = {}
        self.sources: list[Place] = []
        self.results: list[Place] = []

    def __len__(self) -> int:
        return len(self._instructions) + len(self._stores)

    def apply(self, function: str, *operands: Any) -> int:
        if function == "divide" and (x := self._sigmoid_operand(operands[1])) is not None:
            return self.apply("multiply", operands[0], self.apply("sigmoid", x))
        self._instructions.append((function, *operands))
        return len(self._instructions) - 1

    def _sigmoid_operand(self, register: int) -> int | None:
        """The `x` of a register that holds 1 + exp(-x)."""
        match self._instructions[register]:
            case ("add", one, power) if self._instructions[one] == ("constant", 1.0):
                name, *exponent = self._instructions[power]
                if name == "exp" and self._instructions[exponent[0]][0] == "negative":
                    return int(self._instructions[exponent[0]][1])
        return None

    def number(self, value: float) -> int:
        # -0.0 equals 0.0, but is not the same operand.
        built_in = value in _BUILT_IN_NUMBERS and str(value) != "-0.0"
        return self.apply("constant" if built_in else "scalar", value)

    def load(self, place: Place) -> int:
        if place not in self._loads:
            self.sources.append(place)
            self._loads[place] = self.apply("load")
        return self._loads[place]

    def store(
        self, register: int, place: Place, *, nonnegative: bool, encoded: bool = False
    ) -> None:
        """Store a register. If it is `encoded`, it already has the place's format."""
        quantizes = place.format.scale is not None and not encoded
        self._stores.append((register, quantizes, quantizes and nonnegative))
        self.results.append(place)

    @property
    def layouts(self) -> list[Layout]:
        return [place.layout for place in (*self.sources, *self.results)]

    def rearrange(self, layouts: Sequence[Layout]) -> None:
        """See the places through new layouts, in the order of `self.layouts`."""
        places = zip((*self.sources, *self.results), layouts, strict=True)
        moved = [place.with_layout(layout) for place, layout in places]
        self.sources, self.results = moved[: len(self.sources)], moved[len(self.sources) :]

    def bind(
        self, describe: Callable[[Place], tuple[Access, list[Argument]]] | None = None
    ) -> tuple[Program, list[Argument]]:
        describe = describe or access
        instructions, arguments, sources = [], [], iter(self.sources)
        for instruction in self._instructions:
            if instruction[0] == "load":
                how, words = describe(next(sources))
                instruction = ("load", how)
                arguments += words
            elif instruction[0] == "scalar":
                arguments.append(instruction[1])
                instruction = ("scalar",)
            instructions.append(instruction)
        stores = []
        for (register, quantizes, nonnegative), place in zip(
            self._stores, self.results, strict=True
        ):
            how, words = describe(place)
            if how.inner == "every":
                how = how._replace(inner="stride", step=1)
            scale = place.format.scale if quantizes and place.format.scale != 1 else None
            stores.append(Store(register, how, quantizes, nonnegative, scales=scale is not None))
            arguments += words if scale is None else [*words, scale]
            if quantizes and how.encoding == "u8":
                arguments.append(place.format.offset)
        return Program(tuple(instructions), tuple(stores)), arguments


def _mode(step: Step) -> Literal["same", "stride", "table"]:
    return "table" if isinstance(step, tuple) else "stride" if step else "same"


def access(place: Place) -> tuple[Access, list[Argument]]:
    """How a kernel reaches `place`, and the arguments for that."""
    size, steps = place.format.item_bytes, place.layout.steps
    words: list[Argument] = [
        step * size if isinstance(step, int) else Table([offset * size for offset in step])
        for step in steps
    ]
    outer, inner = tuple(map(_mode, steps[:-1])), steps[-1]
    how = Access(place.format.encoding, outer, "dense" if inner == 1 else _mode(inner))
    if isinstance(inner, int) and 1 < inner <= LARGEST_PICKED_STEP:
        how = how._replace(inner="every", step=settled(inner))
    return how, [place, *words]
