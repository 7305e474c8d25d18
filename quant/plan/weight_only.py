"""int8 for the layers that scale their inputs at run time, and so need no calibration."""

import math
from collections.abc import Sequence

import numpy as np

from ...runtime.errors import DataError
from ...runtime.layer import Array, Layer
from ...runtime.layers.attention import SDPA, MultiHeadAttention
from ...runtime.layers.matrix import Gemm
from ...runtime.layers.primitives import quantize
from ...runtime.layers.products import SelfScaling, peak_scales
from ...runtime.layers.recurrent import GRU, LSTM, RNN, Embed

WEIGHT_ONLY_TYPES: tuple[type[SelfScaling], ...] = (
    Gemm,
    MultiHeadAttention,
    SDPA,
    RNN,
    LSTM,
    GRU,
    Embed,
)


def weight_scale_rows(layer: Layer) -> list[Array]:
    """The layer's rows of the table: NAME_param_0, NAME_param_1... Gemm and SDPA have none."""
    return [] if isinstance(layer, Gemm) else [row.ravel() for row in _scales(_float_copy(layer))]


def to_int8(layer: Layer, rows: Sequence[Array] = ()) -> Layer:
    """The int8 form of a float layer, given its rows of the table.

    A scale that is zero or not finite is replaced by the one that the weights call for.
    """
    result = _float_copy(layer)
    if isinstance(result, Gemm):
        _store_by_rows(result)
    scales = _scales(result)
    lengths = [] if isinstance(result, Gemm) else [own.size for own in scales]
    if (given := [np.size(row) for row in rows]) != lengths:
        raise DataError(
            f"layer {layer.name} ({layer.type_name}) needs rows of {lengths} weight scales, but "
            f"the table has rows of {given}. Is it the table of another model?"
        )
    for index, row in enumerate(rows):
        stated = np.asarray(row, np.float32).reshape(scales[index].shape)
        scales[index] = np.where((stated > 0) & (stated < math.inf), stated, scales[index])
    for matrix, scale in zip(result.matrices(), scales, strict=True):
        result.weights[matrix.name] = quantize(result.weights[matrix.name], scale)
        result.weights[matrix.scales.name] = scale
    result.int8_scale_term = 2
    return result


def _float_copy(layer: Layer) -> SelfScaling:
    if not isinstance(layer, SelfScaling):
        raise layer.error("this layer type cannot be quantized from its weights alone")
    if layer.int8_scale_term:
        raise layer.error("it is already quantized")
    return layer.copy()


def _scales(layer: SelfScaling) -> list[Array]:
    for matrix in layer.matrices():
        if not np.isfinite(layer.weights[matrix.name]).all():
            raise layer.error(f"its {matrix.name} holds NaN or infinity")
    return [peak_scales(layer.weights[matrix.name], matrix.axes) for matrix in layer.matrices()]


def _store_by_rows(gemm: Gemm) -> None:
    """Put the summed axis of each constant last, as upstream's converter does."""
    if gemm.constantA and gemm.transA:
        gemm.weights["A"], gemm.transA = np.ascontiguousarray(gemm.weights["A"].T), 0
    if gemm.constantB and not gemm.transB:
        gemm.weights["B"], gemm.transB = np.ascontiguousarray(gemm.weights["B"].T), 1
