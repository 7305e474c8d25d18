"""Embeddings, attention and recurrent modules as pnnx writes them, run in stock ncnn."""

import numpy as np
import onnxruntime
import pytest
from scipy import special

from ncnnq.runtime.formats.pnnx import read_pnnx
from support.graphs import noise
from support.onnx_models import parse
from support.pnnx import pnnx_files
from support.wheel import assert_close, run_wheel

X = noise((5, 8))
FUTURE = np.triu(np.ones((5, 5), bool), 1)


def run(lines, arrays=None, shape="(1,?,8)", release=20241226, **inputs):
    param, weights = pnnx_files(lines.split(";"), arrays, shape)
    graph = read_pnnx(param, weights, release=release)
    assert graph.output_names == ["out0"]
    return run_wheel(graph, {"in0": X} | inputs)["out0"]


def attended(q, k, v, hidden=False):
    scores = q @ k.swapaxes(-1, -2) / np.sqrt(q.shape[-1])
    return special.softmax(np.where(hidden, -np.inf, scores), -1) @ v


def test_a_tied_embedding_whose_ids_also_make_a_mask():
    table, ids = noise((9, 4)), np.array([3, 8, 0, 1, 0], np.int32)
    lines = """torch.ne x > m other=0; torch.unsqueeze m > c dim=2; pnnx.Attribute > t @data;
        nn.Embedding x > e embedding_dim=4 num_embeddings=9 sparse=False @weight;
        pnnx.Expression e c > k expr=mul(@0,@1); nn.Linear t k > y bias=False @weight"""
    actual = run(lines, {"weight": table, "data": table}, "(1,?)", in0=ids)
    assert_close(actual, table[ids] * (ids != 0)[:, None] @ table.T, 1e-5)


@pytest.mark.parametrize("release", [20240820, 20261020])
@pytest.mark.parametrize("shape", ["(1,4,5,6)", "(1,4,?,6)"])
def test_causal_attention_whose_heads_share_keys(release, shape):
    x = noise((4, 5, 6))
    lines = """torch.narrow x > k dim=1 start=1 length=2;
        F.scaled_dot_product_attention x k k > y enable_gqa=True is_causal=True"""
    keys = np.repeat(x[1:3], 2, axis=0)
    assert_close(run(lines, {}, shape, release, in0=x), attended(x, keys, keys, FUTURE), 1e-5)


def test_a_mask_of_booleans_that_is_computed():
    x = noise((2, 5, 5)) + 9 * np.eye(5, dtype=np.float32)
    lines = """torch.gt x > m other=0;
        F.scaled_dot_product_attention x x x m > y $attn_mask=m #m=(1,2,5,5)bool"""
    assert_close(run(lines, {}, "(1,2,5,5)", in0=x), attended(x, x, x, x <= 0), 1e-5)


@pytest.mark.parametrize(
    "lines, shape, inputs",
    [
        ("pnnx.Attribute > m @data; nn.MultiheadAttention m x > y", "(1,5,8)", {}),
        (
            "pnnx.Input > m #m=(?,?)f32; nn.MultiheadAttention x m > y $attn_mask=m",
            "(1,?,8)",
            {"in1": FUTURE * np.float32(-1e4)},
        ),
        (
            "pnnx.Input > m #m=(5,5)bool; nn.MultiheadAttention m x > y $attn_mask=x #m=(5,5)bool",
            "(1,5,8)",
            {"in1": FUTURE.astype(np.float32)},
        ),
    ],
)
def test_multi_head_attention_with_its_mask_in_any_place(lines, shape, inputs):
    inner, outer = noise((24, 8), 1) / 3, noise((8, 8), 2)
    q, k, v = (X @ inner.T).reshape(5, 3, 2, 4).transpose(1, 2, 0, 3)
    expected = attended(q, k, v, FUTURE).swapaxes(0, 1).reshape(5, 8) @ outer.T
    lines += " batch_first=True embed_dim=8 num_heads=2 @in_proj_weight @out_proj.weight"
    arrays = {"in_proj_weight": inner, "out_proj.weight": outer, "data": FUTURE}
    assert_close(run(lines, arrays, shape, **inputs), expected, 1e-5)


# Where each of ONNX's gates lies among PyTorch's.
GATES = {"RNN": [0], "GRU": [1, 0, 2], "LSTM": [0, 3, 1, 2]}


