"""Tensors that are made from sizes which vary, such as the positions of a sentence's tokens.

Old releases have no shape expressions. So a size is read off a blob that has it.
"""

from collections.abc import Iterator, Sequence
from functools import reduce

import numpy as np

from .core import Builder, Value, apply
from .elementwise import binary
from .layout import arrange, emit, reshape
from .sizes import Dim, NeedsShape, Size


def filled(builder: Builder, shape: Sequence[Dim], value: float, near: Sequence[str] = ()) -> Value:
    """A tensor of one value. Its sizes are read off the blobs `near`, where they have them."""
    fixed = [dim if isinstance(dim, int) else 1 for dim in shape]
    terms = [
        reshape(_zeros(builder, dim, near), [dim if a == axis else 1 for a in range(len(shape))])
        for axis, dim in enumerate(shape)
        if isinstance(dim, Size)
    ]
    if not terms:
        raise NeedsShape
    zeros = reduce(lambda a, b: binary("add", a, b), terms)
    return binary("add", zeros, np.full(fixed, value, np.float32))


def positions(builder: Builder, size: Dim) -> Value:
    """0, 1, 2 and so on, `size` in all."""
    if isinstance(size, int):
        return builder.constant(np.arange(size))
    ones = arrange(filled(builder, [size], 1), [(0,)])
    return binary("sub", apply("CumulativeSum", ones), 1)


def reference(builder: Builder, shape: Sequence[Dim | None]) -> str:
    """A blob of this shape, for a layer that copies its sizes. None stands for any size."""
    for blob in _holders(builder, [dim for dim in shape if isinstance(dim, Size)]):
        stored = builder.stored[blob]
        if len(stored) == len(shape) and all(
            wanted in (None, dim) for wanted, dim in zip(shape, stored, strict=True)
        ):
            return blob
    made = filled(builder, [dim or 1 for dim in shape], 0)
    return arrange(made, [(axis,) for axis in range(made.ndim)]).blob


def _zeros(builder: Builder, size: Size, near: Sequence[str]) -> Value:
    """A vector of zeros."""
    for blob in [*near, *_holders(builder, [size])]:
        stored = builder.stored[blob]
        if size in stored:
            x, place = builder.whole(blob), stored.index(size)
            if others := [axis for axis, dim in enumerate(stored) if axis != place and dim != 1]:
                line = [size if axis == place else 1 for axis in range(x.ndim)]
                bounds = {"starts": [0] * len(others), "ends": [1] * len(others), "axes": others}
                x = emit("Crop", [x], line, [(axis,) for axis in range(x.ndim)], (), (), **bounds)
            # Unlike a product with 0, this also clears infinities.
            return reshape(apply("Clip", x, min=0.0, max=0.0), [size])
    factors = size.formula[1:]
    if size.formula[:1] == ("*",) and all(isinstance(item, Size | int) for item in factors):
        return reshape(filled(builder, factors, 0, near), [size])
    raise NeedsShape


def _holders(builder: Builder, sizes: Sequence[Size]) -> Iterator[str]:
    """Blobs that may have these sizes: first those that the sizes were read from."""
    graph = builder.graph
    named = [blob for size in sizes for blob in size.blobs()]
    for blob in [*named, *graph.blob_names]:
        if blob in builder.stored and graph.has_blob(blob):
            # Token ids are int32, which only Embed can read.
            lookups = [layer for layer in graph.consumers(blob) if layer.type_name == "Embed"]
            yield lookups[0].outputs[0] if lookups else blob
