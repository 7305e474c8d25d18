"""Transformers as exporters write them, against onnxruntime, and the layers that they become."""

import numpy as np
import pytest

from ncnnq.runtime import ModelError
from ncnnq.runtime.compatibility.releases import NEWEST_RELEASE, OLDEST_RELEASE
from ncnnq.runtime.compatibility.remedies import mend, oldest_release
from ncnnq.runtime.formats.onnx import import_onnx
from ncnnq.runtime.layer import FLOAT_MAX, FP16_MAX
from support.graphs import noise
from support.onnx_models import check_feeds, check_import, kinds, parse

TOKENS = "(float[1,T,16] x) => (float y)"
LENGTHS = [(1, 1, 16), (1, 6, 16), (1, 19, 16)]
CONSTANTS = {
    **dict.fromkeys(("wq", "wk", "wv", "wo"), (16, 16)),
    **{"wqkv": (16, 48), "bq": (16,), "bo": (16,), "gain": (16,), "table": (50, 16)},
    **{"heads": [0, 0, 4, 4], "thirds": [0, 0, 3, 4, 4], "mixed": [0, 0, 4, 12]},
    **{"joined": [0, 0, 16], "zero": 0, "one": 1, "two": 2, "n0": [0], "n1": [1], "n12": [1, 2]},
    **{"unit": 1.0, "root": 2.0, "eps": 1e-3, "lowest": -FLOAT_MAX, "places": (24, 16)},
}
SEPARATE = """
    q0 = MatMul(x, wq) q1 = Add(bq, q0) q2 = Reshape(q1, heads) q = Transpose<perm=[0,2,1,3]>(q2)
    k0 = MatMul(x, wk) k1 = Reshape(k0, heads) k = Transpose<perm=[0,2,1,3]>(k1)
    v0 = MatMul(x, wv) v1 = Reshape(v0, heads) v = Transpose<perm=[0,2,1,3]>(v1)"""
FUSED = """
    a = MatMul(x, wqkv) b = Reshape(a, thirds) c = Transpose<perm=[2,0,3,1,4]>(b)
    q0 = Gather(c, zero) q = Mul(q0, root) k = Gather(c, one) v = Gather(c, two)"""
BY_HEAD = """
    a = MatMul(x, wqkv) b = Reshape(a, mixed) c = Transpose<perm=[0,2,1,3]>(b)
    q, k, v = Split<axis=3>(c)"""
SCORES = " kt = Transpose<perm=[0,1,3,2]>(k) s0 = MatMul(q, kt) s = Div(s0, root) "
MIX = """ p = Softmax<axis=-1>(s) m0 = MatMul(p, v) m1 = Transpose<perm=[0,2,1,3]>(m0)
    m2 = Reshape(m1, joined) m3 = MatMul(m2, wo) m4 = Add(m3, bo) y = Mul(m4, gain)"""


