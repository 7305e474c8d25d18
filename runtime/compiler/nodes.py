"""The operations that a trace consists of.

A node is a dense array in its physical shape, which for an image is (height, width, channels).
Layers see nodes through views, so transposing, slicing and reshaping cost nothing.

Nodes are float32, but for the int32 sums of a product. int8 exists only in memory: a view says
that its values are to be quantized, and whichever kernel makes them does so as it stores them.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

from ..kernels.elementwise import Combine
from ..layer import Array, Shape
from .layout import Layout, dense
from .sizes import surely_equal

MAX_ELEMENTS = 2**30

_serial = itertools.count()


class Untraceable(Exception):
    """A `forward` did something that has no kernel. Its layer then runs as plain NumPy."""


class Node:
    holds_sums = False
    # Known without seeing data. It allows cheaper rounding, and x86's unsigned products.
    nonnegative = False
    # The layer that was being traced, for profiles.
    layer = ""

    def __init__(self, shape: Shape, views: Sequence["View"] = ()) -> None:
        self.size = math.prod(shape)
        if self.size > MAX_ELEMENTS:
            raise ValueError(f"a blob of {self.size} values is past the limit of {MAX_ELEMENTS}")
        self.shape, self.views = shape, views
        self.layout = dense(shape)
        # Operands come before their users in this order.
        self.serial: float = next(_serial)


class View(NamedTuple):
    node: Node
    layout: Layout
    # If set, the view holds int8: the node's values quantized with this scale.
    scale: float | None = None

    @property
    def is_whole(self) -> bool:
        own = self.node.layout
        if self.scale is not None or self.layout is own:
            return self.scale is None
        return surely_equal(self.layout.shape, own.shape) and self.layout == own

    def with_layout(self, layout: Layout) -> "View":
        return View(self.node, layout, self.scale)

    def covering_order(self) -> list[int] | None:
        """If the view holds each element of its node once: its axes as they lie in memory."""
        if self.layout.size != self.node.size:
            return None
        order = self.layout.order()
        physical = self.layout.transpose(order)
        return order if physical == dense(physical.shape) else None


class Source(Node):
    """An input of the run."""


class Constant(Node):
    def __init__(self, array: Array) -> None:
        super().__init__(array.shape)
        self.array = array
        # It is there before anything runs, so it never keeps work from joining an earlier kernel.
        self.serial = -self.serial


class Map(Node):
    """An elementwise function of numbers and of views that have this node's shape."""

    def __init__(self, shape: Shape, function: str, operands: Sequence["View | float"]) -> None:
        super().__init__(shape, [operand for operand in operands if isinstance(operand, View)])
        self.function, self.operands = function, operands
        signs = [x.node.nonnegative if isinstance(x, View) else x >= 0 for x in operands]
        self.nonnegative = (
            function in ("absolute", "square", "exp")
            or (function == "maximum" and any(signs))
            or (function == "where" and all(signs[1:]))
            or (function in ("minimum", "add", "multiply", "divide") and all(signs))
        )


class Assembly(Node):
    """Views placed in boxes of a larger array: a concatenation, a border or a plain copy.

    It has no kernel of its own. Whatever makes a part stores it straight into its box.
    """

    def __init__(
        self,
        shape: Shape,
        parts: Sequence[View],
        starts: Sequence[Shape],
        fill: float | None = None,
    ) -> None:
        super().__init__(shape, parts)
        self.starts, self.fill = starts, fill
        self.nonnegative = all(part.node.nonnegative for part in parts) and (fill or 0) >= 0


class Reduction(Node):
    """Its shape is its operand's, with 1 for each reduced axis."""

    def __init__(self, operand: View, axes: Sequence[int], combine: Combine, factor: float) -> None:
        shape = tuple(1 if axis in axes else n for axis, n in enumerate(operand.layout.shape))
        super().__init__(shape, [operand])
        self.combine, self.factor = combine, factor
        self.nonnegative = operand.node.nonnegative


class Scan(Node):
    """A step function run along a sequence. Its views are the rows and the first state, dense.

    The step is a trace of its own: from `sources`, a row and a state, to the next state.
    """

    def __init__(
        self, rows: View, state: View, sources: Sequence[Source], next_state: View
    ) -> None:
        super().__init__((rows.layout.shape[0], *state.layout.shape), [rows, state])
        self.sources, self.next_state = sources, next_state


class Rows(Node):
    """The rows of a constant matrix at some indices, which are dense."""

    def __init__(self, indices: View, table: Array) -> None:
        super().__init__((*indices.layout.shape, table.shape[1]), [indices])
        self.table = table


class Geometry(NamedTuple):
    kernel: Shape
    stride: Shape
    dilation: Shape


class Anchor(Node):
    """A node with a kernel of its own, which elementwise work is fused onto."""


class Convolution(Anchor):
    """`weight` is (outputs, channels / groups, kernel_h, kernel_w)."""

    def __init__(self, shape: Shape, x: View, weight: Array, window: Geometry, groups: int) -> None:
        super().__init__(shape, [x])
        self.weight, self.window, self.groups = weight, window, groups
        self.holds_sums = x.scale is not None


class Pool(Anchor):
    def __init__(
        self, shape: Shape, x: View, window: Geometry, combine: Literal["max", "sum"]
    ) -> None:
        super().__init__(shape, [x])
        self.window, self.combine = window, combine
        inner = x.node
        if combine == "max" and x.is_whole and isinstance(inner, Assembly) and inner.fill:
            # The border, however low, never shows if it is thinner than the window.
            part = inner.views[0]
            room = zip(
                inner.shape, part.layout.shape, inner.starts[0], (*window.kernel, 1), strict=True
            )
            if all(max(at, size - inside - at) < taps for size, inside, at, taps in room):
                inner = part.node if inner.fill < 0 else inner
        # The node whose values are pooled, less a border that cannot show.
        self.pooled: Node = inner
        self.nonnegative = inner.nonnegative


class Product(Anchor):
    """Matrices that are both known only at run time.

    `left` is (batch, rows, depth) and `right` is (batch, steps, columns, depth of one step).
    The result is (batch, rows, columns).
    """

    def __init__(self, left: View, right: View) -> None:
        batch, rows, _ = left.layout.shape
        super().__init__((batch, rows, right.layout.shape[2]), [left, right])
        self.holds_sums = left.scale is not None
