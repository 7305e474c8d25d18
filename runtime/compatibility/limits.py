"""The sizes up to which stock ncnn's int8 arithmetic is right."""

from ..layer import FP16_MAX, Layer
from ..layers.arithmetic import Binary, BinaryOp
from ..layers.convolution import Convolution, ConvolutionDepthWise
from ..layers.primitives import INT8_MAX
from ..layers.weighted import Weighted

# Phones hold the input scale in fp16.
MAX_INPUT_SCALE = FP16_MAX
# ncnn's int8 Winograd F(4,3) carries 576 times each sum in int32. A filter whose magnitudes add up
# to no more than this cannot overflow on any input.
WINOGRAD_SUM_LIMIT = (2**31 - 1) // (576 * INT8_MAX)
# Upstream's tools keep to six bits for the same reason.
WINOGRAD_WEIGHT_MAX = 31
# The channels that ncnn packs together in int8, and in fp16.
PACK = 8


def may_use_winograd(layer: Layer) -> bool:
    """A grouped convolution runs as several plain ones, so it can too."""
    return isinstance(layer, Convolution) and (
        (layer.kernel, layer.stride, layer.dilation) == ((3, 3), (1, 1), (1, 1))
    )


def sum_limit(layer: Layer) -> int:
    """The most that the magnitudes of one filter's int8 weights may add up to."""
    return WINOGRAD_SUM_LIMIT if may_use_winograd(layer) else (2**31 - 1) // INT8_MAX


def upstream_weight_limit(layer: Layer) -> int:
    """The largest integer that upstream gives this layer's weights. It overlooks grouped ones."""
    narrow = may_use_winograd(layer) and type(layer) is Convolution
    return WINOGRAD_WEIGHT_MAX if narrow else INT8_MAX


def exceeds_fp16(layer: Layer) -> bool:
    """Whether a float layer multiplies by a constant that is infinite in fp16."""
    if isinstance(layer, BinaryOp):
        return layer.op_type == Binary.MUL and bool(layer.with_scalar) and abs(layer.b) > FP16_MAX
    if layer.is_int8 or not isinstance(layer, Weighted):
        return False
    return any(max(x.max(), -x.min()) > FP16_MAX for x in layer.weights.values())


def clamps_at_minus_128(layer: Layer) -> bool:
    """Whether requantization alone would not hold this layer to -127 on ARM."""
    return isinstance(layer, ConvolutionDepthWise) and layer.group % PACK != 0
