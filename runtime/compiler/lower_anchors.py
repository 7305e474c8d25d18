"""Steps for convolutions and matrix products, and the choice of kernel for each anchor."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..kernels.dots import CELL_BYTES, DEPTH, Dot, needs_unsigned_input
from ..kernels.gemm import Gemm
from ..kernels.sums import STEP_BYTES
from ..kernels.target import Target
from ..layer import Array
from ..layers.primitives import INT8_MAX
from .bounds import lowest_level
from .lower_windows import window_step
from .lower_winograd import choose_tiling, winograd_step
from .nodes import Anchor, Convolution, Pool, Product, View
from .packing import Columns, pack_panels, saturating_steps
from .programs import Work
from .sizes import if_larger, int64_array, is_free, larger, per_size, smaller
from .steps import FLOATS, Argument, Format, Place, Step, natural_format, parts, vector_width
from .tiling import (
    choose_columns,
    choose_rows,
    choose_rows_within,
    choose_unrolling,
    lookahead_pace,
)

Read = Callable[[View, Format], Place]

# Bytes are about a quarter quicker than int16, as long as few of their steps must be halved.
_MOST_HALVED = 1 / 8
# Past this offset, few pairs of steps fit int16.
_LARGEST_PAIRED_OFFSET = 48
_FEWEST_PAIRED_CHANNELS = 8
# What one pass over the weights may read of the input, so that it stays in the core's cache.
_SPAN_BYTES = 96 * 1024
_MOST_TILES_PER_SPAN = 16
_FEWEST_UNITS = 16
_SHALLOW_BYTES, _FEWEST_UNROLLED_PIXELS = 256, 128


class _Walk(NamedTuple):
    """How `Gemm` steps through its operands, in the order of its arguments. Sizes are in bytes."""

    row_stride: int
    pixel_stride: int
    tap_count: int
    run: int
    weight_row: int
    # Single steps after the runs. Their offsets follow those of the taps.
    extra_steps: int = 0
    # Of a panel, if its steps are taken in pairs.
    marks_start: int = 0


class _Blocks(NamedTuple):
    """`Gemm`'s block table, and its length."""

    table: Array
    length: int


def anchor_step(node: Anchor, work: Work, read: Read, pooled: Format, target: Target) -> Step:
    """`pooled` is the format in which a Pool takes, and so gives, its values."""
    x = node.views[0]
    if isinstance(node, Pool):
        return window_step(node, node.combine, read(x, pooled), work, target)
    if isinstance(node, Product):
        return _product_step(node, work, read, target)
    assert isinstance(node, Convolution)
    if node.groups == len(node.weight) and node.weight.shape[1] == 1 and node.groups > 1:
        source = read(x, natural_format(x))
        return window_step(node, "weigh", source, work, target)
    return _convolution_step(node, work, read, target)


def _arithmetic(node: Convolution, target: Target) -> tuple[Dot, Format]:
    """The quickest multiply that is exact for this layer, and the input that it needs."""
    weight, x = node.weight, node.views[0]
    if x.scale is None:
        return "levels" if weight.dtype == np.int8 else "float", FLOATS
    has_rows = node.shape[0] * node.shape[1] > 1
    if target.byte_dot == "smmla" and has_rows:
        return "octets", natural_format(x)
    # One row waits for its weights, however they are multiplied.
    pairs = target.byte_dot == "maddubs" and has_rows and weight.shape[1] >= _FEWEST_PAIRED_CHANNELS
    if x.node.nonnegative or not needs_unsigned_input(target):
        return "paired" if pairs else "bytes", natural_format(x)
    if target.byte_dot == "vnni":
        return "bytes", Format("u8", x.scale, INT8_MAX)
    offset = -lowest_level(x)
    halved = saturating_steps(weight, weight.shape[2], offset)
    if len(halved) <= _MOST_HALVED * weight[0].size / DEPTH["bytes"]:
        pairs = pairs and offset <= _LARGEST_PAIRED_OFFSET
        return "paired" if pairs else "bytes", Format("u8", x.scale, offset)
    return "words" if has_rows else "narrow", Format("s16", x.scale)


def _columns(count: int, dot: Dot, target: Target) -> Columns:
    # ARM narrows four registers of results to one of bytes, if their channels are adjacent.
    return choose_columns(count, dot, target, joined=target.family == "arm")


