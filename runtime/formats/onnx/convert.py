"""The walk over an ONNX graph: each node is folded, converted, or listed as an obstacle."""

from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from onnx import NodeProto

from ...errors import ModelError, counted
from ..builder import (
    Builder,
    Inexpressible,
    NeedsShape,
    Operand,
    Value,
    as_numbers,
    as_value,
    embedding,
    finish,
    ncnn_name,
)
from ..imported import Imported
from . import operators as operators
from .feeds import Feed, free_sizes, is_view, shape_advice
from .folding import fold, is_random, measure, size_type
from .number_types import result_type, type_of
from .patterns import PATTERNS, History, match
from .registry import OPERATORS, convert_node
from .source import MALFORMED, Source, attributes, initializers, name_of, operator_of, reads

_MEASURING = ("Shape", "Size")
# An input of up to this many values may be a setting, such as a sample rate or an image size.
_FEW = 8
_UNSUPPORTED = "ncnn has no such operator"


class Unconvertible(ModelError):
    """The model cannot be converted for these inputs."""


def convert(
    source: Source, feeds: Sequence[Feed], release: int, exact_masks: bool = False
) -> Imported:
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
            outputs[name] = as_value(walk.builder, as_numbers(x))
        graph = finish(walk.builder, outputs, is_batched(feeds), exact_masks)
    except Inexpressible as error:
        advice = shape_advice(feeds) if isinstance(error, NeedsShape) else ""
        raise Unconvertible(f"its outputs: {error}. {advice}".strip()) from None
    scopes = walk.builder.scopes.items()
    types = {name: walk.operators[scope] for name, scope in scopes if scope in walk.operators}
    return Imported(graph, source_types=types)


def is_batched(feeds: Iterable[Feed]) -> bool:
    return any(len(feed.axes) < len(feed.shape) for feed in feeds)


class _Walk:
    def __init__(self, source: Source, feeds: Sequence[Feed], release: int) -> None:
        self.source = source
        self.builder = Builder(release)
        # The operator type of each converted node, by its name.
        self.operators: dict[str, str] = {}
        self.tensors: dict[str, Any] = dict(source.constants)
        self.makers: dict[str, NodeProto] = {}
        self.feeds = feeds
        self.types = {feed.name: type_of(feed.dtype) for feed in feeds}
        # For each tensor that depends on the inputs' values, converted or not, those inputs.
        self.origins = {feed.name: {feed.name} for feed in feeds}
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
        # Token ids are looked up first, so that whatever needs their count can read it there.
        for feed in feeds:
            for name, table in feed.lookups.items():
                self.builder.scope = name
                with suppress(Inexpressible):
                    embedding(self.tensors[feed.name], table)

    def run(self, nodes: Iterable[NodeProto]) -> None:
        for node in nodes:
            if origins := self._origins(node):
                self.origins.update(dict.fromkeys(node.output, origins))
            known = [name for name in reads(node) if name in self.tensors]
            if len(known) == len(reads(node)):
                try:
                    self._record(node, self._results(node))
                    continue
                except (ModelError, *MALFORMED) as error:
                    self.needs_shape |= isinstance(error, NeedsShape) or self._reads_sizes(node)
                    malformed = "" if isinstance(error, ModelError) else "it is malformed: "
                    self.obstacles.append((node, f"{malformed}{error}"))
            elif operator_of(node) not in (*OPERATORS, *PATTERNS, "If") and origins:
                self.obstacles.append((node, _UNSUPPORTED))
            for name in known:
                if isinstance(self.tensors[name], Value) and name in self.makers:
                    self.frontier[name] = None

    def refusal(self) -> Unconvertible:
        names: dict[tuple[str, str], list[str]] = {}
        for node, reason in self.obstacles:
            names.setdefault((operator_of(node), reason), []).append(name_of(node))
        lines = [f"{counted(len(self.obstacles), 'node')} cannot be converted:"]
        lines += [f"  {kind}: {why}: {', '.join(nodes)}" for (kind, why), nodes in names.items()]
        if settings := self._settings():
            options = " ".join(f"--constant {ncnn_name(name)}=VALUE" for name in settings)
            lines.append(f"If an input is a setting, fix it with {options}")
        if self.needs_shape:
            lines.append(shape_advice(self.feeds))
        elif self.frontier and not settings:
            lines.append(f"To end the model before them, use --outputs {','.join(self.frontier)}")
        return Unconvertible("\n".join(lines))

    def _settings(self) -> list[str]:
        """The inputs of a few values that alone decide something which an obstacle reads."""
        small = {
            feed.name
            for feed in self.feeds
            if len(feed.shape) < 2 and all(dim and dim <= _FEW for dim in feed.shape)
        }
        read = (self.origins.get(name, set()) for node, _ in self.obstacles for name in reads(node))
        found = {name for origins in read if origins <= small for name in origins}
        return sorted(found) if len(found) < len(self.feeds) else []

    def _reads_sizes(self, node: NodeProto) -> bool:
        """Whether it reads a tensor that would be a constant at a fixed input size."""
        computed = (name for name in reads(node) if isinstance(self.tensors[name], Value))
        return any(name not in self.origins for name in computed)

    def _origins(self, node: NodeProto) -> set[str]:
        if node.op_type in _MEASURING:
            return set()
        return {feed for name in reads(node) for feed in self.origins.get(name, ())}

    def _type(self, name: str) -> str:
        x = self.tensors.get(name)
        if not isinstance(x, np.ndarray):
            return self.types.get(name, "float")
        return size_type(x) if x.dtype == object else type_of(x.dtype)

    def _results(self, node: NodeProto) -> Sequence[Operand]:
        kind = operator_of(node)
        inputs = [self.tensors[name] if name else None for name in node.input]
        if kind in _MEASURING:
            return [measure(node, self.tensors[node.input[0]].shape)]
        if kind == "If":
            if isinstance(inputs[0], Value):
                raise Inexpressible("ncnn cannot branch on a value that is computed")
            return self._branch(node, bool(inputs[0]))
        computed = any(isinstance(self.tensors[name], Value) for name in reads(node))
        if not computed and not is_random(node):
            try:
                return fold(node, self.tensors, self.source.opset)
            except NeedsShape:
                # It may still be computed at run time.
                if kind not in OPERATORS:
                    raise
        self.builder.scope = name_of(node)
        self.operators[name_of(node)] = node.op_type
        types = [self._type(name) for name in node.input]
        if kind in OPERATORS:
            self.types.update(dict.fromkeys(node.output, result_type(node, types)))
        if not is_view(node):
            looked_up = {"Gather": 1, "RotaryEmbedding": 3}.get(kind)
            inputs = [x if n == looked_up else as_numbers(x) for n, x in enumerate(inputs)]
        matched = match(node, History(self.tensors, self.makers, self.followers))
        if matched is not None:
            return [matched]
        if kind not in OPERATORS:
            raise Inexpressible(_UNSUPPORTED)
        used = [self.readers[name] > 0 for name in node.output]
        return convert_node(self.builder, node, inputs, types, used, self.source.opset)

    def _branch(self, node: NodeProto, condition: bool) -> list[Operand]:
        graph = attributes(node)["then_branch" if condition else "else_branch"]
        self.tensors |= initializers(graph)
        self.readers.update(item.name for item in graph.output)
        self.readers.update(name for inner in graph.node for name in reads(inner))
        for inner in graph.node:
            self._record(inner, self._results(inner))
        for name, item in zip(node.output, graph.output, strict=True):
            self.types[name] = self._type(item.name)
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
