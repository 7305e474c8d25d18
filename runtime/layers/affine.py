"""Moving `x * scale + shift` into a layer's weights. Each is one number, or one per channel."""

import numpy as np
from numpy.typing import ArrayLike

from ..layer import Layer
from .weighted import Weighted, per_channel


def fold_after(layer: Layer, scale: ArrayLike = 1, shift: ArrayLike = 0) -> None:
    """Make the layer scale and shift what it computes, before any fused activation."""
    assert layer.output_terms
    factor_name, bias_name = layer.output_terms
    factor, scale = layer.weights[factor_name], np.asarray(scale, np.float64)
    if (scale != 1).any():
        layer.weights[factor_name] = (factor * per_channel(scale, factor.ndim)).astype(np.float32)
    _set_bias(layer, layer.weights.get(bias_name, 0) * scale + shift)


def fold_before(layer: Weighted, scale: ArrayLike = 1, shift: ArrayLike = 0) -> None:
    """Make the layer scale and shift its input first. A border is scaled and shifted with it."""
    scale, shift = np.broadcast_arrays(np.asarray(scale, np.float64), shift)
    if scale.size == 1:
        filters = layer.weights["weight"].reshape(1, layer.num_output, 1, -1)
    else:
        filters = layer.filters(scale.size)
    scale, shift = (term.reshape(len(filters), 1, -1, 1) for term in (scale, shift))
    if shift.any():
        added = (filters.sum(axis=3, dtype=np.float64) * shift[..., 0]).sum(axis=2).ravel()
        _set_bias(layer, layer.weights.get("bias", 0) + added)
    if (scale != 1).any():
        layer.weights["weight"] = (filters * scale).astype(np.float32).reshape(layer.weight_shape)


def _set_bias(layer: Layer, bias: ArrayLike) -> None:
    assert layer.output_terms
    factor_name, bias_name = layer.output_terms
    if bias_name in layer.weights or np.any(bias):
        layer.weights[bias_name] = np.full(len(layer.weights[factor_name]), bias, np.float32)
        if hasattr(layer, "bias_term"):
            layer.bias_term = 1
