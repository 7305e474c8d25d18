"""What transformers are made of: attention and rotary positions.

Attention is written in its parts here. `multihead.py` finds it again, however it was spelled.
"""

import math

import numpy as np

from .axes import concat, crop, softmax, tile
from .core import Operand, Value, apply
from .dense import matmul
from .elementwise import binary, greater
from .layout import arrange, as_value, emit, reshape, resized, swap_last, unsqueeze
from .masks import MASKING
from .sizes import Inexpressible, is_fixed, product
from .varying import positions


def attention(
    query: Value,
    key: Value,
    value: Value,
    mask: Operand | None = None,
    scale: float | None = None,
    causal: bool = False,
    softcap: float = 0.0,
) -> Value:
    """Scaled dot-product attention of (..., heads, tokens, features). Heads may share keys.

    `mask` is added to the scores, unless it is a constant of booleans, true for what is seen.
    """
    if query.ndim > 2 and key.shape[-3] not in (1, query.shape[-3]):
        key, value = (_repeat_heads(x, int(query.shape[-3])) for x in (key, value))
    scale = int(query.shape[-1]) ** -0.5 if scale is None else scale
    scores = matmul(binary("mul", query, scale), swap_last(key))
    if softcap:
        scores = binary("mul", apply("TanH", binary("div", scores, softcap)), softcap)
    if isinstance(mask, np.ndarray) and mask.dtype == bool:
        mask = np.where(mask, 0, -math.inf)
    if causal and is_fixed(*scores.shape[-2:]):
        future = np.triu(np.full(tuple(map(int, scores.shape[-2:])), -math.inf), 1)
        if isinstance(mask, Value):
            scores = binary("add", scores, future)
        else:
            mask = future if mask is None else mask + future
    elif causal:
        rows, columns = (positions(query.builder, size) for size in scores.shape[-2:])
        scores = binary(
            "add", scores, binary("mul", greater(columns, unsqueeze(rows, [1])), MASKING)
        )
    if isinstance(mask, np.ndarray) and not np.isfinite(mask).any(axis=-1).all():
        raise Inexpressible("ncnn has no attention with a row wholly masked")
    if mask is not None:
        scores = binary("add", scores, mask)
    return matmul(softmax(scores, -1), value)


def rotary(x: Value, cos: Operand, sin: Operand, interleaved: bool = False) -> Value:
    """Turn pairs of the features of (..., tokens, features). The tables are (..., tokens, pairs).

    A pair is two neighbours if `interleaved`, and else one feature of each half.
    """
    tables = [as_value(x.builder, table) for table in (cos, sin)]
    tokens, half = x.shape[-2], x.shape[-1] // 2
    is_shared = all(
        table.shape[-2:] == (tokens, half) and product(table.shape[:-2]) == 1 for table in tables
    )
    if is_shared and x.builder.has("RotaryEmbed"):
        groups = [tuple(range(x.ndim - 2)), (x.ndim - 2,), (x.ndim - 1,)]
        inputs = [arrange(x, groups), *(arrange(t, [(t.ndim - 2,), (t.ndim - 1,)]) for t in tables)]
        return emit("RotaryEmbed", inputs, x.shape, groups, interleaved=int(interleaved))
    axis = -1 if interleaved else -2
    pairs = reshape(x, (*x.shape[:-1], *((half, 2) if interleaved else (2, half))))
    first, second = (reshape(crop(pairs, axis, n, n + 1), (*x.shape[:-1], half)) for n in (0, 1))
    cos, sin = tables
    turned = [
        binary("sub", binary("mul", first, cos), binary("mul", second, sin)),
        binary("add", binary("mul", first, sin), binary("mul", second, cos)),
    ]
    if not interleaved:
        return concat(turned, -1)
    return reshape(concat([unsqueeze(part, [-1]) for part in turned], -1), x.shape)


def _repeat_heads(x: Value, heads: int) -> Value:
    share = heads // int(x.shape[-3])
    repeated = tile(unsqueeze(x, [-3]), (*[1] * (x.ndim - 2), share))
    return reshape(repeated, resized(x.shape, {x.ndim - 3: heads}))
