"""The int8 weights and the bias of one layer, once its input scale is chosen."""

from collections.abc import Container

import numpy as np

from ...runtime.compatibility.limits import sum_limit
from ...runtime.layer import Array
from ...runtime.layers.primitives import INT8_MAX, quantize
from ...runtime.layers.weighted import Quantizable
from ..calibration.observer import Observation
from ..plan.decisions import Int8Layer
from ..plan.scales import weight_limit, weight_scales
from ..techniques.gptq import covariance, round_compensated
from .techniques import Technique

_SHRINK = 0.98


def fit_layer(
    layer: Quantizable, seen: Observation, input_scale: float, techniques: Container[Technique]
) -> Int8Layer:
    rounding = Technique.ROUNDING in techniques
    correcting = Technique.BIAS_CORRECTION in techniques
    weight = layer.weights["weight"].reshape(layer.groups, layer.num_output // layer.groups, -1)
    scales = weight_scales(layer)
    if Technique.WIDE_WEIGHTS in techniques:
        scales *= INT8_MAX / weight_limit(layer)
    if not (rounding or correcting):
        return Int8Layer((_round_safely(layer, weight, scales, None)[0],), input_scale)
    inputs = seen.rows(layer.groups)
    exact_mean = inputs.mean(axis=1, dtype=np.float64)
    # In place, since these are the largest arrays here. Ties are too rare to move a mean.
    inputs *= np.float32(input_scale)
    np.rint(inputs.clip(-INT8_MAX, INT8_MAX, out=inputs), out=inputs)
    scales, levels = _round_safely(layer, weight, scales, covariance(inputs) if rounding else None)
    rounded = levels / _per_filter(scales, weight).astype(np.float64)
    if correcting:
        mean = inputs.mean(axis=1, dtype=np.float64) / input_scale
    else:
        exact_mean = mean = np.full_like(exact_mean, seen.offset)
    drift = (rounded @ mean[..., None] - weight @ exact_mean[..., None]).ravel()
    bias = (layer.weights.get("bias", 0) - drift).astype(np.float32)
    return Int8Layer((scales,), input_scale, levels.reshape(layer.weight_shape), bias)


def _per_filter(scales: Array, weight: Array) -> Array:
    return scales.reshape(len(weight), -1, 1)


def _round_safely(
    layer: Quantizable, weight: Array, scales: Array, input_covariance: Array | None
) -> tuple[Array, Array]:
    """The scales and the int8 weights, narrowed where a sum could overflow."""

    def load(levels: Array) -> Array:
        sums = np.abs(levels).sum(axis=2, dtype=np.float64)
        return sums.reshape(len(scales), -1).max(axis=1) / sum_limit(layer)

    # The first try leaves room for what rounding adds, so that it is nearly always the last.
    scales = scales / np.maximum(load(weight * _per_filter(scales, weight)) / _SHRINK, 1)
    while True:
        scales = scales.astype(np.float32)
        if input_covariance is None:
            levels = quantize(weight, _per_filter(scales, weight))
        else:
            levels = round_compensated(weight * _per_filter(scales, weight), input_covariance)
        if (loads := load(levels)).max() <= 1:
            return scales, levels
        scales = np.where(loads > 1, scales * _SHRINK / np.maximum(loads, 1), scales)
