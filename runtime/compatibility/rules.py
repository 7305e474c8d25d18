"""The one table of what stock ncnn gets wrong. docs/ncnn-builds.md is made from it."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ..layer import Layer, layer_type
from ..layers.activations import Activation
from ..layers.arithmetic import Binary, Scale
from ..layers.convolution import Convolution, ConvolutionDepthWise
from ..layers.elementwise import Unary
from ..layers.interp import Interp
from ..layers.matrix import Gemm
from ..layers.pooling import Pooling
from ..layers.reduction import Softmax
from ..layers.regions import Crop
from ..layers.weighted import Quantizable
from ..layers.wiring import Input
from . import rewrites
from .limits import MAX_INPUT_SCALE, PACK, clamps_at_minus_128, sum_limit
from .releases import SDPA_RELEASE
from .rule import Avoid, Context, KeepFloat, Mask, Needs, Off, Rewrite, Rule


def _scales_an_input(layer: Scale, context: Context) -> bool:
    """To work in place, ncnn reads a reference count, which borrowed memory does not have."""
    graph = context.graph
    if not layer.weights or graph.origin(layer.inputs[0]) not in graph.input_names:
        return False
    return any(reader.is_int8 for reader in graph.readers(layer.outputs[0]))


def _overflows(layer: Quantizable, _: Context) -> bool:
    if not layer.has_stored_weight or layer.weights["weight"].dtype != np.int8:
        return False
    filters = layer.weights["weight"].reshape(layer.num_output, -1)
    return np.abs(filters, dtype=np.int16).sum(axis=1).max() > sum_limit(layer)


def _is_packed_3x3(layer: ConvolutionDepthWise, *strides: int) -> bool:
    """Whether ARM has a kernel of its own for this depthwise layer."""
    if not layer.has_stored_weight or not layer.is_depthwise or layer.group % PACK:
        return False
    has_stride = any(layer.stride == (step, step) for step in strides)
    return has_stride and (layer.kernel, layer.dilation) == ((3, 3), (1, 1))


def _loses_a_column(layer: ConvolutionDepthWise, context: Context) -> bool:
    if layer.is_int8 or not _is_packed_3x3(layer, 2):
        return False
    if any(
        isinstance(x, Crop) and x.name.endswith(rewrites.CROPPED) for x in context.readers(layer)
    ):
        return False
    width = context.width(layer)
    return width is None or width % 4 >= 2


def _shares_one_scale(layer: ConvolutionDepthWise, _: Context) -> bool:
    is_plain = layer.activation in (Activation.NONE, Activation.RELU)
    return layer.is_int8 and not layer.requantizes and is_plain and _is_packed_3x3(layer, 1, 2)


def _since(
    release: int,
    types: str,
    what: str = "",
    condition: Callable[[Any, Context], object] | None = None,
) -> Rule:
    """A construct that older releases lack. Most load it, and then crash or give wrong values."""
    names = types.split()
    construct = f"{', '.join(names)} {what}".strip()
    kinds, builds = tuple(map(layer_type, names)), f"before {release}"
    applies = condition or (lambda *_: True)
    return Rule(construct, "a crash, or wrong values", builds, Needs(release), kinds, applies)


def _is_int8(layer: Layer, _: Context) -> bool:
    return layer.is_int8


def _is_4d(layer: Layer, context: Context) -> bool:
    return context.input_rank(layer) == 4


def _crosses_packs(layer: Softmax, context: Context) -> bool:
    shape = context.shape(layer.inputs[0])
    return len(shape) > 1 and layer.axis % len(shape) == 0 and (shape[0] or 4) % 4 == 0


def _leaves_part_of_a_pixel(layer: Interp, context: Context) -> bool:
    """Older releases then step by the ratio of the sizes, and not by the scale."""
    is_sized = layer.output_width or layer.size_expr or layer.dynamic_target_size
    if is_sized or layer.align_corner or layer.resize_type == Interp.NEAREST:
        return False
    # Apps feed a model of free size with multiples of its strides.
    height, width = (size or 32 for size in (None, None, *context.shape(layer.inputs[0]))[-2:])
    sizes = np.array([height * layer.height_scale, width * layer.width_scale])
    return not np.allclose(sizes, sizes.round())


def _has_keys(*keys: int) -> Callable[[Layer, Context], bool]:
    return lambda layer, _: any(layer.params.get(key) for key in keys)


INPUT_SCALE_OVERFLOWS = Rule(
    f"an input scale above {MAX_INPUT_SCALE:.0f}",
    "it overflows the fp16 in which it is held",
    "ARM with fp16",
    KeepFloat(),
    Quantizable,
    lambda x, _: x.weights.get("input_scale", [0])[0] > MAX_INPUT_SCALE,
)
WINOGRAD_OVERFLOWS = Rule(
    "a 3x3 stride-1 int8 filter with 576 x 127 x the sum of its magnitudes over 2^31",
    "Winograd's sums can overflow",
    "x86, and ARM without sdot",
    Avoid("`auto` narrows the filter; the other methods keep to ±31, as upstream does"),
    Quantizable,
    _overflows,
)

# Rewrites and masks are applied in this order.
RULES = [
    Rule(
        "an int8 convolution whose weights arrive at run time",
        "there is no such form",
        "all",
        KeepFloat(),
        Quantizable,
        lambda x, _: x.is_int8 and not x.has_stored_weight,
    ),
    Rule(
        "an int8 convolution with a pad value other than 0",
        "the value is not scaled; a negative one is wrong on x86, and any fails on Vulkan",
        "all",
        KeepFloat(),
        Convolution,
        lambda x, _: x.is_int8 and x.is_padded and x.pad_value,
    ),
    Rule(
        "an int8 Convolution of a 1-D blob",
        "it gives garbage",
        "all",
        KeepFloat("the optimizer makes it an InnerProduct; else it stays float"),
        Convolution,
        lambda x, context: x.is_int8 and context.input_rank(x) == 1,
    ),
    Rule(
        "an int8 grouped convolution with float output and a multiple of 8 outputs per group",
        "it corrupts the heap",
        "x86",
        KeepFloat(),
        ConvolutionDepthWise,
        lambda x, _: x.is_int8 and not x.requantizes and x.num_output // x.group % PACK == 0,
    ),
    INPUT_SCALE_OVERFLOWS,
    WINOGRAD_OVERFLOWS,
    Rule(
        "a requantizing depthwise layer whose channels are no multiple of 8",
        "it clamps at -128",
        "ARM",
        Avoid("a Clip is never left to that clamp"),
        ConvolutionDepthWise,
        lambda x, _: x.requantizes and not x.activation and clamps_at_minus_128(x),
    ),
    Rule(
        "SAME padding with a window that is shorter than its stride on one axis",
        "garbage, or a crash",
        "all",
        Rewrite("it takes that stride first, or states the pads", rewrites.without_negative_pads),
        (Convolution, Pooling),
        rewrites.may_pad_negatively,
    ),
    Rule(
        "a Scale between an input and an int8 layer, if the app's Mat wraps its own memory",
        "a crash",
        "all",
        Rewrite("a Concat of one blob copies the input first", rewrites.on_a_copy),
        Scale,
        _scales_an_input,
    ),
    Rule(
        "Scale with stored factors, on channels packed by 8",
        "garbage",
        "ARM with fp16, up to 20240820",
        Rewrite("it writes BatchNorm in its place", rewrites.as_batch_norm),
        Scale,
        lambda x, _: x.weights and x.scale_data_size % PACK == 0,
        fixed_in=20241226,
    ),
    Rule(
        "an int8 3x3 depthwise layer with 8n channels, float output, and ReLU or no activation",
        "all 8 channels get one's scale and bias",
        "ARM without fp16, 20250428 and 20250503",
        Rewrite("it fuses a Clip that changes nothing, to pick another kernel", rewrites.with_clip),
        ConvolutionDepthWise,
        _shares_one_scale,
        fixed_in=20250916,
    ),
    Rule(
        "Scale whose factors are an input",
        "garbage",
        "ARM with fp16, up to 20240820",
        Mask(Off.FP16_ARITHMETIC),
        Scale,
        lambda x, _: not x.weights,
        fixed_in=20241226,
    ),
    Rule(
        "a float 3x3 stride-2 depthwise layer with 8n channels and a width of 4n + 2 or 4n + 3",
        "one column is wrong",
        "ARM with fp16",
        Rewrite("it pads up to a width of 4n, and crops again", rewrites.with_spare_columns),
        ConvolutionDepthWise,
        lambda x, context: _loses_a_column(x, context) and context.width(x) and x.pad_left >= 0,
    ),
    Rule(
        "the same at a width that is not known",
        "one column may be wrong",
        "ARM with fp16",
        Mask(Off.FP16_ARITHMETIC),
        ConvolutionDepthWise,
        _loses_a_column,
    ),
    Rule(
        "a layer that hands on token ids",
        "they are taken for floats and cast",
        "any with fp16",
        Mask(Off.FP16 | Off.BF16_STORAGE),
        Layer,
        lambda x, context: x.inputs and not context.id_blobs.isdisjoint(x.outputs),
    ),
    Rule(
        "any layer of a model with a weight or a factor beyond fp16",
        "infinity or NaN",
        "any with fp16",
        Mask(Off.FP16),
        Layer,
        lambda x, context: context.exceeds_fp16 and not isinstance(x, Input),
    ),
    Rule(
        "an int8 Gemm on the GPU",
        "its shader may not compile, and then it crashes",
        "Vulkan, 20261020",
        Mask(Off.VULKAN),
        Gemm,
        _is_int8,
    ),
    Rule(
        "a GPU layer before the first int8 convolution, or anywhere beside other CPU layers",
        "a crash, or garbage",
        "Vulkan, 20240410 to 20260526",
        Mask(Off.VULKAN),
        Layer,
        lambda x, context: x in context.ahead_of_int8,
        fixed_in=20261020,
    ),
    _since(20231027, "CELU Diag Erf"),
    _since(20231027, "Slice", "with indices", _has_keys(2)),
    _since(20231027, "GridSample", "with a fused Permute", _has_keys(3)),
    _since(20231027, "MemoryData", "with a tag", lambda x, _: x.load_type == 0),
    _since(20240102, "Deconvolution Deconvolution1D", "with run-time weights", _has_keys(28)),
    _since(20240102, "ELU SELU", "on 4 axes", _is_4d),
    _since(20240410, "Gemm", "with a constant B", _has_keys(5)),
    _since(20240410, "Softmax", "across packed channels or rows", _crosses_packs),
    _since(20240820, "RMSNorm"),
    _since(20240820, "RNN LSTM GRU", "in int8", _is_int8),
    _since(
        20240820,
        "MultiHeadAttention",
        "with a scale or a query width of its own",
        lambda x, _: x.qdim != x.embed_dim or not np.isclose(x.scale, x.usual_scale),
    ),
    _since(20241226, "Gemm MultiHeadAttention Embed", "in int8", _is_int8),
    _since(20241226, "Spectrogram InverseSpectrogram"),
    _since(20250428, "Reshape", "with key 3, on which it used to permute", _has_keys(3)),
    _since(20250503, "Softmax Tile HardSigmoid HardSwish", "on 4 axes", _is_4d),
    _since(20250503, "Reshape", "with a shape expression", _has_keys(6)),
    _since(20250503, "Interp", "with a size expression", _has_keys(9)),
    _since(20250503, "Crop", "with expressions", _has_keys(19, 20, 21)),
    _since(20250916, "Flip"),
    _since(SDPA_RELEASE, "SDPA RotaryEmbed Shrink"),
    _since(20260113, "MultiHeadAttention", "with a KV cache", _has_keys(7)),
    _since(20260113, "Softplus", "on 4 axes", _is_4d),
    _since(20260526, "Erf Threshold", "on 4 axes", _is_4d),
    _since(20260526, "UnaryOp", "from Sign on", lambda x, _: x.op_type > Unary.TRUNC),
    _since(20260526, "BinaryOp", "from fmod on", lambda x, _: x.op_type > Binary.RATAN2),
    _since(
        20261020, "Interp", "that filters, by a scale to no whole size", _leaves_part_of_a_pixel
    ),
    _since(20261020, "Gemm MultiHeadAttention", "in blocks", lambda x, _: x.is_blocked),
    _since(20261020, "Reshape", "with a batch axis", lambda x, _: x.params.keys() & {12, 13}),
]


def broken_rules(layer: Layer, context: Context, remedy: Any = object) -> Iterator[Rule]:
    """The rules that apply to a layer as it would be written, of those with this kind of remedy."""
    return (x for x in RULES if isinstance(x.remedy, remedy) and x.applies(layer, context))
