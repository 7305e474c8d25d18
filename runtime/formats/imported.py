"""What every reader of a model is told, and what it gives back."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ..errors import DataError, counted, suggestion
from ..graph import Graph
from ..layer import Array, Shape
from ..layers.axes import AXIS_LETTERS
from ..layers.wiring import Input

# Shapes in ncnn's order without a batch axis: by input name, or bare for a model with one input.
Shapes = Mapping[str, Sequence[int]] | Sequence[int]
# Values by input name: one number for all of the input, or a number for each place in it.
Constants = Mapping[str, ArrayLike]


class Trial(NamedTuple):
    """Inputs, a quantized model's outputs for them, and how far its rounding moves each (RMS)."""

    inputs: dict[str, Array]
    outputs: dict[str, Array]
    noise: dict[str, float]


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
    # With stored scales, what the int8 graph that is made with them should give.
    trials: list[Trial] = field(default_factory=list)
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


def constants_by_name(values: Constants, inputs: Sequence[str]) -> dict[str, Array]:
    for name in values:
        if name not in inputs:
            raise DataError(f"the model has no input {name}{suggestion(name, inputs)}")
    return {name: np.asarray(value, np.float64) for name, value in values.items()}


def constant_in_shape(name: str, value: Array, shape: Sequence[int | None]) -> Array:
    """`value` as the input `name`. One size may be open, if `value` lists all the numbers."""
    if value.size == 1 and None not in shape:
        return np.full([dim or 1 for dim in shape], value.item(), value.dtype)
    if value.size > 1:
        with suppress(ValueError):
            return value.reshape([dim or -1 for dim in shape])
    wanted = ",".join(str(dim or "any") for dim in shape[::-1]) or "1"
    raise DataError(
        f"the input {name} has the shape {wanted}: {counted(value.size, 'value')} cannot fill it"
    )


def input_layer(name: str, blob: str, shape: Shape) -> Input:
    """An Input that states `shape`, unless that is empty."""
    sizes = dict(zip(AXIS_LETTERS.get(len(shape), ""), shape, strict=True))
    return Input(name, [], [blob], None, **sizes)
