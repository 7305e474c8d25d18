"""A tiny seeded BERT, as exporters write it, and sentences for it."""

import numpy as np

from ncnnq.runtime.layer import FLOAT_MAX
from support.graphs import noise
from support.onnx_models import parse

WORDS, WIDTH, HEADS, HIDDEN = 200, 64, 4, 128
BODY = """
    words = Gather(table, input_ids) types = Gather(type_table, token_type_ids)
    summed = Add(words, types) x = LayerNormalization(summed, gamma, beta)
    u = Unsqueeze(attention_mask, middle) f = Cast<to=1>(u) i = Sub(unit, f) mask = Mul(i, lowest)
    q0 = MatMul(x, wq) q1 = Reshape(q0, heads) q = Transpose<perm=[0,2,1,3]>(q1)
    k0 = MatMul(x, wk) k1 = Reshape(k0, heads) k = Transpose<perm=[0,2,3,1]>(k1)
    v0 = MatMul(x, wv) v1 = Reshape(v0, heads) v = Transpose<perm=[0,2,1,3]>(v1)
    s0 = MatMul(q, k) s1 = Div(s0, root) s = Add(s1, mask) p = Softmax<axis=-1>(s)
    m0 = MatMul(p, v) m1 = Transpose<perm=[0,2,1,3]>(m0) m2 = Reshape(m1, joined)
    m = MatMul(m2, wo) mixed = Add(m, summed) y = LayerNormalization(mixed, gamma, beta)
    a0 = MatMul(y, up) a1 = Add(a0, up_bias) a = Relu(a1) b = MatMul(a, down)
    last_hidden_state = Add(b, mixed)"""


def text_encoder(loudness=1):
    """As in trained models, a few features are far larger than the rest, and so are some filters.

    The hidden layer's values are `loudness` times as large, with the same results.
    """
    gamma = np.where(np.arange(WIDTH) % 17, 1, 20).astype(np.float32)

    def matrix(seed, inputs, outputs, gains=1):
        uneven = np.exp(0.7 * noise(outputs, seed + 50))
        return (noise((inputs, outputs), seed) * uneven / gains / inputs**0.5).astype(np.float32)

    inputs = ("input_ids", "attention_mask", "token_type_ids")
    signature = ", ".join(f"int64[B,T] {name}" for name in inputs)
    return parse(
        f"({signature}) => (float last_hidden_state)",
        BODY,
        opset=17,
        table=matrix(0, WORDS, WIDTH) * np.float32(WORDS**0.5),
        type_table=(2, WIDTH),
        gamma=gamma,
        beta=gamma * noise(WIDTH, 1),
        wq=matrix(2, WIDTH, WIDTH, 2 * gamma[:, None]),
        wk=matrix(3, WIDTH, WIDTH, 2 * gamma[:, None]),
        wv=matrix(4, WIDTH, WIDTH, gamma[:, None]),
        wo=matrix(5, WIDTH, WIDTH),
        up=matrix(6, WIDTH, HIDDEN, gamma[:, None] / loudness),
        up_bias=(HIDDEN,),
        down=matrix(7, HIDDEN, WIDTH, loudness),
        heads=[0, 0, HEADS, -1],
        joined=[0, 0, WIDTH],
        middle=[1, 2],
        unit=1.0,
        root=(WIDTH // HEADS) ** 0.5,
        lowest=-FLOAT_MAX,
    )


def sentence(length, seed=0):
    """The last fifth is padding."""
    return {
        "input_ids": np.random.default_rng(seed).integers(WORDS, size=length, dtype=np.int32),
        "attention_mask": np.float32(np.arange(length) <= 0.8 * length),
        "token_type_ids": np.zeros(length, np.int32),
    }


def sentences(count):
    return [sentence(24 + 8 * (seed % 2), seed) for seed in range(count)]
