"""Attention and rotary positions, and the tensors that models build from a length."""

from collections.abc import Sequence

import numpy as np

from ....layer import Array
from ... import builder as ncnn
from ...builder import Builder, Dim, Operand, Value, binary
from ...builder.masks import HIDING
from ...builder.sizes import calculate
from ..registry import operator
from .layout import gather


def _by_head(x: Value, heads: int) -> Value:
    if x.ndim != 3:
        return x
    return ncnn.transpose(ncnn.reshape(x, (*x.shape[:2], heads, -1)), (0, 2, 1, 3))


def _like(y: Value, x: Value) -> Value:
    """`y` with its heads joined, if those of `x` were."""
    if x.ndim != 3:
        return y
    return ncnn.reshape(ncnn.transpose(y, (0, 2, 1, 3)), (*x.shape[:2], -1))


@operator("Attention")
def attention(
    query: Value,
    key: Value,
    value: Value,
    mask: Operand | None = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int = 0,
    q_num_heads: int = 0,
    qk_matmul_output_mode: int = 0,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int = 0,
    types: Sequence[str],
) -> Value:
    if isinstance(mask, Value) and types[3] == "bool":
        mask = binary("mul", ncnn.negation(mask), HIDING)
    k, v = (_by_head(x, kv_num_heads) for x in (key, value))
    y = ncnn.attention(_by_head(query, q_num_heads), k, v, mask, scale, bool(is_causal), softcap)
    return _like(y, query)


@operator("RotaryEmbedding")
def rotary_embedding(
    x: Value,
    cos: Operand,
    sin: Operand,
    position_ids: Operand | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Value:
    def for_heads(table: Operand) -> Value:
        if isinstance(position_ids, np.ndarray) and isinstance(table, np.ndarray):
            table = table[position_ids]
        elif position_ids is not None:
            table = gather(table, position_ids)
        return ncnn.unsqueeze(ncnn.as_value(x.builder, table), [1])

    heads = _by_head(x, num_heads)
    width = rotary_embedding_dim or heads.shape[-1]
    turned = ncnn.crop(heads, -1, 0, width)
    y = ncnn.rotary(turned, for_heads(cos), for_heads(sin), bool(interleaved))
    if width != heads.shape[-1]:
        y = ncnn.concat([y, ncnn.crop(heads, -1, width)], -1)
    return _like(y, x)


@operator("Range")
def range_(start: Dim, limit: Dim, delta: float, *, builder: Builder) -> Value:
    if delta != 1 or not isinstance(start, int | float):
        raise ncnn.NeedsShape
    count = calculate("ceil", limit - start)
    return binary("add", ncnn.positions(builder, count), start)


@operator("ConstantOfShape")
def constant_of_shape(
    shape: Sequence[Dim], *, value: Array | None = None, builder: Builder
) -> Value:
    return ncnn.filled(builder, shape, 0 if value is None else value.item())


@operator("Trilu")
def triangle(x: Value, k: int = 0, *, upper: int = 1) -> Value:
    rows, columns = (
        np.arange(size) if isinstance(size, int) else ncnn.positions(x.builder, size)
        for size in x.shape[-2:]
    )
    if isinstance(rows, np.ndarray) and isinstance(columns, np.ndarray):
        diagonals = columns - rows[:, None]
        return ncnn.where(diagonals >= k if upper else diagonals <= k, x, 0)
    above = binary("sub", columns, ncnn.unsqueeze(ncnn.as_value(x.builder, rows), [1]))
    return ncnn.where(ncnn.greater(above, k - 1) if upper else ncnn.greater(k + 1, above), x, 0)
