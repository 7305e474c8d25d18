"""A stand-in for an ndarray. Given to a layer's `forward`, it records what is done to it."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple
from numpy.lib.mixins import NDArrayOperatorsMixin

from ..kernels.elementwise import Combine
from ..kernels.functions import FUNCTIONS
from ..layer import Shape
from ..layers import primitives
from . import contractions, operations
from .layout import broadcast_shapes
from .nodes import Scan, Source, Untraceable, View
from .sizes import is_free, per_size

_FLOAT32, _INT8, _INT32 = np.dtype(np.float32), np.dtype(np.int8), np.dtype(np.int32)
_ALIASES = {"fabs": "absolute", "fmax": "maximum", "fmin": "minimum"}
_LARGEST_UNROLLED_POWER = 8


class Tensor(NDArrayOperatorsMixin):
    def __init__(self, view: View) -> None:
        self.traced = view
        self.shape = view.layout.shape
        self.ndim, self.size = len(self.shape), math.prod(self.shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        if self.traced.scale is not None:
            return _INT8
        return _INT32 if self.traced.node.holds_sums else _FLOAT32

    def __len__(self) -> int:
        return self.shape[0]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        raise Untraceable

    def _needs_values(self, *args: Any, **kwargs: Any) -> Any:
        raise Untraceable

    __array__ = __bool__ = __float__ = __int__ = __index__ = __setitem__ = _needs_values

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> Any:
        name = _ALIASES.get(ufunc.__name__, ufunc.__name__)
        if method != "__call__" or options:
            raise Untraceable
        if name == "matmul":
            return _lifted(contractions.matmul)(*operands)
        if name == "power":
            return _power(*operands)
        return _apply(name, *operands)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if function not in _IMPLEMENTATIONS:
            raise Untraceable
        return _IMPLEMENTATIONS[function](*args, **kwargs)

    def astype(self, dtype: Any, copy: bool = True) -> "Tensor":
        if dtype == self.dtype:
            return self
        if dtype != _FLOAT32:
            raise Untraceable
        return Tensor(operations.elementwise("to_float", [self.traced]))

    def copy(self) -> "Tensor":
        return self

    def reshape(self, *sizes: Any) -> "Tensor":
        wanted = tuple(sizes[0]) if len(sizes) == 1 and np.iterable(sizes[0]) else sizes
        shape = [size if is_free(size) else operator.index(size) for size in wanted]
        if -1 in shape and 0 not in shape:
            shape[shape.index(-1)] = self.size // -math.prod(shape)
        if math.prod(shape) != self.size or any(size < 1 for size in shape):
            raise ValueError(f"cannot reshape array of size {self.size} into shape {wanted}")
        return Tensor(operations.reshape(self.traced, tuple(shape)))

    def ravel(self) -> "Tensor":
        return self.reshape(-1)

    def squeeze(self, axis: Any = None) -> "Tensor":
        axes = range(self.ndim) if axis is None else normalize_axis_tuple(axis, self.ndim)
        sizes = enumerate(self.shape)
        return self.reshape([n for at, n in sizes if at not in axes or (axis is None and n > 1)])

    def transpose(self, *axes: Any) -> "Tensor":
        if len(axes) == 1 and not isinstance(axes[0], int):
            axes = axes[0]
        order = normalize_axis_tuple(tuple(axes or reversed(range(self.ndim))), self.ndim)
        if len(order) != self.ndim:
            raise ValueError("axes don't match array")
        return Tensor(operations.transpose(self.traced, order))

    T = property(transpose)

    def swapaxes(self, first: int, second: int) -> "Tensor":
        axes = list(range(self.ndim))
        axes[first], axes[second] = axes[second], axes[first]
        return self.transpose(axes)

    def take(self, indices: Any, axis: int) -> "Tensor":
        axis = normalize_axis_index(axis, self.ndim)
        if type(indices) is int and -self.shape[axis] <= indices < self.shape[axis]:
            return self._sliced(slice(indices, indices + 1 or None), axis).squeeze(axis)
        if not isinstance(indices, range):
            chosen = np.arange(self.shape[axis])[indices]
            shape = (*self.shape[:axis], *chosen.shape, *self.shape[axis + 1 :])
            return self._taken(chosen.ravel().tolist(), axis).reshape(shape)
        return self._taken(indices, axis)

    def _taken(self, indices: Sequence[int], axis: int) -> "Tensor":
        if not indices:
            raise Untraceable
        return Tensor(self.traced.with_layout(self.traced.layout.take(axis, indices)))

    def _sliced(self, index: slice, axis: int) -> "Tensor":
        if index == slice(None):
            return self
        bounds = self.shape[axis], index.start, index.stop, index.step
        if not (count := _slice_length(*bounds)):
            raise Untraceable
        layout = self.traced.layout.narrow(axis, _slice_start(*bounds), count, index.step or 1)
        return Tensor(self.traced.with_layout(layout))

    def __getitem__(self, key: Any) -> "Tensor":
        keys = list(key) if isinstance(key, tuple) else [key]
        fancy = [k for k in keys if not (k is None or k is ... or isinstance(k, slice))]
        if len(fancy) > 1 and any(np.ndim(k) for k in fancy):
            raise Untraceable
        result, axis = self, 0
        for position, index in enumerate(keys):
            if index is ...:
                axis = result.ndim - sum(k is not None for k in keys[position + 1 :])
            elif index is None:
                result, axis = _expand_dims(result, axis), axis + 1
            elif isinstance(index, slice):
                result, axis = result._sliced(index, axis), axis + 1
            else:
                result, axis = result.take(index, axis), axis + np.ndim(index)
        return result

    def _reduce(self, combine: Combine, axis: Any, keepdims: bool, mean: bool = False) -> "Tensor":
        axes = normalize_axis_tuple(tuple(range(self.ndim)) if axis is None else axis, self.ndim)
        factor = 1 / math.prod(self.shape[n] for n in axes) if mean else 1.0
        if self.dtype != _FLOAT32:
            raise Untraceable
        result = Tensor(operations.reduce(self.traced, axes, combine, factor))
        return result if keepdims else result.squeeze(axes)

    def sum(self, axis: Any = None, keepdims: bool = False) -> "Tensor":
        return self._reduce("sum", axis, keepdims)

    def mean(self, axis: Any = None, keepdims: bool = False) -> "Tensor":
        return self._reduce("sum", axis, keepdims, mean=True)

    def max(self, axis: Any = None, keepdims: bool = False) -> "Tensor":
        return self._reduce("max", axis, keepdims)

    def min(self, axis: Any = None, keepdims: bool = False) -> "Tensor":
        return self._reduce("min", axis, keepdims)


@per_size
def _slice_start(size: int, *bounds: int | None) -> int:
    return range(size)[slice(*bounds)].start


@per_size
def _slice_length(size: int, *bounds: int | None) -> int:
    return len(range(size)[slice(*bounds)])


def _stub(shape: Shape) -> Any:
    """An array without memory, for NumPy to work out and check shapes on."""
    return np.ndarray(shape, np.uint8, b"\0", strides=(0,) * len(shape))


def _unwrapped(x: Any) -> Any:
    return x.traced if isinstance(x, Tensor) else x


def _lifted(operation: Callable[..., View]) -> Callable[..., Tensor]:
    return lambda *args, **kwargs: Tensor(operation(*map(_unwrapped, args), **kwargs))


def _apply(function: str, *operands: Any) -> Tensor:
    types = {x.dtype for x in operands if isinstance(x, Tensor)}
    if function not in FUNCTIONS or (
        types != {_FLOAT32} and function not in ("maximum", "minimum")
    ):
        raise Untraceable
    if _INT32 in types:
        raise Untraceable
    result = operations.elementwise(function, [_unwrapped(x) for x in operands])
    if types == {_INT8} and np.result_type(*(getattr(x, "dtype", x) for x in operands)) == _INT8:
        result = operations.quantize(result, 1.0)
    return Tensor(result)


def _power(x: Any, exponent: Any) -> Any:
    if isinstance(exponent, Tensor) or np.size(exponent) > 1:
        raise Untraceable
    exponent = float(np.min(exponent))
    if exponent < 0:
        return 1.0 / _power(x, -exponent)
    if exponent == 0.5:
        return np.sqrt(x)
    if exponent in range(1, _LARGEST_UNROLLED_POWER + 1):
        return math.prod([x] * (int(exponent) - 1), start=x)
    if exponent.is_integer():
        raise Untraceable
    return np.where(x == 0.0, 0.0, np.exp(np.log(x) * exponent))


def _clip(x: Any, low: Any, high: Any) -> Any:
    x = x if low is None else np.maximum(x, low)
    return x if high is None else np.minimum(x, high)


def _expand_dims(x: Tensor, axis: Any) -> Tensor:
    sizes = iter(x.shape)
    # A 2 marks each old axis.
    marks = np.expand_dims(_stub((2,) * x.ndim), axis).shape
    return x.reshape([next(sizes) if mark == 2 else 1 for mark in marks])


def _moveaxis(x: Tensor, source: Any, destination: Any) -> Tensor:
    # Each axis's size is its number, so the moved shape is the permutation.
    return x.transpose(np.moveaxis(_stub(tuple(range(x.ndim))), source, destination).shape)


def _broadcast_to(x: Tensor, shape: Any) -> Tensor:
    shape = tuple(shape) if np.iterable(shape) else (shape,)
    if broadcast_shapes(x.shape, shape) != shape:
        raise ValueError(f"{x.shape} cannot be broadcast to {shape}")
    return Tensor(x.traced.with_layout(x.traced.layout.broadcast(shape)))


def _concatenate(operands: Sequence[Any], axis: int = 0) -> Tensor:
    if len({x.ndim for x in operands}) > 1:
        raise ValueError("they must have the same number of axes")
    if any(x.size == 0 or x.dtype == _INT32 for x in operands):
        raise Untraceable
    axis = normalize_axis_index(axis, operands[0].ndim)
    return Tensor(operations.concatenate([_unwrapped(x) for x in operands], axis))


def _stack(operands: Sequence[Any], axis: int = 0) -> Tensor:
    return _concatenate([np.expand_dims(x, axis) for x in operands], axis)


def _split(x: Tensor, sections: Any, axis: int = 0) -> list[Tensor]:
    return [x.take(part, axis) for part in np.split(np.arange(x.shape[axis]), sections)]


def _repeat(x: Tensor, repeats: Any, axis: int) -> Tensor:
    if not isinstance(repeats, int) or repeats < 1:
        raise Untraceable
    return Tensor(operations.repeat(x.traced, repeats, normalize_axis_index(axis, x.ndim)))


def _flip(x: Tensor, axis: Any) -> Tensor:
    axes = normalize_axis_tuple(axis, x.ndim)
    return x[tuple(slice(None, None, -1 if n in axes else 1) for n in range(x.ndim))]


def _pad(x: Tensor, widths: Any, mode: str = "constant", constant_values: Any = 0) -> Tensor:
    pairs = np.broadcast_to(widths, (x.ndim, 2))
    if mode != "constant" or np.ndim(constant_values) or pairs.min() < 0 or x.dtype == _INT32:
        raise Untraceable
    return Tensor(operations.pad(x.traced, pairs.tolist(), float(constant_values)))


def _quantize(x: Any, scale: Any) -> Tensor:
    if not isinstance(x, Tensor) or x.dtype != _FLOAT32:
        raise Untraceable
    return Tensor(operations.quantize(x.traced, _unwrapped(scale)))


def _sized_by(x: Any, *others: Any) -> Tensor:
    return x if isinstance(x, Tensor) else Tensor(operations.constant(x))


def _scan(rows: Any, state: Any, step: Callable[[Any, Any], Any]) -> Tensor:
    """The step is traced once, however long the sequence is."""
    sources = Source(rows.shape[1:]), Source(state.shape)
    next_state = step(*(Tensor(operations.whole(source)) for source in sources))
    if any(x.dtype != _FLOAT32 for x in (rows, state, next_state)):
        raise Untraceable
    if next_state.shape != state.shape:
        raise ValueError(f"a step turns the state {state.shape} into {next_state.shape}")
    views = [x.traced if isinstance(x, Tensor) else operations.constant(x) for x in (rows, state)]
    rows, state = (operations.copy(view, range(len(view.layout.shape))) for view in views)
    return Tensor(operations.whole(Scan(rows, state, sources, next_state.traced)))


_IMPLEMENTATIONS: dict[Any, Callable[..., Any]] = {
    np.reshape: Tensor.reshape,
    np.ravel: Tensor.ravel,
    np.squeeze: Tensor.squeeze,
    np.expand_dims: _expand_dims,
    np.transpose: Tensor.transpose,
    np.swapaxes: Tensor.swapaxes,
    np.moveaxis: _moveaxis,
    np.broadcast_to: _broadcast_to,
    np.take: Tensor.take,
    np.split: _split,
    np.repeat: _repeat,
    np.flip: _flip,
    np.concatenate: _concatenate,
    np.stack: _stack,
    np.pad: _pad,
    np.sum: Tensor.sum,
    np.mean: Tensor.mean,
    np.max: Tensor.max,
    np.min: Tensor.min,
    np.clip: _clip,
    np.where: lambda *operands: _apply("where", *operands),
    primitives.multiply_add: lambda *operands: _apply("multiply_add", *operands),
    primitives.whole_numbers: lambda x: _apply("whole_numbers", x),
    primitives.round_to_float16: lambda x: _apply("round_to_float16", x),
    primitives.round_to_bfloat16: lambda x: _apply("round_to_bfloat16", x),
    primitives.lookup: _lifted(operations.lookup),
    primitives.sized_by: _sized_by,
    primitives.scan: _scan,
    primitives.quantize: _quantize,
    primitives.matmul: _lifted(contractions.matmul),
    primitives.convolve: _lifted(contractions.convolve),
    primitives.convolve_transposed: _lifted(contractions.convolve_transposed),
    primitives.pool: _lifted(contractions.pool),
}
