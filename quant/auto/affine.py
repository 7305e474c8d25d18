"""Making a layer read or write `x * gain + offset` in place of `x`, with the same result.

A gain is one number or one per channel. An offset is one number.
"""

import numpy as np

from ...runtime.layer import FLOAT_MAX, Array, Layer, Shape
from ...runtime.layers.activations import Activation
from ...runtime.layers.arithmetic import Scale
from ...runtime.layers.convolution import Convolution, InnerProduct
from ...runtime.layers.deconvolution import Deconvolution
from ...runtime.layers.normalization import BatchNorm, GroupNorm, InstanceNorm
from ...runtime.layers.weighted import Weighted, per_channel

Gain = Array | float


def reads_channels(layer: Layer, shape: Shape) -> bool:
    """Whether this is a weighted layer whose inputs lie along the first axis of such a blob."""
    if isinstance(layer, InnerProduct):
        return len(shape) != 2 or shape[1] != layer.num_input
    return (
        isinstance(layer, Convolution | Deconvolution)
        and layer.has_stored_weight
        and len(shape) != 2
    )


def factor_and_bias(layer: Layer) -> tuple[str, str] | None:
    """The names of the weights with which a layer scales and shifts each output, if it does."""
    if isinstance(layer, Convolution | Deconvolution | InnerProduct):
        return ("weight", "bias") if layer.has_stored_weight else None
    if isinstance(layer, InstanceNorm | GroupNorm):
        return ("gamma", "beta") if layer.affine else None
    if isinstance(layer, Scale):
        return ("scale", "bias") if layer.weights else None
    return ("slope", "bias") if isinstance(layer, BatchNorm) else None


def activation_of(layer: Layer) -> int:
    return layer.activation_type if isinstance(layer, Weighted) else Activation.NONE


def mapped_bounds(bounds: tuple[float, ...], gain: float, offset: float) -> tuple[float, float]:
    """The bounds that clip the mapped values as `bounds` clip the original ones."""
    low, high = sorted(
        float(np.sign(gain)) * bound if abs(bound) >= FLOAT_MAX else bound * gain + offset
        for bound in bounds[:2]
    )
    return low, high


def add_bias(layer: Layer, change: Array, name: str = "bias") -> None:
    layer.weights[name] = (layer.weights.get(name, 0) + change).astype(np.float32)
    if isinstance(layer, Weighted | Scale):
        layer.bias_term = 1


def map_output(layer: Layer, gain: Gain, offset: float = 0) -> None:
    """Map what the layer computes before its activation."""
    names = factor_and_bias(layer)
    assert names
    factor, bias = layer.weights[names[0]], layer.weights.get(names[1])
    gains = np.broadcast_to(gain, len(factor)).astype(np.float32)
    layer.weights[names[0]] = factor * per_channel(gains, factor.ndim)
    if bias is not None:
        layer.weights[names[1]] = bias * gains
    if offset:
        add_bias(layer, np.full(len(factor), offset), names[1])


def by_channel(layer: Weighted, channels: int) -> Array:
    """The weights as (groups, filters, channels, taps), the middle two counted per group."""
    groups = layer.groups
    return layer.weights["weight"].reshape(
        groups, layer.num_output // groups, channels // groups, -1
    )


def map_input(layer: Weighted, gain: Gain, offset: float = 0) -> None:
    """Undo the map within the layer. Only a Convolution or an InnerProduct undoes an offset.

    A gain other than 1 needs a border of zeros.
    """
    if np.ndim(gain):
        gains = np.asarray(gain, np.float32).reshape(layer.groups, 1, -1, 1)
        weight = (by_channel(layer, gains.size) / gains).reshape(layer.weight_shape)
    else:
        weight = layer.weights["weight"] / np.float32(gain)
    layer.weights["weight"] = weight
    if offset:
        add_bias(layer, -offset * weight.reshape(len(weight), -1).sum(axis=1, dtype=np.float64))
        if isinstance(layer, Convolution) and is_padded(layer):
            layer.pad_value += offset


def is_padded(layer: Layer) -> bool:
    if not isinstance(layer, Convolution):
        return False
    pads = [pad for pair in layer.pads for pad in pair]
    return max(pads) > 0 or (min(pads) < 0 and layer.kernel != (1, 1))
