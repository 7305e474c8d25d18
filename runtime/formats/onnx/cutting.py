"""Starting a model at inner tensors, and fixing inputs to constants."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from onnx import (
    ModelProto,
    NodeProto,
    TensorProto,
    ValueInfoProto,
    helper,
    numpy_helper,
    shape_inference,
)

from ...errors import DataError, suggestion
from ...files import StrPath
from ...layer import Array
from ..builder import ncnn_name
from ..imported import Constants, constant_in_shape, constants_by_name
from .source import Source, load_model, pruned, widened


def start_at(source: Source, model: ModelProto, names: Sequence[str]) -> Source:
    """`source` with these tensors as inputs. Other inputs stay if the outputs still need them."""
    inputs = {item.name: item for item in source.inputs}
    made = [name for node in source.nodes for name in node.output]
    for name in names:
        if name not in made and name not in inputs:
            hint = suggestion(name, made)
            raise DataError(f"the model's outputs depend on no tensor {name}{hint}")
    types = {item.name: item for item in shape_inference.infer_shapes(model).graph.value_info}
    nodes = []
    for node in source.nodes:
        nodes.append(twin := NodeProto())
        twin.CopyFrom(node)
        twin.output[:] = [f"{name}#cut" if name in names else name for name in node.output]
    chosen = {
        name: inputs.get(name)
        or types.get(name)
        or helper.make_tensor_value_info(name, TensorProto.FLOAT, None)
        for name in names
    }
    return pruned(replace(source, nodes=nodes, inputs=list((chosen | inputs).values())))


def fix_inputs(source: Source, values: Constants) -> Source:
    """`source` with these inputs as constants."""
    items = {ncnn_name(item.name): item for item in source.inputs}
    named = {ncnn_name(name): value for name, value in values.items()}
    fixed = constants_by_name(named, list(items))
    others = [item for name, item in items.items() if name not in fixed]
    constants, nodes = dict(source.constants), []
    for name, value in fixed.items():
        item = items[name]
        tensor = item.type.tensor_type
        dtype = widened(np.empty(0, helper.tensor_dtype_to_np_dtype(tensor.elem_type))).dtype
        if dtype.kind != "f" and (value.astype(dtype) != value).any():
            raise DataError(f"the input {name} is of type {dtype}, and cannot be {value.tolist()}")
        value = value.astype(dtype)
        shape = [dim.dim_value if dim.dim_value > 0 else None for dim in tensor.shape.dim]
        if None in shape and value.size == 1 and (filling := _filling(item, others, value)):
            nodes += filling
            continue
        # As in an input that is fed, a first axis that varies is the batch.
        if len(shape) > 1 or value.size == 1:
            shape[:1] = [dim or 1 for dim in shape[:1]]
        constants[item.name] = constant_in_shape(name, value, shape)
    return pruned(replace(source, nodes=nodes + source.nodes, constants=constants, inputs=others))


def _filling(
    item: ValueInfoProto, others: Sequence[ValueInfoProto], value: Array
) -> list[NodeProto]:
    """Nodes that give `item` the shape of another input, whose sizes have the same names."""
    for other in others:
        dims = other.type.tensor_type.shape.dim
        if dims == item.type.tensor_type.shape.dim and all(
            d.dim_value or d.dim_param for d in dims
        ):
            shape, fill = f"{item.name}#shape", numpy_helper.from_array(value.reshape(1))
            return [
                helper.make_node("Shape", [other.name], [shape]),
                helper.make_node("ConstantOfShape", [shape], [item.name], value=fill),
            ]
    return []


def table_before_top_k(path: StrPath) -> str | None:
    """The candidates among which a detector without NMS picks: what it splits just before."""
    nodes = load_model(path).graph.node
    kinds = [node.op_type for node in nodes]
    before = nodes[: kinds.index("TopK")] if "TopK" in kinds else []
    return next((node.input[0] for node in reversed(before) if node.op_type == "Split"), None)
