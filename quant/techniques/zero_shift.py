"""Using the sign bit after a ReLU.

ncnn's int8 has no zero point, so a blob that is never negative uses half of the levels. But a
ReLU followed by a shift is a Clip, the shift fits into the biases on both sides, and a
convolution's border can be any value. That gives all 255 levels at no cost at run time.
"""

from collections.abc import Container, Mapping
from dataclasses import dataclass, field

import numpy as np

from ...runtime.graph import Graph
from ...runtime.layer import FLOAT_MAX, Layer, Shape
from ...runtime.layers.activations import Activation
from ...runtime.layers.elementwise import Clip, ReLU
from ...runtime.layers.interp import Interp
from ...runtime.layers.joining import Concat, Slice
from ...runtime.layers.pooling import Pooling
from ...runtime.layers.primitives import INT8_MAX
from ...runtime.layers.regions import Crop, Padding
from ...runtime.layers.shapes import ExpandDims, Flatten, Permute, Reshape, Squeeze
from ...runtime.layers.shuffles import PixelShuffle, Reorg, ShuffleChannel
from ...runtime.layers.weighted import Quantizable, Weighted
from ...runtime.layers.wiring import Split
from ..auto.affine import (
    activation_of,
    factor_and_bias,
    is_padded,
    map_input,
    map_output,
    mapped_bounds,
)
from ..plan.decisions import obstacle
from .channels import connected_labels, is_spatial_mean, is_sum

_MOVERS = (Split, Concat, Slice, Crop, ShuffleChannel, PixelShuffle, Reorg, Interp)
_RESHAPERS = (Reshape, Flatten, Squeeze, ExpandDims, Permute)
_RELU_BOUNDS = (0.0, FLOAT_MAX)


@dataclass
class Region:
    """Connected blobs that can all be replaced by the same `x * gain + offset`."""

    sources: list[Layer] = field(default_factory=list)
    inner: list[Layer] = field(default_factory=list)
    readers: list[Quantizable] = field(default_factory=list)

    def orientation(self, zero: int) -> int | None:
        """The sign of the gain with which zero can go to this level, if any.

        ncnn on x86 pads packed int8 wrongly with a negative value. The blobs are then negated,
        which a max pooling does not allow.
        """
        if zero >= 0 or not any(map(is_padded, self.readers)):
            return 1
        maxima = (isinstance(x, Pooling) and x.pooling_type == Pooling.MAX for x in self.inner)
        return None if any(maxima) else -1


def find_regions(
    graph: Graph, shapes: Mapping[str, Shape], kept: Container[str], frozen: Container[Layer]
) -> list[Region]:
    """The regions that hold no output, no blob in `kept` and no `frozen` layer."""
    index = {blob: number for number, blob in enumerate(graph.blob_names, start=1)}
    # Number 0 stands for all that must stay as it is.
    ties: list[tuple[int, int]] = []
    roles: list[tuple[str, Layer, str]] = []
    for layer in graph:
        pinned = [blob for blob in layer.outputs if blob in kept or not graph.consumers(blob)]
        free = layer not in frozen and all(blob in shapes for blob in layer.inputs + layer.outputs)
        if free and _passes(graph, layer, shapes):
            ties += [(index[layer.outputs[0]], index[b]) for b in layer.inputs + layer.outputs]
            roles.append(("inner", layer, layer.outputs[0]))
        else:
            for role, blobs, able in (
                ("readers", layer.inputs, _absorbs(layer)),
                ("sources", layer.outputs, _emits(layer)),
            ):
                if free and able:
                    roles.append((role, layer, blobs[0]))
                else:
                    pinned += blobs
        ties += [(index[blob], 0) for blob in pinned]
    left, right = np.array(ties).T
    labels = connected_labels(len(index) + 1, [(left, right)])
    regions: dict[int, Region] = {}
    for role, layer, blob in roles:
        if label := labels[index[blob]]:
            getattr(regions.setdefault(label, Region()), role).append(layer)
    return list(regions.values())


def map_region(graph: Graph, region: Region, gain: float, offset: float) -> None:
    """Make the region's blobs `x * gain + offset`, leaving the rest of `graph` as it was."""
    # A sum takes the offset from one of its terms only.
    unshifted = [_spare_term(graph, layer) for layer in region.inner if is_sum(layer)]
    for layer in region.sources:
        map_output(layer, gain, 0 if layer in unshifted else offset)
        if isinstance(layer, Weighted) and layer.activation_type:
            relu = layer.activation_type == Activation.RELU
            bounds = _RELU_BOUNDS if relu else layer.activation_params
            layer.activation_type = Activation.CLIP
            layer.activation_params = mapped_bounds(bounds, gain, offset)
    for layer in region.inner:
        if isinstance(layer, ReLU | Clip):
            bounds = (layer.min, layer.max) if isinstance(layer, Clip) else _RELU_BOUNDS
            low, high = mapped_bounds(bounds, gain, offset)
            graph.replace(layer, Clip(layer.name, layer.inputs, layer.outputs, min=low, max=high))
        elif isinstance(layer, Padding) and layer.type == Padding.CONSTANT:
            layer.value = layer.value * gain + offset
    for reader in region.readers:
        map_input(reader, gain, offset)


def drop_idle_clips(graph: Graph) -> None:
    """In an int8 graph, drop each fused Clip whose work requantization's own clamp does.

    ncnn's quick int8 depthwise kernels take no activation but ReLU. On ARM, the one for channels
    that are not packed by eight clamps at -128, so there the Clip has to stay.
    """
    for layer in graph:
        clips = activation_of(layer) == Activation.CLIP
        if clips and isinstance(layer, Quantizable) and layer.requantizes:
            low, high = np.multiply(layer.activation_params[:2], layer.weights["output_scale"])
            # A grouped convolution is not depthwise, but keeping its Clip does no harm.
            unpacked = layer.type_name == "ConvolutionDepthWise" and layer.groups % 8
            if min(-low, high) > INT8_MAX - 0.5 and not unpacked:
                del layer.activation_type, layer.activation_params


def _emits(layer: Layer) -> bool:
    clipping = (Activation.NONE, Activation.RELU, Activation.CLIP)
    return factor_and_bias(layer) is not None and activation_of(layer) in clipping


def _absorbs(layer: Layer) -> bool:
    return isinstance(layer, Quantizable) and not obstacle(layer)


def _passes(graph: Graph, layer: Layer, shapes: Mapping[str, Shape]) -> bool:
    if isinstance(layer, Pooling):
        # An average may count its border, which is zero.
        pads = (layer.pad_left, layer.pad_right, layer.pad_top, layer.pad_bottom)
        borderless = layer.pad_mode == Pooling.VALID and not any(pads)
        whole = layer.global_pooling or layer.adaptive_pooling
        return bool(layer.pooling_type == Pooling.MAX or whole or borderless)
    if is_sum(layer):
        return len(layer.inputs) == 2 and _spare_term(graph, layer) is not None
    return (
        isinstance(layer, (*_MOVERS, *_RESHAPERS, Clip))
        or (isinstance(layer, ReLU) and not layer.slope)
        or (isinstance(layer, Padding) and not layer.per_channel_pad_data_size)
        or (len(layer.inputs) == 1 and is_spatial_mean(layer, len(shapes[layer.inputs[0]])))
    )


def _spare_term(graph: Graph, total: Layer) -> Layer | None:
    """The layer that makes one term of a sum and nothing else, so that it can skip the offset."""
    for blob in total.inputs:
        layer = graph.producer(blob)
        if _emits(layer) and not activation_of(layer) and len(graph.consumers(blob)) == 1:
            return layer
    return None
