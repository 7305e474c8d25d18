"""From the collected layers to a Graph with the source model's names."""

from collections.abc import Mapping

from ...graph import Graph
from ...layer import Layer
from ...layers.axes import MAX_RANK
from ...layers.joining import MemoryData
from ...layers.wiring import Input, Split
from .activations import recognise_activations
from .core import Axes, Builder, Value, ncnn_name
from .layout import arrange
from .masks import soften_masks
from .multihead import fuse_multihead, fuse_sdpa
from .narrowing import narrow_tokens
from .portable import (
    gemm_as_convolution,
    keep_to_three_axes,
    softmax_off_channels,
    spell_out,
    suits_gemm,
)
from .rewriting import rewrite, share_repeats

_RULES = (
    share_repeats,
    fuse_multihead,
    fuse_sdpa,
    narrow_tokens,
    spell_out,
    keep_to_three_axes,
    softmax_off_channels,
)


def output_axes(x: Value, batched: bool) -> Axes:
    """The axes that an output keeps: all but the batch axis, as far as a blob has room."""
    axes = list(range(x.ndim))
    # Recurrent models put the batch second.
    units = [axis for axis in axes if x.shape[axis] == 1]
    if batched and units and (units[0] == 0 or (units[0] == 1 and x.ndim > 2)):
        axes.remove(units.pop(0))
    while len(axes) > MAX_RANK and units:
        axes.remove(units.pop(0))
    return tuple(axes)


def finish(
    builder: Builder, outputs: Mapping[str, Value], batched: bool = True, exact_masks: bool = False
) -> Graph:
    """The graph that gives `outputs` under these names, in this order.

    With `exact_masks`, attention masks keep the constants that fp16 cannot hold.
    """
    for name, x in outputs.items():
        builder.scope = name
        builder.outputs[name] = arrange(
            x, [(axis,) for axis in output_axes(x, batched)] or [()]
        ).blob
    recognise_activations(builder.graph)
    if not exact_masks:
        builder.graph = Graph(builder.graph.needed_for(builder.outputs.values()))
        soften_masks(builder.graph, set(builder.outputs.values()))
    for rule in _RULES:
        rewrite(builder, rule)
    if not suits_gemm(builder):
        rewrite(builder, gemm_as_convolution)
    return _named(builder)


def _named(builder: Builder) -> Graph:
    graph, blobs = builder.graph, builder.outputs
    layers = graph.needed_for(blobs.values())
    read = {blob for layer in layers for blob in layer.inputs}
    names = {blob: ncnn_name(builder.labels[blob]) for blob in graph.input_names}
    made = [blob for layer in layers for blob in layer.outputs if blob in blobs.values()]
    in_order = [blob for blob in made if blob not in read] == list(blobs.values())
    for name, blob in blobs.items():
        if blob in names or not in_order:
            # An output is a blob that nothing reads, and outputs are listed in layer order.
            layers.append(Split(name, [blob], [f"#{name}"]))
            blob = f"#{name}"
        names[blob] = _unique(name, set(names.values()))
    blob_names, layer_names = set(names.values()), _layer_names(layers)
    builder.scopes = {name: layer.name for layer, name in layer_names.items()}
    result = Graph()
    # Inputs first, in the source model's order.
    for old in sorted(layers, key=lambda layer: not isinstance(layer, Input)):
        layer = old.copy()
        layer.name = layer_names[old]
        for blob in layer.outputs:
            if blob not in names:
                names[blob] = _unique(builder.labels.get(blob, layer.name), blob_names)
        layer.inputs = [names[blob] for blob in layer.inputs]
        layer.outputs = [names[blob] for blob in layer.outputs]
        result.append(layer)
    return result


def _layer_names(layers: list[Layer]) -> dict[Layer, str]:
    """Of the layers that one operator became, the one with its weights keeps its name."""
    taken: set[str] = set()
    ranked = sorted(layers, key=lambda layer: bool(layer.inputs) and not layer.weights)
    ranked.sort(key=lambda layer: isinstance(layer, MemoryData))
    return {layer: _unique(layer.name, taken) for layer in ranked}


def _unique(stem: str, taken: set[str]) -> str:
    stem = name = ncnn_name(stem)
    count = 0
    while name in taken:
        count += 1
        name = f"{stem}_{count}"
    taken.add(name)
    return name
