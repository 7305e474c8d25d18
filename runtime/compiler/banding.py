"""Running neighbouring layers on a band of rows at a time, so that their blobs stay in cache.

An inverted residual block expands its channels, filters them and projects them again. On a large
picture the expanded blobs would go out to memory and back. So the block's nodes are copied for each
band of its result. The copies are ordinary nodes, whose buffers the arena then uses again.
"""

import copy
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from ..layer import Shape
from .fusion import reachable
from .layout import dense
from .lower_winograd import may_round_by_tiles
from .nodes import Anchor, Assembly, Convolution, Map, Node, Pool, View
from .sizes import is_free

_LARGE_BYTES, _BAND_BYTES = 6 * 2**20, 2**20
# Neighbouring bands both compute the rows that their windows share. In rows of the result:
_MOST_SHARED_ROWS, _ROWS_PER_SHARED_ROW = 4, 10
_FEWEST_ROWS, _FEWEST_BANDS, _MOST_BANDS = 4, 3, 48


@dataclass
class _Member:
    """A band of n rows of the `result` needs `n x pace + shared` rows of this node."""

    result: Node
    pace: int = 1
    shared: int = 0
    large_bytes: int = 0


def in_bands(outputs: Sequence[View]) -> list[View]:
    """The same values. The trace itself is left as it is."""
    nodes = reachable(view.node for view in outputs)
    if not any(not is_free(node.size) and 4 * node.size > _LARGE_BYTES for node in nodes):
        return list(outputs)
    regions: dict[Node, dict[Node, _Member]] = defaultdict(dict)
    for node, member in _members(nodes, outputs).items():
        regions[member.result][node] = member
    replaced: dict[Node, Node] = {}

    def current(view: View) -> View:
        return view._replace(node=replaced.get(view.node, view.node))

    for node in nodes:
        if count := _band_count(node, regions.get(node, {})):
            replaced[node] = _banded(list(regions[node]), count, replaced)
        elif any(view.node in replaced for view in node.views):
            replaced[node] = _copied(node, node.shape, list(map(current, node.views)))
    return list(map(current, outputs))


def _members(nodes: Sequence[Node], outputs: Sequence[View]) -> dict[Node, _Member]:
    """Each node that can be cut, readers first. It joins a region that has all its readers."""
    readers: dict[Node, list[tuple[Node | None, View]]] = defaultdict(list)
    for reader, views in ((None, outputs), *((node, node.views) for node in nodes)):
        for view in views:
            readers[view.node].append((reader, view))
    members: dict[Node, _Member] = {}
    can_cut: dict[Node, bool] = {}
    for node in nodes:
        can_cut[node] = _can_be_cut(node, can_cut)
    for node in reversed(nodes):
        if can_cut[node]:
            member = _joined(node, readers[node], members)
            if member or not node.holds_sums:
                members[node] = member or _Member(node)
    return members


def _can_be_cut(node: Node, can_cut: dict[Node, bool]) -> bool:
    if len(node.shape) != 3 or is_free(node.size):
        return False
    if isinstance(node, Map):
        # The epilogue of a kernel that cannot be cut stays with it.
        last = max((view.node for view in node.views), key=lambda x: x.serial)
        return can_cut[last] or not isinstance(last, Anchor | Map) or last.shape != node.shape
    if isinstance(node, Assembly):
        # Every band has to hold some of each part.
        parts = zip(node.starts, node.views, strict=True)
        margins = [(at[0], node.shape[0] - at[0] - view.layout.shape[0]) for at, view in parts]
        return all(top < _FEWEST_ROWS and bottom < _FEWEST_ROWS for top, bottom in margins)
    return isinstance(node, Pool) or (
        isinstance(node, Convolution) and not may_round_by_tiles(node)
    )


