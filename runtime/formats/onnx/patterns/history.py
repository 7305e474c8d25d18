"""What a pattern can ask about the nodes before and after its own."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from onnx import NodeProto

from ...builder import Operand, Value
from ..source import attributes


class History(NamedTuple):
    """The tensors so far, the node that made each, and the nodes that read each."""

    tensors: Mapping[str, Operand]
    makers: Mapping[str, NodeProto]
    followers: Mapping[str, Sequence[NodeProto]]

    def inputs(self, name: str, *kinds: str) -> list[str]:
        """What the node that made `name` read, if it is of one of these kinds."""
        node = self.makers.get(name)
        return list(node.input) if node and node.op_type in kinds else []

    def behind(self, name: str, *kinds: str) -> str:
        """The tensor before any nodes of these kinds, and before copies."""
        while inputs := self.inputs(name, "Identity", *kinds):
            name = inputs[0]
        return name

    def setting(self, name: str, index: int, attribute: str) -> Any:
        """A list that the node that made `name` has as an input or as an attribute."""
        node = self.makers[name]
        if index >= len(node.input) or not node.input[index]:
            return attributes(node).get(attribute, [])
        x = self.tensors[node.input[index]]
        return [] if isinstance(x, Value) else np.ravel(x).tolist()

    def is_same(self, name: str, other: str) -> bool:
        """Whether the two are one computed tensor, as after a cast that changes nothing."""
        a, b = self.tensors[name], self.tensors[other]
        return isinstance(a, Value) and isinstance(b, Value) and a == b

    def scalar(self, name: str) -> float | None:
        x = self.tensors[name]
        return x.item() if isinstance(x, np.ndarray) and x.size == 1 and x.dtype != object else None
