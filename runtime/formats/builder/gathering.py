"""Picking rows by indices that are known only at run time."""

from typing import Any

import numpy as np

from ...execution.reference import run_layer
from ...layer import Array
from ...layers.elementwise import Clip
from ...layers.joining import MemoryData
from ...layers.recurrent import Embed
from ...layers.regions import Crop
from ...layers.wiring import Input
from .axes import crop, expand
from .core import FP16_WHOLE_NUMBERS, Value
from .dense import matmul
from .elementwise import binary, equal, unary
from .layout import as_value, emit, reshape, unsqueeze
from .sizes import Inexpressible, is_fixed, product
from .varying import filled, positions

# The first values of their result depend only on the first values of their input.
_IN_ORDER = {"BinaryOp", "UnaryOp", "Threshold", "Clip", "CumulativeSum"}
# No table of positions is longer.
_LONGEST = 2**20


def is_ids(x: Value) -> bool:
    """Whether `x` is an input that `embedding` has looked up."""
    return any(isinstance(layer, Embed) for layer in x.builder.graph.consumers(x.blob))


def as_numbers(x: Any) -> Any:
    """Token ids as floats: they are fed as int32, which only Embed reads. All else stays."""
    if not isinstance(x, Value) or not is_ids(x):
        return x
    readers = x.builder.graph.consumers(x.blob)
    rows = max(layer.input_dim for layer in readers if isinstance(layer, Embed))
    return embedding(x, np.arange(rows, dtype=np.float32))


def embedding(ids: Value, table: Array) -> Value:
    """`table[ids]`. An input that is looked up like this must be fed as int32."""
    builder = ids.builder
    if not isinstance(ids.producer, Input):
        return lookup(table, ids)
    if len(ids.long_axes) > 1:
        raise Inexpressible(f"ncnn looks up one row of ids at a time, and these are {ids.shape}")
    count, width = product(ids.stored), table[0].size
    if len(ids.stored) > 1 and ids.stored[-1] != count:
        raise Inexpressible(f"ncnn looks up a row of ids, and these are a column: {ids.shape}")
    lookups = (layer for layer in builder.graph.consumers(ids.blob) if isinstance(layer, Embed))
    same = [
        layer for layer in lookups if np.array_equal(layer.weights["weight"].ravel(), table.ravel())
    ]
    if same:
        rows = builder.whole(same[0].outputs[0])
    else:
        sizes = {"num_output": width, "input_dim": len(table), "weight_data_size": table.size}
        rows = emit("Embed", [ids], (count, width), [(0,), (1,)], [table], (), **sizes)
    shape = [dim if is_fixed(dim) else rows.shape[0] for dim in ids.shape]
    return reshape(rows, [*shape, *table.shape[1:]])


def lookup(table: Value | Array, indices: Value) -> Value:
    """`table[indices]` for indices that are computed, or fed as floats."""
    shape = (*indices.shape, *table.shape[1:])
    listed, count = _listed(indices), product(indices.shape)
    if isinstance(table, Value):
        if listed is not None and np.array_equal(listed, np.arange(len(listed))):
            return reshape(crop(table, 0, 0, count), shape)
        return _by_product(table, indices)
    if listed is not None:
        # The model itself fails on a sentence whose positions go past the table.
        inside = np.logical_and.accumulate(np.abs(listed + 0.5) < len(table))
        used = listed[inside].astype(np.int64)
        table = table[used[:1] if len(set(used.tolist())) == 1 else used]
    if not len(table):
        raise Inexpressible("an index is outside its table")
    if (table == table[:1]).all() and not is_fixed(count):
        if table[0].size == 1:
            return filled(indices.builder, shape, table[0].item())
        return expand(as_value(indices.builder, table[0]), shape)
    if listed is None:
        return _by_product(table, indices)
    rows = as_value(indices.builder, table.reshape(len(table), -1))
    return reshape(crop(rows, 0, 0, count), shape)


def _listed(x: Value) -> Array | None:
    """The list of which `x` is the start, if it depends on nothing but its own length.

    Such are a range of positions, and a slice of stored ones.
    """
    if len(x.long_axes) != 1 or is_fixed(*x.shape):
        return None
    graph, layer, steps = x.builder.graph, x.producer, []
    while not (isinstance(layer, Clip) and layer.min == layer.max):
        if isinstance(layer, Crop) and layer.follows_reference:
            stored = graph.producer(layer.inputs[0])
            while stored.type_name in ("Reshape", "Flatten"):
                stored = graph.producer(stored.inputs[0])
            if not isinstance(stored, MemoryData) or any(layer.params.values()):
                return None
            values = stored.forward()
            if values.size != max(values.shape):
                return None
            break
        if len(layer.inputs) != 1 or layer.type_name not in (*_IN_ORDER, "Reshape", "Flatten"):
            return None
        steps += [layer] if layer.type_name in _IN_ORDER else []
        layer = graph.producer(layer.inputs[0])
    else:
        values = np.full(_LONGEST, layer.min, np.float32)
    values = values.ravel()
    for step in reversed(steps):
        [values] = (
            run_layer(step, [values]) if step.type_name != "CumulativeSum" else [values.cumsum()]
        )
    return values


def _by_product(table: Value | Array, indices: Value) -> Value:
    """A product with rows of one 1 each: no layer turns floats into the int32 of Embed."""
    count = table.shape[0]
    if isinstance(count, int) and count > FP16_WHOLE_NUMBERS:
        raise Inexpressible(f"ncnn cannot pick by computed indices among {count} rows")
    column = unsqueeze(indices, [-1]) if indices.ndim else reshape(indices, (1, 1))
    if isinstance(count, int):
        # Both a position and its negative form are this far from the middle between them.
        middles = np.arange(count) - count / 2
        hits = equal(unary("abs", binary("sub", column, middles)), count / 2)
    else:
        hits = equal(column, positions(indices.builder, count))
    rows = reshape(table, (count, -1)) if isinstance(table, Value) else table.reshape(count, -1)
    picked = matmul(hits, as_value(indices.builder, rows))
    return reshape(picked, (*indices.shape, *table.shape[1:]))
