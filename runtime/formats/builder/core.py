"""The graph under construction, and the tensors that live in its blobs."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ...compatibility.releases import DEFAULT_RELEASE
from ...compatibility.remedies import layer_release
from ...compatibility.rule import Context
from ...graph import Graph
from ...layer import Array, Layer, layer_type
from ...layers.axes import AXIS_LETTERS, MAX_BLOB_VALUES, MAX_RANK
from ..imported import input_layer
from .sizes import Dims, Inexpressible, Size, is_fixed

# fp16 holds each whole number up to this one.
FP16_WHOLE_NUMBERS = 2048

Axes = tuple[int, ...]
# For each axis of a blob, the tensor's axes that are merged into it, outermost first.
Groups = Sequence[Axes]


@dataclass(frozen=True)
class Value:
    """A tensor of the source model, batch axis included, as a view of a blob.

    The blob has the shape `stored`. Its memory runs through the tensor's axes in `order`. So
    axes of size 1, reshapes and transposes cost nothing until a layer needs another arrangement.
    """

    builder: "Builder"
    blob: str
    stored: Dims
    shape: Dims
    order: Axes

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def long_axes(self) -> Axes:
        """The axes longer than 1, in memory order."""
        return tuple(axis for axis in self.order if self.shape[axis] != 1)

    @property
    def producer(self) -> Layer:
        return self.builder.graph.producer(self.blob)

    def axis(self, axis: int) -> int:
        """`axis` counted from the front."""
        if not -self.ndim <= axis < self.ndim:
            raise Inexpressible(f"a tensor of shape {self.shape} has no axis {axis}")
        return int(axis) % self.ndim


Operand = Value | Array | float


class Builder:
    """Collects layers. Whatever the outputs do not need is dropped at the end."""

    def __init__(self, release: int = DEFAULT_RELEASE) -> None:
        self.graph = Graph()
        # The ncnn release that the graph is for.
        self.release = release
        # New layers are named after this: set it to the name of the operator being converted.
        self.scope = "layer"
        # Filled by `finish`: the scope that each layer was made in, by the layer's final name.
        self.scopes: dict[str, str] = {}
        self.labels: dict[str, str] = {}
        self.shared: set[str] = set()
        self.stored: dict[str, Dims] = {}
        # Results that all who need them share, by how they were made.
        self.rearranged: dict[tuple[Any, ...], Value] = {}
        # While the graph is finished: each output's blob, and how often each blob is read.
        self.outputs: dict[str, str] = {}
        self.readers: Counter[str] = Counter()
        self._serials = itertools.count()

    def has(self, kind: str, **params: Any) -> bool:
        """Whether the release that the graph is for runs such a layer."""
        layer = layer_type(kind)(kind, ["x"], ["y"], **params)
        context = Context(Graph([input_layer("x", "x", ())]))
        return self.release >= layer_release(layer, context)

    def whole(self, blob: str) -> Value:
        """The blob as a tensor of its own shape."""
        stored = self.stored[blob]
        return self.view(blob, stored, stored, [(axis,) for axis in range(len(stored))])

    def input(self, name: str, shape: Sequence[int | Size], axes: Sequence[int]) -> Value:
        """An input whose blob has these `axes` of `shape`. The others must have size 1."""
        stored = tuple(shape[axis] for axis in axes) or (1,)
        check_size(stored)
        blob = self.next_blob()
        stated = tuple(map(int, stored)) if is_fixed(*stored) else ()
        self.graph.append(input_layer(name, blob, stated))
        self.labels[blob] = name
        return self.view(blob, stored, tuple(shape), [(axis,) for axis in axes])

    def constant(self, array: Array) -> Value:
        """A blob with these values, in this shape."""
        array = np.atleast_1d(array)
        check_size(array.shape)
        sizes = dict(zip(AXIS_LETTERS[array.ndim], array.shape, strict=True))
        [blob] = self.add("MemoryData", [], [array], **sizes)
        return self.view(blob, array.shape, array.shape, [(axis,) for axis in range(array.ndim)])

    def add(
        self,
        kind: str,
        inputs: Sequence[str],
        weights: Sequence[Array] = (),
        output_count: int = 1,
        **params: Any,
    ) -> list[str]:
        """Append a layer, with its `weights` in the order of the .bin. Gives its blobs."""
        outputs = [f"{self.next_blob()}.{index}" for index in range(output_count)]
        layer = layer_type(kind)(self.scope, inputs, outputs, **params)
        layer.validate()
        for weight, array in zip(layer.weight_layout(), weights, strict=True):
            layer.weights[weight.name] = np.ascontiguousarray(array, np.float32).reshape(
                weight.shape
            )
        self.graph.append(layer)
        return outputs

    def view(self, blob: str, stored: Dims, shape: Dims, groups: Groups) -> Value:
        """The tensor of `shape` that a new blob holds. Varying sizes now refer to that blob."""
        check_size(stored)
        own = {
            dim: Size(dim.samples, ("blob", blob, letter))
            for dim, letter in zip(stored, AXIS_LETTERS[len(stored)], strict=True)
            if isinstance(dim, Size)
        }
        stored, shape = (
            tuple(own.get(dim, dim) if isinstance(dim, Size) else int(dim) for dim in dims)
            for dims in (stored, shape)
        )
        self.stored[blob] = stored
        order = complete_order([axis for group in groups for axis in group], len(shape))
        return Value(self, blob, stored, shape, order)

    def label(self, x: Value, name: str, readers: int = 1) -> None:
        """Tell the tensor's name in the source model, and how many operators read it there.

        Nothing is folded into the layer that makes a tensor with several readers.
        """
        if readers > 1:
            self.shared.add(x.blob)
        if x.long_axes == tuple(sorted(x.long_axes)):
            self.labels.setdefault(x.blob, name)

    def next_blob(self) -> str:
        return f"#{next(self._serials)}"


def complete_order(axes: Sequence[int], rank: int) -> Axes:
    """`axes`, with each missing axis put just after the one that precedes it in the tensor."""
    order = list(axes)
    for axis in range(rank):
        if axis not in order:
            order.insert(order.index(axis - 1) + 1 if axis else 0, axis)
    return tuple(order)


def apply(kind: str, x: Value, weights: Sequence[Array] = (), **params: Any) -> Value:
    """Run a layer that keeps the shape, such as an activation, on the blob as it lies."""
    [blob] = x.builder.add(kind, [x.blob], weights, **params)
    return replace(x.builder.view(blob, x.stored, x.shape, []), order=x.order)


def ncnn_name(name: str) -> str:
    """`name` as a .param can hold it: no white space, and room left for a suffix."""
    return re.sub(r"\s", "_", name).encode()[-230:].decode(errors="ignore") or "_"


def check_size(stored: Dims) -> None:
    if len(stored) > MAX_RANK:
        raise Inexpressible(f"ncnn's blobs have up to {MAX_RANK} axes, and this needs {stored}")
    fixed = [dim for dim in stored if not isinstance(dim, Size)]
    if min(fixed, default=1) < 1:
        raise Inexpressible(f"ncnn has no empty blobs, and this one has the shape {stored}")
    if math.prod(fixed) > MAX_BLOB_VALUES:
        raise Inexpressible(f"a blob of shape {stored} has over {MAX_BLOB_VALUES} values")
