"""PNNX's network layers: convolutions, norms, pooling, resizing and padding."""

import math
from functools import partial
from typing import Any, Literal

import numpy as np

from ...layer import FP16_SMALLEST_NORMAL, Array
from ...layers.geometry import SAME_UPPER, same_pads
from .. import builder as ops
from ..builder import Operand, Value
from .registry import operator, per_axis, require

_PAD_MODES = {"constant": "constant", "replicate": "edge", "reflect": "reflect", "circular": "wrap"}
_RESIZE_MODES = {"nearest": "nearest", "linear": "linear", "bilinear": "linear", "bicubic": "cubic"}


def _require_stored(*arrays: Operand | None) -> None:
    require(not any(isinstance(array, Value) for array in arrays), "this with computed weights")


def _both_sides(padding: Any, rank: int) -> list[tuple[int, int]]:
    return [(amount, amount) for amount in per_axis(padding, rank)]


@operator("nn.Conv*d", "F.conv*d")
def convolution(
    x: Value,
    weight: Array,
    bias: Array | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    padding_mode: str = "zeros",
) -> Value:
    _require_stored(weight, bias)
    rank = weight.ndim - 2
    stride, dilation = per_axis(stride, rank), per_axis(dilation, rank)
    if padding == "same":
        extents = [
            gap * (taps - 1) + 1 for gap, taps in zip(dilation, weight.shape[2:], strict=True)
        ]
        pads = [same_pads(1, extent, 1, SAME_UPPER) for extent in extents]
    else:
        pads = _both_sides(0 if padding == "valid" else padding, rank)
    require(min(map(min, pads)) >= 0, "negative padding")
    if padding_mode != "zeros":
        x = pad(x, [amount for pair in pads[::-1] for amount in pair], padding_mode)
        pads = _both_sides(0, rank)
    return ops.convolution(x, weight, bias, stride, dilation, pads, groups)


