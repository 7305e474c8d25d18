"""What a model is made of: shapes, work, bytes and precision, layer by layer."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from ...runtime.graph import Graph
from ...runtime.json_files import to_json
from ...runtime.layer import Layer, Shape
from ...runtime.layers.blocks import BlockQuantizable
from ...runtime.layers.wiring import Input, Split
from ...runtime.net import Net
from ...runtime.shapes import int8_blobs
from ..analysis.costs import int8_share, multiply_adds
from .columns import format_table

# It goes up when a field of the JSON changes its meaning or goes away, not when one is added.
VERSION = 1


@dataclass(frozen=True)
class LayerFacts:
    name: str
    type: str
    inputs: list[str]
    # None where the shape depends on an input size that is not known, or on the data.
    outputs: dict[str, Shape | None]
    multiply_adds: int
    # Of its weights in memory, where fp16 from the file has become float32.
    bytes: int
    # "float", "int8", or for weights in blocks "4-bit", "6-bit" or "8-bit".
    precision: str
    # It turns floats into int8 before its work, and its results into floats after it.
    quantizes: bool
    dequantizes: bool

    @property
    def flow(self) -> str:
        before = "float > " if self.quantizes else ""
        return before + self.precision + (" > float" if self.dequantizes else "")


@dataclass(frozen=True)
class Inspection:
    inputs: dict[str, Shape | None]
    outputs: dict[str, Shape | None]
    multiply_adds: int
    int8_share: float
    layers: list[LayerFacts]

    def to_json(self) -> str:
        return to_json({"version": VERSION, **vars(self)})

    def __str__(self) -> str:
        header = ("layer", "type", "output", "MACs", "bytes", "precision")
        rows = [
            (
                layer.name,
                layer.type,
                ", ".join(map(_spell, layer.outputs.values())),
                f"{layer.multiply_adds:,}" if layer.multiply_adds else "",
                f"{layer.bytes:,}" if layer.bytes else "",
                layer.flow,
            )
            for layer in self.layers
            if layer.type != Split.__name__
        ]
        return "\n".join([format_table(header, rows, "<<<>><"), "", *self._totals()])

    def _totals(self) -> Iterator[str]:
        for role, blobs in (("input", self.inputs), ("output", self.outputs)):
            yield from (f"{role} {name}: {_spell(shape)}" for name, shape in blobs.items())
        totals = [f"{len(self.layers)} layers"]
        if splits := sum(layer.type == Split.__name__ for layer in self.layers):
            totals[0] += f" ({splits} Splits are not listed)"
        if all(self.inputs.values()):
            totals.append(f"{self.multiply_adds / 1e6:,.1f} M MACs")
        size = sum(layer.bytes for layer in self.layers)
        yield ", ".join([*totals, f"{size / 1e6:.2f} MB of weights in memory"])
        if int8 := [layer for layer in self.layers if layer.precision == "int8"]:
            share = f", {self.int8_share:.1%} of the MACs" if self.multiply_adds else ""
            yield (
                f"int8: {sum(layer.type != Split.__name__ for layer in int8)} layers{share}; "
                f"{sum(layer.quantizes for layer in int8)} transitions from float to int8, "
                f"{sum(layer.dequantizes for layer in int8)} back"
            )


def inspect_graph(graph: Graph, input_shapes: Mapping[str, Shape] | None = None) -> Inspection:
    """`input_shapes` are in ncnn's order, such as (c, h, w). They default to the model's own."""
    stated = {x.outputs[0]: x.shape for x in graph if isinstance(x, Input) and x.shape}
    shapes = Net(graph, threads=1).shapes(stated | dict(input_shapes or {}))
    narrow = int8_blobs(graph)
    layers = []
    for layer in graph:
        reads, gives = (bool(narrow.intersection(x)) for x in (layer.inputs, layer.outputs))
        int8 = layer.is_int8 or reads or gives
        layers.append(
            LayerFacts(
                layer.name,
                layer.type_name,
                list(layer.inputs),
                {blob: shapes.get(blob) for blob in layer.outputs},
                multiply_adds(layer, shapes),
                sum(array.nbytes for array in layer.weights.values()),
                "int8" if int8 else _precision_of_weights(layer),
                int8 and not reads,
                int8 and not gives,
            )
        )
    return Inspection(
        {name: shapes.get(name) for name in graph.input_names},
        {name: shapes.get(name) for name in graph.output_names},
        sum(layer.multiply_adds for layer in layers),
        int8_share(graph, shapes),
        layers,
    )


def _precision_of_weights(layer: Layer) -> str:
    if isinstance(layer, BlockQuantizable) and layer.is_blocked:
        return f"{layer.block_format.bits}-bit"
    return "float"


def _spell(shape: Shape | None) -> str:
    return "x".join(map(str, shape)) if shape and math.prod(shape) else "?"
