"""`eq`: EasyQuant (Wu et al., 2020), which tunes scales for the likeness of a layer's outputs."""

import numpy as np

from ...runtime.compatibility.limits import MAX_INPUT_SCALE, upstream_weight_limit
from ...runtime.layer import Array
from ...runtime.layers.primitives import INT8_MAX
from ...runtime.layers.weighted import Quantizable
from ..plan.decisions import Int8Layer
from .observer import Observation

# Tried around the starting scales. 1 comes first, so that it wins a tie.
_WEIGHT_FACTORS = (1.0, *np.linspace(0.96, 1.2, 12))
_INPUT_FACTORS = (1.0, *np.geomspace(0.5, 2, 24))
_ROWS = 1024


def tune_scales(layer: Quantizable, seen: Observation, start: Int8Layer) -> Int8Layer:
    """Search the input scale and then each weight scale for the best cosine similarity."""
    assert start.input_scale
    inputs = seen.rows(layer.groups, most=_ROWS)
    weight = layer.weights["weight"].reshape(layer.groups, layer.num_output // layer.groups, -1)
    scales = start.weight_scales[0]

    def filters(factor: float) -> Array:
        scaled = weight * (scales * np.float32(factor)).reshape(layer.groups, -1, 1)
        return np.rint(scaled).clip(-INT8_MAX, INT8_MAX)

    def levels(scale: float) -> Array:
        return np.rint(inputs * np.float32(scale)).clip(-INT8_MAX, INT8_MAX).swapaxes(1, 2)

    # In the units of the int8 sums, which keeps tiny filters clear of underflow.
    exact = (weight * scales.reshape(layer.groups, -1, 1)) @ inputs.swapaxes(1, 2)
    exact = exact.reshape(len(scales), -1).astype(np.float64)

    def likeness(sums: Array) -> Array:
        sums = sums.reshape(exact.shape).astype(np.float64)
        lengths = np.linalg.norm(sums, axis=1) * np.linalg.norm(exact, axis=1)
        return np.einsum("ij,ij->i", sums, exact) / (lengths + 1e-200)

    rounded = filters(1)
    input_scale = max(
        (float(np.float32(min(start.input_scale * f, MAX_INPUT_SCALE))) for f in _INPUT_FACTORS),
        key=lambda scale: likeness(rounded @ levels(scale)).mean(),
    )
    # A table cannot clamp at Winograd's ±31, so those filters may only get narrower.
    factors = np.array(
        [f for f in _WEIGHT_FACTORS if f <= 1 or upstream_weight_limit(layer) == INT8_MAX]
    )
    quantized = levels(input_scale)
    best = np.argmax([likeness(filters(factor) @ quantized) for factor in factors], axis=0)
    return Int8Layer(((scales * factors[best]).astype(np.float32),), input_scale)
