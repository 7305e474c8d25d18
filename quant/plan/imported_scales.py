"""Keeping the scales that came with a model, such as those of quantization-aware training."""

from collections.abc import Mapping

import numpy as np

from ...runtime.formats.imported import StoredScales
from ...runtime.graph import Graph
from ...runtime.layers.weighted import MAX_WEIGHT_SCALE, Quantizable
from .decisions import Decision, Int8Layer, calibrated_layers


def stored_decisions(
    original: Graph, optimized: Graph, scales: Mapping[str, StoredScales]
) -> dict[str, Decision]:
    """The scales that came with the model, after `optimize` was told which layers have them."""
    before = {layer.name: layer for layer in calibrated_layers(original)}
    return {
        layer.name: _following(scales[layer.name], before[layer.name], layer)
        for layer in calibrated_layers(optimized)
        if layer.name in scales
    }


def _following(stored: StoredScales, before: Quantizable, after: Quantizable) -> Int8Layer:
    """A filter that was multiplied keeps its int8 weights if its scale is divided alike."""
    old, new = (np.abs(x.scale_groups()).max(axis=1).astype(np.float64) for x in (before, after))
    factors = np.divide(old, new, np.ones_like(old), where=new > 0)
    weight_scales = np.minimum(stored.weight * factors, MAX_WEIGHT_SCALE).astype(np.float32)
    return Int8Layer((weight_scales,), stored.input)
