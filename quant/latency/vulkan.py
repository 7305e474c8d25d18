"""Which layers ncnn's Vulkan backend runs, and a plain estimate of them on a phone's GPU."""

import math
from collections.abc import Sequence

from ...runtime.compatibility.rule import Off
from ...runtime.layer import Layer, Shape
from ...runtime.layers.attention import Attention
from ...runtime.layers.blocks import BlockQuantizable
from ...runtime.layers.convolution import Convolution
from ...runtime.layers.matrix import Gemm
from ...runtime.layers.weighted import Weighted
from .cpu import FREE_LAYERS
from .work import Work, precision, weight_count

# The types that the wheel 1.0.20261020 runs on the GPU.
_HAVE_SHADERS = {
    *("AbsVal", "BatchNorm", "BinaryOp", "Cast", "CELU", "Clip", "Concat", "Convolution"),
    *("Convolution1D", "ConvolutionDepthWise", "Crop", "Deconvolution", "DeconvolutionDepthWise"),
    *("DeepCopy", "Dequantize", "Dropout", "Eltwise", "ELU", "Erf", "Flatten", "GELU", "Gemm"),
    *("GroupNorm", "HardSigmoid", "HardSwish", "InnerProduct", "Input", "InstanceNorm", "Interp"),
    *("LayerNorm", "LRN", "MemoryData", "Mish", "MultiHeadAttention", "Noop", "Normalize"),
    *("Packing", "Padding", "Permute", "PixelShuffle", "Pooling", "PReLU", "PriorBox", "Quantize"),
    *("Reduction", "ReLU", "Reorg", "Requantize", "Reshape", "RMSNorm", "RotaryEmbed", "Scale"),
    *("SDPA", "SELU", "Shrink", "ShuffleChannel", "Sigmoid", "Slice", "Softmax", "Softplus"),
    *("Split", "Swish", "TanH", "Tile", "UnaryOp", "Unfold"),
}

# Round figures for a mid-range phone, in seconds. Nothing here is measured.
COSTS = {
    "shader.calls": 20e-6,
    "shader.bytes": 1 / 15e9,
    "float.products": 1 / 100e9,
    "int8.products": 1 / 150e9,
    # The GPU drains its queue, and the blobs cross to the CPU and back.
    "fallback.calls": 1e-3,
    "fallback.values": 4e-9,
    "cpu_float.products": 1 / 20e9,
    "cpu_int8.products": 1 / 30e9,
}
# F(4,3) multiplies 36 times for 16 outputs of 9 taps, and holds 36 values for each 16.
_WINOGRAD_PRODUCTS = 36 / (16 * 9)
_WINOGRAD_VALUES = 36 / 16


def falls_back(layer: Layer) -> bool:
    """Whether ncnn runs it on the CPU although Vulkan is on."""
    if layer.type_name not in _HAVE_SHADERS or layer.feature_mask & Off.VULKAN:
        return True
    if isinstance(layer, Weighted) and not layer.has_stored_weight:
        return True
    if isinstance(layer, BlockQuantizable) and layer.is_blocked:
        return True
    if isinstance(layer, Convolution):
        return layer.is_int8 and layer.pad_value != 0
    # ncnn has a shader for an int8 Gemm, but a rule keeps the layer from it.
    return isinstance(layer, Attention | Gemm) and layer.is_int8


def count_work(layer: Layer, inputs: Sequence[Shape], output: Shape, takes_int8: bool) -> Work:
    work, kind = Work(), precision(layer)
    read, written = sum(map(math.prod, inputs)), math.prod(output)
    products: float = layer.multiply_adds(inputs, output)
    if falls_back(layer):
        work.add("fallback", calls=1, values=read + written)
        work.add(f"cpu_{kind}", products=products)
        return work
    if layer.type_name in FREE_LAYERS:
        return work

    size = 1 if layer.is_int8 else 2
    output_size = 1 if layer.gives_int8(takes_int8) else 2
    weights = weight_count(layer) if products else 0
    work.add("shader", calls=1, bytes=(read + weights) * size + written * output_size)
    if layer.is_int8 and not takes_int8:
        work.add("shader", calls=1, bytes=3 * read)
    if isinstance(layer, Convolution):
        if layer.is_padded:
            work.add("shader", calls=1, bytes=2 * read * size)
        if _takes_winograd(layer):
            products *= _WINOGRAD_PRODUCTS
            # int8 goes through int16 and int32 here, so it is no quicker than fp16.
            sum_size = 4 if layer.is_int8 else 2
            staged = 2 * _WINOGRAD_VALUES * (2 * read + sum_size * written)
            work.add("shader", calls=2, bytes=staged)
            kind = "float"
        elif layer.groups == layer.num_input:
            # A depthwise layer has no run of channels for a packed dot product.
            kind = "float"
    work.add(kind, products=products)
    return work


def _takes_winograd(layer: Convolution) -> bool:
    is_3x3 = (layer.kernel, layer.stride, layer.dilation) == ((3, 3), (1, 1), (1, 1))
    is_wide = layer.groups == 1 and min(layer.num_input, layer.num_output) >= 16
    return is_3x3 and is_wide and not layer.feature_mask & Off.WINOGRAD
