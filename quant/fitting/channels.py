"""Which channels of which blobs must be scaled together for the model to stay the same."""

from collections.abc import Container, Mapping

import numpy as np

from ...runtime.execution.reference import run_layer
from ...runtime.graph import Graph
from ...runtime.layer import Array, Layer, Passes, Shape
from ...runtime.layers.activations import Activation
from ...runtime.layers.arithmetic import aligned_shape
from ...runtime.layers.convolution import Convolution
from ...runtime.layers.joining import Concat
from ...runtime.layers.weighted import per_channel

# The class of the channels that must keep their scale.
FIXED = 0
_HOMOGENEOUS = (Activation.NONE, Activation.RELU, Activation.LEAKY_RELU)


def has_zero_border(layer: Layer) -> bool:
    """Whether the layer pads with nothing but zeros, which no gain changes."""
    return not (isinstance(layer, Convolution) and layer.is_padded and layer.pad_value)


def absorbs_gains(layer: Layer, shapes: Mapping[str, Shape]) -> bool:
    reads_channels = len(layer.inputs) == 1 and layer.channel_axis(shapes[layer.inputs[0]]) == 0
    return reads_channels and has_zero_border(layer)


def emits_gains(layer: Layer, shapes: Mapping[str, Shape]) -> bool:
    # The filters of one group share a weight scale, so unequal gains would cost them precision.
    grouped = isinstance(layer, Convolution) and layer.groups not in (1, layer.num_output)
    is_matrix = len(shapes[layer.outputs[0]]) == 2
    return (
        bool(layer.output_terms) and layer.activation in _HOMOGENEOUS and not (grouped or is_matrix)
    )


def channel_classes(
    graph: Graph, shapes: Mapping[str, Shape], kept: Container[str], frozen: Container[Layer]
) -> dict[str, Array]:
    """For each blob, the class of each channel. A class can take any positive gain.

    The blobs in `kept`, the outputs and the weights of the `frozen` layers stay as they are.
    """
    classes: dict[str, Array] = {}
    ties: list[tuple[Array, Array]] = []
    count = FIXED + 1
    for layer in graph:
        known = all(blob in shapes for blob in layer.inputs + layer.outputs)
        inputs = [classes[blob] for blob in layer.inputs]
        free = known and layer not in frozen
        carriers = _carriers(layer, shapes) if free else []
        if carriers and Passes.MOVED_GAIN in layer.passes:
            outputs = _rearranged(layer, inputs, shapes)
        elif carriers:
            ties += [(inputs[carriers[0]], inputs[index]) for index in carriers[1:]]
            outputs = [inputs[carriers[0]]] * len(layer.outputs)
        else:
            sizes = [shapes.get(blob, (1,))[0] for blob in layer.outputs]
            outputs = [np.full(size, FIXED) for size in sizes]
            if free and emits_gains(layer, shapes):
                outputs = [np.arange(count, count + sizes[0])]
                count += sizes[0]
        classes |= zip(layer.outputs, outputs, strict=True)
        pinned = [classes[b] for b in layer.outputs if b in kept or not graph.consumers(b)]
        if not (free and absorbs_gains(layer, shapes)):
            pinned += [ids for index, ids in enumerate(inputs) if index not in carriers]
        ties += [(ids, np.full_like(ids, FIXED)) for ids in pinned]
    labels = connected_labels(count, ties)
    return {blob: labels[ids] for blob, ids in classes.items()}


def connected_labels(count: int, ties: list[tuple[Array, Array]]) -> Array:
    """For each of `count` items, the lowest item that the `ties` connect it to.

    SciPy has this too, but takes longer to import than a small model takes to quantize.
    """
    labels = np.arange(count)
    if not ties:
        return labels
    left, right = map(np.concatenate, zip(*ties, strict=True))
    while (labels[left] != labels[right]).any():
        lower = np.minimum(labels[left], labels[right])
        np.minimum.at(labels, left, lower)
        np.minimum.at(labels, right, lower)
        labels = labels[labels]
    return labels


def _carriers(layer: Layer, shapes: Mapping[str, Shape]) -> list[int]:
    """The inputs whose channel gains pass unchanged to the layer's outputs."""
    inputs = [shapes[blob] for blob in layer.inputs]
    output, passes = shapes[layer.outputs[0]], layer.passes
    if not inputs or any(len(shape) == 2 for shape in [*inputs, output]):
        return []
    every = list(range(len(inputs)))
    if Passes.MOVED_GAIN in passes:
        return every if isinstance(layer, Concat) else [0]
    # In ncnn, a vector whose length is not the channel count broadcasts along the rows.
    aligned = [i for i in every if aligned_shape(inputs[i], output)[0] == inputs[i][0] == output[0]]
    if Passes.SUM in passes:
        return every if aligned == every else []
    if Passes.PRODUCT in passes:
        return [index for index in aligned if inputs[index] == output][:1]
    reshapes_vector = Passes.VALUES in passes and set(output[1:]) <= {1}
    return [0] if (Passes.GAIN in passes or reshapes_vector) and inputs[0][0] == output[0] else []


def _rearranged(layer: Layer, inputs: list[Array], shapes: Mapping[str, Shape]) -> list[Array]:
    """Run a layer that only moves values on the class numbers, to see where they go."""
    blobs = [
        np.broadcast_to(per_channel(ids.astype(np.float32), len(shapes[blob])), shapes[blob])
        for blob, ids in zip(layer.inputs, inputs, strict=True)
    ]
    return [y.reshape(len(y), -1)[:, 0].astype(int) for y in run_layer(layer, blobs)]
