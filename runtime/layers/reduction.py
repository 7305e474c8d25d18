"""Layers that combine the values along whole axes."""

from collections.abc import Callable, Sequence
from enum import IntEnum

import numpy as np

from ..layer import Array, Float, Int, Ints, Layer, PartialShape, Passes, register
from .axes import positive_axis, require_axes, require_choice, require_positive

_TOO_OLD = "its axes are in a form that ncnn no longer loads (fixbug0 is 0): convert it again"


class Reduce(IntEnum):
    """The values of Reduction's `operation`."""

    SUM, ASUM, SUMSQ, MEAN, MAX, MIN, PROD, L1, L2, LOG_SUM, LOG_SUM_EXP = range(11)


_Step = Callable[[Array], Array] | None
# What is done to each value, the array method that combines them, and what is done to the result.
_REDUCTIONS: dict[int, tuple[_Step, str, _Step]] = {
    Reduce.SUM: (None, "sum", None),
    Reduce.ASUM: (np.abs, "sum", None),
    Reduce.SUMSQ: (np.square, "sum", None),
    Reduce.MEAN: (None, "mean", None),
    Reduce.MAX: (None, "max", None),
    Reduce.MIN: (None, "min", None),
    Reduce.PROD: (None, "prod", None),
    Reduce.L1: (np.abs, "sum", None),
    Reduce.L2: (np.square, "sum", np.sqrt),
    Reduce.LOG_SUM: (None, "sum", np.log),
    Reduce.LOG_SUM_EXP: (np.exp, "sum", np.log),
}


@register
class Reduction(Layer):
    operation = Int(0)
    reduce_all = Int(1, 1)
    coeff = Float(2, 1.0)
    axes = Ints(3)
    keepdims = Int(4)
    fixbug0 = Int(5)

    @property
    def traced(self) -> bool:  # type: ignore[override]
        return self.operation != Reduce.PROD

    def check(self) -> None:
        require_choice(self, "operation", len(Reduce))
        require_axes(self, self.axes)
        if self.axes and not self.fixbug0:
            raise self.error(_TOO_OLD)

    def forward(self, *inputs: Array) -> Array:
        x = inputs[0]
        if self.reduce_all or x.ndim == 1:
            axes = set(range(x.ndim))
        else:
            axes = {positive_axis(self, axis, x.shape) for axis in self.axes}
        if not axes:
            raise self.error("it has no axes to reduce")
        before, method, after = _REDUCTIONS[self.operation]
        y = getattr(before(x) if before else x, method)(axis=tuple(sorted(axes)), keepdims=True)
        y = after(y) if after else y
        if not self.keepdims:
            y = y.reshape([size for axis, size in enumerate(x.shape) if axis not in axes] or [1])
        return y if self.coeff == 1 else y * self.coeff

    @property
    def passes(self) -> Passes:
        is_mean = self.operation == Reduce.MEAN and self.coeff == 1 and not self.reduce_all
        is_spatial = set(self.axes) <= {1, 2, 3, -1, -2}
        return Passes.GAIN if is_mean and is_spatial else Passes.NOTHING

    def reduced_axes(self, rank: int) -> set[int]:
        everything = self.reduce_all or rank == 1
        return set(range(rank)) if everything else {axis % rank for axis in self.axes}

    def partial_shape(self, inputs: Sequence[PartialShape]) -> PartialShape:
        if not (x := inputs[0]):
            return ()
        axes = self.reduced_axes(len(x))
        if self.keepdims:
            return tuple(1 if axis in axes else size for axis, size in enumerate(x))
        return tuple(size for axis, size in enumerate(x) if axis not in axes) or (1,)


@register
class Softmax(Layer):
    traced = True
    keeps_shape = True

    axis = Int(0)
    fixbug0 = Int(1)

    def check(self) -> None:
        if self.axis and not self.fixbug0:
            raise self.error(_TOO_OLD)

    def forward(self, *inputs: Array) -> Array:
        x = inputs[0]
        axis = positive_axis(self, self.axis, x.shape) if x.ndim > 1 else 0
        powers = np.exp(x - x.max(axis=axis, keepdims=True))
        return powers / powers.sum(axis=axis, keepdims=True)


@register
class CumulativeSum(Layer):
    axis = Int(0)

    def forward(self, *inputs: Array) -> Array:
        x = inputs[0]
        return np.cumsum(x, positive_axis(self, self.axis, x.shape) if x.ndim > 1 else 0)


@register
class ArgMax(Layer):
    """The flat indices of the largest values, below those values if `out_max_val` is set."""

    out_max_val = Int(0)
    topk = Int(1, 1)

    def check(self) -> None:
        require_positive(self, "topk")

    def forward(self, *inputs: Array) -> Array:
        values = inputs[0].reshape(-1)
        if self.topk > len(values):
            raise self.error(f"it picks {self.topk} values, but its input is {inputs[0].shape}")
        # Among equal values, ncnn puts the later one first.
        best = np.argsort(values, kind="stable")[::-1][: self.topk]
        return np.array([values[best], best] if self.out_max_val else [best], np.float32)
