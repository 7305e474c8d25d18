"""Convolutions, pooling, matrix products, attention and normalisation."""

from collections.abc import Sequence
from functools import partial
from typing import Any, Literal

import numpy as np

from ....layer import Array
from ... import builder as ncnn
from ...builder import Operand, Value, apply, binary
from ...builder.sizes import product
from ..registry import operator, require
from ..windows import border, transposed_border


@operator("Conv")
def conv(
    x: Value,
    weight: Array,
    bias: Array | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] = (),
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Value:
    ones = [1] * (weight.ndim - 2)
    padding = border(auto_pad, pads, len(ones))
    return ncnn.convolution(x, weight, bias, strides or ones, dilations or ones, padding, group)


@operator("ConvTranspose")
def conv_transpose(
    x: Value,
    weight: Array,
    bias: Array | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] = (),
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    output_padding: Sequence[int] = (),
    output_shape: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Value:
    rank = weight.ndim - 2
    strides, dilations = strides or [1] * rank, dilations or [1] * rank
    extra = output_padding or [0] * rank
    cuts = border(auto_pad, pads, rank)
    if output_shape or isinstance(cuts, int):
        sizes: Any = x.shape[2:]
        kernel = weight.shape[2:]
        cuts = transposed_border(sizes, kernel, strides, dilations, extra, auto_pad, output_shape)
    return ncnn.deconvolution(x, weight, bias, strides, dilations, cuts, extra, group)


def _pool(
    kind: Literal["max", "mean"],
    x: Value,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    storage_order: int = 0,
    strides: Sequence[int] = (),
) -> Value:
    rank = len(kernel_shape)
    padding, strides = border(auto_pad, pads, rank), strides or [1] * rank
    modes = (bool(ceil_mode), bool(count_include_pad))
    if set(dilations) <= {1}:
        return ncnn.pooling(kind, x, kernel_shape, strides, padding, *modes)
    return ncnn.dilated_pooling(kind, x, kernel_shape, strides, dilations, padding, *modes)


def _global_pool(kind: str, x: Value) -> Value:
    return ncnn.reduce(kind, x, range(2, x.ndim))


operator("MaxPool")(partial(_pool, "max"))
operator("AveragePool")(partial(_pool, "mean"))
operator("GlobalMaxPool")(partial(_global_pool, "max"))
operator("GlobalAveragePool")(partial(_global_pool, "mean"))


@operator("MatMul")
def matmul(a: Operand, b: Operand) -> Value:
    return ncnn.matmul(a, b)


@operator("Gemm")
def gemm(
    a: Value,
    b: Operand,
    c: Operand | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    left, right = _swapped(a) if transA else a, _swapped(b) if transB else b
    if isinstance(left, Value) and isinstance(right, np.ndarray) and isinstance(c, np.ndarray):
        outputs = right.shape[1]
        if c.shape in ((outputs,), (1, outputs)):
            return ncnn.linear(left, right.T * alpha, c * beta)
    y = ncnn.matmul(left, right)
    y = binary("mul", y, alpha)
    if c is None:
        return y
    return binary("add", y, binary("mul", c, beta) if isinstance(c, Value) else c * beta)


def _swapped(x: Operand) -> Operand:
    """`x` with its last two axes exchanged."""
    if isinstance(x, Value):
        return ncnn.swap_last(x)
    return np.swapaxes(x, -1, -2)


@operator("Einsum")
def einsum(*operands: Value, equation: str) -> Value:
    left, arrow, result = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    require(len(terms) <= 2, "Einsum of more than two tensors")
    # Digits stand for the axes of an ellipsis, counted from its end.
    spans = [x.ndim - len(term) + 3 for x, term in zip(operands, terms, strict=True)]
    terms = [t.replace("...", "76543210"[8 - n :]) for t, n in zip(terms, spans, strict=True)]
    letters = "".join(terms)
    if not arrow:
        result = "..." + "".join(
            sorted(c for c in letters if c.isalpha() and letters.count(c) == 1)
        )
    result = result.replace("...", "".join(sorted(set(filter(str.isdigit, letters)))[::-1]))
    require(all(len(set(term)) == len(term) for term in terms), "Einsum along a diagonal")
    shared = [c for c in terms[0] if letters.count(c) == 2]
    batch, inner = ([c for c in shared if (c in result) == kept] for kept in (True, False))
    matrices, order, shape = [], list(batch), []
    for x, term in zip(operands, terms, strict=True):
        own = [c for c in term if c not in shared and c in result]
        summed = [c for c in term if c not in shared and c not in result]
        x = ncnn.reduce("sum", x, [term.index(c) for c in summed])
        sizes = dict(zip(term, x.shape, strict=True))
        x = ncnn.transpose(x, [term.index(c) for c in (*batch, *own, *summed, *inner)])
        merged = [product(sizes[c] for c in group) for group in (own, inner)]
        matrices.append(ncnn.reshape(x, (*x.shape[: len(batch)], *merged)))
        order += own
        shape += [sizes[c] for c in own]
    y = matrices[0] if len(terms) == 1 else ncnn.matmul(matrices[0], _swapped(matrices[1]))
    y = ncnn.reshape(y, (*y.shape[: len(batch)], *shape))
    return ncnn.transpose(y, [order.index(c) for c in result])


@operator("BatchNormalization")
def batch_norm(
    x: Value,
    scale: Array,
    bias: Array,
    mean: Array,
    variance: Array,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> Value:
    require(spatial and not training_mode, "training mode")
    factor = scale / np.sqrt(variance + epsilon)
    return ncnn.scale_channels(x, factor, bias - mean * factor)


@operator("InstanceNormalization")
def instance_norm(x: Value, scale: Array, bias: Array, *, epsilon: float = 1e-5) -> Value:
    return ncnn.group_norm(x, len(scale), scale, bias, epsilon)


@operator("GroupNormalization")
def group_norm(
    x: Value,
    scale: Array,
    bias: Array,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Value:
    # Opset 18 has one scale per group.
    scale, bias = (np.repeat(item, int(x.shape[1]) // len(item)) for item in (scale, bias))
    return ncnn.group_norm(x, num_groups, scale, bias, epsilon)


@operator("LayerNormalization")
def layer_norm(
    x: Value,
    scale: Operand,
    bias: Operand | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> list[Value]:
    axes = range(x.axis(axis), x.ndim)
    y = binary("mul", ncnn.layer_norm(x, axes, epsilon), scale)
    mean = ncnn.reduce("mean", x, axes)
    variance = ncnn.reduce("mean", ncnn.unary("square", binary("sub", x, mean)), axes)
    inverse = binary("div", 1, ncnn.unary("sqrt", binary("add", variance, epsilon)))
    return [y if bias is None else binary("add", y, bias), mean, inverse]


@operator("RMSNormalization")
def rms_norm(
    x: Value, scale: Operand, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Value:
    return binary("mul", ncnn.rms_norm(x, range(x.axis(axis), x.ndim), epsilon), scale)


@operator("LpNormalization")
def lp_norm(x: Value, *, axis: int = -1, p: int = 2) -> Value:
    norm = ncnn.reduce("asum" if p == 1 else "l2", x, [axis])
    return binary("div", x, ncnn.nonzero(norm))


@operator("LRN")
def lrn(
    x: Value, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Value:
    require(size % 2, "LRN of even size")
    require(x.ndim == 4 and x.shape[0] == 1, "LRN but that of one image")
    x = ncnn.arrange(x, [(1,), (2,), (3,)])
    return apply("LRN", x, local_size=size, alpha=alpha, beta=beta, bias=bias)
