"""Array operations on views, which add nodes to a trace."""

import math
from collections.abc import Sequence

import numpy as np

from ..kernels.elementwise import Combine
from ..layer import Array, Shape
from .fusion import REDUCED_IN_PLACE, into_parts
from .layout import Layout, broadcast_shapes, dense, dense_in_order
from .nodes import Assembly, Constant, Map, Node, Reduction, Rows, Source, Untraceable, View
from .sizes import is_free, surely_equal

Operand = View | Array | float

# Longer sums are taken an axis at a time: that is more exact, and threads can share the rows.
_LONGEST_SUM = 64


def whole(node: Node) -> View:
    return View(node, node.layout)


def transpose(view: View, axes: Sequence[int]) -> View:
    return view.with_layout(view.layout.transpose(axes))


def constant(array: Array, order: Sequence[int] | None = None) -> View:
    """A view of `array`, laid out with its axes in `order`."""
    order = range(array.ndim) if order is None else order
    node = Constant(np.asarray(array.transpose(order), np.float32, order="C"))
    return View(node, dense_in_order(array.shape, order), 1.0 if array.dtype == np.int8 else None)


def assemble(
    shape: Shape,
    order: Sequence[int],
    parts: Sequence[View],
    starts: Sequence[Shape],
    fill: float | None = None,
) -> View:
    scale = parts[0].scale
    if any(part.scale != scale for part in parts):
        raise Untraceable
    node = Assembly(
        tuple(shape[axis] for axis in order),
        [View(part.node, part.layout.transpose(order)) for part in parts],
        [tuple(start[axis] for axis in order) for start in starts],
        fill / scale if fill and scale else fill,
    )
    return View(node, dense_in_order(shape, order), scale)


def copy(view: View, order: Sequence[int]) -> View:
    """The same values, without gaps, with their axes lying in this order."""
    return assemble(view.layout.shape, order, [view], [(0,) * len(order)])


def reshape(view: View, shape: Shape) -> View:
    layout = view.layout.reshape(shape)
    if layout is None:
        view, layout = copy(view, range(len(view.layout.shape))), dense(shape)
    return view.with_layout(layout)


def concatenate(operands: Sequence[View | Array], axis: int) -> View:
    views = [operand for operand in operands if isinstance(operand, View)]
    order = max(views, key=_leadership).layout.order()
    parts = [x if isinstance(x, View) else constant(x, order) for x in operands]
    shapes = [part.layout.shape for part in parts]
    if len({shape[:axis] + shape[axis + 1 :] for shape in shapes}) > 1:
        raise ValueError(f"these shapes must be equal on every axis but {axis}")
    starts, position = [], 0
    for shape in shapes:
        starts.append(tuple(position if n == axis else 0 for n in range(len(shape))))
        position += shape[axis]
    return assemble((*shapes[0][:axis], position, *shapes[0][axis + 1 :]), order, parts, starts)


def pad(view: View, widths: Sequence[Sequence[int]], value: float) -> View:
    shape = tuple(size + sum(pair) for size, pair in zip(view.layout.shape, widths, strict=True))
    start = tuple(before for before, _ in widths)
    return assemble(shape, view.layout.order(), [view], [start], value)


