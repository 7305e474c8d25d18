"""What every reader of a model is told, and what it gives back."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ..errors import DataError, suggestion
from ..graph import Graph
from ..layer import Array, Shape
from ..layers.axes import AXIS_LETTERS
from ..layers.wiring import Input, Split

# Shapes in ncnn's order without a batch axis: by input name, or bare for a model with one input.
Shapes = Mapping[str, Sequence[int]] | Sequence[int]


class StoredScales(NamedTuple):
    """A layer's int8 scales as ncnn has them: one per output channel or group, and the input's."""

    weight: Array
    input: float


@dataclass
class Imported:
    """A float graph, with what its user should be told about the conversion."""

    graph: Graph
    notes: list[str] = field(default_factory=list)
    # By layer name, the scales of an already quantized model that ncnn can run safely.
    scales: dict[str, StoredScales] = field(default_factory=dict)
    # By layer name, the type of the source model's operator that it came from, such as Gemm.
    source_types: dict[str, str] = field(default_factory=dict)
    # What the check of a conversion found: the largest error as a share of its output's peak.
    difference: float | None = None


def shapes_by_name(shapes: Shapes | None, inputs: Sequence[str]) -> dict[str, Shape]:
    if not shapes:
        return {}
    if not isinstance(shapes, Mapping):
        if len(inputs) != 1:
            raise DataError(f"the model has the inputs {', '.join(inputs)}: name each shape's")
        shapes = {inputs[0]: shapes}
    for name, shape in shapes.items():
        if name not in inputs:
            raise DataError(f"the model has no input {name}{suggestion(name, inputs)}")
        if not 1 <= len(shape) <= 4 or min(shape) < 1:
            raise DataError(f"the shape of {name} must be 1 to 4 positive sizes, not {shape}")
    return {name: tuple(shape) for name, shape in shapes.items()}


def input_layer(name: str, blob: str, shape: Shape) -> Input:
    """An Input that states `shape`, unless that is empty."""
    sizes = dict(zip(AXIS_LETTERS.get(len(shape), ""), shape, strict=True))
    return Input(name, [], [blob], None, **sizes)


def cut(graph: Graph, outputs: Sequence[str]) -> Graph:
    """A copy with only the layers that `outputs` need."""
    result = Graph(layer.copy() for layer in graph.needed_for(outputs))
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
