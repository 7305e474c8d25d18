"""The step for pooling and depthwise convolution, where each channel has a window of its own."""

from typing import Literal

import numpy as np

from ..kernels.dots import DEPTH, has_sdot
from ..kernels.target import Target
from ..kernels.window import Window
from .nodes import Convolution, Pool
from .packing import pack_depthwise, pack_depthwise_stacks
from .programs import Work
from .sizes import is_free, larger, per_size
from .steps import Argument, Place, Step, parts, vector_width

_TALLEST_BAND, _TALLEST_UNROLLED = 8, 3
_WINDOW_TILES = (8, 7, 5, 3, 1)


def window_step(
    node: Pool | Convolution,
    combine: Literal["weigh", "max", "sum"],
    source: Place,
    work: Work,
    target: Target,
) -> Step:
    height, out_width, channels = node.shape
    kernel, stride, dilation = node.window
    lanes = target.lanes * (4 // source.format.item_bytes if combine == "max" else 1)
    stacked = 0
    if node.holds_sums and has_sdot(target) and channels >= target.lanes:
        stacked = min(kernel[0], DEPTH["bytes"])
    if target.family == "arm":
        # Several registers wide, as long as they hold a row of weights and the sums.
        lanes = max(lanes, 16 if stacked and max(kernel) <= 3 else 8)
    width = vector_width(channels, lanes)
    pixels = _window_tile(out_width, not is_free(out_width))
    row, pixel, _ = source.strides
    tiles = parts(out_width, pixels)
    program, words = work.bind()
    along = kernel[1], stride[1], dilation[1]
    weights: Argument = np.empty(0)
    if isinstance(node, Convolution):
        weights = (pack_depthwise_stacks if stacked else pack_depthwise)(node.weight)
    if stacked:
        unrolled = int(stacked == kernel[0])
    else:
        unrolled = kernel[0] if max(kernel) <= _TALLEST_UNROLLED and target.family == "x86" else 0
    stacks = stacked, unrolled
    # At least two bands, for two threads.
    band = parts(height, larger(parts(height, _TALLEST_BAND), 2))
    return Step(
        Window(combine, source.format.encoding, *along, pixels, width, program, *stacks),
        [
            *(source, weights, row * stride[0], row * dilation[0], pixel, kernel[0]),
            *(height, band, out_width, tiles, channels, *words),
        ],
        parts(height, band) * tiles,
        node.size / min(width, target.lanes) * (kernel[0] * kernel[1] + len(work)),
    )


@per_size
def _window_tile(width: int, is_tuned: bool) -> int:
    """The windows of one tile share their loads, which longer tiles do more of."""
    fitting = [n for n in _WINDOW_TILES if n <= width]
    return min(fitting, key=lambda n: parts(width, n) * (n + 1.5)) if is_tuned else fitting[0]
