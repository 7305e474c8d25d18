"""The one table of what stock ncnn gets wrong. docs/ncnn-builds.md is made from it."""

from collections.abc import Iterator

import numpy as np

from ..layer import Layer
from ..layers.convolution import Convolution, ConvolutionDepthWise
from ..layers.weighted import Quantizable
from .limits import MAX_INPUT_SCALE, PACK, sum_limit
from .rule import Avoid, KeepFloat, Rule, Shapes


def _misreads_pad_value(layer: Convolution, _: Shapes) -> bool:
    if not (layer.is_int8 and layer.is_padded and layer.pad_value):
        return False
    return layer.weights["input_scale"][0] != 1 or layer.pad_value < 0 or layer.pad_value % 1 != 0


def _overflows(layer: Quantizable, _: Shapes) -> bool:
    if not layer.has_stored_weight or layer.weights["weight"].dtype != np.int8:
        return False
    filters = layer.weights["weight"].reshape(layer.num_output, -1)
    return np.abs(filters, dtype=np.int16).sum(axis=1).max() > sum_limit(layer)


def _loses_a_column(layer: ConvolutionDepthWise, shapes: Shapes) -> bool:
    if layer.is_int8 or not layer.has_stored_weight or not layer.is_depthwise or layer.group % PACK:
        return False
    width = (None, *shapes.get(layer.outputs[0], ()))[-1]
    geometry = (layer.kernel, layer.stride, layer.dilation)
    return geometry == ((3, 3), (2, 2), (1, 1)) and width is not None and width % 4 >= 2


CLAMPS_AT_MINUS_128 = Rule(
    "a requantizing depthwise layer with no activation and channels that are no multiple of 8",
    "it clamps at -128",
    "ARM",
    Avoid("a Clip is never left to that clamp"),
    ConvolutionDepthWise,
    lambda x, _: x.requantizes and x.group % PACK and not x.activation,
)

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
        "an int8 convolution with a pad value",
        "the value is not scaled, and on x86 a negative one is wrong",
        "all",
        KeepFloat("it stays float, unless its input scale is 1 and the value is a positive level"),
        Convolution,
        _misreads_pad_value,
    ),
    Rule(
        "an int8 Convolution of a 1-D blob",
        "it gives garbage",
        "all",
        KeepFloat("the optimizer makes it an InnerProduct; else it stays float"),
        Convolution,
        lambda x, shapes: x.is_int8 and len(shapes.get(x.inputs[0], ())) == 1,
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
        "a float 3x3 stride-2 depthwise layer, 8n channels, output width 4n + 2 or 4n + 3",
        "one column is wrong",
        "ARM with fp16",
        Avoid("`auto` prefers int8 there"),
        ConvolutionDepthWise,
        _loses_a_column,
    ),
    CLAMPS_AT_MINUS_128,
]


def broken_rules(layer: Layer, shapes: Shapes, remedy: type = object) -> Iterator[Rule]:
    """The rules that apply to a layer as it would be written, of those with this kind of remedy."""
    return (x for x in RULES if isinstance(x.remedy, remedy) and x.applies(layer, shapes))
