"""Nodes that run while converting: those of constants, and arithmetic on shapes.

A constant that holds a size known only at run time is an array of objects: numbers and Sizes.
"""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, defs, helper, numpy_helper, shape_inference

from ...layer import Array
from ..builder import Inexpressible, NeedsShape, Size
from ..builder.sizes import calculate, decided, is_fixed, product
from .evaluator import run_node
from .source import FLOAT_TYPES, attributes, reads

MAX_CONSTANT_VALUES = 2**27
# Operators whose result can be far larger than their inputs.
_GROWING = {"ConstantOfShape", "Expand", "Tile", "Range", "Pad", "Resize", "OneHot"}
# Operators that only move values about, with the inputs that hold those values.
_MOVING = {
    **dict.fromkeys(("Gather", "Slice", "Split", "Identity", "Transpose"), slice(1)),
    **dict.fromkeys(("Reshape", "Squeeze", "Unsqueeze", "Flatten", "Expand", "Tile"), slice(1)),
    "Concat": slice(None),
    "Where": slice(1, None),
}


def _is_float(item: Any) -> bool:
    return isinstance(item.samples[0] if isinstance(item, Size) else item, float)


def _divide(a: Any, b: Any) -> Any:
    return calculate("/" if _is_float(a) or _is_float(b) else "//", a, b)


def _rounded(name: str, item: Any) -> Any:
    return calculate("*", calculate(name, item), 1.0)


_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": _divide,
    "Mod": lambda a, b: a - a // b * b,
    "Neg": lambda a: 0 - a,
    "Min": partial(calculate, "min"),
    "Max": partial(calculate, "max"),
    "Floor": partial(_rounded, "floor"),
    "Ceil": partial(_rounded, "ceil"),
    "Equal": partial(decided, operator.eq),
    "Less": partial(decided, operator.lt),
    "Greater": partial(decided, operator.gt),
}


def as_constant(items: Any) -> Array:
    """Numbers and Sizes as an array: a plain one if all are known."""
    array = np.asarray(items, object)
    if not is_fixed(*array.flat):
        return array
    if array.size and all(isinstance(item, bool) for item in array.flat):
        return array.astype(bool)
    return array.astype(np.float32 if any(map(_is_float, array.flat)) else np.int64)


def size_type(sizes: Array) -> str:
    """Whether an array of objects holds floats or whole numbers."""
    return "float" if any(map(_is_float, sizes.flat)) else "int"


def is_random(node: NodeProto) -> bool:
    """Such a node is no constant, whatever its inputs are."""
    return node.op_type.startswith(("Random", "Bernoulli", "Multinomial"))


def measure(node: NodeProto, shape: Sequence[int | Size]) -> Array:
    """The result of a Shape or Size node."""
    if node.op_type == "Size":
        return as_constant(product(shape))
    settings = attributes(node)
    return as_constant(list(shape[settings.get("start") : settings.get("end")]))


def fold(node: NodeProto, constants: Mapping[str, Array], opset: int) -> list[Array]:
    """The outputs of a node whose inputs are all constant."""
    # Sizes have no width of their own, so whole numbers all get the widest.
    feeds = {name: constants[name] for name in reads(node)}
    if "Linear" not in node.op_type:
        feeds = {n: x.astype(np.int64) if x.dtype == np.int32 else x for n, x in feeds.items()}
    if any(x.dtype == object for x in feeds.values()):
        return _fold_sizes(node, feeds, opset)
    if node.op_type in _GROWING:
        _check_growth(node, feeds, opset)
    return run_node(node, feeds, opset)


def _fold_sizes(node: NodeProto, feeds: dict[str, Array], opset: int) -> list[Array]:
    arrays = [feeds[name].astype(object) for name in node.input if name]
    if node.op_type in _ARITHMETIC:
        return [as_constant(np.frompyfunc(_ARITHMETIC[node.op_type], len(arrays), 1)(*arrays))]
    if node.op_type == "Cast":
        return [as_constant(np.frompyfunc(partial(_cast, attributes(node)["to"]), 1, 1)(*arrays))]
    if node.op_type == "ReduceProd" and arrays[0].ndim == 1:
        total = product(arrays[0])
        return [as_constant([total] if attributes(node).get("keepdims", 1) else total)]
    # Move the values' positions in their place, then look them up.
    items: list[Any] = []
    for name in dict.fromkeys(node.input[_MOVING.get(node.op_type, slice(0))]):
        x = feeds[name]
        feeds[name] = np.arange(len(items), len(items) + x.size).reshape(x.shape)
        items += x.ravel().tolist()
    if any(x.dtype == object for x in feeds.values()):
        raise NeedsShape
    return [as_constant(np.array(items, object)[places]) for places in fold(node, feeds, opset)]


def _cast(to: int, item: Any) -> Any:
    if to == TensorProto.BOOL:
        return decided(bool, item)
    if (to in FLOAT_TYPES) == _is_float(item):
        return item
    return calculate("*", item, 1.0) if to in FLOAT_TYPES else calculate("trunc", item)


def _check_growth(node: NodeProto, feeds: Mapping[str, Array], opset: int) -> None:
    types = {
        name: helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in feeds.items()
    }
    small = {name: numpy_helper.from_array(x) for name, x in feeds.items() if x.size <= 64}
    schema = defs.get_schema(node.op_type, opset)
    for result in shape_inference.infer_node_outputs(schema, node, types, small).values():
        shape = tuple(dim.dim_value for dim in result.tensor_type.shape.dim)
        if math.prod(shape) > MAX_CONSTANT_VALUES:
            raise Inexpressible(f"a constant of shape {shape} is past the limit of 2^27 values")