def repeat(view: View, count: int, axis: int) -> View:
    offset, shape, steps = view.layout
    if not is_free(shape[axis]):
        indices = [n // count for n in range(shape[axis] * count)]
        return view.with_layout(view.layout.take(axis, indices))
    # A table would tie the trace to this size.
    after = axis + 1
    spread = Layout(
        offset, (*shape[:after], count, *shape[after:]), (*steps[:after], 0, *steps[after:])
    )
    order = [n + (n > axis) for n in view.layout.order()]
    order.insert(order.index(axis) + 1, after)
    copied = copy(view.with_layout(spread), order)
    return reshape(copied, (*shape[:axis], shape[axis] * count, *shape[after:]))


def _leadership(view: View) -> tuple[int, bool, float]:
    """The operand that ranks highest decides how a result lies in memory."""
    computed = not isinstance(view.node, Source | Constant)
    return min(view.layout.size, view.node.size), computed, view.node.serial


def elementwise(function: str, operands: Sequence[Operand]) -> View:
    """Apply a function, with NumPy's broadcasting."""
    views = [operand for operand in operands if isinstance(operand, View)]
    shapes = {x.layout.shape if isinstance(x, View) else np.shape(x) for x in operands} - {()}
    shape = shapes.pop() if len(shapes) == 1 else broadcast_shapes(*shapes)
    lead = max(views, key=lambda view: (view.layout.size, _leadership(view)))
    covering = lead.covering_order() if lead.layout.shape == shape else None
    order = covering or lead.layout.broadcast(shape).order()
    if len(shape) == 2 and not surely_equal(lead.layout.shape, shape):
        # A column and a row, as for attention's mask. Neither has an order to keep.
        order = [0, 1]

    aligned: list[View | float] = []
    for x in operands:
        if isinstance(x, np.ndarray) and x.size > 1:
            x = constant(x.reshape((1,) * (len(shape) - x.ndim) + x.shape), order)
        if isinstance(x, View):
            aligned.append(x.with_layout(x.layout.broadcast(shape).transpose(order)))
        else:
            aligned.append(float(x.item() if isinstance(x, np.ndarray) else x))

    domain = tuple(shape[axis] for axis in order)
    if covering is not None and domain != lead.node.shape:
        # In the lead's own shape the work can be fused onto the kernel that makes the lead.
        reshaped = [_reshaped(x, lead.node.shape) for x in aligned]
        if None not in reshaped:
            aligned, domain = [x for x in reshaped if x is not None], lead.node.shape
    return View(Map(domain, function, aligned), dense_in_order(shape, order))


def _reshaped(x: View | float, shape: Shape) -> View | float | None:
    if not isinstance(x, View):
        return x
    layout = x.layout.reshape(shape)
    return layout and x.with_layout(layout)


def quantize(view: View, scale: Operand) -> View:
    if isinstance(scale, View) or np.size(scale) > 1 or not 0 < np.min(scale) < math.inf:
        view, scale = elementwise("multiply", [view, scale]), 1.0
    return View(into_parts(view.node), view.layout, float(np.min(scale)))


def lookup(indices: View, table: Array) -> View:
    if not isinstance(table, np.ndarray):
        raise Untraceable
    return whole(Rows(copy(indices, range(len(indices.layout.shape))), table))


def reduce(view: View, axes: Sequence[int], combine: Combine, factor: float = 1.0) -> View:
    """Reduce `axes` to size 1, and multiply the result by `factor`."""
    shape, order = view.layout.shape, view.layout.order()
    axes = [axis for axis in order if axis in axes and shape[axis] > 1]
    count = math.prod(shape[axis] for axis in axes)
    # Only a sum's result depends on the order.
    if len(axes) > 1 and ((is_free(count) and combine != "sum") or count > _LONGEST_SUM):
        return reduce(reduce(view, axes[1:], combine), axes[:1], combine, factor)
    operand, reduced = _in_own_shape(transpose(view, order), [order.index(axis) for axis in axes])
    node = Reduction(_made_anew(operand), reduced, combine, factor)
    result: Layout = dense_in_order(
        tuple(1 if n in axes else s for n, s in enumerate(shape)), order
    )
    return View(node, result)


def _in_own_shape(view: View, axes: list[int]) -> tuple[View, list[int]]:
    """The view and these axes of it, where only axes of size 1 keep its node from fusing."""
    shapes = view.layout.shape, view.node.shape
    ours, its = ([axis for axis, size in enumerate(shape) if size > 1] for shape in shapes)
    if not surely_equal([shapes[0][n] for n in ours], [shapes[1][n] for n in its]):
        return view, axes
    return reshape(view, view.node.shape), [its[ours.index(axis)] for axis in axes]


def _made_anew(view: View) -> View:
    """Sizes and squares in the reduction's own shape, where they fuse and need not be stored."""
    node = view.node
    if isinstance(node, Map) and node.function in REDUCED_IN_PLACE and node.views[0].is_whole:
        operand = node.views[0].with_layout(view.layout)
        return whole(Map(view.layout.shape, node.function, [operand]))
    return view
