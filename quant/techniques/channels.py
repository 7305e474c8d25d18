"""Which channels of which blobs must be scaled together for the model to stay the same."""

from collections.abc import Container, Mapping

import numpy as np

from ...runtime.execution.reference import run_layer
from ...runtime.graph import Graph
from ...runtime.layer import Array, Layer, Shape
from ...runtime.layers.activations import Activation
from ...runtime.layers.arithmetic import Binary, BinaryOp, Eltwise, PReLU, aligned_shape
from ...runtime.layers.convolution import Convolution
from ...runtime.layers.elementwise import Dropout, ReLU
from ...runtime.layers.interp import Interp
from ...runtime.layers.joining import Concat, Slice
from ...runtime.layers.pooling import Pooling
from ...runtime.layers.reduction import Reduce, Reduction
from ...runtime.layers.regions import Crop, Padding
from ...runtime.layers.shapes import ExpandDims, Flatten, Reshape, Squeeze
from ...runtime.layers.shuffles import ShuffleChannel
from ...runtime.layers.weighted import per_channel
from ...runtime.layers.wiring import Split
from ..auto.affine import activation_of, factor_and_bias, reads_channels
from ..plan.decisions import obstacle

# The class of the channels that must keep their scale.
FIXED = 0
_HOMOGENEOUS = (Activation.NONE, Activation.RELU, Activation.LEAKY_RELU)


def absorbs_gains(layer: Layer, shapes: Mapping[str, Shape]) -> bool:
    return (
        len(layer.inputs) == 1
        and reads_channels(layer, shapes[layer.inputs[0]])
        and not obstacle(layer)
    )


def emits_gains(layer: Layer, shapes: Mapping[str, Shape]) -> bool:
    # The filters of one group share a weight scale, so unequal gains would cost them precision.
    grouped = isinstance(layer, Convolution) and layer.groups not in (1, layer.num_output)
    return (
        factor_and_bias(layer) is not None
        and activation_of(layer) in _HOMOGENEOUS
        and len(shapes[layer.outputs[0]]) != 2
        and not grouped
    )


def is_spatial_mean(layer: Layer, rank: int) -> bool:
    return (
        isinstance(layer, Reduction)
        and layer.operation == Reduce.MEAN
        and layer.coeff == 1
        and not layer.reduce_all
        and rank > 1
        and all(axis % rank for axis in layer.axes)
    )


def is_sum(layer: Layer) -> bool:
    if isinstance(layer, BinaryOp):
        return layer.op_type == Binary.ADD and not layer.with_scalar
    return isinstance(layer, Eltwise) and layer.op_type == Eltwise.SUM and not layer.coeffs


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
        if carriers and isinstance(layer, Concat | Slice | Crop | ShuffleChannel):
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
    """For each of `count` items, the lowest item that the `ties` connect it to."""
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
    output = shapes[layer.outputs[0]]
    if not inputs or any(len(shape) == 2 for shape in [*inputs, output]):
        return []
    every = list(range(len(inputs)))
    if isinstance(layer, Concat):
        return every if layer.axis % len(output) == 0 else []
    if isinstance(layer, Slice | Crop | ShuffleChannel):
        return [0]
    # In ncnn, a vector whose length is not the channel count broadcasts along the rows.
    aligned = [i for i in every if aligned_shape(inputs[i], output)[0] == inputs[i][0] == output[0]]
    if is_sum(layer):
        return every if aligned == every else []
    if isinstance(layer, BinaryOp) and layer.op_type == Binary.MUL:
        return [index for index in aligned if inputs[index] == output][:1]
    passes = (
        isinstance(layer, Split | ReLU | PReLU | Dropout | Pooling | Interp)
        or is_spatial_mean(layer, len(inputs[0]))
        or (isinstance(layer, Padding) and _pads_in_proportion(layer))
        or (isinstance(layer, Reshape | Flatten | Squeeze | ExpandDims) and _is_vector(output))
    )
    return [0] if passes and inputs[0][0] == output[0] else []


def _pads_in_proportion(layer: Padding) -> bool:
    zeros = not layer.value and not layer.per_channel_pad_data_size
    return zeros or layer.type != Padding.CONSTANT


def _is_vector(shape: Shape) -> bool:
    return set(shape[1:]) <= {1}


def _rearranged(layer: Layer, inputs: list[Array], shapes: Mapping[str, Shape]) -> list[Array]:
    """Run a layer that only moves values on the class numbers, to see where they go."""
    blobs = []
    for blob, ids in zip(layer.inputs, inputs, strict=True):
        shape = shapes[blob]
        labels = per_channel(ids.astype(np.float32), len(shape))
        blobs.append(np.broadcast_to(labels, shape) if isinstance(layer, Crop | Slice) else labels)
    return [y[(slice(None),) + (0,) * (y.ndim - 1)].astype(int) for y in run_layer(layer, blobs)]
