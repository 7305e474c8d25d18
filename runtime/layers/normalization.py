"""Layers that rescale a blob by statistics, stored or its own."""

import math
from collections.abc import Sequence
from typing import Self

import numpy as np

from ..layer import Array, Float, Int, Layer, PartialShape, Shape, Weight, register
from .axes import (
    along_channels,
    as_image,
    require_choice,
    require_positive,
    require_size,
    span,
    with_channels,
)
from .primitives import pool


def _mean_square(x: Array, axes: Shape) -> Array:
    return np.square(x).mean(axis=axes, keepdims=True)


def _over_rms(x: Array, axes: Shape, eps: float) -> Array:
    return x * (1.0 / np.sqrt(_mean_square(x, axes) + eps))


def _standardized(x: Array, axes: Shape, eps: float) -> Array:
    # Subtracting twice is quicker than storing the difference.
    mean = x.mean(axis=axes, keepdims=True)
    factor = 1.0 / np.sqrt(_mean_square(x - mean, axes) + eps)
    return (x - mean) * factor


def _axes_from(first: int, x: Array) -> Shape:
    return tuple(range(first, x.ndim))


@register
class BatchNorm(Layer):
    traced = True
    output_terms = ("slope", "bias")
    keeps_shape = True

    channels = Int(0)
    eps = Float(1)

    def weight_layout(self) -> list[Weight]:
        return [Weight(name, (self.channels,)) for name in ("slope", "mean", "var", "bias")]

    def scale_and_shift(self) -> tuple[Array, Array]:
        """The layer as `x * scale + shift`, per channel."""
        deviation = np.sqrt(self.weights["var"] + np.float32(self.eps))
        # ncnn's stand-in for a deviation of zero.
        scale = self.weights["slope"] / np.where(deviation == 0, np.float32(1e-4), deviation)
        return scale, self.weights["bias"] - self.weights["mean"] * scale

    def forward(self, *inputs: Array) -> Array:
        x = inputs[0]
        scale, shift = self.scale_and_shift()
        return x * along_channels(self, scale, x) + along_channels(self, shift, x)

    @classmethod
    def scaling(
        cls,
        name: str,
        inputs: Sequence[str],
        outputs: Sequence[str],
        scale: Array,
        shift: Array | None,
    ) -> Self:
        """The layer that computes `x * scale + shift`."""
        zeros = np.zeros_like(scale)
        weights = {
            "slope": scale,
            "mean": zeros,
            "var": zeros + 1,
            "bias": zeros if shift is None else shift,
        }
        return cls(name, inputs, outputs, weights, channels=len(scale))


class _ChannelNorm(Layer):
    """A norm that may end with a `gamma` and a `beta` per channel."""

    traced = True
    keeps_shape = True

    channels: Int
    affine: Int

    def weight_layout(self) -> list[Weight]:
        return [Weight(name, (self.channels,)) for name in ("gamma", "beta") if self.affine]

    def apply_affine(self, x: Array) -> Array:
        if not self.affine:
            return x
        gamma, beta = (along_channels(self, self.weights[name], x) for name in ("gamma", "beta"))
        return x * gamma + beta

    @property
    def output_terms(self) -> tuple[str, str] | None:
        return ("gamma", "beta") if self.affine else None


@register
class InstanceNorm(_ChannelNorm):
    channels = Int(0)
    eps = Float(1, 0.001)
    affine = Int(2, 1)

    def forward(self, *inputs: Array) -> Array:
        x = with_channels(inputs[0])
        axes = _axes_from(1, x)
        y = self.apply_affine(_standardized(x, axes, self.eps))
        return y.reshape(inputs[0].shape)


@register
class GroupNorm(_ChannelNorm):
    group = Int(0, 1)
    channels = Int(1)
    eps = Float(2, 0.001)
    affine = Int(3, 1)

    def check(self) -> None:
        require_positive(self, "group", "channels")
        if self.channels % self.group:
            raise self.error(f"{self.channels} channels do not make {self.group} groups")

    def forward(self, *inputs: Array) -> Array:
        x = inputs[0]
        if len(x) != self.channels:
            raise self.error(f"it takes {self.channels} channels, but its input is {x.shape}")
        groups = x.reshape(self.group, -1, *x.shape[1:])
        axes = _axes_from(1, groups)
        y = _standardized(groups, axes, self.eps)
        return self.apply_affine(y.reshape(x.shape))


