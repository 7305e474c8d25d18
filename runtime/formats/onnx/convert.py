"""The walk over an ONNX graph: each node is folded, converted, or listed as an obstacle."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from onnx import NodeProto, checker, shape_inference

from ...errors import ModelError
from ...graph import Graph
from ..builder import Builder, Inexpressible, NeedsShape, Operand, Value, as_value, finish
from . import operators as operators
from .feeds import Feed, free_sizes
from .folding import SHAPE_OPERATORS, fold, measure
from .patterns import History, match
from .registry import OPERATORS, convert_node
from .source import Source, attributes, initializers, name_of, operator_of, reads

# An input of whole numbers is fed as floats. That is right until something computes with it.
_KEEPING_INTEGERS = {"Identity", "Transpose", "Reshape", "Squeeze", "Unsqueeze", "Slice", "Gather"}
_UNSUPPORTED = "ncnn has no such operator"
# What a node with senseless inputs or attributes makes NumPy, onnx or its converter raise.
_MALFORMED = (
    *(ValueError, TypeError, LookupError, ArithmeticError, MemoryError),
    *(checker.ValidationError, shape_inference.InferenceError),
)


class Unconvertible(ModelError):
    """Nodes stand in the way. With `needs_shape`, a fixed input size would clear some."""

    def __init__(self, message: str, needs_shape: bool = False) -> None:
        super().__init__(message)
        self.needs_shape = needs_shape


def convert(source: Source, feeds: Sequence[Feed]) -> Graph:
    walk = _Walk(source, feeds)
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
    return graph


def is_batched(feeds: Iterable[Feed]) -> bool:
    return any(len(feed.axes) < len(feed.shape) for feed in feeds)


class _Walk:
    def __init__(self, source: Source, feeds: Sequence[Feed]) -> None:
        self.source = source
        self.builder = Builder()
        self.tensors: dict[str, Any] = dict(source.constants)
        self.makers: dict[str, NodeProto] = {}
        self.integers = {feed.name for feed in feeds if feed.dtype.kind not in "fb"}
        self.obstacles: list[tuple[NodeProto, str]] = []
        self.needs_shape = False
        # The converted tensors that nodes which were not converted read.
        self.frontier: dict[str, None] = {}
        self.readers = Counter(source.outputs)
        for node in source.nodes:
            self.readers.update(reads(node) if node.op_type != "Shape" else ())
        free = free_sizes()
        for feed in feeds:
            self.tensors[feed.name] = self.builder.input(feed.name, feed.sizes(free), feed.axes)

    def run(self, nodes: Iterable[NodeProto]) -> None:
        for node in nodes:
            known = [name for name in reads(node) if name in self.tensors]
            if len(known) == len(reads(node)):
                try:
                    self._record(node, self._results(node))
                    continue
                except (ModelError, *_MALFORMED) as error:
                    self.needs_shape |= isinstance(error, NeedsShape)
                    malformed = "" if isinstance(error, ModelError) else "it is malformed: "
                    self.obstacles.append((node, f"{malformed}{error}"))
            elif operator_of(node) not in {*OPERATORS, *SHAPE_OPERATORS} and not self.needs_shape:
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

    def _results(self, node: NodeProto) -> Sequence[Operand]:
        kind = operator_of(node)
        inputs = [self.tensors[name] if name else None for name in node.input]
        if kind in ("Shape", "Size"):
            return [measure(node, self.tensors[node.input[0]].shape)]
        if kind == "If" and not isinstance(inputs[0], Value):
            return self._branch(node, bool(inputs[0]))
        computed = any(isinstance(self.tensors[name], Value) for name in reads(node))
        if not computed and not kind.startswith(("Random", "Bernoulli", "Multinomial")):
            return fold(node, self.tensors, self.source.opset)
        if kind not in OPERATORS:
            raise Inexpressible(_UNSUPPORTED)
        self.builder.scope = name_of(node)
        results = match(node, History(self.tensors, self.makers))
        outputs = (
            [results] if results else convert_node(self.builder, node, inputs, self.source.opset)
        )
        if kind != "Cast" and not self.integers.isdisjoint(node.input):
            if kind not in _KEEPING_INTEGERS:
                raise Inexpressible("ncnn has no integer tensors")
            self.integers.update(node.output)
        return outputs

    def _branch(self, node: NodeProto, condition: bool) -> list[Operand]:
        graph = attributes(node)["then_branch" if condition else "else_branch"]
        self.tensors |= initializers(graph)
        for inner in graph.node:
            self.readers.update(reads(inner))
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
