"""PNNX's attention operators."""

import math

import numpy as np

from ...layer import Array
from .. import builder as ops
from ..builder import Operand, Value
from .registry import operator, require
from .tensors import transpose


@operator("F.scaled_dot_product_attention")
def scaled_dot_product_attention(
    query: Value,
    key: Value,
    value: Value,
    attn_mask: Operand | None = None,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Value:
    require(not is_causal and not enable_gqa, "causal or grouped attention")
    scale = 1 / math.sqrt(int(query.shape[-1])) if scale is None else scale
    scores = ops.matmul(ops.binary("mul", query, scale), transpose(key, -1, -2))
    if attn_mask is not None:
        scores = ops.binary("add", scores, _additive(attn_mask))
    return ops.matmul(ops.softmax(scores, -1), value)


def _additive(mask: Operand) -> Operand:
    """A mask of booleans says which keys may be seen. Any other is added to the scores."""
    if isinstance(mask, np.ndarray) and mask.dtype == bool:
        return np.where(mask, 0, -np.inf)
    return mask


@operator("nn.MultiheadAttention")
def multi_head_attention(
    query: Value,
    *sources: Value,
    embed_dim: int,
    num_heads: int,
    out_proj_weight: Array,
    out_proj_bias: Array | None = None,
    in_proj_weight: Array | None = None,
    in_proj_bias: Array | None = None,
    q_proj_weight: Array | None = None,
    k_proj_weight: Array | None = None,
    v_proj_weight: Array | None = None,
    kdim: int = 0,
    vdim: int = 0,
    batch_first: bool = False,
    add_bias_kv: bool = False,
    add_zero_attn: bool = False,
) -> Value:
    require(not add_bias_kv and not add_zero_attn, "attention with added keys")
    batch, tokens = (0, 1) if batch_first else (1, 0)
    require(query.ndim == 3 and query.shape[batch] == 1, "attention over a batch")
    separate = [
        array for array in (q_proj_weight, k_proj_weight, v_proj_weight) if array is not None
    ]
    matrices = [
        *(separate if in_proj_weight is None else np.split(in_proj_weight, 3)),
        out_proj_weight,
    ]
    zeros = np.zeros(len(out_proj_weight), np.float32)
    biases = [zeros] * 3 if in_proj_bias is None else np.split(in_proj_bias, 3)
    biases.append(zeros if out_proj_bias is None else out_proj_bias)
    groups = [(tokens,), (2,)]
    return ops.emit(
        "MultiHeadAttention",
        [ops.arrange(x, groups) for x in (query, *sources)],
        query.shape,
        groups,
        [array for pair in zip(matrices, biases, strict=True) for array in pair],
        embed_dim=embed_dim,
        num_heads=num_heads,
        weight_data_size=matrices[0].size,
        kdim=kdim or embed_dim,
        vdim=vdim or embed_dim,
    )