@operator("nn.ConvTranspose*d", "F.conv_transpose*d")
def transposed_convolution(
    x: Value,
    weight: Array,
    bias: Array | None = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Value:
    _require_stored(weight, bias)
    rank = weight.ndim - 2
    stride, dilation, extra = (per_axis(item, rank) for item in (stride, dilation, output_padding))
    pads = _both_sides(padding, rank)
    return ops.deconvolution(x, weight, bias, stride, dilation, pads, extra, groups)


@operator("nn.Linear", "F.linear")
def linear(x: Value, weight: Array, bias: Array | None = None) -> Value:
    _require_stored(weight, bias)
    return ops.linear(x, weight, bias)


@operator("nn.BatchNorm*d", "F.batch_norm")
def batch_norm(
    x: Value,
    running_mean: Array,
    running_var: Array,
    weight: Array | None = None,
    bias: Array | None = None,
    eps: float = 1e-5,
) -> Value:
    _require_stored(running_mean, running_var, weight, bias)
    require(len(running_mean) == x.shape[1], f"a norm of {len(running_mean)} channels on {x.shape}")
    scale = (1 if weight is None else weight) / np.sqrt(running_var + eps)
    return ops.scale_channels(x, scale, (0 if bias is None else bias) - running_mean * scale)


@operator("nn.GroupNorm", "F.group_norm")
def group_norm(
    x: Value,
    num_groups: int,
    weight: Array | None = None,
    bias: Array | None = None,
    eps: float = 1e-5,
) -> Value:
    _require_stored(weight, bias)
    channels = int(x.shape[1]) if weight is None else len(weight)
    scale = np.broadcast_to(np.float32(1) if weight is None else weight, channels)
    shift = np.broadcast_to(np.float32(0) if bias is None else bias, channels)
    return ops.group_norm(x, num_groups, scale, shift, eps)


@operator("nn.InstanceNorm*d", "F.instance_norm")
def instance_norm(
    x: Value,
    running_mean: Array | None = None,
    running_var: Array | None = None,
    weight: Array | None = None,
    bias: Array | None = None,
    eps: float = 1e-5,
    use_input_stats: bool = False,
) -> Value:
    if running_mean is None or running_var is None or use_input_stats:
        return group_norm(x, int(x.shape[1]), weight, bias, eps)
    return batch_norm(x, running_mean, running_var, weight, bias, eps)


def _scaled(x: Value, weight: Operand | None, bias: Operand | None = None) -> Value:
    x = x if weight is None else ops.binary("mul", x, weight)
    return x if bias is None else ops.binary("add", x, bias)


@operator("nn.LayerNorm", "F.layer_norm")
def layer_norm(
    x: Value,
    normalized_shape: Any,
    weight: Operand | None = None,
    bias: Operand | None = None,
    eps: float = 1e-5,
) -> Value:
    return _scaled(ops.layer_norm(x, range(-len(per_axis(normalized_shape)), 0), eps), weight, bias)


@operator("nn.RMSNorm", "F.rms_norm")
def rms_norm(
    x: Value, normalized_shape: Any, weight: Operand | None = None, eps: float | None = None
) -> Value:
    eps = float(np.finfo(np.float32).eps) if eps is None else eps
    return _scaled(ops.rms_norm(x, range(-len(per_axis(normalized_shape)), 0), eps), weight)


@operator("nn.LocalResponseNorm", "F.local_response_norm")
def local_response_norm(
    x: Value, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0
) -> Value:
    require(size % 2 and x.ndim == 4, "this over an even size, or on anything but an image")
    x = ops.arrange(x, [(1,), (2,), (3,)])
    return ops.apply("LRN", x, local_size=size, alpha=alpha, beta=beta, bias=k)


@operator("F.normalize")
def normalize(x: Value, p: float = 2.0, dim: Any = 1, eps: float = 1e-12) -> Value:
    require(p in (1, 2), f"a norm with p={p}")
    norm = ops.reduce("asum" if p == 1 else "l2", x, per_axis(dim))
    # The usual eps is 0 in fp16.
    return ops.binary(
        "div", x, ops.binary("max", norm, eps) if eps > FP16_SMALLEST_NORMAL else ops.nonzero(norm)
    )


def pooling(
    kind: Literal["max", "mean"],
    x: Value,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
    return_indices: bool = False,
) -> Value:
    require(divisor_override is None, "pooling with divisor_override")
    rank = x.ndim - 2
    kernel, stride = per_axis(kernel_size, rank), per_axis(stride or kernel_size, rank)
    gaps, pads = per_axis(dilation, rank), _both_sides(padding, rank)
    if set(gaps) != {1}:
        return ops.dilated_pooling(kind, x, kernel, stride, gaps, pads, ceil_mode)
    return ops.pooling(kind, x, kernel, stride, pads, ceil_mode, count_include_pad)


def adaptive_pooling(
    kind: Literal["max", "mean"], x: Value, output_size: Any, return_indices: bool = False
) -> Value:
    # PyTorch's None, for a size that stays, is written as 0.
    sizes = zip(per_axis(output_size, x.ndim - 2), x.shape[2:], strict=True)
    return ops.adaptive_pooling(kind, x, [int(wanted or size) for wanted, size in sizes])


operator("nn.MaxPool*d", "F.max_pool*d")(partial(pooling, "max"))
operator("nn.AvgPool*d", "F.avg_pool*d")(partial(pooling, "mean"))
operator("nn.AdaptiveMaxPool*d", "F.adaptive_max_pool*d")(partial(adaptive_pooling, "max"))
operator("nn.AdaptiveAvgPool*d", "F.adaptive_avg_pool*d")(partial(adaptive_pooling, "mean"))


@operator("nn.Upsample", "nn.UpsamplingNearest2d", "F.interpolate", "F.upsample")
@operator("F.upsample_nearest")
def interpolate(
    x: Value,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
) -> Value:
    require(mode in _RESIZE_MODES and x.ndim in (3, 4), f"{mode} interpolation of {x.shape}")
    settings = per_axis(scale_factor if size is None else size, x.ndim - 2)
    # A lone spatial axis is resized as an image of one row.
    image, settings = (x, settings) if x.ndim == 4 else (ops.unsqueeze(x, [2]), (1, *settings))
    if size is None and recompute_scale_factor and any(scale % 1 for scale in settings):
        size = settings = tuple(
            math.floor(int(old) * scale)
            for old, scale in zip(image.shape[2:], settings, strict=True)
        )
    sizes, scales = (None, settings) if size is None else (settings, None)
    corners = bool(align_corners)
    y = ops.resize(image, _RESIZE_MODES[mode], sizes=sizes, scales=scales, align_corners=corners)
    return y if x.ndim == 4 else ops.squeeze(y, [2])


operator("nn.UpsamplingBilinear2d", "F.upsample_bilinear")(
    partial(interpolate, mode="bilinear", align_corners=True)
)


@operator("nn.PixelShuffle", "F.pixel_shuffle")
def pixel_shuffle(x: Value, upscale_factor: int) -> Value:
    return ops.depth_to_space(x, upscale_factor)


@operator("nn.PixelUnshuffle", "F.pixel_unshuffle")
def pixel_unshuffle(x: Value, downscale_factor: int) -> Value:
    return ops.space_to_depth(x, downscale_factor)


@operator("nn.ChannelShuffle")
def channel_shuffle(x: Value, groups: int) -> Value:
    grid = ops.reshape(x, (x.shape[0], groups, x.shape[1] // groups, *x.shape[2:]))
    return ops.reshape(ops.transpose(grid, (0, 2, 1, *range(3, grid.ndim))), x.shape)


@operator("F.pad")
def pad(x: Value, pad: Any, mode: str = "constant", value: float | None = None) -> Value:
    # PyTorch lists the last axis first.
    pairs = list(zip(map(int, pad[::2]), map(int, pad[1::2]), strict=True))[::-1]
    pads = [(0, 0)] * (x.ndim - len(pairs)) + pairs
    for size, pair in zip(x.shape, pads, strict=True):
        too_wide = isinstance(size, int) and max(pair) > size
        require(mode in ("constant", "replicate") or not too_wide, f"{mode} padding this wide")
    return ops.pad(x, pads, _PAD_MODES[mode], value or 0.0)


def padding_module(mode: str, x: Value, padding: Any, value: float = 0.0) -> Value:
    return pad(x, padding, mode, value)


operator("nn.ZeroPad2d", "nn.ConstantPad*d")(partial(padding_module, "constant"))
operator("nn.ReflectionPad*d")(partial(padding_module, "reflect"))
operator("nn.ReplicationPad*d")(partial(padding_module, "replicate"))