def sentences(*lengths):
    rng = np.random.default_rng(0)
    return [
        {"ids": rng.integers(1, 50, (1, n)), "mask": np.int64([np.arange(n) <= n // 2])}
        for n in lengths
    ]


@pytest.mark.parametrize("projections", [SEPARATE, FUSED, BY_HEAD])
def test_attention_is_one_layer_however_its_heads_are_split(projections):
    graph = check_import(parse(TOKENS, projections + SCORES + MIX, **CONSTANTS), *LENGTHS)
    assert kinds(graph) == {"MultiHeadAttention": 1}
    assert 6 not in graph.producer("y").params, "old releases ignore a scale"


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("axis=-1", "axis=2"),
        ("s = Div(s0, root)", "s = Tanh(s0)"),
        ("m1 = Transpose<perm=[0,2,1,3]>(m0)", "m1 = Identity(m0)"),
        ("k1 = Reshape(k0, heads)", "k2 = Relu(k0) k1 = Reshape(k2, heads)"),
    ],
)
def test_what_only_looks_like_attention_stays_in_parts(old, new):
    body = (SEPARATE + SCORES + MIX).replace(old, new)
    model = parse(TOKENS.replace("T", "4"), body, **CONSTANTS)
    assert "MultiHeadAttention" not in kinds(check_import(model))


def test_keys_that_are_an_output_are_computed_once():
    model = parse("(float[1,5,16] x) => (float y, float k)", SEPARATE + SCORES + MIX, **CONSTANTS)
    assert kinds(check_import(model))["Gemm"] == 4
    assert kinds(check_import(model, release=NEWEST_RELEASE))["SDPA"] == 1


@pytest.mark.parametrize(
    "masking",
    [
        "f = Cast<to=1>(u) i = Sub(unit, f) h = Mul(i, lowest) s = Add(raw, h)",
        "e = Equal(u, zero) z = Shape(raw) f = Expand(e, z) s = Where(f, lowest, raw)",
        """r = Range(zero, n, one) c = Unsqueeze(r, n1) l = LessOrEqual(r, c) b = Cast<to=9>(u)
        seen = And(l, b) o = Sub(unit, unit) h = Where(seen, o, lowest) s = Add(h, raw)""",
    ],
)
@pytest.mark.parametrize(
    "positions",
    [
        "n2 = Unsqueeze(n, n0) at = Slice(list, n0, n2, n1)",
        "j = Range(zero, n, one) at = Add(j, two)",
    ],
)
def test_a_text_model_takes_any_length_in_every_release(masking, positions):
    front = f"""size = Shape(ids) n = Gather(size, one) {positions} u = Unsqueeze(mask, n12)
        placed = Gather(places, at) words = Gather(table, ids) x = Add(words, placed)"""
    body = front + SEPARATE + SCORES.replace(" s = ", " raw = ") + masking + MIX
    signature = "(int64[B,T] ids, int64[B,T] mask) => (float y)"
    model = parse(signature, body, list=[list(range(24))], **CONSTANTS)
    graph = check_feeds(model, *sentences(1, 7, 16), release=OLDEST_RELEASE)
    assert kinds(graph)["MultiHeadAttention"] == 1
    assert oldest_release(graph) == OLDEST_RELEASE
    assert [layer.type_name for layer in graph.consumers("ids")] == ["Embed"]
    assert all(abs(layer.b) < FP16_MAX for layer in graph if layer.type_name == "BinaryOp")


def test_positions_that_are_counted_from_the_ids():
    body = """e = Equal(ids, one) o = Not(e) real = Cast<to=6>(o) c = CumSum(real, one)
        m = Mul(c, real) w = Cast<to=7>(m) half = Div(w, two) at = Sub(half, one)
        placed = Gather(places, at) words = Gather(table, ids) y = Add(words, placed)"""
    model = parse("(int64[1,T] ids) => (float y)", body, **CONSTANTS)
    graph = check_feeds(model, {"ids": np.int64([[7, 49, 3, 1, 5, 2, 1, 1]])})
    [split] = mend(graph).consumers("ids")
    assert split.feature_mask & 2, "a phone would cast the int32 ids to fp16"


def test_a_row_that_is_wholly_masked_keeps_its_values():
    body = "h = Mul(mask, lowest) s = Add(x, h) y = Softmax<axis=1>(s)"
    model = parse("(float[1,4,8] x, float[1,4,8] mask) => (float y)", body, **CONSTANTS)
    check_feeds(model, {"x": noise((1, 4, 8)), "mask": np.ones((1, 4, 8), np.float32)})


def test_ids_cannot_pick_from_a_large_table_once_they_are_computed():
    model = parse("(int64[1,4] ids) => (float y)", "a = Abs(ids) y = Gather(e, a)", e=(3000, 2))
    with pytest.raises(ModelError, match="3000 rows"):
        import_onnx(model)


@pytest.mark.parametrize(
    "quotient",
    [
        "n = Div(x, r)",
        "i = Reciprocal(r) n = Mul(x, i)",
        "i = Div(unit, r) c = Cast<to=1>(x) n = Mul(i, c)",
    ],
)
def test_rms_norm_is_one_layer_where_the_release_has_it(quotient):
    body = f"""s = Pow(x, root) m = ReduceMean<axes=[-1]>(s) e = Add(m, eps) r = Sqrt(e)
        {quotient} y = Mul(gain, n)"""
    model = parse(TOKENS, body, **CONSTANTS)
    assert kinds(check_import(model, *LENGTHS)) == {"RMSNorm": 1}
    assert "RMSNorm" not in kinds(check_import(model, *LENGTHS, release=OLDEST_RELEASE))


def test_rotary_positions_are_one_layer_where_the_release_has_it():
    body = """size = Shape(x) n = Gather(size, two) r = Range(zero, n, one) f = Cast<to=1>(r)
        c = Unsqueeze(f, n1) a = Mul(c, rates) both = Concat<axis=1>(a, a)
        cos = Cos(both) sin = Sin(both) low = Slice(x, n0, n4, n3) high = Slice(x, n4, n8, n3)
        minus = Neg(high) turned = Concat<axis=-1>(minus, low)
        first = Mul(x, cos) second = Mul(turned, sin) y = Add(first, second)"""
    constants = {"rates": (4,), "n3": [3], "n4": [4], "n8": [8]} | CONSTANTS
    model, shapes = parse("(float[1,2,T,8] x) => (float y)", body, **constants), [(1, 2, 9, 8)]
    assert "RotaryEmbed" not in kinds(check_import(model, *shapes))
    assert kinds(check_import(model, *shapes, release=NEWEST_RELEASE))["RotaryEmbed"] == 1


def test_a_classifier_computes_its_last_block_for_one_token():
    head = """ r = Add(x, y) n = LayerNormalization(r, gain, bo) h = MatMul(n, wq) g = Relu(h)
        o = Add(r, g) z = Gather<axis=1>(o, zero)"""
    body = SEPARATE + SCORES + MIX + head
    graph = check_import(parse("(float[1,T,16] x) => (float z)", body, 17, **CONSTANTS), *LENGTHS)
    assert [layer.inputs for layer in graph if layer.type_name == "Crop"] == [["x"]]
    assert kinds(graph)["MultiHeadAttention"] == 1


def test_gemm_is_written_only_for_a_release_that_runs_it_on_phones():
    model = parse(TOKENS, "a = MatMul(x, wq) y = Add(a, bq)", **CONSTANTS)
    found = kinds(check_import(model, *LENGTHS, release=20240102))
    assert (found["Gemm"], found["Convolution"]) == (0, 1)


@pytest.mark.parametrize(
    "picking",
    [
        "f = Flatten<axis=2>(b) seen = Gather(f, keys) g = Reshape(seen, row)",
        """z = Mul(keys, zero) first = Unsqueeze(z, last) second = Unsqueeze(keys, last)
        both = Concat<axis=-1>(first, second) g = GatherND(b, both)""",
    ],
)
def test_masks_and_token_types_that_are_indexed_by_position(picking):
    """As transformers 5 writes them, with either of PyTorch's exporters."""
    body = f"""size = Shape(ids) n = Gather(size, one) r = Range(zero, n, one)
        at = Unsqueeze(r, n0) t = GatherElements<axis=1>(types, at) typed = Gather(places, t)
        words = Gather(table, ids) x = Add(words, typed)
        b = Cast<to=9>(mask) keys = Reshape(r, row) {picking} o = Sub(unit, unit)
        h = Where(g, o, lowest) {SEPARATE} {SCORES.replace(" s = ", " raw = ")} s = Add(raw, h)"""
    guarded = "p0 = Softmax<axis=-1>(s) bad = IsNaN(p0) p = Where(bad, o, p0)"
    body += MIX.replace("p = Softmax<axis=-1>(s)", guarded)
    constants = CONSTANTS | {"types": [[1] * 24], "row": [1, 1, 1, -1], "last": [-1]}
    model = parse("(int64[B,T] ids, int64[B,T] mask) => (float y)", body, **constants)
    found = kinds(check_feeds(model, *sentences(1, 7)))
    assert (found["MultiHeadAttention"], found["MatMul"]) == (1, 0)
