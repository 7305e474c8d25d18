"""Seeded random layers, for fitting the cost models. None is taken from a real model."""

import math
from collections.abc import Callable, Iterator
from random import Random
from typing import Any, NamedTuple

from ncnnq.runtime.layer import Layer, Shape, layer_type
from ncnnq.runtime.layers.activations import Activation
from ncnnq.runtime.layers.weighted import REQUANTIZE


class Case(NamedTuple):
    layer: Layer
    inputs: list[Shape]
    output: Shape
    takes_int8: bool = False


def case(kind: str, inputs: list[Shape], output: Shape, **params: Any) -> Case:
    names = [f"in{index}" for index in range(len(inputs))]
    return Case(layer_type(kind)("layer", names, ["out"], **params), inputs, output)


def between(rng: Random, low: float, high: float) -> int:
    return round(math.exp(rng.uniform(math.log(low), math.log(high))))


def channel_count(rng: Random, most: int = 512) -> int:
    step = rng.choice([16, 16, 16, 8, 8, 4, 4, 1, 1])
    return step * between(rng, 1 if step > 1 else 2, most / max(step, 3))


def plane(rng: Random) -> tuple[int, int]:
    side = between(rng, 5, 160)
    return side, side + rng.choice([0, 0, 1, 2, 4])


def activation(rng: Random) -> dict[str, Any]:
    kind = rng.choices(list(Activation), weights=[6, 6, 1, 3, 0.7, 0.3, 1])[0]
    return {"activation_type": kind, "activation_params": (0.1, 0.5)}


def windowed(rng: Random, channels: int, filters: int, groups: int, sizes: list[int]) -> Case:
    size, (height, width) = rng.choice(sizes), plane(rng)
    stride = rng.choice([1, 1, 2] if size > 1 else [1] * 9 + [2])
    dilation = 2 if size == 3 and rng.random() < 0.06 else 1
    extent = dilation * (size - 1) + 1
    pad = extent // 2 if rng.random() < 0.7 else 0
    source = (channels, *((side - 1) * stride + extent - 2 * pad for side in (height, width)))
    made = case(
        "ConvolutionDepthWise" if groups > 1 else "Convolution",
        [source],
        (filters, height, width),
        num_output=filters,
        kernel_w=size,
        stride_w=stride,
        dilation_w=dilation,
        pad_left=pad,
        bias_term=1,
        weight_data_size=filters * channels // groups * size * size,
        feature_mask=rng.choices([0, 64, 32, 96, 1], weights=[14, 2, 1, 2, 1])[0],
        **activation(rng),
        **({"group": groups} if groups > 1 else {}),
    )
    if rng.random() < 0.5:
        return made
    # A grouped int8 layer with float output can corrupt x86's heap.
    requantizes = rng.random() < 0.5 or 1 < groups < channels
    made.layer.int8_scale_term = made.layer.usual_scale_term + (REQUANTIZE if requantizes else 0)
    return made._replace(takes_int8=rng.random() < 0.5)


def convolution(rng: Random) -> Case:
    return windowed(rng, channel_count(rng), channel_count(rng), 1, [1, 1, 1, 3, 3, 3, 3, 3, 5])


def narrow_convolution(rng: Random) -> Case:
    """Stems and heads, which have kernels of their own."""
    channels, filters = rng.choice([1, 3, 3, 3, 4, 8, 8]), rng.choice([3, 4, 8, 8, 12, 16, 24, 32])
    return windowed(rng, channels, filters, 1, [3, 3, 3, 3, 3, 5, 7])


def depthwise(rng: Random) -> Case:
    channels = channel_count(rng)
    return windowed(rng, channels, channels, channels, [3, 3, 3, 3, 5, 5, 7])


def grouped(rng: Random) -> Case:
    groups, width = rng.choice([2, 4, 8]), rng.choice([2, 4, 8, 16, 24])
    return windowed(rng, groups * width, groups * width, groups, [1, 3])


def deconvolution(rng: Random) -> Case:
    channels, filters, size = channel_count(rng), channel_count(rng, 64), rng.choice([2, 3, 4])
    sides = plane(rng)
    output = (filters, *(2 * side + size - 2 for side in sides))
    weights = {"num_output": filters, "weight_data_size": filters * channels * size * size}
    return case("Deconvolution", [(channels, *sides)], output, kernel_w=size, stride_w=2, **weights)


def convolution1d(rng: Random) -> Case:
    channels, filters, size = channel_count(rng), channel_count(rng), rng.choice([1, 3, 5])
    kind, length = "Convolution1D", between(rng, 8, 512)
    params = {"num_output": filters, "weight_data_size": filters * channels * size}
    if rng.random() < 0.2:
        kind = "Deconvolution1D"
    output = (filters, length + size - 1 if kind == "Deconvolution1D" else length - size + 1)
    return case(kind, [(channels, length)], output, kernel_w=size, **params)


