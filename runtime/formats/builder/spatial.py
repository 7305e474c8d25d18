"""Convolution, pooling and resizing of (batch, channels, *sizes) tensors.

One spatial axis is run as an image of height 1: ncnn has int8 only for 2-D convolutions.
"""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ...layer import FLOAT_MAX, Array
from ...layers.geometry import SAME_LOWER, SAME_UPPER, same_pads
from ...layers.weighted import per_channel
from .axes import END, crop, pad, reduce, strided_slice
from .core import Axes, Value
from .dense import linear
from .elementwise import binary
from .layout import arrange, emit, reshape
from .sizes import Dim, Inexpressible, NeedsShape, derived, expression, is_fixed
from .varying import reference

# (before, after) for each spatial axis, or SAME_UPPER or SAME_LOWER.
Padding = Sequence[tuple[int, int]] | int

_SIDES = (("front", "behind"), ("top", "bottom"), ("left", "right"))
_RESIZE_TYPES = {"nearest": 1, "linear": 2, "cubic": 3}


def convolution(
    x: Value,
    weight: Array,
    bias: Array | None,
    stride: Sequence[int],
    dilation: Sequence[int],
    pads: Padding,
    groups: int = 1,
) -> Value:
    """`weight` is (outputs, channels / groups, *kernel)."""
    kernel = weight.shape[2:]
    _check_channels(x, weight.shape[1] * groups, weight.ndim)
    extents = [gap * (taps - 1) + 1 for taps, gap in zip(kernel, dilation, strict=True)]
    pads = _explicit(pads, x, extents, stride, keep_same=len(kernel) < 3)
    sizes = _window_counts(x, extents, stride, pads)
    if groups == 1 and {*kernel, *sizes, *x.shape[2:]} == {1}:
        y = linear(reshape(x, x.shape[:2]), weight.reshape(len(weight), -1), bias)
        return reshape(y, (*y.shape, *sizes))
    x = arrange(x, _image_groups(x))
    params = _per_axis(kernel=kernel, stride=stride, dilation=dilation) | _pad_params(pads)
    return _weighted("Convolution", x, weight, bias, groups, sizes, params)


def deconvolution(
    x: Value,
    weight: Array,
    bias: Array | None,
    stride: Sequence[int],
    dilation: Sequence[int],
    pads: Sequence[tuple[int, int]],
    output_padding: Sequence[int],
    groups: int = 1,
) -> Value:
    """`weight` is (channels, outputs / groups, *kernel), as in PyTorch and ONNX."""
    kernel = weight.shape[2:]
    _check_channels(x, len(weight), weight.ndim)
    if any(before < 0 for before, _ in pads):
        raise Inexpressible("ncnn cannot lengthen a transposed convolution's output at the front")
    extra = [more + max(-after, 0) for more, (_, after) in zip(output_padding, pads, strict=True)]
    pads = [(before, max(after, 0)) for before, after in pads]
    sizes = [
        (size - 1) * step + (gap * (taps - 1) + 1 + more - sum(cut))
        for size, step, gap, taps, more, cut in zip(
            x.shape[2:], stride, dilation, kernel, extra, pads, strict=True
        )
    ]
    weight = weight.reshape(groups, -1, *weight.shape[1:]).swapaxes(1, 2)
    weight = weight.reshape(-1, *weight.shape[2:])
    params = _per_axis(kernel=kernel, stride=stride, dilation=dilation) | _pad_params(pads)
    for (_, side), more in zip(_SIDES[::-1], [*extra[::-1], 0][: max(len(extra), 2)], strict=False):
        params[f"output_pad_{side}"] = more
    x = arrange(x, _image_groups(x))
    return _weighted("Deconvolution", x, weight, bias, groups, sizes, params)