def _convolution_step(node: Convolution, work: Work, read: Read, target: Target) -> Step:
    dot, form = _arithmetic(node, target)
    x = node.views[0]
    if tiling := choose_tiling(node, dot, target):
        return winograd_step(node, tiling, read(x, natural_format(x)), work, target)
    source = read(x, form)
    outputs, channels, kernel_h, kernel_w = node.weight.shape
    _, stride, dilation = node.window
    row, pixel, _ = source.strides
    channel_bytes = channels * source.format.item_bytes
    # Where the pixels under a row of the filter are adjacent, they make one run.
    merged = kernel_w if pixel * dilation[1] == channel_bytes else 1
    taps = [
        y * dilation[0] * row + x * dilation[1] * pixel
        for y in range(kernel_h)
        for x in range(0, kernel_w, merged)
    ]
    run = CELL_BYTES[dot] * parts(merged * channels, DEPTH[dot])
    columns = _columns(outputs // node.groups, dot, target)
    can_saturate = form.offset and target.byte_dot == "maddubs"
    halved = saturating_steps(node.weight, len(taps), form.offset) if can_saturate else []
    panels = pack_panels(node.weight, dot, columns, len(taps), form.offset, halved)
    blocks = [
        [group * channel_bytes, (group * columns.blocks + block) * panels.block_bytes, 0]
        + [group * columns.channels + first for first in firsts]
        for group in range(node.groups)
        for block, firsts in enumerate(columns.firsts())
    ]
    ends = len(halved), panels.marks_start
    walk = _Walk(row * stride[0], pixel * stride[1], len(taps), run, 0, *ends)
    for step in halved:
        tap, start = divmod(step * STEP_BYTES, run)
        taps.append(taps[tap] + start)
    table = _Blocks(np.array(blocks, np.int64), len(blocks))
    return _gemm_step(node, work, dot, columns, (source, panels), taps, table, walk, target)


def _product_arithmetic(node: Product, target: Target) -> tuple[Dot, Format, Format]:
    left, right = map(natural_format, node.views)
    if not node.holds_sums:
        return "float", left, right
    if target.family == "arm" or (target.family == "x86" and node.views[0].node.nonnegative):
        return "bytes", left, right
    if target.byte_dot == "vnni":
        return "bytes", Format("u8", left.scale, INT8_MAX), right
    return "words", Format("s16", left.scale), Format("s16", right.scale)


def _product_step(node: Product, work: Work, read: Read, target: Target) -> Step:
    dot, *formats = _product_arithmetic(node, target)
    left, right = map(read, node.views, formats)
    batch, steps, count, cell = right.layout.shape
    cell_bytes = cell * right.format.item_bytes
    if is_free(count):
        columns = Columns(
            count, 2, vector_width(count, 8 if target.family == "arm" else target.lanes)
        )
    else:
        columns = _columns(count, dot, target)
    table = _product_blocks(batch, left.strides[0], right.strides[0], cell_bytes, *columns)
    blocks = _Blocks(table, batch * columns.blocks)
    walk = _Walk(0, left.strides[1], 1, steps * cell_bytes, right.strides[1])
    return _gemm_step(node, work, dot, columns, (left, right), [0], blocks, walk, target)


@per_size
def _product_blocks(
    batch: int, left_stride: int, right_stride: int, cell_bytes: int, *shape: int
) -> Array:
    columns = Columns(*shape)
    of_first = np.array([[0, x[0] * cell_bytes, 0, *x] for x in columns.firsts()], np.int64)
    per_matrix = [left_stride, right_stride, 1, *[0] * columns.vectors]
    return of_first + np.arange(batch)[:, None, None] * per_matrix


def _is_mostly_epilogue(work: Work, pixels: int, depth_bytes: int) -> bool:
    """So much of the time that it pays to compile it for each register of a tile."""
    if is_free(pixels) or pixels < _FEWEST_UNROLLED_PIXELS:
        return False
    return depth_bytes <= _SHALLOW_BYTES and work.bind()[0].is_short


def _gemm_step(
    node: Anchor,
    work: Work,
    dot: Dot,
    columns: Columns,
    operands: tuple[Place, Argument],
    taps: list[int],
    blocks: _Blocks,
    walk: _Walk,
    target: Target,
) -> Step:
    height, width, _ = node.shape
    # Each matrix of a batch has blocks of its own.
    pixels = width if isinstance(node, Product) else height * width
    depth_bytes = walk.tap_count * walk.run + walk.extra_steps * STEP_BYTES
    rows, stays_in_rows = choose_rows(pixels, columns, dot, target), False
    if isinstance(node, Convolution) and _is_mostly_epilogue(work, pixels, depth_bytes):
        flat = [x.reshape((1, pixels, node.shape[2])) for x in work.layouts]
        if None not in flat and walk.row_stride == width * walk.pixel_stride:
            work.rearrange([layout for layout in flat if layout])
            height, width = 1, pixels
        if fitting := choose_rows_within(width, height, columns, dot, target):
            rows, stays_in_rows = fitting, True
            pixels = height * rows * parts(width, rows)
    tiles = parts(pixels, rows)
    tiles_per_span = smaller(
        _SPAN_BYTES // (rows * larger(walk.pixel_stride, 1)),
        _MOST_TILES_PER_SPAN,
        tiles * blocks.length // _FEWEST_UNITS,
    )
    spans = parts(tiles, larger(tiles_per_span, 1))
    span = rows * parts(tiles, spans)
    spans = parts(pixels, span)
    # Threads share out the larger operand, and each reads all of the smaller one.
    panel_bytes = columns.vectors * columns.lanes * depth_bytes
    weight_bytes = blocks.length * panel_bytes
    image_bytes = pixels * (walk.pixel_stride + node.shape[2])
    inner_count = if_larger(image_bytes, weight_bytes, blocks.length, spans)
    program, words = work.bind()
    kernel = Gemm(
        *(dot, rows, columns.vectors, columns.width, isinstance(node, Convolution), program),
        choose_unrolling(walk.run, dot, target),
        has_one_tap=walk.tap_count == 1,
        starts_at_zero=operands[0].format.encoding != "u8",
        has_extra_steps=walk.extra_steps > 0,
        stays_in_rows=stays_in_rows,
    )
    registers = blocks.length * columns.vectors * columns.lanes // target.lanes
    return Step(
        kernel,
        [
            *(*operands, int64_array(*taps), blocks.table, *walk),
            *(width, pixels, span, inner_count, if_larger(image_bytes, weight_bytes, 1, 0)),
            *(panel_bytes, lookahead_pace(columns, span // rows)),
            *words,
        ],
        spans * blocks.length,
        registers * larger(pixels, 4) * (depth_bytes / STEP_BYTES + len(work)),
    )
