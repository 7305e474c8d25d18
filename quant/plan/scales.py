"""From thresholds and weights to scales that are finite, on phones too."""

import math

import numpy as np

from ...runtime.kernels.counting import peak
from ...runtime.layer import FP16_MAX, Array, Layer
from ...runtime.layers.convolution import Convolution, ConvolutionDepthWise
from ...runtime.layers.primitives import INT8_MAX
from ...runtime.layers.weighted import Quantizable
from .decisions import FloatLayer, Int8Layer

# ncnn's int8 Winograd convolution overflows with wider weights, so upstream keeps to six bits.
WINOGRAD_WEIGHT_MAX = 31
# Phones hold the input scale in fp16.
MAX_INPUT_SCALE = FP16_MAX
# Times any input scale, this is still a finite float32.
MAX_WEIGHT_SCALE = 1e33


def may_use_winograd(layer: Layer) -> bool:
    return (
        isinstance(layer, Convolution)
        and not isinstance(layer, ConvolutionDepthWise)
        and (layer.kernel, layer.stride, layer.dilation) == ((3, 3), (1, 1), (1, 1))
    )


def weight_limit(layer: Layer) -> int:
    """The largest integer that upstream gives this layer's weights."""
    return WINOGRAD_WEIGHT_MAX if may_use_winograd(layer) else INT8_MAX


def scale_groups(layer: Quantizable) -> Array:
    """The weights with one row for each scale: a filter, or a ConvolutionDepthWise's group."""
    count = layer.groups if isinstance(layer, ConvolutionDepthWise) else layer.num_output
    return layer.weights["weight"].reshape(count, -1)


def check_finite(layer: Layer) -> None:
    for name, array in layer.weights.items():
        if not math.isfinite(peak(array)):
            raise layer.error(f"its {name} holds NaN or infinity")


def weight_scales(layer: Quantizable, clip_ratio: float = 1.0) -> Array:
    """Scales that take `clip_ratio` times each filter's peak to the layer's limit."""
    groups = scale_groups(layer)
    peaks = np.maximum(groups.max(axis=1), -groups.min(axis=1)).astype(np.float64)
    check_finite(layer)
    # Any scale suits an all-zero filter.
    scales = np.divide(
        weight_limit(layer), peaks * clip_ratio, np.ones_like(peaks), where=peaks > 0
    )
    return np.minimum(scales, MAX_WEIGHT_SCALE).astype(np.float32)


def input_scale(threshold: float) -> float:
    """The scale for a threshold. An input that was always zero is given the range ±1."""
    return float(np.float32(min(INT8_MAX / (threshold or 1), MAX_WEIGHT_SCALE)))


def decide(weight_scales: Array, input_scale: float) -> Int8Layer | FloatLayer:
    """int8 with these scales, unless that would be right on a PC and wrong on a phone."""
    if input_scale > MAX_INPUT_SCALE:
        return FloatLayer(f"its input scale {input_scale:.3g} overflows the fp16 that phones use")
    return Int8Layer((weight_scales,), input_scale)