def pooling(
    kind: Literal["max", "mean"],
    x: Value,
    kernel: Sequence[int],
    stride: Sequence[int],
    pads: Padding,
    ceil_mode: bool = False,
    count_pads: bool = False,
) -> Value:
    # ncnn's own SAME modes always count the border in an average.
    pads = _explicit(pads, x, kernel, stride, keep_same=kind == "max" or count_pads)
    sizes = _window_counts(x, kernel, stride, pads)
    params: dict[str, Any] = {"pooling_type": int(kind == "mean"), "pad_mode": 1}
    made = sizes
    if isinstance(pads, int):
        params["pad_mode"], pads = 2 if pads == SAME_UPPER else 3, [(0, 0)] * len(kernel)
    elif tuple(kernel) == x.shape[2:] and not np.any(pads):
        return reduce(kind, x, range(2, x.ndim))
    elif ceil_mode:
        longer = [(a, b + step - 1) for (a, b), step in zip(pads, stride, strict=True)]
        made = _window_counts(x, kernel, stride, longer)
        # Unlike ncnn, the frameworks drop a last window that starts beyond the input.
        sizes = [
            count if after < taps else min(int(count), (int(size) + before - 1) // step + 1)
            for count, size, taps, step, (before, after) in zip(
                made, x.shape[2:], kernel, stride, longer, strict=True
            )
        ]
        params["pad_mode"] = 0
        if kind == "mean" and count_pads:
            # The stated border counts, but not what rounding up adds.
            x, pads, count_pads = pad(x, [(0, 0), (0, 0), *pads]), [(0, 0)] * len(kernel), False
    if kind == "mean" and count_pads:
        params["avgpool_count_include_pad"] = 1
    params |= _per_axis(kernel=kernel, stride=stride) | _pad_params(pads)
    groups = _image_groups(x, merge_batch=True)
    name = "Pooling3D" if len(kernel) == 3 else "Pooling"
    y = emit(name, [arrange(x, groups)], (*x.shape[:2], *made), groups, **params)
    for axis, (size, count) in enumerate(zip(sizes, made, strict=True), start=2):
        y = y if size == count else crop(y, axis, 0, size)
    return y


def dilated_pooling(
    kind: Literal["max", "mean"],
    x: Value,
    kernel: Sequence[int],
    stride: Sequence[int],
    dilation: Sequence[int],
    pads: Padding,
    ceil_mode: bool = False,
    count_pads: bool = False,
) -> Value:
    """ncnn's Pooling has no dilation, so each tap is a slice, one axis after the other."""
    extents = [gap * (taps - 1) + 1 for taps, gap in zip(kernel, dilation, strict=True)]
    borders = _explicit(pads, x, extents, stride, keep_same=False)
    assert not isinstance(borders, int)
    settings = zip(extents, stride, dilation, borders, strict=True)
    for axis, (extent, step, gap, (before, after)) in enumerate(settings, start=2):
        size, tail = x.shape[axis], 0
        if ceil_mode and step > 1:
            span = int(size) + before + after - extent
            tail = -span % step if span + -span % step < int(size) + before else 0
        if tail and kind == "mean" and count_pads:
            raise Inexpressible("frameworks differ on what such an average counts past the border")
        border = [(before, after + tail) if other == axis else (0, 0) for other in range(x.ndim)]
        padded = pad(x, border, value=-FLOAT_MAX if kind == "max" else 0)
        starts = range(0, extent, gap)
        x, *taps = (strided_slice(padded, axis, n, n + 1 - extent or END, step) for n in starts)
        for tap in taps:
            x = binary("max" if kind == "max" else "add", x, tap)
        if kind == "mean" and (count_pads or not before + after + tail):
            x = binary("div", x, len(starts))
        elif kind == "mean":
            counted = np.pad(np.ones(int(size)), (before, after + tail))
            windows = sliding_window_view(counted, extent)[::step, ::gap]
            x = binary("div", x, per_channel(windows.sum(axis=1), x.ndim - axis))
    return x


def adaptive_pooling(kind: Literal["max", "mean"], x: Value, sizes: Sequence[int]) -> Value:
    if set(sizes) == {1}:
        return reduce(kind, x, range(2, x.ndim))
    groups = _image_groups(x, merge_batch=True)
    return emit(
        "Pooling3D" if len(sizes) == 3 else "Pooling",
        [arrange(x, groups)],
        (*x.shape[:2], *sizes),
        groups,
        pooling_type=int(kind == "mean"),
        adaptive_pooling=1,
        **_per_axis(out=sizes),
    )


def resize(
    x: Value,
    mode: str,
    *,
    sizes: Sequence[Dim] | None = None,
    scales: Sequence[float] | None = None,
    align_corners: bool = False,
) -> Value:
    """PyTorch's nearest, linear or cubic interpolation of the last two axes, by size or scale."""
    groups = [tuple(range(x.ndim - 2)), (x.ndim - 2,), (x.ndim - 1,)]
    x = arrange(x, groups)
    blobs = [x.blob]
    params: dict[str, Any] = {"resize_type": _RESIZE_TYPES[mode]}
    if align_corners:
        params["align_corner"] = 1
    if x.shape[-2:] == (1, 1):
        params = {"resize_type": _RESIZE_TYPES["nearest"]}
    if scales is not None:
        sizes = [scaled(size, scale) for size, scale in zip(x.shape[-2:], scales, strict=True)]
        params |= {"height_scale": scales[0], "width_scale": scales[1]}
    elif sizes is not None and is_fixed(*sizes):
        params |= {"output_height": sizes[0], "output_width": sizes[1]}
    assert sizes is not None
    if scales is None and not is_fixed(*sizes):
        try:
            blobs.append(reference(x.builder, (None, *sizes)))
            params["dynamic_target_size"] = 1
        except NeedsShape:
            params["size_expr"] = expression(sizes[::-1], blobs)
    return emit("Interp", [x], (*x.shape[:-2], *sizes), groups, (), blobs[1:], **params)


def scaled(size: Dim, scale: float) -> Dim:
    """The size after resizing by `scale`, which is rounded down in float32."""
    return derived(lambda count: int(np.float32(count) * np.float32(scale)), size)


def _image_groups(x: Value, merge_batch: bool = False) -> list[Axes]:
    if not 3 <= x.ndim <= 5:
        raise Inexpressible(f"ncnn takes 1 to 3 spatial axes, and this has the shape {x.shape}")
    if x.shape[0] != 1 and not merge_batch:
        raise Inexpressible(f"ncnn runs one sample at a time, and this has a batch of {x.shape[0]}")
    spatial: list[Axes] = [(axis,) for axis in range(2, x.ndim)]
    return [(0, 1), (), *spatial] if x.ndim == 3 else [(0, 1), *spatial]


def _check_channels(x: Value, channels: int, rank: int) -> None:
    if x.ndim != rank or (is_fixed(x.shape[1]) and x.shape[1] != channels):
        raise Inexpressible(f"it takes {channels} channels in {rank} axes, but gets {x.shape}")


def _explicit(
    pads: Padding, x: Value, extents: Sequence[int], stride: Sequence[int], keep_same: bool
) -> Padding:
    """`pads` as numbers, unless they depend on a size that varies."""
    if not isinstance(pads, int):
        return pads
    sizes = [1 if step == 1 else size for size, step in zip(x.shape[2:], stride, strict=True)]
    if is_fixed(*sizes):
        return [
            same_pads(int(size), extent, step, pads)
            for size, extent, step in zip(sizes, extents, stride, strict=True)
        ]
    if not keep_same:
        raise NeedsShape
    return pads


def _window_counts(
    x: Value, extents: Sequence[int], stride: Sequence[int], pads: Padding
) -> list[Dim]:
    if pads in (SAME_UPPER, SAME_LOWER):
        pads = [(0, extent - 1) for extent in extents]
    assert not isinstance(pads, int)
    return [
        (size + (sum(border) - extent)) // step + 1
        for size, extent, step, border in zip(x.shape[2:], extents, stride, pads, strict=True)
    ]


def _per_axis(**settings: Sequence[int]) -> dict[str, Any]:
    """Such as kernel_h and kernel_w. A lone spatial axis is the width."""
    return {
        f"{name}_{letter}": value
        for name, values in settings.items()
        for letter, value in zip("whd", [*values[::-1], 1][: max(len(values), 2)], strict=False)
    }


def _pad_params(pads: Padding) -> dict[str, Any]:
    if isinstance(pads, int):
        return {"pad_left": pads}
    borders = [*pads[::-1], (0, 0)][: max(len(pads), 2)]
    return {
        f"pad_{side}": amount
        for sides, border in zip(_SIDES[::-1], borders, strict=False)
        for side, amount in zip(sides, border, strict=True)
    }


def _weighted(
    family: str,
    x: Value,
    weight: Array,
    bias: Array | None,
    groups: int,
    sizes: Sequence[Dim],
    params: dict[str, Any],
) -> Value:
    kind = family + "DepthWise" * (groups > 1) + "3D" * (len(sizes) == 3)
    if groups > 1:
        params["group"] = groups
    return emit(
        kind,
        [x],
        (1, len(weight), *sizes),
        _image_groups(x),
        [weight] if bias is None else [weight, bias],
        num_output=len(weight),
        bias_term=int(bias is not None),
        weight_data_size=weight.size,
        **params,
    )
