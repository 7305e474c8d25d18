"""Groups of nodes that one ncnn layer does better.

A pattern is tried at its last node. The layers of the earlier ones are dropped if unused.
Activations, attention and shuffles need no pattern: the builder recognises them.
"""

from collections.abc import Callable

from onnx import NodeProto

from ...builder import Operand
from . import images, transformers
from .history import History

__all__ = ["PATTERNS", "History", "match"]

PATTERNS: dict[str, tuple[Callable[[NodeProto, History], Operand | None], ...]] = {
    "Add": (images.prelu, transformers.rotary),
    "Concat": (images.focus,),
    "Div": (transformers.norm,),
    "Expand": (images.needless_expand,),
    "GatherElements": (transformers.gather_along_one_axis,),
    "GatherND": (transformers.gather_along_one_axis,),
    "IsNaN": (transformers.never_nan,),
    "Mul": (transformers.norm,),
    "Where": (transformers.masked_fill,),
}


def match(node: NodeProto, history: History) -> Operand | None:
    for pattern in PATTERNS.get(node.op_type, ()):
        if (result := pattern(node, history)) is not None:
            return result
    return None