def inner_product(rng: Random) -> Case:
    width, filters = 4 * between(rng, 4, 512), channel_count(rng, 1024)
    rows = () if rng.random() < 0.5 else (channel_count(rng, 256),)
    params = {"weight_data_size": width * filters, "int8_scale_term": rng.choice([0, 2])}
    source, output = (*rows, width), (*rows, filters)
    return case("InnerProduct", [source], output, num_output=filters, bias_term=1, **params)


def gemm(rng: Random) -> Case:
    rows, depth, columns = between(rng, 1, 256), 8 * between(rng, 2, 96), channel_count(rng)
    params = {"transB": 1, "int8_scale_term": rng.choice([0, 2])}
    if rng.random() < 0.3:
        return case("Gemm", [(rows, depth), (columns, depth)], (rows, columns), **params)
    params |= {"constantB": 1, "constantN": columns, "constantK": depth}
    return case("Gemm", [(rows, depth)], (rows, columns), **params)


def attention(rng: Random) -> Case:
    heads, tokens = rng.choice([1, 2, 4, 6]), between(rng, 4, 256)
    width = heads * rng.choice([16, 32, 64])
    params = {"embed_dim": width, "num_heads": heads, "weight_data_size": width * width}
    params["int8_scale_term"] = rng.choice([0, 2])
    return case("MultiHeadAttention", [(tokens, width)], (tokens, width), **params)


def recurrent(rng: Random) -> Case:
    kind, steps = rng.choice(["RNN", "GRU", "LSTM"]), between(rng, 2, 64)
    width, hidden = 8 * between(rng, 1, 32), 8 * between(rng, 1, 32)
    params = {"num_output": hidden, "int8_scale_term": rng.choice([0, 2])}
    params["weight_data_size"] = layer_type(kind).gate_count * hidden * width
    return case(kind, [(steps, width)], (steps, hidden), **params)


def unweighted(rng: Random) -> Case:
    channels, (height, width) = channel_count(rng, 256), plane(rng)
    shape, other = (channels, height, width), channel_count(rng, 256)
    matrix, doubled = (height, 4 * width), (channels, 2 * height, 2 * width)
    simple = [
        "ReLU",
        "Clip",
        "Sigmoid",
        "Swish",
        "Mish",
        "HardSigmoid",
        "HardSwish",
        "TanH",
        "GELU",
    ]
    window = rng.choice([2, 3, 3, 5])
    step = 1 if window == 5 else 2
    pooled = (channels, (height - window) // step + 1, (width - window) // step + 1)
    inner = {"woffset": 1, "outw": width - 1, "outh": height, "outc": channels}
    return rng.choice(
        [
            *(case(kind, [shape], shape) for kind in rng.sample(simple, 4)),
            case("PReLU", [shape], shape, num_slope=channels),
            *[case("BatchNorm", [shape], shape, channels=channels)] * 2,
            *[case("Scale", [shape], shape, scale_data_size=channels, bias_term=1)] * 2,
            case("InstanceNorm", [shape], shape, channels=channels),
            case("LayerNorm", [matrix], matrix, affine_size=matrix[1]),
            case("Softmax", [matrix], matrix, axis=1, fixbug0=1),
            case("BinaryOp", [shape, shape], shape),
            *[case("Concat", [shape, (other, height, width)], (channels + other, *shape[1:]))] * 2,
            case("Crop", [shape], (channels, height, width - 1), **inner),
            case("Padding", [shape], (channels, height + 1, width + 1), top=1, left=1),
            case("ShuffleChannel", [shape], shape, group=2 - channels % 2),
            case("Permute", [shape], (height, width, channels), order_type=3),
            case("Reshape", [shape], (channels, height * width), w=-1, h=channels),
            case("PixelShuffle", [(4 * channels, height, width)], doubled, upscale_factor=2),
            case("Pooling", [shape], (channels,), pooling_type=1, global_pooling=1),
            case("Pooling", [shape], pooled, kernel_w=window, stride_w=step, pad_mode=1),
            case("Interp", [shape], doubled, resize_type=1, height_scale=2, width_scale=2),
            case("Interp", [shape], doubled, resize_type=2, height_scale=2, width_scale=2),
            case("Reduction", [shape], (1,)),
        ]
    )


SHARES: dict[Callable[[Random], Case], int] = {
    convolution: 28,
    narrow_convolution: 10,
    depthwise: 22,
    grouped: 2,
    deconvolution: 2,
    convolution1d: 2,
    inner_product: 5,
    gemm: 3,
    attention: 2,
    recurrent: 2,
    unweighted: 22,
}


def random_cases(most_products: float, most_values: float, seed: int = 0) -> Iterator[Case]:
    """Without end. A case that is too large gives way to another of its kind."""
    rng = Random(seed)
    while True:
        (make,) = rng.choices(list(SHARES), list(SHARES.values()))
        while True:
            made = make(rng)
            products = made.layer.multiply_adds(made.inputs, made.output)
            values = max(map(math.prod, (*made.inputs, made.output)))
            if products <= most_products and values <= most_values:
                break
        yield made
