"""Deciding whether a 3x3 convolution is quicker by Winograd's method, and the step for it."""

import numpy as np

from ..kernels.dots import DEPTH, Dot
from ..kernels.gemm import STEP_BYTES
from ..kernels.ir import CACHE_LINE
from ..kernels.target import Target
from ..kernels.winograd import VARIANTS, Winograd
from ..layer import Array
from ..layers.primitives import INT8_MAX
from .constants import derived
from .nodes import Convolution, Geometry
from .packing import WEIGHT_TYPE, Columns, Packing, in_cells, panel_channels
from .programs import Work
from .sizes import larger, per_size, settled
from .steps import Place, Step, parts, vector_width
from .tiling import choose_columns, choose_rows, choose_unrolling, lookahead_pace, product_cycles

_GEOMETRY = Geometry((3, 3), (1, 1), (1, 1))
# Cycles per point of a tile, for a vector of inputs and for a vector of outputs.
_INPUT_CYCLES, _OUTPUT_CYCLES = 2.5, 3.5
# Weights come from the shared cache or from memory, at about this many bytes per cycle.
_WEIGHT_BYTES_PER_CYCLE = 10
# A span's transformed inputs and products should stay in the core's own cache.
_SPAN_BYTES = 384 * 1024
_FEWEST_SPANS_TO_SHARE = 4


def _dot(node: Convolution) -> Dot:
    return "words" if node.holds_sums else "float"


def _input_width(channels: int, dot: Dot, target: Target) -> int:
    return vector_width(channels, target.lanes * DEPTH[dot])


def _cycles(outputs: int, dot: Dot, rows: int, depth: int, target: Target) -> float:
    """Of a product with `rows` rows, which takes `depth` weights per output channel."""
    fetching = outputs * depth * STEP_BYTES / DEPTH[dot] / _WEIGHT_BYTES_PER_CYCLE
    multiplying = product_cycles(rows, outputs, depth, dot, target)
    return max(fetching, multiplying) + 0.3 * min(fetching, multiplying)


def choose_tile_size(node: Convolution, direct: Dot, target: Target) -> int | None:
    """None where the direct product is quicker, or where Winograd's would not be exact."""
    if node.window != _GEOMETRY or node.groups > 1 or (node.holds_sums and target.family != "x86"):
        return None
    sizes = tuple(size for size in VARIANTS if _is_exact(node, size))
    # Floats round by the method, so a trace with free sizes must choose as any other would.
    (height, width, outputs), channels = node.shape, node.weight.shape[1]
    return settled(_quickest(sizes, height, width, outputs, channels, _dot(node), direct, target))


@per_size
def _quickest(
    sizes: tuple[int, ...],
    height: int,
    width: int,
    outputs: int,
    channels: int,
    dot: Dot,
    direct: Dot,
    target: Target,
) -> int | None:
    costs: dict[int | None, float] = {
        None: _cycles(outputs, direct, height * width, 9 * channels, target)
    }
    for size in sizes:
        tiles, points = parts(height, size) * parts(width, size), (size + 2) ** 2
        transforms = _INPUT_CYCLES * parts(channels, _input_width(channels, dot, target))
        transforms += _OUTPUT_CYCLES * parts(outputs, target.lanes)
        if size <= min(height, width):
            costs[size] = points * (
                _cycles(outputs, dot, tiles, channels, target) + tiles * transforms
            )
    return min(costs, key=costs.__getitem__)


def _is_exact(node: Convolution, size: int) -> bool:
    if not node.holds_sums:
        return True
    weight = node.weight
    largest = derived(
        weight, "largest sum", lambda: int(np.abs(weight, dtype=np.int16).sum((1, 2, 3)).max())
    )
    return largest * INT8_MAX < 2 ** (31 - VARIANTS[size].lost_bits)


def _packing(weight: Array, size: int, dot: Dot, columns: Columns) -> Packing:
    variant = VARIANTS[size]
    matrix = np.array(variant.filter_matrix) / (variant.gain if dot == "float" else 1)
    depth = in_cells(np.arange(0, weight[0].size, 9)[None], DEPTH[dot])
    transform = np.kron(matrix, matrix)
    return Packing(weight, WEIGHT_TYPE[dot], panel_channels(columns), depth, 0, transform)


def winograd_step(node: Convolution, size: int, source: Place, work: Work, target: Target) -> Step:
    (height, width, outputs), channels, dot = node.shape, node.weight.shape[1], _dot(node)
    columns = choose_columns(outputs, dot, target)
    panels = _packing(node.weight, size, dot, columns)
    points = len(panels.transform)
    across = parts(width, size)
    tiles = across * parts(height, size)
    rows = choose_rows(tiles, columns, dot, target)
    input_width = _input_width(channels, dot, target)
    program, words = work.bind()
    run = STEP_BYTES * parts(channels, DEPTH[dot])
    tile = rows, columns.vectors, columns.width
    kernel = Winograd(size, dot, *tile, input_width, program, choose_unrolling(run, dot, target))

    tile_bytes = CACHE_LINE * (parts(points * run, CACHE_LINE) + 1)
    bytes_per_tile = tile_bytes + kernel.product_bytes(target)
    # Each span reads all the weights again, so large weights call for long spans.
    room = max(_SPAN_BYTES, panels.nbytes // 4)
    span = rows * parts(parts(tiles, rows), parts(tiles * bytes_per_tile, room))
    spans = parts(tiles, span)
    return Step(
        kernel,
        [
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
