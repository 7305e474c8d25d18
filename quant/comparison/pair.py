"""The two models, with their inputs and outputs paired up."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from ...runtime.errors import ModelError
from ...runtime.formats.load import model_files
from ...runtime.graph import Graph
from ...runtime.layer import Array
from ...runtime.net import Model, Net, as_graph
from ..data.streams import Carry, without_states
from ..plan.decisions import with_unique_names


@dataclass(frozen=True)
class LoadedModel:
    """One of the two models, and the file that it came from, if any."""

    graph: Graph
    path: Path | None = None

    @classmethod
    def of(cls, model: "Model | LoadedModel") -> "LoadedModel":
        if isinstance(model, LoadedModel):
            return model
        return cls(as_graph(model), None if isinstance(model, Graph | Net) else Path(model))

    @property
    def size(self) -> int:
        if self.path:
            return sum(file.stat().st_size for file in model_files(self.path))
        return sum(array.nbytes for layer in self.graph for array in layer.weights.values())


@dataclass(frozen=True)
class Pair:
    float_graph: Graph
    int8_graph: Graph
    # The int8 model's name for each of the float model's inputs and of the blobs that are fetched.
    int8_names: dict[str, str]
    outputs: list[str]
    # The blobs whose values are held against each other. In place of a list of detections, whose
    # rows do not line up, come the blobs that it is made from.
    measured: list[str]
    carry: Carry = field(default_factory=dict)

    @classmethod
    def of(cls, original: LoadedModel, quantized: LoadedModel) -> Self:
        first, second = with_unique_names(original.graph), quantized.graph
        if layer := next((x for x in first if x.is_quantized), None):
            raise ModelError(
                f"{original.path or 'the float model'}: its layer {layer.name} is int8. "
                "The float model comes first: are the two swapped?"
            )
        names = _paired("inputs", first.input_names, second.input_names)
        outputs = first.output_names
        if not all(map(second.has_blob, outputs)) and all(map(first.has_blob, second.output_names)):
            # The int8 model was cut short.
            outputs = second.output_names
        theirs = outputs if all(map(second.has_blob, outputs)) else second.output_names
        names |= _paired("outputs", outputs, theirs)
        measured: dict[str, str] = {}
        for name in outputs:
            measured |= _comparable(first, name, second, names[name])
        return cls(first, second, names | measured, outputs, list(measured))

    def streaming(self, carry: Carry) -> Self:
        """The pair as it is scored: an error in a state counts where it reaches a result."""
        names = {blob: self.int8_names.get(blob, blob) for blob in carry.values()}
        if lost := [blob for blob in names.values() if not self.int8_graph.has_blob(blob)]:
            raise ModelError(f"the int8 model has no blob {lost[0]} to carry")
        outputs, measured = (without_states(x, carry) for x in (self.outputs, self.measured))
        return replace(
            self,
            int8_names=self.int8_names | names,
            outputs=outputs,
            measured=measured,
            carry=carry,
        )

    @property
    def fetched(self) -> list[str]:
        """Inner blobs come first, as stock ncnn frees them on its way to the outputs."""
        return list(dict.fromkeys([*self.measured, *self.outputs]))

    def int8_inputs(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        return {self.int8_names[name]: array for name, array in inputs.items()}


def _paired(kind: str, mine: list[str], theirs: list[str]) -> dict[str, str]:
    """By name where both models have it. Converters rename, so the rest go by their order."""
    if len(mine) != len(theirs):
        raise ModelError(
            f"the float model's {kind} are {', '.join(mine)}, but the int8 model's are "
            f"{', '.join(theirs)}. Are they the same network?"
        )
    spare = (name for name in theirs if name not in mine)
    return {name: name if name in theirs else next(spare) for name in mine}


def _comparable(first: Graph, mine: str, second: Graph, theirs: str) -> dict[str, str]:
    layers = first.producer(first.origin(mine)), second.producer(second.origin(theirs))
    if not layers[0].shape_follows_data:
        return {mine: theirs}
    if len(layers[0].inputs) != len(layers[1].inputs):
        raise layers[1].error(f"it is not the float model's {layers[0].type_name}")
    return dict(zip(layers[0].inputs, layers[1].inputs, strict=True))
