"""PNNX's embeddings and attention."""

from collections.abc import Container
from functools import reduce

import numpy as np

from ...layer import Array
from .. import builder as ops
from ..builder import Operand, Value
from ..builder.masks import MASKING
from .registry import operator, require
from .tensors import transpose


@operator("nn.Embedding", "F.embedding")
def embedding(ids: Value, weight: Array, max_norm: float | None = None) -> Value:
    require(not isinstance(weight, Value) and max_norm is None, "an embedding that changes")
    return ops.embedding(ids, weight)


def _is_boolean(mask: Operand, booleans: Container[str]) -> bool:
    return mask.blob in booleans if isinstance(mask, Value) else np.asarray(mask).dtype == bool


def _additive(mask: Operand, booleans: Container[str], true_hides: bool) -> Operand:
    """What a mask adds to the scores."""
    if not _is_boolean(mask, booleans):
        return mask
    if not isinstance(mask, Value):
        return np.where(np.equal(mask, true_hides), -np.inf, 0)
    return ops.binary("mul", mask if true_hides else ops.binary("sub", 1, mask), MASKING)


def _sum(a: Operand, b: Operand) -> Operand:
    is_computed = isinstance(a, Value) or isinstance(b, Value)
    return ops.binary("add", a, b) if is_computed else np.asarray(a) + np.asarray(b)


@operator("F.scaled_dot_product_attention")
def scaled_dot_product_attention(
    query: Value,
    key: Operand,
    value: Operand,
    attn_mask: Operand | None = None,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    booleans: Container[str],
) -> Value:
    mask = None if attn_mask is None else _additive(attn_mask, booleans, true_hides=False)
    key, value = (ops.as_value(query.builder, x) for x in (key, value))
    return ops.attention(query, key, value, mask, scale, is_causal)


@operator("nn.MultiheadAttention")
def multi_head_attention(
    *operands: Value | Array,
    embed_dim: int,
    num_heads: int,
    out_proj_weight: Array,
    out_proj_bias: Array | None = None,
    in_proj_weight: Array | None = None,
    in_proj_bias: Array | None = None,
    q_proj_weight: Array | None = None,
    k_proj_weight: Array | None = None,
    v_proj_weight: Array | None = None,
    attn_mask: Value | Array | None = None,
    kdim: int = 0,
    vdim: int = 0,
    batch_first: bool = False,
    add_bias_kv: bool = False,
    add_zero_attn: bool = False,
    booleans: Container[str],
) -> Value:
    require(not add_bias_kv and not add_zero_attn, "attention with added keys")
    given = [*operands, *([] if attn_mask is None else [attn_mask])]
    builder = next(x.builder for x in given if isinstance(x, Value))

    has_sequence = any(x.ndim == 3 for x in operands)

    # pnnx lists masks and sequences in any order, and calls the last one the mask.
    def is_sequence(x: Value | Array) -> bool:
        fits = x.ndim == 3 and x.shape[2] in (embed_dim, kdim, vdim)
        is_head_mask = x is attn_mask and x.shape[0] == num_heads and has_sequence
        return fits and not is_head_mask and not _is_boolean(x, booleans)

    sources = [ops.as_value(builder, x) for x in given if is_sequence(x)]
    masks = [x for x in given if not is_sequence(x)]
    require(1 <= len(sources) <= 3, "attention without a batch axis")
    sources = [x if batch_first else transpose(x, 0, 1) for x in sources]
    require(not masks or sources[0].shape[0] == 1, "masked attention over a batch")
    separate = [x for x in (q_proj_weight, k_proj_weight, v_proj_weight) if x is not None]
    matrices = separate if in_proj_weight is None else np.split(in_proj_weight, 3)
    biases = [None] * 3 if in_proj_bias is None else np.split(in_proj_bias, 3)

    def heads(index: int) -> Value:
        y = ops.linear(sources[min(index, len(sources) - 1)], matrices[index], biases[index])
        return transpose(ops.reshape(y, (*y.shape[:2], num_heads, embed_dim // num_heads)), 1, 2)

    terms = [_additive(x, booleans, true_hides=True) for x in masks]
    mixed = ops.attention(heads(0), heads(1), heads(2), reduce(_sum, terms) if terms else None)
    mixed = transpose(mixed, 1, 2)
    y = ops.linear(
        ops.reshape(mixed, (*mixed.shape[:2], embed_dim)), out_proj_weight, out_proj_bias
    )
    return y if batch_first else transpose(y, 0, 1)
