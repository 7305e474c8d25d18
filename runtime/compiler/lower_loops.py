"""Steps for elementwise work, reductions, copies and borders."""

import math
from typing import NamedTuple

import numpy as np

from ..kernels.elementwise import Combine, Elementwise, Reduce
from ..kernels.ir import I8, I16, I32
from ..kernels.movement import Border, Transpose
from ..kernels.program import Access
from ..kernels.target import Target
from ..layer import Shape
from .layout import Layout, collapse, dense
from .programs import LARGEST_PICKED_STEP, Work, access
from .sizes import if_larger, is_free, larger, settled, smaller
from .steps import Argument, Place, Step, parts, vector_width

# Elements in a unit of work: enough to hide the cost of starting one.
_UNIT_SIZE = 2048
_LONGEST_TABLE = 64
_KIND_OF_SIZE = {1: I8, 2: I16, 4: I32}


def _with_rank(layout: Layout, rank: int) -> Layout:
    return layout.broadcast((1,) * (rank - len(layout.shape)) + layout.shape)


def elementwise_step(work: Work, target: Target) -> Step:
    layouts = _with_runs_apart(collapse(work.layouts))
    woven = _weave_count(layouts, len(work.sources))
    if not woven:
        layouts = _with_longer_rows(layouts, len(work.sources))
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


def _with_runs_apart(layouts: list[Layout]) -> list[Layout]:
    """A channel shuffle's table takes from a few dense runs in turn: they get an axis."""
    table = layouts[0].inner_step
    if not isinstance(table, tuple) or 1 not in table:
        return layouts
    count, gap = table.index(1), table[1]
    shape = (*layouts[0].shape[:-1], len(table) // count, count)
    if table != tuple(n // count + n % count * gap for n in range(shape[-2] * count)):
        return layouts
    others = [split for layout in layouts[1:] if (split := layout.reshape(shape))]
    runs = Layout(layouts[0].offset, shape, (*layouts[0].steps[:-1], 1, gap))
    return [runs, *others] if len(others) == len(layouts) - 1 else layouts


def _with_longer_rows(layouts: list[Layout], source_count: int) -> list[Layout]:
    """Short last axes as one, where the results allow it. The sources are then read by tables."""
    shape = layouts[0].shape
    if len(shape) < 2 or any(map(is_free, shape[-2:])) or shape[-1] > LARGEST_PICKED_STEP:
        return layouts
    joined = (*shape[:-2], shape[-2] * shape[-1])
    results = [x for layout in layouts[source_count:] if (x := layout.reshape(joined))]
    if joined[-1] > _LONGEST_TABLE or len(results) < len(layouts) - source_count:
        return layouts
    sources = [x.reshape(joined) or x.with_last_axes_joined() for x in layouts[:source_count]]
    return _with_longer_rows(sources + results, source_count)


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
    if source.format == result.format and (step := _transpose_step(source, result, target)):
        return step
    work = Work()
    encoded = source.format == result.format
    work.store(work.load(source), result, nonnegative=nonnegative, encoded=encoded)
    return elementwise_step(work, target)


def is_transposition(source: Place, result: Place) -> bool:
    """Such a copy is quick only between equal formats."""
    return _transposition(*_in_result_order(source, result)) is not None


def _in_result_order(source: Place, result: Place) -> tuple[Place, Place]:
    order = result.layout.order()
    reading, writing = collapse([source.layout.transpose(order), result.layout.transpose(order)])
    return source.with_layout(reading), result.with_layout(writing)


class _Transposition(NamedTuple):
    # The axis that is adjacent in the source. The last of the shape is adjacent in the result.
    axis: int
    shape: Shape
    # Neighbours that stay together move as one wider element.
    cell_bytes: int


def _transposition(source: Place, result: Place) -> _Transposition | None:
    """None unless both of the axes that swap are long."""
    shape, reading, writing = source.layout.shape, source.layout.steps, result.layout.steps
    if source.layout.has_tables or len(shape) < 2 or writing[-1] != 1:
        return None
    cell = 1
    if reading[-1] == 1 and not is_free(shape[-1]):
        cell, shape = shape[-1], shape[:-1]
    cell_bytes, last = cell * result.format.item_bytes, len(shape) - 1
    if cell_bytes not in _KIND_OF_SIZE or cell not in reading[:last] or writing[last] != cell:
        return None
    axis = reading.index(cell)
    is_long = smaller(shape[axis], shape[-1]) > LARGEST_PICKED_STEP
    return _Transposition(axis, shape, cell_bytes) if is_long else None


def _transpose_step(source: Place, result: Place, target: Target) -> Step | None:
    if not (found := _transposition(source, result)):
        return None
    axis, shape, cell_bytes = found
    *outer, last = (n for n in range(len(shape)) if n != axis)
    rows, columns = shape[last], shape[axis]
    block = vector_width(smaller(rows, columns), target.lanes)
    counts = [*(shape[n] for n in outer), parts(larger(rows, columns), block)]
    return Step(
        Transpose(_KIND_OF_SIZE[cell_bytes], len(outer), block),
        [
            *(source, result),
            *counts,
            *(source.strides[n] for n in (*outer, last)),
            *(result.strides[n] for n in (*outer, axis)),
            *(larger(rows, columns), smaller(rows, columns), if_larger(columns, rows, 0, 1)),
        ],
        math.prod(counts),
        math.prod(shape) / block * 8,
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
        Border(_KIND_OF_SIZE[encoded.itemsize], len(axes) - 1),
        [result, *sizes, *strides, *lows, *highs, int.from_bytes(encoded.tobytes(), "little")],
        rows,
        rows * 40 + (result.layout.size - math.prod(inside)) / 8,
        overlaps_next=True,
    )
