"""A tiny seeded language model, and text for it."""

import numpy as np

from ncnnq.runtime.layers.arithmetic import BinaryOp
from ncnnq.runtime.layers.attention import MultiHeadAttention
from ncnnq.runtime.layers.elementwise import Swish
from ncnnq.runtime.layers.matrix import Gemm
from ncnnq.runtime.layers.normalization import RMSNorm
from ncnnq.runtime.layers.recurrent import Embed
from support.graphs import graph_of, noise

VOCABULARY, WIDTH, HIDDEN, TOKENS = 50, 72, 136, 48


def linear(name, source, inputs, outputs):
    sizes = {"constantN": outputs, "constantK": inputs, "constant_broadcast_type_C": 4}
    return Gemm(name, [source], [name], constantB=1, transB=1, constantC=1, **sizes)


def language_model(cached=False):
    """ids, mask -> logits. As in trained models, a few features are far larger than the rest."""
    table = {"num_output": WIDTH, "input_dim": VOCABULARY, "weight_data_size": VOCABULARY * WIDTH}
    sizes = {"embed_dim": WIDTH, "num_heads": 2, "weight_data_size": WIDTH**2, "attn_mask": 1}
    attention = MultiHeadAttention("attention", ["norm", "mask"], ["attention"], **sizes)
    if cached:
        attention.inputs += ["old_keys", "old_values"]
        attention.outputs += ["keys", "values"]
        attention.kv_cache = 1
    gains = np.where(np.arange(WIDTH) % 17, 0.5, 4).astype(np.float32)
    return graph_of(
        Embed("embed", ["ids"], ["embed"], {"weight": noise((VOCABULARY, WIDTH))}, **table),
        RMSNorm("norm", ["embed"], ["norm"], {"gamma": gains}, affine_size=WIDTH),
        attention,
        BinaryOp("mixed", ["embed", "attention"], ["mixed"]),
        linear("up", "mixed", WIDTH, HIDDEN),
        Swish("gate", ["up"], ["gate"]),
        linear("down", "gate", HIDDEN, WIDTH),
        BinaryOp("hidden", ["mixed", "down"], ["hidden"]),
        linear("logits", "hidden", WIDTH, VOCABULARY),
    )


def texts(count, seed=0):
    mask = np.triu(np.full((TOKENS, TOKENS), -1e4, np.float32), 1)
    rows = np.random.default_rng(seed).integers(VOCABULARY, size=(count, TOKENS), dtype=np.int32)
    return [{"ids": ids, "mask": mask} for ids in rows]


def save_texts(folder, count, seed=0):
    folder.mkdir()
    for number, text in enumerate(texts(count, seed)):
        np.savez(folder / f"{number}.npz", **text)