def _joined(
    node: Node, readers: Sequence[tuple[Node | None, View]], members: dict[Node, _Member]
) -> _Member | None:
    needs = []
    for reader, view in readers:
        if reader is None or reader not in members or view.layout != node.layout:
            return None
        size = node.size * (4 if view.scale is None else 1) if isinstance(reader, Anchor) else 0
        if 0 < size <= _LARGE_BYTES:
            return None
        after, (stride, extent) = members[reader], _reach(reader)
        shared = after.shared * stride + max(extent - stride, 0)
        needs.append(_Member(after.result, after.pace * stride, shared, size))
    if len({(need.result, need.pace) for need in needs}) > 1:
        return None
    result, pace = needs[0].result, needs[0].pace
    shared, size = max(x.shared for x in needs), max(x.large_bytes for x in needs)
    return _Member(result, pace, shared, size) if shared <= _MOST_SHARED_ROWS * pace else None


def _reach(node: Node) -> tuple[int, int]:
    """How far apart its windows start, and how tall they are."""
    if not isinstance(node, Convolution | Pool):
        return 1, 1
    kernel, stride, dilation = node.window
    return stride[0], (kernel[0] - 1) * dilation[0] + 1


def _band_count(result: Node, region: dict[Node, _Member]) -> int:
    """0 where bands would not pay."""
    kernels = [member for node, member in region.items() if isinstance(node, Anchor)]
    if len(kernels) < 2:
        return 0
    shared = max(member.shared / member.pace for member in kernels)
    count = min(
        math.ceil(max(member.large_bytes for member in region.values()) / _BAND_BYTES),
        int(result.shape[0] / max(shared * _ROWS_PER_SHARED_ROW, _FEWEST_ROWS)),
        _MOST_BANDS,
    )
    return count if count >= _FEWEST_BANDS else 0


def _banded(region: list[Node], count: int, replaced: dict[Node, Node]) -> Node:
    """`region` has its result first, and each node before its operands."""
    result = region[0]
    edges = [result.shape[0] * n // count for n in range(count + 1)]
    bands = [_band(region, range(*ends), replaced) for ends in pairwise(edges)]
    # They run band by band, in the result's place.
    copies = [node for band in bands for node in band]
    for number, node in enumerate(copies, 1):
        node.serial = result.serial - 1 + number / (len(copies) + 1)
    parts = [View(band[-1], band[-1].layout) for band in bands]
    whole = Assembly(result.shape, parts, [(edge, 0, 0) for edge in edges[:-1]])
    whole.serial, whole.layer = result.serial, result.layer
    return whole


def _band(region: list[Node], rows: range, replaced: dict[Node, Node]) -> list[Node]:
    """Copies of the nodes, operands first, that give these rows of the result."""
    wanted = {region[0]: rows}
    for node in region:
        for index, view in enumerate(node.views):
            read = _rows_read(node, index, wanted[node])
            known = wanted.get(view.node, read)
            wanted[view.node] = range(min(known.start, read.start), max(known.stop, read.stop))
    copies: dict[Node, Node] = {}
    for node in reversed(region):
        views = []
        for index, view in enumerate(node.views):
            read = _rows_read(node, index, wanted[node])
            if part := copies.get(view.node):
                layout = part.layout.narrow(0, read.start - wanted[view.node].start, len(read))
            else:
                part = replaced.get(view.node, view.node)
                layout = view.layout.narrow(0, read.start, len(read))
            views.append(View(part, layout, view.scale))
        copies[node] = made = _copied(node, (len(wanted[node]), *node.shape[1:]), views)
        if isinstance(made, Assembly):
            made.starts = [(max(top - wanted[node].start, 0), *rest) for top, *rest in made.starts]
    return list(copies.values())


def _rows_read(node: Node, index: int, rows: range) -> range:
    """Of the view with this index, for these rows of the node."""
    if isinstance(node, Assembly):
        top, height = node.starts[index][0], node.views[index].layout.shape[0]
        return range(max(rows.start - top, 0), min(rows.stop - top, height))
    stride, extent = _reach(node)
    return range(rows.start * stride, (rows.stop - 1) * stride + extent)


def _copied(node: Node, shape: Shape, views: list[View]) -> Node:
    made = copy.copy(node)
    made.shape, made.size, made.layout, made.views = shape, math.prod(shape), dense(shape), views
    if isinstance(made, Map):
        new = iter(views)
        made.operands = [next(new) if isinstance(x, View) else x for x in made.operands]
    return made
