"""An ONNX file as a list of nodes and a dictionary of constants."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.inliner
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto, helper
from onnx.external_data_helper import uses_external_data

from ...errors import DataError, ModelError, suggestion
from ...files import StrPath, read_bytes
from ...layer import Array

MAX_FILE_BYTES = 2**31
STANDARD_DOMAINS = ("", "ai.onnx")
FLOAT_TYPES = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.DOUBLE)
WIDE_INTEGERS = (TensorProto.INT32, TensorProto.INT64)
# What senseless types, names or attributes make NumPy, onnx or an operator's converter raise.
MALFORMED = (
    *(ValueError, TypeError, LookupError, ArithmeticError, AttributeError),
    *(onnx.checker.ValidationError, onnx.shape_inference.InferenceError, onnx.defs.SchemaError),
)


@dataclass(frozen=True)
class Source:
    """What the outputs need of a model, with the nodes in running order."""

    nodes: list[NodeProto]
    constants: dict[str, Array]
    inputs: list[ValueInfoProto]
    outputs: list[str]
    opset: int


def onnx_files(path: StrPath) -> list[Path]:
    """The .onnx and its external data."""
    tensors = filter(uses_external_data, parse_file(path).graph.initializer)
    entries = (entry for tensor in tensors for entry in tensor.external_data)
    places = {str(entry.value) for entry in entries if entry.key == "location"}
    return [Path(path), *(Path(path).parent / place for place in sorted(places))]


def load_model(path: StrPath) -> ModelProto:
    model = parse_file(path)
    try:
        # onnx refuses locations outside this folder.
        onnx.load_external_data_for_model(model, str(Path(path).parent))
    except (OSError, *MALFORMED) as error:
        raise ModelError(f"{path}: cannot read its external data: {error}") from None
    return model


def parse_file(path: StrPath) -> ModelProto:
    if Path(path).is_file() and Path(path).stat().st_size > MAX_FILE_BYTES:
        raise ModelError(f"{path}: an .onnx file holds at most 2 GB")
    try:
        model = onnx.load_model_from_string(read_bytes(path))
    except DecodeError:
        model = ModelProto()
    if not model.graph.output or not model.opset_import:
        raise ModelError(f"{path}: not an ONNX model, or one that was cut short")
    return model


def read_source(model: ModelProto, outputs: Sequence[str] | None = None) -> Source:
    opset = max((o.version for o in model.opset_import if o.domain in STANDARD_DOMAINS), default=1)
    if model.functions:
        model = onnx.inliner.inline_local_functions(model)
    graph = model.graph
    constants = initializers(graph)
    nodes = []
    for node in graph.node:
        if node.domain == "com.microsoft" and node.op_type.lower().endswith("quantizelinear"):
            # onnxruntime's copies of QuantizeLinear and DequantizeLinear.
            nodes.append(helper.make_node(node.op_type, node.input, node.output, node.name))
            nodes[-1].attribute.extend(node.attribute)
        elif node.op_type == "Constant" and node.output and "value" in (values := attributes(node)):
            constants[node.output[0]] = values["value"]
        else:
            nodes.append(node)
    inputs = [item for item in graph.input if item.name not in constants]
    names = [item.name for item in graph.output]
    if outputs:
        known = [name for node in nodes for name in node.output]
        for name in outputs:
            if name not in known:
                raise DataError(f"the model has no tensor {name}{suggestion(name, known)}")
        names = list(outputs)
    return pruned(Source(nodes, constants, inputs, list(dict.fromkeys(names)), opset))


def pruned(source: Source) -> Source:
    """`source` without what its outputs do not need, and sorted if its exporter did not."""
    makers = {name: i for i, node in enumerate(source.nodes) for name in node.output if name}
    given = {*source.constants, *(item.name for item in source.inputs)}
    needs: dict[int, set[int]] = {}
    read, pending = set(source.outputs), list(source.outputs)
    while pending:
        name = pending.pop()
        if name not in given and name not in makers:
            raise ModelError(f"no node makes the tensor {name}")
        if name in makers and makers[name] not in needs:
            names = reads(source.nodes[makers[name]])
            needs[makers[name]] = {makers[item] for item in names if item in makers}
            read.update(names)
            pending += names
    order = sorted(needs)
    if any(earlier >= index for index in order for earlier in needs[index]):
        try:
            order = list(TopologicalSorter(needs).static_order())
        except CycleError as error:
            raise ModelError(f"{describe(source.nodes[error.args[1][0]])} is in a cycle") from None
    inputs = [item for item in source.inputs if item.name in read]
    return replace(source, nodes=[source.nodes[index] for index in order], inputs=inputs)


def initializers(graph: GraphProto) -> dict[str, Array]:
    return {tensor.name: _to_array(tensor) for tensor in graph.initializer}


def widened(array: Array) -> Array:
    """Floats of any width as float32, in which ncnn computes."""
    if array.dtype.name in ("float16", "bfloat16", "float64"):
        with np.errstate(over="ignore"):
            return array.astype(np.float32)
    return array


def attributes(node: NodeProto) -> dict[str, Any]:
    values = {}
    for attribute in node.attribute:
        value = helper.get_attribute_value(attribute)
        if isinstance(value, TensorProto):
            value = _to_array(value)
        elif attribute.strings:
            value = [item.decode(errors="replace") for item in value]
        values[attribute.name] = value.decode(errors="replace") if type(value) is bytes else value
    return values


def reads(node: NodeProto) -> list[str]:
    """The tensors that a node reads, those that its subgraphs take from outside included."""
    return [name for name in (*node.input, *_captured(node)) if name]


def name_of(node: NodeProto) -> str:
    return node.name or next(filter(None, node.output), node.op_type)


def operator_of(node: NodeProto) -> str:
    return node.op_type if node.domain in STANDARD_DOMAINS else f"{node.domain}.{node.op_type}"


def describe(node: NodeProto) -> str:
    return f"node {name_of(node)} ({operator_of(node)})"


def _captured(node: NodeProto) -> Iterator[str]:
    for graph in (attribute.g for attribute in node.attribute if attribute.HasField("g")):
        own = {item.name for item in graph.input} | {item.name for item in graph.initializer}
        own.update(name for inner in graph.node for name in inner.output)
        yield from (name for inner in graph.node for name in reads(inner) if name not in own)


def _to_array(tensor: TensorProto) -> Array:
    try:
        return widened(onnx.numpy_helper.to_array(tensor))
    except MALFORMED as error:
        raise ModelError(f"the tensor {tensor.name} is damaged: {error}") from None