class _InnerNorm(Layer):
    """A norm over the innermost axes that together hold `affine_size` values."""

    traced = True
    keeps_shape = True

    affine_size = Int(0)
    eps = Float(1, 0.001)
    affine = Int(2, 1)

    def inner_axes(self, x: Array) -> Shape:
        # Where no axes fit, ncnn takes all but the outermost.
        first = x.ndim - 1
        while first > 1 and math.prod(x.shape[first:]) != self.affine_size:
            first -= 1
        if self.affine and math.prod(x.shape[first:]) != self.affine_size:
            raise self.error(f"it normalizes ({self.affine_size},), but its input is {x.shape}")
        return _axes_from(first, x)

    def partial_shape(self, inputs: Sequence[PartialShape]) -> PartialShape:
        x = inputs[0]
        return (x[0], self.affine_size) if len(x) == 2 and self.affine else x

    def inner_weight(self, name: str, x: Array) -> Array:
        return self.weights[name].reshape(x.shape[self.inner_axes(x)[0] :])


@register
class LayerNorm(_InnerNorm):
    def weight_layout(self) -> list[Weight]:
        return [Weight(name, (self.affine_size,)) for name in ("gamma", "beta") if self.affine]

    def forward(self, *inputs: Array) -> Array:
        axes = self.inner_axes(inputs[0])
        y = _standardized(inputs[0], axes, self.eps)
        if not self.affine:
            return y
        return y * self.inner_weight("gamma", y) + self.inner_weight("beta", y)


@register
class RMSNorm(_InnerNorm):
    def weight_layout(self) -> list[Weight]:
        return [Weight("gamma", (self.affine_size,))] if self.affine else []

    def forward(self, *inputs: Array) -> Array:
        y = _over_rms(inputs[0], self.inner_axes(inputs[0]), self.eps)
        return y * self.inner_weight("gamma", y) if self.affine else y


@register
class MVN(Layer):
    traced = True

    normalize_variance = Int(0)
    across_channels = Int(1)
    eps = Float(2, 0.0001)

    def forward(self, *inputs: Array) -> Array:
        x = with_channels(inputs[0])
        axes = _axes_from(0 if self.across_channels else 1, x)
        y = x - x.mean(axis=axes, keepdims=True)
        return y / (np.sqrt(_mean_square(y, axes)) + self.eps) if self.normalize_variance else y


@register
class Normalize(Layer):
    """Division by the L2 norm. `eps_mode` says whose use of `eps` it follows."""

    CAFFE, PYTORCH, TENSORFLOW = range(3)

    traced = True

    across_spatial = Int(0)
    channel_shared = Int(1)
    eps = Float(2, 0.0001)
    scale_data_size = Int(3)
    across_channel = Int(4, 1)
    eps_mode = Int(9)

    def check(self) -> None:
        require_choice(self, "eps_mode", 3)

    def weight_layout(self) -> list[Weight]:
        return [Weight("scale", (self.scale_data_size,))]

    def forward(self, *inputs: Array) -> Array:
        x = with_channels(inputs[0])
        axes = (0,) * bool(self.across_channel) + _axes_from(1, x) * bool(self.across_spatial)
        if not axes:
            return inputs[0]
        total = np.square(x).sum(axis=axes, keepdims=True)
        if self.eps_mode == self.PYTORCH:
            norm = np.maximum(np.sqrt(total), self.eps)
        elif self.eps_mode == self.TENSORFLOW:
            norm = np.sqrt(np.maximum(total, self.eps))
        else:
            norm = np.sqrt(total + self.eps)
        scale = self.weights["scale"]
        scale = scale[0] if self.channel_shared else along_channels(self, scale, x)
        return (x / norm * scale).reshape(inputs[0].shape)


@register
class LRN(Layer):
    ACROSS_CHANNELS, WITHIN_CHANNEL = range(2)

    traced = True

    region_type = Int(0)
    local_size = Int(1, 5)
    alpha = Float(2, 1.0)
    beta = Float(3, 0.75)
    bias = Float(4, 1.0)

    def check(self) -> None:
        require_choice(self, "region_type", 2)
        require_positive(self, "local_size")

    def forward(self, *inputs: Array) -> Array:
        x = as_image(self, inputs[0])
        size = self.local_size
        border = (size // 2, (size - 1) // 2)
        if self.region_type == self.ACROSS_CHANNELS:
            before, after = (min(reach, len(x) - 1) for reach in border)
            squares = np.pad(np.square(x), ((before, after), (0, 0), (0, 0)))
            mean = sum(span(squares, 0, n, n + len(x)) for n in range(before + after + 1)) / size
        else:
            require_size(self, x.shape, ((0, 0), border, border))
            squares = np.pad(np.square(x), ((0, 0), border, border))
            mean = pool(squares, (size, size), (1, 1), "sum") / size**2
        return (x * (mean * self.alpha + self.bias) ** -self.beta).reshape(inputs[0].shape)
