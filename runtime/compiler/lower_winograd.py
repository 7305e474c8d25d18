"""Deciding whether a 3x3 convolution is quicker by Winograd's method, and the step for it."""

import numpy as np

from ..kernels.dots import DEPTH, Dot
from ..kernels.ir import CACHE_LINE
from ..kernels.sums import STEP_BYTES
from ..kernels.target import Target
from ..kernels.winograd import (
    InputTransform,
    OutputTransform,
    PointProducts,
    Winograd,
    product_bytes,
)
from ..kernels.winograd_transforms import VARIANTS, Tiling
from ..layer import Array
from ..layers.primitives import INT8_MAX
from .constants import derived
from .nodes import Convolution, Geometry
from .packing import WEIGHT_TYPE, Columns, Packing, in_cells, panel_channels
from .programs import Work
from .sizes import larger, per_size, settled
from .steps import Place, Step, parts, vector_width
from .tiling import choose_columns, choose_rows, choose_unrolling, lookahead_pace, product_cycles

# Cycles per point of a tile, for a vector of inputs and for a vector of outputs.
_INPUT_CYCLES, _OUTPUT_CYCLES = 2.5, 3.5
# Weights come from the shared cache or from memory, at about this many bytes per cycle.
_WEIGHT_BYTES_PER_CYCLE = 10
# A span's transformed inputs and products should stay in the core's own cache.
_SPAN_BYTES = 192 * 1024
_FEWEST_SPANS_TO_SHARE = 4
# With fewer, the transforms cost more than they save.
_FEWEST_CHANNELS = 5


def _dot(node: Convolution) -> Dot:
    return "words" if node.holds_sums else "float"


def _input_width(channels: int, dot: Dot, target: Target) -> int:
    return vector_width(channels, target.lanes * DEPTH[dot])


def _cycles(outputs: int, dot: Dot, rows: int, depth: int, target: Target) -> float:
    """Of a product with `rows` rows, which takes `depth` weights per output channel."""
    fetching = outputs * depth * STEP_BYTES / DEPTH[dot] / _WEIGHT_BYTES_PER_CYCLE
    multiplying = product_cycles(rows, outputs, depth, dot, target)
    return max(fetching, multiplying) + 0.3 * min(fetching, multiplying)


def _fitting_tilings(node: Convolution) -> list[Tiling]:
    if node.groups > 1 or node.weight.shape[1] < _FEWEST_CHANNELS:
        return []
    return [x for x in VARIANTS if node.window == Geometry((3, 3), (x.stride,) * 2, (1, 1))]


def may_round_by_tiles(node: Convolution) -> bool:
    """Then a part of the image may not give the very floats that the whole does."""
    return not node.holds_sums and bool(_fitting_tilings(node))


def choose_tiling(node: Convolution, direct: Dot, target: Target) -> Tiling | None:
    """None where the direct product is quicker, or where Winograd's would not be exact."""
    if node.holds_sums and target.family != "x86":
        return None
    if not (exact := tuple(x for x in _fitting_tilings(node) if _is_exact(node, x))):
        return None
    # Floats round by the method, so a trace with free sizes must choose as any other would.
    (height, width, outputs), channels = node.shape, node.weight.shape[1]
    return settled(_quickest(exact, height, width, outputs, channels, _dot(node), direct, target))


@per_size
def _quickest(
    tilings: tuple[Tiling, ...],
    height: int,
    width: int,
    outputs: int,
    channels: int,
    dot: Dot,
    direct: Dot,
    target: Target,
) -> Tiling | None:
    # Long sides count as one of a few lengths, so that the choice seldom changes with a free size.
    height, width = (n if n <= 32 else 5 << (n.bit_length() - 3) for n in (height, width))
    costs: dict[Tiling | None, float] = {
        None: _cycles(outputs, direct, height * width, 9 * channels, target)
    }
    for tiling in tilings:
        tiles = parts(height, tiling.size) * parts(width, tiling.size)
        transforms = _INPUT_CYCLES * parts(channels, _input_width(channels, dot, target))
        transforms += _OUTPUT_CYCLES * parts(outputs, target.lanes)
        if tiling.size <= min(height, width):
            costs[tiling] = tiling.points * (
                _cycles(outputs, dot, tiles, channels, target) + tiles * transforms
            )
    return min(costs, key=costs.__getitem__)


def _is_exact(node: Convolution, tiling: Tiling) -> bool:
    if not node.holds_sums:
        return True
    weight = node.weight
    largest = derived(
        weight, "largest sum", lambda: int(np.abs(weight, dtype=np.int16).sum((1, 2, 3)).max())
    )
    return largest * INT8_MAX < 2 ** (31 - VARIANTS[tiling].lost_bits)


def _packing(weight: Array, tiling: Tiling, dot: Dot, columns: Columns) -> Packing:
    variant = VARIANTS[tiling]
    matrix = np.array(variant.filter_matrix) / (variant.gain if dot == "float" else 1)
    depth = in_cells(np.arange(0, weight[0].size, 9)[None], DEPTH[dot])
    transform = np.kron(matrix, matrix)
    return Packing(weight, WEIGHT_TYPE[dot], panel_channels(columns), depth, 0, transform)


def winograd_step(
    node: Convolution, tiling: Tiling, source: Place, work: Work, target: Target
) -> Step:
    (height, width, outputs), channels, dot = node.shape, node.weight.shape[1], _dot(node)
    columns = choose_columns(outputs, dot, target)
    panels = _packing(node.weight, tiling, dot, columns)
    points = tiling.points
    across = parts(width, tiling.size)
    tiles = across * parts(height, tiling.size)
    rows = choose_rows(tiles, columns, dot, target)
    input_width = _input_width(channels, dot, target)
    program, words = work.bind()
    run = STEP_BYTES * parts(channels, DEPTH[dot])
    phases = (
        InputTransform(tiling, dot, input_width),
        PointProducts(tiling, dot, rows, columns.vectors, choose_unrolling(run, dot, target)),
        OutputTransform(tiling, dot, columns.vectors, columns.width, program),
    )

    tile_bytes = CACHE_LINE * (parts(points * run, CACHE_LINE) + 1)
    bytes_per_tile = tile_bytes + product_bytes(tiling, columns.vectors, target)
    # Each span reads all the weights again, so large weights call for long spans.
    room = max(_SPAN_BYTES, panels.nbytes // 4)
    span = rows * parts(parts(tiles, rows), parts(tiles * bytes_per_tile, room))
    spans = parts(tiles, span)
    return Step(
        Winograd(),
        [
            *phases,
            *(source, panels, np.array(columns.firsts(), np.int64)),
            *(*source.strides[:2], channels, run, tile_bytes, panels.panel_bytes),
            *(height, width, across, tiles, span, columns.blocks),
            lookahead_pace(columns, span // rows),
            *words,
        ],
        spans * columns.blocks,
        tiles * points * columns.blocks * columns.vectors * (run / STEP_BYTES + 8),
        scratch_bytes=span * bytes_per_tile,
        # Every task that starts within a span transforms its inputs again.
        most_tasks=larger(spans // _FEWEST_SPANS_TO_SHARE, 1),
    )
