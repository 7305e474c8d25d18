"""Buffers, and the kernel calls that read and write them."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..kernels.ir import BYTES
from ..kernels.jit import Kernel
from ..kernels.program import KIND, Encoding
from ..kernels.target import Target
from ..layer import Array
from ..layers.primitives import quantize
from .layout import Layout
from .nodes import View
from .sizes import per_size

DTYPE: dict[Encoding, Any] = {
    "f32": np.float32,
    "i32": np.int32,
    "s8": np.int8,
    "u8": np.uint8,
    "s16": np.int16,
}


class Format(NamedTuple):
    """How a buffer holds a node's values. With a scale, they are quantized."""

    encoding: Encoding
    scale: float | None = None
    # What "u8" adds. Lower values, such as the border of a maximum, become 0.
    offset: int = 0

    @property
    def item_bytes(self) -> int:
        return BYTES[KIND[self.encoding]]

    def encode(self, values: Array) -> Array:
        if self.scale is not None:
            with np.errstate(over="ignore"):
                values = quantize(values, self.scale).astype(np.int16)
        if self.encoding == "u8":
            values = np.maximum(values + self.offset, 0)
        return np.asarray(values, DTYPE[self.encoding])


FLOATS = Format("f32")


def natural_format(view: View) -> Format:
    """The one that NumPy would hold the view in."""
    if view.scale is not None:
        return Format("s8", view.scale)
    return Format("i32") if view.node.holds_sums else FLOATS


class Buffer:
    """Memory in the arena, unless it is a constant's or one that the caller supplies per run."""

    def __init__(
        self, size: int, form: Format, *, array: Array | None = None, slot: int | None = None
    ) -> None:
        self.bytes, self.format = size * form.item_bytes, form
        self.array, self.slot = array, slot

    @property
    def in_arena(self) -> bool:
        return self.array is None and self.slot is None


class Place(NamedTuple):
    buffer: Buffer
    layout: Layout

    @property
    def format(self) -> Format:
        return self.buffer.format

    def with_layout(self, layout: Layout) -> "Place":
        return Place(self.buffer, layout)

    @property
    def strides(self) -> list[int]:
        return self.layout.strides(self.format.item_bytes)


class Table(NamedTuple):
    """As an argument: the address of these int64 words, in one word."""

    words: Sequence[int]


class Loadable(ABC):
    """As an argument: the address of an array that is made when the model is loaded."""

    @abstractmethod
    def load(self, target: Target) -> Array:
        """Make it in this process."""


Argument = int | float | Place | Table | Array | Loadable | Kernel


class Step(NamedTuple):
    # Its fields may follow free sizes. Each size then gets the kernel that fits it.
    kernel: Kernel
    arguments: list[Argument]
    units: int
    # A rough count of vector instructions, which decides whether threads are worth waking.
    cost: float
    scratch_bytes: int = 0
    # For each thread. More tasks even out the threads' speeds.
    most_tasks: int = 8
    # The next step writes elsewhere and need not wait for this one.
    overlaps_next: bool = False
    layer: str = ""


@per_size
def vector_width(size: int, most: int) -> int:
    """The widest vector that fits an axis of this size. It is a power of two, as `most` is."""
    return min(1 << (size.bit_length() - 1), most)


def parts(size: int, part: int) -> int:
    return -(-size // part)
