"""onnxruntime's integer operators, restated as float operators between roundings (QDQ form)."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, helper

from ...layer import Array
from ...layers.weighted import per_channel
from .source import Source, attributes, name_of, pruned

_PRODUCTS = {"ConvInteger": "Conv", "MatMulInteger": "MatMul"}
# These take each input with its step and its zero, and then those of their output.
_QLINEAR = {
    **dict.fromkeys(("QLinearConv", "QLinearMatMul", "QLinearAdd", "QLinearMul", "QGemm"), 2),
    **dict.fromkeys(("QLinearSigmoid", "QLinearLeakyRelu", "QLinearSoftmax"), 1),
    **dict.fromkeys(("QLinearAveragePool", "QLinearGlobalAveragePool"), 1),
}
# These only pick among their input's values, so they give the same before rounding as after it.
_PICKING = {
    *("MaxPool", "Reshape", "Transpose", "Flatten", "Squeeze", "Unsqueeze"),
    *("Slice", "Split", "Gather", "DepthToSpace", "SpaceToDepth", "Resize"),
}


def as_qdq(source: Source) -> Source:
    """`source` without integer operators, as far as their settings are constants."""
    if not any("Linear" in node.op_type or node.op_type in _PRODUCTS for node in source.nodes):
        return source
    restated = _Restated(source)
    for node in source.nodes:
        restated.convert(node)
    return pruned(replace(source, nodes=restated.nodes, constants=restated.constants))


class _Restated:
    def __init__(self, source: Source) -> None:
        self.source = source
        self.constants = dict(source.constants)
        self.nodes: list[NodeProto] = []
        self.makers: dict[str, NodeProto] = {}
        # For each tensor that is rounded by its own range at run time, the float tensor.
        self.unrounded: dict[str, str] = {}

    def convert(self, node: NodeProto) -> None:
        kind = node.op_type
        maker = self.makers.get(next(iter(node.input), ""), NodeProto())
        if kind in _QLINEAR and not attributes(node).get("channels_last"):
            self._qlinear(node)
        elif kind == "QLinearConcat":
            parts = [self._restored(node.input[n : n + 3]) for n in range(2, len(node.input), 3)]
            self._rounded(node, "Concat", parts, node.input[:2], attributes(node))
        elif kind in _PRODUCTS:
            self._integer_product(node)
        elif kind == "DynamicQuantizeLinear" and self._only_feeds_products(node):
            self.unrounded[node.output[0]] = node.input[0]
            self.constants[node.output[1]] = np.ones((), np.float32)
        elif kind in _PICKING and maker.op_type == "QuantizeLinear" and self._has_one_step(maker):
            floats = [f"{name}#float" for name in node.output]
            self._add(kind, [maker.input[0], *node.input[1:]], floats, node.name, attributes(node))
            for before, after in zip(floats, node.output, strict=True):
                self._add(maker.op_type, [before, *maker.input[1:]], [after], "", attributes(maker))
        elif kind == "DequantizeLinear" and self._is_lookup(maker) and self._has_one_step(node):
            table = self._restored([maker.input[0], *node.input[1:]])
            self._add("Gather", [table, maker.input[1]], node.output, maker.name, attributes(maker))
        else:
            self._keep(node)

    def _qlinear(self, node: NodeProto) -> None:
        count, inputs = _QLINEAR[node.op_type], [*node.input, "", "", ""]
        kind = node.op_type.removeprefix("QLinear").removeprefix("Q")
        settings = attributes(node)
        for unused in ("channels_last", "opset"):
            settings.pop(unused, None)
        axis = 0 if kind == "Conv" or settings.get("transB") else -1
        operands = [self._restored(inputs[3 * n : 3 * n + 3], axis) for n in range(count)]
        rest = inputs[3 * count :]
        bias, grid = (rest[0], rest[1:3]) if kind == "Gemm" else (rest[2], rest[:2])
        if bias:
            if not all(name in self.constants for name in (bias, inputs[1], inputs[4])):
                self._keep(node)
                return
            step = self.constants[inputs[1]] * self.constants[inputs[4]] * settings.get("alpha", 1)
            operands.append(self._constant(self.constants[bias] * step))
        self._rounded(node, kind, operands, grid, settings)

    def _integer_product(self, node: NodeProto) -> None:
        kind, operands = _PRODUCTS[node.op_type], []
        for index, (name, zero) in enumerate(
            zip(node.input[:2], [*node.input[2:], "", ""], strict=False)
        ):
            if name in self.unrounded:
                operands.append(self.unrounded[name])
            elif name in self.constants and (not zero or zero in self.constants):
                offset = self.constants.get(zero, np.zeros(1))
                if offset.ndim == 1 and (kind == "Conv" or index == 0):
                    offset = per_channel(offset, self.constants[name].ndim if index else 2)
                operands.append(self._constant(self.constants[name].astype(np.float32) - offset))
            else:
                floats = [
                    self._new("Cast", [x], {"to": TensorProto.FLOAT}) for x in (name, zero) if x
                ]
                operands.append(self._new("Sub", floats, {}) if zero else floats[0])
        self._add(kind, operands, node.output, name_of(node), attributes(node))

    def _only_feeds_products(self, node: NodeProto) -> bool:
        """Whether its step only scales the products back, so that both may be left out."""
        rounded, step, zero = node.output
        return not set(node.output).intersection(self.source.outputs) and all(
            (reader.op_type in _PRODUCTS or not {rounded, zero}.intersection(reader.input))
            and (reader.op_type == "Mul" or step not in reader.input)
            for reader in self.source.nodes
        )

    def _is_lookup(self, node: NodeProto) -> bool:
        return node.op_type == "Gather" and node.input[0] in self.constants

    def _has_one_step(self, node: NodeProto) -> bool:
        return node.input[1] in self.constants and self.constants[node.input[1]].size == 1

    def _restored(self, inputs: Sequence[str], axis: int = 0) -> str:
        return self._new("DequantizeLinear", inputs, {"axis": axis})

    def _rounded(
        self,
        node: NodeProto,
        kind: str,
        inputs: Sequence[str],
        grid: Sequence[str],
        settings: dict[str, Any],
    ) -> None:
        """The float operator, and the rounding of its result if `grid` names a step."""
        result = f"{node.output[0]}#float" if grid[0] else node.output[0]
        self._add(kind, inputs, [result], name_of(node), settings)
        if grid[0]:
            self._add("QuantizeLinear", [result, *grid], node.output, "", {})

    def _constant(self, array: Array) -> str:
        name = f"#constant{len(self.constants)}"
        self.constants[name] = array.astype(np.float32)
        return name

    def _new(self, kind: str, inputs: Sequence[str], settings: dict[str, Any]) -> str:
        name = f"{inputs[0]}#{len(self.nodes)}"
        self._add(kind, inputs, [name], "", settings)
        return name

    def _add(
        self,
        kind: str,
        inputs: Sequence[str],
        outputs: Sequence[str],
        name: str,
        settings: dict[str, Any],
    ) -> None:
        given = list(inputs)
        while not given[-1]:
            given.pop()
        self._keep(helper.make_node(kind, given, outputs, name, **settings))

    def _keep(self, node: NodeProto) -> None:
        self.nodes.append(node)
        self.makers.update(dict.fromkeys(node.output, node))
