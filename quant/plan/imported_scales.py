"""Keeping the scales that came with a model, such as those of quantization-aware training."""

from collections.abc import Mapping

import numpy as np

from ...runtime.formats.imported import StoredScales
from ...runtime.graph import Graph
from .decisions import Decision, Int8Layer, calibrated_layers


def stored_decisions(
    original: Graph, optimized: Graph, scales: Mapping[str, StoredScales]
) -> dict[str, Decision]:
    """The scales that came with the model, for the layers into which nothing was folded."""
    weights = {layer.name: layer.weights for layer in original if layer.name in scales}
    return {
        layer.name: Int8Layer((scales[layer.name].weight,), scales[layer.name].input)
        for layer in calibrated_layers(optimized)
        if layer.name in scales
        and np.array_equal(layer.weights["weight"].ravel(), weights[layer.name]["weight"].ravel())
    }
