"""Taking a part of an ncnn graph: between given blobs, and with some inputs fixed."""

from collections.abc import Sequence

import numpy as np

from ..errors import DataError
from ..graph import Graph
from ..layers.axes import AXIS_LETTERS
from ..layers.joining import MemoryData
from ..layers.wiring import Input, Split
from .imported import Constants, constant_in_shape, constants_by_name, input_layer


def cut(graph: Graph, outputs: Sequence[str], inputs: Sequence[str] = ()) -> Graph:
    """A copy with only the layers that `outputs` need, when `inputs` are given."""
    for blob in inputs:
        # This raises for a name that the model lacks.
        graph.producer(blob)
    starts = [blob for blob in dict.fromkeys(inputs) if blob not in graph.input_names]
    result = Graph(input_layer(graph.unused_name(f"{blob}_input"), blob, ()) for blob in starts)
    for layer in graph.needed_for(outputs, known=starts):
        twin = layer.copy()
        if isinstance(layer, Split):
            twin.outputs = [blob for blob in layer.outputs if blob not in starts]
        elif both := set(starts).intersection(layer.outputs):
            raise DataError(f"{min(both)} cannot be an input: layer {layer.name} is still needed")
        result.append(twin)
    for blob in starts:
        if not result.consumers(blob):
            raise DataError(f"the model's outputs do not depend on {blob}")
    for layer in result:
        if isinstance(layer, Split):
            used = [blob for blob in layer.outputs if blob in outputs or result.consumers(blob)]
            result.replace(layer, Split(layer.name, layer.inputs, used))
    for blob in outputs:
        if result.consumers(blob) and blob not in result.input_names:
            # An output is a blob that nothing reads, so the readers get a copy.
            shared = result.unused_name(f"{blob}_shared")
            result.rename_blob(blob, shared)
            result.append(Split(result.unused_name(f"{blob}_output"), [shared], [blob]))
    return result


def fix_inputs(graph: Graph, values: Constants) -> None:
    """Put a constant in the place of each of these inputs, in the shape that the input states."""
    for name, value in constants_by_name(values, graph.input_names).items():
        old = graph.producer(name)
        assert isinstance(old, Input)
        if len(old.outputs) > 1:
            raise DataError(f"{name} cannot be a constant: layer {old.name} has other blobs too")
        data = constant_in_shape(name, value, old.shape or (value.size,)).astype(np.float32)
        if any(layer.type_name == "Embed" for layer in graph.readers(name)):
            data = data.astype(np.int32).view(np.float32)
        sizes = dict(zip(AXIS_LETTERS[data.ndim], data.shape, strict=True))
        constant = MemoryData(old.name, [], [name], None, **sizes)
        constant.weights = {weight.name: data for weight in constant.weight_layout()}
        graph.replace(old, constant)
