"""The int8 weights and the bias of one layer, once its input scale is chosen."""

from collections.abc import Callable

import numpy as np

from ...runtime.compatibility.limits import sum_limit, upstream_weight_limit
from ...runtime.layer import Array
from ...runtime.layers.primitives import quantize
from ...runtime.layers.products import ROWS, peak_scales
from ...runtime.layers.weighted import Quantizable
from ..calibration.observer import Observation
from ..plan.decisions import Int8Layer

# Leaves room for what rounding adds to a filter's sum, so that the first try is mostly the last.
_SHRINK = 0.98


class LayerFit:
    """It starts as upstream would round the layer. Each technique improves one part of it.

    Without an `input_scale`, each row is scaled by its own peak as the layer runs.
    """

    def __init__(self, layer: Quantizable, seen: Observation, input_scale: float | None) -> None:
        self.layer, self.seen = layer, seen
        self._row_scales = None if input_scale else peak_scales(seen.rows(layer.groups), ROWS)
        # Rows with scales of their own are given in the levels of a typical one.
        self.input_scale = input_scale or float(np.median(np.asarray(self._row_scales)))
        # As (groups, filters, width).
        self.weight = layer.filters(layer.groups)[:, :, 0]
        (self.scales,) = layer.weight_scales(upstream_weight_limit(layer))
        # From weights in levels to int8.
        self.round: Callable[[Array], Array] = lambda levels: quantize(levels, 1)
        # The mean window that the bias is to be right for: exact, and as int8 gives it. Rounded
        # weights would turn a shifted zero into an error.
        shift = np.full(self.weight[:, 0].shape, seen.offset, np.float64)
        self.exact_mean = self.rounded_mean = shift

    def mean_as_int8(self) -> Array:
        """The mean of the observed windows as the int8 layer gets them, as (groups, width)."""
        if self._row_scales is None:
            return self.seen.mean_row(self.layer.groups, self.input_scale)
        levels = np.rint(self.seen.rows(self.layer.groups) * self._row_scales)
        return (levels / self._row_scales).mean(axis=1, dtype=np.float64)

    def decision(self) -> Int8Layer:
        scales, levels = self._round_safely()
        bias = None
        if self.exact_mean.any() or self.rounded_mean.any():
            rounded = levels / self._per_filter(scales).astype(np.float64)
            drift = (
                rounded @ self.rounded_mean[..., None] - self.weight @ self.exact_mean[..., None]
            )
            bias = (self.layer.weights.get("bias", 0) - drift.ravel()).astype(np.float32)
        return Int8Layer((scales,), self.input_scale, levels, bias)

    def _per_filter(self, scales: Array) -> Array:
        return scales.reshape(len(self.weight), -1, 1)

    def _load(self, levels: Array) -> Array:
        """For each scale, the largest sum as a share of that which could overflow."""
        sums = np.abs(levels).sum(axis=2, dtype=np.float64)
        return sums.reshape(len(self.scales), -1).max(axis=1) / sum_limit(self.layer)

    def _round_safely(self) -> tuple[Array, Array]:
        """The scales and the int8 weights, narrowed where a sum could overflow."""
        loads = self._load(self.weight * self._per_filter(self.scales))
        scales = self.scales / np.maximum(loads / _SHRINK, 1)
        while True:
            scales = scales.astype(np.float32)
            levels = self.round(self.weight * self._per_filter(scales))
            if (loads := self._load(levels)).max() <= 1:
                return scales, levels
            scales = np.where(loads > 1, scales * _SHRINK / np.maximum(loads, 1), scales)