def two_layers(kind):
    """PyTorch's arrays of a bidirectional module, and its results by onnxruntime."""
    arrays, x, finals = {}, X, []
    rows = 3 * len(GATES[kind])
    for level in range(2):
        stacks = []
        for name, width in (
            ("weight_ih", x.shape[1]),
            ("weight_hh", 3),
            ("bias_ih", 1),
            ("bias_hh", 1),
        ):
            both = noise((2, rows, width), len(arrays)) / 2
            arrays |= {f"{name}_l{level}": both[0], f"{name}_l{level}_reverse": both[1]}
            stacks.append(both.reshape(2, -1, 3, width)[:, GATES[kind]].reshape(both.shape))
        names = ["y", "h", "c"][: 2 + (kind == "LSTM")]
        settings = ", linear_before_reset=1" if kind == "GRU" else ""
        outputs = ", ".join(["float[5,2,1,3] y", *(f"float[2,1,3] {n}" for n in names[1:])])
        node = f'{kind}<hidden_size=3, direction="bidirectional"{settings}>(x, w, r, b)'
        model = parse(
            f"(float[5,1,{x.shape[1]}] x) => ({outputs})",
            ", ".join(names) + f" = {node}",
            w=stacks[0],
            r=stacks[1],
            b=np.concatenate(stacks[2:], axis=1)[..., 0],
        )
        session = onnxruntime.InferenceSession(model.SerializeToString())
        y, *states = session.run(None, {"x": x[:, None]})
        x = y.reshape(5, 6)
        finals.append(states)
    return arrays, [x, *(np.concatenate(parts)[:, 0] for parts in zip(*finals, strict=True))]


@pytest.mark.parametrize(
    "kind, outputs, index",
    [
        *((kind, "y", 0) for kind in GATES),
        ("GRU", "a y", 1),
        ("LSTM", "a b y", 2),
        # pnnx drops the results that nothing reads.
        ("LSTM", "y #y=(4,1,3)f32", 1),
        ("LSTM", "h y #h=(4,1,3)f32", 2),
    ],
)
def test_recurrent_modules(kind, outputs, index):
    arrays, expected = two_layers(kind)
    names = " ".join(f"@{name}" for name in arrays)
    settings = f"batch_first=True bias=True bidirectional=True hidden_size=3 num_layers=2 {names}"
    assert_close(run(f"nn.{kind} x > {outputs} {settings}", arrays), expected[index], 1e-4)


def test_steps_that_come_first_are_no_batch():
    arrays, (expected, _) = two_layers("GRU")
    names = " ".join(f"@{name}" for name in arrays)
    line = f"nn.GRU x > y batch_first=False bidirectional=True hidden_size=3 num_layers=2 {names}"
    assert_close(run(line, arrays, "(?,1,8)", in0=X[:, None])[:, 0], expected, 1e-4)


@pytest.mark.parametrize(
    "lines, expected",
    [
        ("torch.le x > m other=0.5; Tensor.masked_fill x m > y value=3", np.where(X <= 0.5, 3, X)),
        (
            "torch.lt x > a other=1; torch.ge x > b other=0;"
            "pnnx.Expression a b > y expr=and(@0,@1)",
            (X < 1) * (X >= 0) * 1.0,
        ),
        ("Tensor.to x > b dtype=torch.bool; torch.where b x > y other=2", X),
        ("pnnx.Expression x > a expr=mul(@0,3); Tensor.to a > y dtype=torch.long", np.trunc(3 * X)),
        ("torch.repeat_interleave x > y dim=2 repeats=2", np.repeat(X, 2, axis=1)),
        (
            "nn.MaxPool1d x > y kernel_size=2 stride=1 dilation=3",
            np.maximum(X[:, :-3], X[:, 3:]),
        ),
    ],
)
def test_masks_and_casts(lines, expected):
    assert_close(run(lines, {}, "(1,5,8)"), expected, 1e-5)


def test_a_product_with_an_addend():
    weight = noise((8, 3), 1)
    lines = """torch.squeeze x > r dim=0; pnnx.Attribute > w @data; pnnx.Expression > b expr=2;
        torch.addmm b r w > a alpha=2 beta=3 $input=b $mat1=r $mat2=w;
        torch.unsqueeze a > y dim=0"""
    assert_close(run(lines, {"data": weight}), 2 * X @ weight + 6, 1e-5)
