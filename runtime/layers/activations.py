"""The activations that ncnn can fuse into a weighted layer.

These formulas serve the reference, the stand-alone layers and, by tracing, the kernels.
"""

from collections.abc import Callable
from enum import IntEnum

import numpy as np

from ..layer import Array
from .primitives import multiply_add


def relu(x: Array) -> Array:
    return np.maximum(x, 0.0)


def leaky_relu(x: Array, slope: float | Array) -> Array:
    if isinstance(slope, float) and 0 < slope <= 1:
        return np.maximum(x, x * slope)
    return np.where(x > 0.0, x, x * slope)


def clip(x: Array, low: float, high: float) -> Array:
    return np.minimum(np.maximum(x, low), high)


def sigmoid(x: Array) -> Array:
    return 1.0 / (1.0 + np.exp(-x))


def swish(x: Array) -> Array:
    return x / (1.0 + np.exp(-x))


def mish(x: Array) -> Array:
    # tanh(log(1 + e)) is n / (n + 2) with n = e (e + 2). Past 20 it is 1 in float32.
    e = np.exp(np.minimum(x, 20.0))
    n = e * (e + 2.0)
    return x * (n / (n + 2.0))


def hard_sigmoid(x: Array, alpha: float, beta: float) -> Array:
    return clip(multiply_add(x, alpha, beta), 0.0, 1.0)


def hard_swish(x: Array, alpha: float, beta: float) -> Array:
    return x * hard_sigmoid(x, alpha, beta)


class Activation(IntEnum):
    """The values of a weighted layer's `activation_type`."""

    NONE = 0
    RELU = 1
    LEAKY_RELU = 2
    CLIP = 3
    SIGMOID = 4
    MISH = 5
    HARD_SWISH = 6


# Each formula with the number of `activation_params` that it takes.
FUSED: dict[int, tuple[Callable[..., Array], int]] = {
    Activation.NONE: (lambda x: x, 0),
    Activation.RELU: (relu, 0),
    Activation.LEAKY_RELU: (leaky_relu, 1),
    Activation.CLIP: (clip, 2),
    Activation.SIGMOID: (sigmoid, 0),
    Activation.MISH: (mish, 0),
    Activation.HARD_SWISH: (hard_swish, 2),
}
