"""The walk over an ONNX graph: each node is folded, converted, or listed as an obstacle."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto

from ...errors import ModelError
from ..builder import Builder, Inexpressible, NeedsShape, Operand, Value, as_value, finish
from ..imported import Imported
from . import operators as operators
from .feeds import Feed, free_sizes
from .folding import fold, is_random, measure
from .patterns import History, match
from .registry import OPERATORS, convert_node
from .source import MALFORMED, Source, attributes, initializers, name_of, operator_of, reads

# Whole numbers are held as floats. That is right until something computes with them.
_KEEPING_INTEGERS = {"Identity", "Transpose", "Reshape", "Squeeze", "Unsqueeze", "Slice", "Gather"}
_WIDE_INTEGERS = (TensorProto.INT32, TensorProto.INT64)
_MEASURING = ("Shape", "Size")
_UNSUPPORTED = "ncnn has no such operator"


class Unconvertible(ModelError):
    """Nodes stand in the way. With `needs_shape`, a fixed input size would clear some."""

    def __init__(self, message: str, needs_shape: bool = False) -> None:
        super().__init__(message)
        self.needs_shape = needs_shape


def convert(source: Source, feeds: Sequence[Feed], release: int) -> Imported:
    walk = _Walk(source, feeds, release)
    walk.run(source.nodes)
    if walk.obstacles:
        raise walk.refusal()
    try:
        outputs = {}
        for name in source.outputs:
            x = walk.tensors[name]
            if isinstance(x, np.ndarray) and x.dtype == object:
                raise NeedsShape
            outputs[name] = as_value(walk.builder, x)
        graph = finish(walk.builder, outputs, is_batched(feeds))
    except Inexpressible as error:
        raise Unconvertible(f"its outputs: {error}", isinstance(error, NeedsShape)) from None
    scopes = walk.builder.scopes.items()
    types = {name: walk.types[scope] for name, scope in scopes if scope in walk.types}
    return Imported(graph, source_types=types)


def is_batched(feeds: Iterable[Feed]) -> bool:
    return any(len(feed.axes) < len(feed.shape) for feed in feeds)


class _Walk:
    def __init__(self, source: Source, feeds: Sequence[Feed], release: int) -> None:
        self.source = source
        self.builder = Builder(release)
        # The operator type of each converted node, by its name.
        self.types: dict[str, str] = {}
        self.tensors: dict[str, Any] = dict(source.constants)
        self.makers: dict[str, NodeProto] = {}
        self.integers = {feed.name for feed in feeds if feed.dtype not in (np.float32, bool)}
        # The tensors that depend on the inputs' values, converted or not.
        self.computed = {feed.name for feed in feeds}
        self.obstacles: list[tuple[NodeProto, str]] = []
        self.needs_shape = False
        # The converted tensors that nodes which were not converted read.
        self.frontier: dict[str, None] = {}
        self.readers = Counter(source.outputs)
        self.followers: dict[str, list[NodeProto]] = {}
        for node in source.nodes:
            for name in reads(node):
                self.followers.setdefault(name, []).append(node)
            self.readers.update(reads(node) if node.op_type not in _MEASURING else ())
        for name in source.outputs:
            # As an output, the tensor is needed whole.
            self.followers.pop(name, None)
        free = free_sizes()
        for feed in feeds:
            self.tensors[feed.name] = self.builder.input(feed.name, feed.sizes(free), feed.axes)

    def run(self, nodes: Iterable[NodeProto]) -> None:
        for node in nodes:
            if self._is_computed(node):
                self.computed.update(node.output)
            known = [name for name in reads(node) if name in self.tensors]
            if len(known) == len(reads(node)):
                try:
                    self._record(node, self._results(node))
                    continue
                except (ModelError, *MALFORMED) as error:
                    self.needs_shape |= isinstance(error, NeedsShape)
                    malformed = "" if isinstance(error, ModelError) else "it is malformed: "
                    self.obstacles.append((node, f"{malformed}{error}"))
            elif operator_of(node) not in (*OPERATORS, "If") and self._is_computed(node):
                self.obstacles.append((node, _UNSUPPORTED))
            for name in known:
                if isinstance(self.tensors[name], Value) and name in self.makers:
                    self.frontier[name] = None

    def refusal(self) -> Unconvertible:
        names: dict[tuple[str, str], list[str]] = {}
        for node, reason in self.obstacles:
            names.setdefault((operator_of(node), reason), []).append(name_of(node))
        lines = [f"{len(self.obstacles)} node(s) cannot be converted:"]
        lines += [f"  {kind}: {why}: {', '.join(nodes)}" for (kind, why), nodes in names.items()]
        if self.needs_shape:
            lines.append("Fix the input size with --shape W,H,C.")
        elif self.frontier:
            lines.append(f"To end the model before them, use --outputs {','.join(self.frontier)}")
        return Unconvertible("\n".join(lines), self.needs_shape)

    def _is_computed(self, node: NodeProto) -> bool:
        return node.op_type not in _MEASURING and not self.computed.isdisjoint(reads(node))

    def _results(self, node: NodeProto) -> Sequence[Operand]:
        kind = operator_of(node)
        inputs = [self.tensors[name] if name else None for name in node.input]
        if kind in _MEASURING:
            return [measure(node, self.tensors[node.input[0]].shape)]
        if kind == "If" and not isinstance(inputs[0], Value):
            return self._branch(node, bool(inputs[0]))
        computed = any(isinstance(self.tensors[name], Value) for name in reads(node))
        if not computed and not is_random(node):
            return fold(node, self.tensors, self.source.opset)
        if kind not in OPERATORS:
            raise Inexpressible(_UNSUPPORTED)
        from_integers = not self.integers.isdisjoint(node.input)
        if from_integers and kind == "Cast" and attributes(node)["to"] in _WIDE_INTEGERS:
            self.integers.update(node.output)
            return [self.tensors[node.input[0]]]
        if from_integers and kind not in (*_KEEPING_INTEGERS, "Cast", "DequantizeLinear"):
            raise Inexpressible("ncnn has no integer arithmetic")
        self.builder.scope = name_of(node)
        self.types[name_of(node)] = node.op_type
        if matched := match(node, History(self.tensors, self.makers, self.followers)):
            return [matched]
        used = [self.readers[name] > 0 for name in node.output]
        outputs = convert_node(self.builder, node, inputs, used, self.source.opset)
        if kind in ("ArgMax", "ArgMin") or (from_integers and kind in _KEEPING_INTEGERS):
            self.integers.update(node.output)
        return outputs

    def _branch(self, node: NodeProto, condition: bool) -> list[Operand]:
        graph = attributes(node)["then_branch" if condition else "else_branch"]
        self.tensors |= initializers(graph)
        self.readers.update(item.name for item in graph.output)
        self.readers.update(name for inner in graph.node for name in reads(inner))
        for inner in graph.node:
            self._record(inner, self._results(inner))
        return [self.tensors[item.name] for item in graph.output]

    def _record(self, node: NodeProto, results: Sequence[Operand]) -> None:
        for name in node.output[len(results) :]:
            if name and self.readers[name]:
                raise Inexpressible(f"ncnn cannot give its output {name}")
        for name, x in zip(node.output, results, strict=False):
            if name:
                self.tensors[name], self.makers[name] = x, node
                if isinstance(x, Value):
                    self.builder.label(x, name, self.readers[name])
