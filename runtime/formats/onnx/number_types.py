"""Which tensors hold whole numbers or booleans. In ncnn all of them are floats.

A type is "float", "bool", "int" (32 or 64 bits, which floats hold exactly up to 2^24), or
"other", such as narrow integers, whose arithmetic wraps around.
"""

from collections.abc import Sequence

import numpy as np
from onnx import NodeProto, helper

from ..builder import Inexpressible
from .source import attributes

_MOVING = {
    *("Identity", "Transpose", "Reshape", "Squeeze", "Unsqueeze", "Flatten", "Slice", "Gather"),
    *("Split", "Concat", "Expand", "Tile"),
}
_COMPARING = {"Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"}
# What gives in floats the same as in integers. Div has a converter that rounds.
_EXACT = {
    *("Add", "Sub", "Mul", "Div", "Neg", "Abs", "Sign", "Min", "Max", "Clip", "CumSum", "Range"),
    *("ReduceSum", "ReduceMin", "ReduceMax", "Pad", "Trilu", "Where"),
}


def type_of(dtype: np.dtype[np.generic]) -> str:
    if dtype in (np.int32, np.int64):
        return "int"
    if dtype.name in ("float16", "bfloat16", "float32", "float64"):
        return "float"
    return "bool" if dtype.kind == "b" else "other"


def result_type(node: NodeProto, types: Sequence[str]) -> str:
    """The type of the node's outputs. It raises if floats would not give their values."""
    kind, settings = node.op_type, attributes(node)
    if kind == "Cast":
        return type_of(helper.tensor_dtype_to_np_dtype(settings["to"]))
    if kind == "ConstantOfShape":
        return type_of(settings["value"].dtype) if "value" in settings else "float"
    if kind in _COMPARING:
        return "bool"
    if kind in ("ArgMax", "ArgMin"):
        return "int"
    if kind == "DequantizeLinear":
        return "float"
    operand = types[1] if kind == "Where" else types[0]
    if operand in ("float", "bool") or kind in _MOVING or (operand == "int" and kind in _EXACT):
        return operand
    raise Inexpressible("ncnn has no such arithmetic on this type")
