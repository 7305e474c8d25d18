"""Each operator, converted and run in stock ncnn, against PyTorch's definition in NumPy."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from scipy import ndimage, special

from ncnnq.runtime.formats.pnnx import OPERATORS, read_pnnx
from ncnnq.runtime.formats.pnnx.expression import FUNCTIONS
from support.corpus import ROOT
from support.graphs import noise
from support.pnnx import pnnx_files
from support.wheel import assert_close, run_wheel

X = noise((1, 4, 6, 8)) * 2
END = 2**31 - 1
SCALE, SHIFT = np.abs(noise(4, 1)) + 0.5, noise(4, 2)
FILTERS = noise((4, 4, 3, 2), 3)


def check(lines, expected, **arrays):
    graph = read_pnnx(*pnnx_files(lines.split(";"), arrays))
    expected = expected[0] if expected.ndim > 1 else expected.reshape(-1)
    assert_close(run_wheel(graph, {"in0": X[0]})["out0"], expected, 1e-4)


def padded(rows, columns, mode="constant", **value):
    return np.pad(X, ((0, 0), (0, 0), rows, columns), mode, **value)


def patches(x, kernel):
    return sliding_window_view(x, kernel, axis=(2, 3))


def correlated(x, weight=FILTERS):
    return np.einsum("nchwij,ocij->nohw", patches(x, weight.shape[2:]), weight)


def normalized(x, axes):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + 1e-5)


def channels(values):
    return values[:, None, None]


def attended(q, k, v, mask=0):
    scores = q @ k.swapaxes(-1, -2) / np.sqrt(q.shape[-1]) + mask
    return special.softmax(scores, -1) @ v


SINGLE = {
    "nn.ReLU": np.maximum(X, 0),
    "F.relu6": np.clip(X, 0, 6),
    "nn.LeakyReLU negative_slope=0.2": np.where(X > 0, X, X * 0.2),
    "nn.Sigmoid": special.expit(X),
    "F.tanh": np.tanh(X),
    "nn.SiLU": X * special.expit(X),
    "nn.Mish": X * np.tanh(np.logaddexp(X, 0)),
    "nn.Hardsigmoid": np.clip(X + 3, 0, 6) / 6,
    "F.hardswish": X * np.clip(X + 3, 0, 6) / 6,
    "nn.Hardtanh max_val=2 min_val=-0.5": np.clip(X, -0.5, 2),
    "torch.clamp max=None min=0.1": np.maximum(X, 0.1),
    "nn.ELU alpha=1.0": np.where(X > 0, X, np.expm1(X)),
    "nn.CELU alpha=0.5": np.where(X > 0, X, np.expm1(X * 2) / 2),
    "nn.SELU": 1.050701 * np.where(X > 0, X, 1.673263 * np.expm1(X)),
    "nn.GELU": X * special.ndtr(X),
    "nn.GELU approximate=tanh": X / 2 * (1 + np.tanh(0.797885 * (X + 0.044715 * X**3))),
    "nn.Softplus beta=40.0 threshold=20.0": np.logaddexp(X * 40, 0) / 40,
    "nn.LogSigmoid": special.log_expit(X),
    "nn.Softsign": X / (1 + abs(X)),
    "nn.Softmax2d": special.softmax(X, 1),
    "F.softmax dim=-1": special.softmax(X, -1),
    "nn.LogSoftmax dim=2": special.log_softmax(X, 2),
    "nn.GLU dim=2": X[:, :, :3] * special.expit(X[:, :, 3:]),
    "nn.InstanceNorm2d affine=False eps=1.000000e-5 num_features=4": normalized(X, (2, 3)),
    "F.group_norm num_groups=2": normalized(X.reshape(2, -1), 1).reshape(X.shape),
    "F.layer_norm bias=None normalized_shape=(6,8) weight=None": normalized(X, (2, 3)),
    "F.rms_norm eps=None normalized_shape=(8)": X / np.sqrt((X * X).mean(3, keepdims=True)),
    "F.normalize dim=1 p=2.0": X / np.linalg.norm(X, axis=1, keepdims=True),
    "nn.LocalResponseNorm alpha=0.5 beta=1.0 k=2.0 size=3": X
    / (2 + 0.5 * ndimage.uniform_filter1d(X * X, 3, 1, mode="constant")),
    "F.max_pool2d kernel_size=(2,2) stride=None": X.reshape(1, 4, 3, 2, 4, 2).max((3, 5)),
    "nn.MaxPool2d ceil_mode=True kernel_size=(3,3) stride=(2,2)": patches(
        padded((0, 1), (0, 1), "edge"), (3, 3)
    )[:, :, ::2, ::2].max((4, 5)),
    "nn.AvgPool2d kernel_size=(3,3) padding=(1,1) stride=(1,1)": patches(
        padded((1, 1), (1, 1)), (3, 3)
    ).mean((4, 5)),
    "nn.AdaptiveAvgPool2d output_size=(1,1)": X.mean((2, 3), keepdims=True),
    "nn.AdaptiveMaxPool2d output_size=(3,0)": X.reshape(1, 4, 3, 2, 8).max(3),
    "nn.Upsample mode=nearest scale_factor=(2.0,3.0) size=None": X.repeat(2, 2).repeat(3, 3),
    "F.upsample align_corners=False mode=bilinear size=(9,16)": ndimage.zoom(
        X, (1, 1, 1.5, 2), order=1, mode="nearest", grid_mode=True
    ),
    "nn.UpsamplingBilinear2d scale_factor=(2.0,2.0)": ndimage.zoom(X, (1, 1, 2, 2), order=1),
    "nn.PixelShuffle upscale_factor=2": X.reshape(2, 2, 6, 8)
    .transpose(2, 0, 3, 1)
    .reshape(1, 1, 12, 16),
    "nn.PixelUnshuffle downscale_factor=2": X.reshape(4, 3, 2, 4, 2)
    .transpose(0, 2, 4, 1, 3)
    .reshape(1, 16, 3, 4),
    "nn.ChannelShuffle groups=2": X[:, [0, 2, 1, 3]],
    "nn.ConstantPad2d padding=(1,2,3,0) value=0.5": padded((3, 0), (1, 2), constant_values=0.5),
    "nn.ReflectionPad2d padding=(2,1,0,1)": padded((0, 1), (2, 1), "reflect"),
    "F.pad mode=replicate pad=(1,2) value=None": padded((0, 0), (1, 2), "edge"),
    "torch.clone": X,
    "Tensor.view shape=(1,2,-1)": X.reshape(1, 2, -1),
    "torch.flatten end_dim=-1 start_dim=1": X.reshape(1, -1),
    "Tensor.unflatten dim=3 sizes=(2,-1)": X.reshape(1, 4, 6, 2, 4),
    "torch.unsqueeze dim=2": X[:, :, None],
    "Tensor.permute dims=(0,2,3,1)": X.transpose(0, 2, 3, 1),
    "torch.transpose dim0=1 dim1=-1": X.swapaxes(1, 3),
    "Tensor.repeat sizes=(1,2,1,3)": np.tile(X, (2, 1, 3)),
    "torch.flip dims=(2)": X[:, :, ::-1],
    "torch.roll dims=(2,3) shifts=(2,-3)": np.roll(X, (2, -3), (2, 3)),
    "torch.narrow dim=3 length=2 start=-2": X[..., -2:],
    "Tensor.select dim=1 index=-1": X[:, -1],
    "Tensor.slice dim=2 end=-1 start=1 step=2": X[:, :, 1:-1:2],
    f"Tensor.slice dims=(1,3) ends=(0,{END}) selects=(2,{END}) starts=(0,1) steps=(0,2)": X[
        :, 2, :, 1::2
    ],
    "torch.mean dim=(2,3) keepdim=False": X.mean((2, 3)),
    "torch.sum": X.sum(),
    "torch.max dim=1 keepdim=True": X.max(1, keepdims=True),
    "torch.norm dim=(1) keepdim=False p=1": abs(X).sum(1),
    "torch.var dim=(2) keepdim=False unbiased=True": X.var(2, ddof=1),
    "torch.cumsum dim=1": X.cumsum(1),
    "pnnx.Expression expr=div(sub(1,@0),sqrt(add(mul(@0,@0),2.5e-1)))": (1 - X) / np.hypot(X, 0.5),
    "pnnx.Expression expr=floor_divide(maximum(erf(@0),-0.5),0.3)": special.erf(X).clip(-0.5)
    // 0.3,
}


@pytest.mark.parametrize("line", SINGLE)
def test_operators_of_one_tensor(line):
    kind, _, settings = line.partition(" ")
    check(f"{kind} x > y {settings}", SINGLE[line])


SEVERAL = {
    "torch.chunk x > a b y chunks=3 dim=3": X[..., 6:],
    "torch.split x > a y dim=1 split_size_or_sections=(1,3) $tensor=x": X[:, 1:],
    "torch.split x > a y dim=2 split_size_or_sections=4": X[:, :, 4:],
    "torch.tensor_split x > a b y dim=1 sections=3": X[:, 3:],
    "torch.tensor_split x > a y c dim=3 indices=(2,5)": X[..., 2:5],
    "torch.unbind x > a y c d dim=1": X[:, 1],
    "F.relu x > a; torch.cat a x a > y dim=-1": np.concatenate([X.clip(0), X, X.clip(0)], -1),
    "F.relu x > a; torch.stack a x > y dim=2": np.stack([X.clip(0), X], 2),
    "torch.amax x > a dim=(1) keepdim=True; torch.squeeze a > y dim=1": X.max(1),
    "torch.amin x > a dim=(1) keepdim=True; Tensor.expand a > y sizes=(1,3,-1,-1)": X.min(
        1, keepdims=True
    ).repeat(3, 1),
    "torch.transpose x > a dim0=2 dim1=3; torch.matmul x a > y $input=x $other=a": X
    @ X.swapaxes(2, 3),
    "F.scaled_dot_product_attention x x x > y $query=x $key=x $value=x": attended(X, X, X),
    "pnnx.Expression x > s expr=[1,mul(size(@0,2),2),-1]; Tensor.view x s > y $shape=s": X.reshape(
        1, 12, -1
    ),
}


@pytest.mark.parametrize("lines", SEVERAL)
def test_operators_of_several_tensors(lines):
    check(lines, SEVERAL[lines])


@pytest.mark.parametrize(
    "settings, expected",
    [
        ("padding=(1,2) stride=(2,1)", correlated(padded((1, 1), (2, 2)))[:, :, ::2]),
        ("padding=same", correlated(padded((1, 1), (0, 1)))),
        ("padding=valid padding_mode=zeros", correlated(X)),
        ("padding=(1,2) padding_mode=reflect", correlated(padded((1, 1), (2, 2), "reflect"))),
        ("padding=(2,1) padding_mode=circular", correlated(padded((2, 2), (1, 1), "wrap"))),
    ],
)
def test_convolution(settings, expected):
    line = f"nn.Conv2d x > y bias=True in_channels=4 kernel_size=(3,2) {settings} @bias @weight"
    check(line, expected + channels(SHIFT), weight=FILTERS, bias=SHIFT)


@pytest.mark.parametrize("dtype", [np.float16, np.float64, np.int64])
def test_a_function_takes_weights_of_any_type_from_an_attribute(dtype):
    data = (FILTERS * 3).astype(dtype)
    lines = "pnnx.Attribute > w @data; F.conv2d x w > y bias=None $input=x $weight=w"
    check(lines, correlated(X, data), data=data)


def test_transposed_convolution():
    expected = correlated(padded((1, 1), (1, 1)), FILTERS.swapaxes(0, 1)[..., ::-1, ::-1])
    check("nn.ConvTranspose2d x > y bias=False padding=(1,0) @weight", expected, weight=FILTERS)


def test_linear():
    weight = noise((4, 8))
    check(
        "nn.Linear x > y bias=True @bias @weight", X @ weight.T + SHIFT, weight=weight, bias=SHIFT
    )


def test_per_channel_weights():
    arrays = {"weight": SCALE, "bias": SHIFT, "running_mean": SHIFT[::-1], "running_var": SCALE * 2}
    standard = (X - channels(SHIFT[::-1])) / channels(np.sqrt(SCALE * 2 + 0.1))
    for kind in ("nn.BatchNorm2d", "nn.InstanceNorm2d"):
        line = f"{kind} x > y eps=0.1 @bias @running_mean @running_var @weight"
        check(line, standard * channels(SCALE) + channels(SHIFT), **arrays)
    expected = normalized(X, (1, 2, 3)) * channels(SCALE) + channels(SHIFT)
    check("nn.GroupNorm x > y num_groups=1 @bias @weight", expected, **arrays)
    check("nn.PReLU x > y @weight", np.where(X > 0, X, X * channels(SCALE)), **arrays)


def test_a_mask_of_booleans_hides_keys():
    seen = np.tri(6, dtype=bool)
    lines = "pnnx.Attribute > m @data; F.scaled_dot_product_attention x x x m > y $attn_mask=m"
    check(lines, attended(X, X, X, np.where(seen, 0, -np.inf)), data=seen)


def test_multi_head_attention():
    arrays = {"in_proj_weight": noise((24, 8)) / 4, "out_proj.weight": noise((8, 8), 1)}
    q, k, v = (
        (X.reshape(24, 8) @ arrays["in_proj_weight"].T).reshape(24, 3, 2, 4).transpose(1, 2, 0, 3)
    )
    expected = attended(q, k, v).swapaxes(0, 1).reshape(1, 24, 8) @ arrays["out_proj.weight"].T
    settings = (
        "batch_first=True bias=False embed_dim=8 num_heads=2 @in_proj_weight @out_proj.weight"
    )
    lines = f"Tensor.view x > t shape=(1,24,8); nn.MultiheadAttention t > y w {settings}"
    check(lines, expected, **arrays)


def operator_table():
    """The table of docs/pnnx.md."""
    families = {prefix: [] for prefix in ("nn.", "F.", "torch.", "Tensor.", "pnnx.", "prim::")}
    for name in sorted(OPERATORS):
        prefix = next(prefix for prefix in families if name.startswith(prefix))
        families[prefix].append(name.removeprefix(prefix))
    rows = [f"| `{prefix}` | {', '.join(names)} |" for prefix, names in families.items()]
    return "\n".join([*rows, f"| in expressions | {', '.join(FUNCTIONS)} |"])


def test_the_manual_lists_the_operators():
    page = (ROOT / "docs" / "pnnx.md").read_text(encoding="utf-8")
    assert operator_table() in page, f"docs/pnnx.md should hold:\n{operator_table()}"
