"""Steps for elementwise work, reductions, copies and borders."""

import math

import numpy as np

from ..kernels.elementwise import Combine, Elementwise, Reduce
from ..kernels.movement import Border, Transpose
from ..kernels.program import KIND, Access
from ..kernels.target import Target
from ..layer import Shape
from .layout import Layout, collapse, dense
from .programs import LARGEST_PICKED_STEP, Work, access
from .sizes import if_larger, larger, settled, smaller
from .steps import Argument, Place, Step, parts, vector_width

# Elements in a unit of work: enough to hide the cost of starting one.
_UNIT_SIZE = 2048


def _with_rank(layout: Layout, rank: int) -> Layout:
    return layout.broadcast((1,) * (rank - len(layout.shape)) + layout.shape)


def elementwise_step(work: Work, target: Target) -> Step:
    layouts = collapse(work.layouts)
    woven = _weave_count(layouts, len(work.sources))
    work.rearrange([_with_rank(layout, 3 if woven else 2) for layout in layouts])
    shape = work.layouts[0].shape
    if woven:
        shape = (*shape[:-2], shape[-2] * woven)
    *outer, rows, size = shape
    largest = max(place.format.item_bytes for place in (*work.sources, *work.results))
    lanes = target.lanes * 4 // largest
    if target.family == "arm":
        # Its registers are short and many.
        lanes = 8 if woven else 16
    width = vector_width(size // (woven or 1), lanes) * (woven or 1)
    span = width * parts(smaller(size, _UNIT_SIZE), width)
    row_span = larger(_UNIT_SIZE // span, 1)
    counts = [*outer, parts(rows, row_span), parts(size, span)]
    program, words = work.bind(_woven_access if woven else None)
    return Step(
        Elementwise(len(outer) + 1, width, program),
        [*counts, rows, row_span, size, span, *words],
        math.prod(counts),
        math.prod(shape) / smaller(width, target.lanes * 4 // largest) * (len(work) + 2),
    )


def _weave_count(layouts: list[Layout], source_count: int) -> int:
    """The size of a short last axis that can be folded into the vectors of the one before, or 0.

    This is how planes of colour become pixels, and how channels are shuffled.
    """
    if len(layouts[0].shape) < 2 or (count := layouts[0].shape[-1]) > LARGEST_PICKED_STEP:
        return 0
    for index, layout in enumerate(layouts):
        before, last = layout.steps[-2:]
        is_run = index < source_count and before == 1 and isinstance(last, int)
        if not is_run and (before, last) not in ((count, 1), (0, 0)):
            return 0
    return settled(count)


def _woven_access(place: Place) -> tuple[Access, list[Argument]]:
    offset, shape, (*outer, before, last) = place.layout
    how, words = access(place.with_layout(Layout(offset, shape[:-1], (*outer, last))))
    return how._replace(inner="woven", step=settled(shape[-1])) if before == 1 else how, words


def copy_step(source: Place, result: Place, nonnegative: bool, target: Target) -> Step:
    """Copy, and quantize on the way if the formats differ."""
    source, result = _in_result_order(source, result)
    if source.format == result.format and (axis := _transposed_axis(source, result)) is not None:
        return _transpose_step(source, result, axis, target)
    work = Work()
    encoded = source.format == result.format
    work.store(work.load(source), result, nonnegative=nonnegative, encoded=encoded)
    return elementwise_step(work, target)


def is_transposition(source: Place, result: Place) -> bool:
    """Such a copy is quick only between equal formats."""
    return _transposed_axis(*_in_result_order(source, result)) is not None


def _in_result_order(source: Place, result: Place) -> tuple[Place, Place]:
    order = result.layout.order()
    reading, writing = collapse([source.layout.transpose(order), result.layout.transpose(order)])
    if reading.steps and isinstance(table := reading.steps[-1], tuple) and 1 in table:
        # A channel shuffle's table takes from a few dense runs in turn.
        count, gap = table.index(1), table[1]
        shape = (*reading.shape[:-1], len(table) // count, count)
        if table == tuple(n // count + n % count * gap for n in range(shape[-2] * count)):
            reading = Layout(reading.offset, shape, (*reading.steps[:-1], 1, gap))
            writing = writing.reshape(shape) or writing
    return source.with_layout(reading), result.with_layout(writing)


def _transposed_axis(source: Place, result: Place) -> int | None:
    """The axis that is adjacent in the source, if it is not the result's and both are long."""
    shape, steps = source.layout.shape, source.layout.steps
    if source.layout.has_tables or 1 not in steps[:-1] or result.layout.steps[-1] != 1:
        return None
    axis = steps.index(1)
    return axis if smaller(shape[axis], shape[-1]) > LARGEST_PICKED_STEP else None


def _transpose_step(source: Place, result: Place, axis: int, target: Target) -> Step:
    shape = source.layout.shape
    outer = [n for n in range(len(shape) - 1) if n != axis]
    rows, columns = shape[-1], shape[axis]
    block = vector_width(smaller(rows, columns), target.lanes)
    counts = [*(shape[n] for n in outer), parts(larger(rows, columns), block)]
    return Step(
        Transpose(KIND[source.format.encoding], len(outer), block),
        [
            *(source, result),
            *counts,
            *(source.strides[n] for n in (*outer, -1)),
            *(result.strides[n] for n in (*outer, axis)),
            *(larger(rows, columns), smaller(rows, columns), if_larger(columns, rows, 0, 1)),
        ],
        math.prod(counts),
        source.layout.size / block * 8,
    )


def reduce_step(work: Work, results: Work, kept: Shape, combine: Combine, target: Target) -> Step:
    """`kept` is the shape of the domain with 1 for each reduced axis."""
    domain = work.layouts[0].shape
    # A layout that stands still on the reduced axes keeps them from merging with the others.
    spread = [layout.broadcast(domain) for layout in (*results.layouts, dense(kept))]
    layouts = [_with_rank(layout, 1) for layout in collapse([*work.layouts, *spread])]
    shape, is_kept = layouts[-1].shape, layouts[-1].steps
    inner = len(shape) - 1
    kept_axes = [axis for axis in range(inner) if is_kept[axis]]
    reduced_axes = [axis for axis in range(inner) if not is_kept[axis]]
    count = len(work.layouts)
    work.rearrange([x.transpose([*kept_axes, *reduced_axes, inner]) for x in layouts[:count]])
    results.rearrange([x.transpose([*kept_axes, inner]) for x in layouts[count:-1]])

    # Two vectors of sums hide the latency of an addition.
    width = vector_width(shape[-1], 2 * target.lanes)
    counts = [*(shape[n] for n in kept_axes), parts(shape[-1], width) if is_kept[-1] else 1]
    (program, words), (result_program, result_words) = work.bind(), results.bind()
    ranks = len(kept_axes), len(reduced_axes)
    return Step(
        Reduce(combine, *ranks, not is_kept[-1], width, program, result_program),
        [*counts, *(shape[n] for n in reduced_axes), shape[-1], *words, *result_words],
        math.prod(counts),
        math.prod(shape) / smaller(width, target.lanes) * (len(work) + 2),
    )


def border_step(result: Place, start: Shape, inside: Shape, value: float) -> Step:
    """Fill `result` around the box of shape `inside` at `start`."""
    # Each axis: its size, its stride, and where the box begins and ends.
    axes = [[1, 0, 0, 1]]
    for axis in result.layout.order():
        size, stride = result.layout.shape[axis], result.strides[axis]
        if size == inside[axis] and (size == 1 or axes[-1][1] == size * stride):
            count, outer_stride, low, high = axes[-1]
            axes[-1] = [count * size, stride or outer_stride, low * size, high * size]
        else:
            axes.append([size, stride, start[axis], start[axis] + inside[axis]])
    encoded = result.format.encode(np.array(value, np.float32))
    sizes, strides, lows, highs = zip(*axes, strict=True)
    rows = math.prod(sizes[:-1])
    return Step(
        Border({1: "i8", 2: "i16", 4: "i32"}[encoded.itemsize], len(axes) - 1),
        [result, *sizes, *strides, *lows, *highs, int.from_bytes(encoded.tobytes(), "little")],
        rows,
        rows * 40 + (result.layout.size - math.prod(inside)) / 8,
        overlaps_next=True,
    )
