"""MultiHeadAttention in its parts, so that each can have a precision of its own."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ...runtime.layer import Layer
from ...runtime.layers.arithmetic import BinaryOp
from ...runtime.layers.attention import SDPA, MultiHeadAttention
from ...runtime.layers.matrix import Gemm, MatMul
from ...runtime.layers.reduction import Softmax
from ...runtime.layers.shapes import Permute, Reshape
from .editor import Editor
from .matrices import linear_gemm

# As Permute's `order_type`: between (tokens, heads, features) and (heads, tokens, features).
_SWAP_HEADS = 2


class Parts(NamedTuple):
    """In running order. The last projection has the name and the first output of the whole."""

    # For the queries, the keys and the values.
    projections: list[Gemm]
    core: list[Layer]
    last: Gemm


def split_cached(editor: Editor, layer: Layer) -> bool:
    """Attention with a cache stays float, so only projections outside it can be int8.

    Cross-attention stays whole: it skips two of them once it has a cache.
    """
    if not isinstance(layer, MultiHeadAttention) or not layer.kv_cache or layer.source_count > 1:
        return False
    if layer.int8_scale_term or not (editor.options.for_int8 and editor.may_restructure(layer)):
        return False
    projections, core, last = split_attention(layer, editor.new_name, sdpa=True)
    editor.replace(layer, *projections, *core, last)
    return True


def split_attention(layer: MultiHeadAttention, new_name: Callable[[str], str], sdpa: bool) -> Parts:
    """Without `sdpa`, the core is of layers that every release has. A cache needs SDPA."""
    core: list[Layer] = []

    def add(kind: type[Layer], role: str, inputs: list[str], **params: float) -> str:
        name = new_name(f"{layer.outputs[0]}_{role}")
        core.append(kind(name, inputs, [name], None, **params))
        return name

    projections, heads = [], []
    # In a Reshape, -1 takes what is left, and 0 keeps a size.
    by_head = {"w": layer.embed_dim // layer.num_heads, "h": layer.num_heads, "c": -1}
    for index, role in enumerate("qkv"):
        name = new_name(f"{layer.outputs[0]}_{role}")
        gain = np.float32(layer.scale if role == "q" else 1)
        weight, bias = (layer.weights[f"{role}_{term}"] * gain for term in ("weight", "bias"))
        source = layer.inputs[layer.source(index)]
        projections.append(linear_gemm(name, [source], [name], weight, bias))
        parted = add(Reshape, f"{role}_parted", [name], **by_head)
        heads.append(add(Permute, f"{role}_heads", [parted], order_type=_SWAP_HEADS))

    others = layer.inputs[layer.source_count :]
    if sdpa:
        flags = {"attn_mask": layer.attn_mask, "kv_cache": layer.kv_cache}
        mixed = add(SDPA, "mixed", heads + others, scale=1.0, **flags)
        core[-1].outputs += layer.outputs[1:]
    else:
        scores = add(MatMul, "scores", heads[:2], transB=1)
        if layer.attn_mask:
            # ncnn would lay a matrix along the heads whenever there are as many as tokens.
            mask = add(Reshape, "mask", others, w=0, h=0, c=-1)
            scores = add(BinaryOp, "masked", [scores, mask])
        shares = add(Softmax, "shares", [scores], axis=2, fixbug0=1)
        mixed = add(MatMul, "mixed", [shares, heads[2]])
    by_token = add(Permute, "by_token", [mixed], order_type=_SWAP_HEADS)
    joined = add(Reshape, "joined", [by_token], w=layer.embed_dim, h=-1)
    weight, bias = layer.weights["out_weight"], layer.weights["out_bias"]
    last = linear_gemm(layer.name, [joined], layer.outputs[:1], weight, bias)
    for part in (*projections, *core, last) if layer.feature_mask else ():
        part.feature_mask = layer.feature_mask
    return Parts(projections, core, last)
