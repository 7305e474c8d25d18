"""Turning a framework's tensor operations into ncnn layers, for the importers.

Shapes and axes are the framework's own, batch axis included:

    builder = Builder()
    x = builder.input("in0", (1, 3, 224, 224), axes=(1, 2, 3))
    builder.scope = "stem"
    y = apply("ReLU", convolution(x, weight, bias, (2, 2), (1, 1), [(1, 1), (1, 1)]))
    graph = finish(builder, {"out0": y})
"""

from .axes import (
    END,
    concat,
    crop,
    cumulative_sum,
    depth_to_space,
    expand,
    flip,
    log_softmax,
    pad,
    reduce,
    select,
    softmax,
    space_to_depth,
    split,
    strided_slice,
    take,
    tile,
)
from .core import Builder, Operand, Value, apply, ncnn_name
from .dense import group_norm, layer_norm, linear, matmul, rms_norm
from .elementwise import (
    binary,
    clip,
    equal,
    greater,
    negation,
    nonzero,
    prelu,
    scale_channels,
    softplus,
    softsign,
    unary,
    where,
)
from .finish import finish
from .gathering import as_numbers, embedding, is_ids, lookup
from .layout import arrange, as_value, emit, reshape, squeeze, swap_last, transpose, unsqueeze
from .recurrent import Cell, recurrent
from .sizes import Dim, Inexpressible, NeedsShape, Size
from .spatial import adaptive_pooling, convolution, deconvolution, dilated_pooling, pooling, resize
from .transformer import attention, rotary
from .varying import filled, positions

__all__ = [
    "END",
    "Builder",
    "Cell",
    "Dim",
    "Inexpressible",
    "NeedsShape",
    "Operand",
    "Size",
    "Value",
    "adaptive_pooling",
    "apply",
    "arrange",
    "as_numbers",
    "as_value",
    "attention",
    "binary",
    "clip",
    "concat",
    "convolution",
    "crop",
    "cumulative_sum",
    "deconvolution",
    "depth_to_space",
    "dilated_pooling",
    "embedding",
    "emit",
    "equal",
    "expand",
    "filled",
    "finish",
    "flip",
    "greater",
    "group_norm",
    "is_ids",
    "layer_norm",
    "linear",
    "log_softmax",
    "lookup",
    "matmul",
    "ncnn_name",
    "negation",
    "nonzero",
    "pad",
    "pooling",
    "positions",
    "prelu",
    "recurrent",
    "reduce",
    "reshape",
    "resize",
    "rms_norm",
    "rotary",
    "scale_channels",
    "select",
    "softmax",
    "softplus",
    "softsign",
    "space_to_depth",
    "split",
    "squeeze",
    "strided_slice",
    "swap_last",
    "take",
    "tile",
    "transpose",
    "unary",
    "unsqueeze",
    "where",
]
