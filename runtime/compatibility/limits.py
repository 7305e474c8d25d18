"""How large int8 weights may be before stock ncnn's int32 sums overflow."""

from ..layers.convolution import Convolution
from ..layers.primitives import INT8_MAX
from ..layers.weighted import Quantizable

# ncnn's int8 Winograd F(4,3) carries 576 times each sum in int32. A filter whose magnitudes add up
# to no more than this cannot overflow on any input.
WINOGRAD_SUM_LIMIT = (2**31 - 1) // (576 * INT8_MAX)


def sum_limit(layer: Quantizable) -> int:
    """The most that the magnitudes of one filter's int8 weights may add up to."""
    # A grouped convolution runs as several plain ones, so it can use Winograd too.
    if isinstance(layer, Convolution) and (layer.kernel, layer.stride) == ((3, 3), (1, 1)):
        return WINOGRAD_SUM_LIMIT if layer.dilation == (1, 1) else (2**31 - 1) // INT8_MAX
    return (2**31 - 1) // INT8_MAX
