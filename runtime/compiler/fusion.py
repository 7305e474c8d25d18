"""Deciding which nodes one kernel computes together."""

from collections.abc import Iterable

from ..layer import Shape
from .nodes import Anchor, Assembly, Constant, Map, Node, Reduction, View

# A longer program would spill registers, and take long to compile.
_MOST_NODES = 64
_MOST_PARTS = 8
REDUCED_IN_PLACE = ("absolute", "square")


class Group:
    """A head, and the elementwise nodes that run in the same loop.

    They follow an Anchor head, but come before a Map or a Reduction head. A group runs at its
    head's place in the order of the trace.
    """

    def __init__(self, head: Node) -> None:
        self.head = head
        self.nodes = [head]


def reachable(outputs: Iterable[Node]) -> list[Node]:
    """What the outputs depend on, operands first."""
    found: set[Node] = set()
    pending = list(outputs)
    while pending:
        node = pending.pop()
        if node not in found:
            found.add(node)
            pending += [view.node for view in node.views]
    return sorted(found, key=lambda node: node.serial)


def into_parts(node: Node, depth: int = 3) -> Node:
    """The same values, with up to `depth` functions of a concatenation applied to its parts.

    This is for a Scale or a BatchNorm before an int8 layer. The kernels that make the parts then
    scale and quantize them, and the concatenation never exists in float.
    """
    if not isinstance(node, Map) or not depth:
        return node
    joined, *others = node.views
    if not joined.is_whole or not all(isinstance(view.node, Constant) for view in others):
        return node
    assembly = into_parts(joined.node, depth - 1)
    if not isinstance(assembly, Assembly) or assembly.fill is not None:
        return node
    if not 1 < len(assembly.views) <= _MOST_PARTS:
        return node

    def applied(part: View, start: Shape) -> View:
        shape = part.layout.shape
        boxes = {view: view.with_layout(view.layout.box(start, shape)) for view in others}
        operands = [boxes.get(x, part) if isinstance(x, View) else x for x in node.operands]
        result = Map(shape, node.function, operands)
        return View(result, result.layout)

    return Assembly(
        node.shape, list(map(applied, assembly.views, assembly.starts)), assembly.starts
    )


def fuse(nodes: list[Node]) -> list[Group]:
    """The groups, in running order."""
    group_of = {node: Group(node) for node in nodes if not isinstance(node, Map)}

    def position(node: Node) -> float:
        return (group_of[node].head if node in group_of else node).serial

    def join(node: Node, group: Group, links: list[tuple[Node, bool]]) -> None:
        """Join, if every link to a node of the group goes element for element."""
        aligned = all(whole for other, whole in links if group_of.get(other) is group)
        if aligned and len(group.nodes) < _MOST_NODES:
            group_of[node] = group
            group.nodes.append(node)

    users: dict[Node, list[tuple[Node, bool]]] = {node: [] for node in nodes}
    for node in nodes:
        for view in node.views:
            users[view.node].append((node, view.is_whole))

    def only_feeds_reduction(node: Map) -> bool:
        """Such as the sizes whose peak is wanted. In the reduction they need not be stored."""
        kinds = [(type(user), whole) for user, whole in users[node]]
        return node.function in REDUCED_IN_PLACE and kinds == [(Reduction, True)]

    # Where possible a Map joins the kernel that makes its last operand...
    for node in nodes:
        if isinstance(node, Map) and not only_feeds_reduction(node):
            operands = [(view.node, view.is_whole) for view in node.views]
            group = group_of.get(max((operand for operand, _ in operands), key=position))
            if group and isinstance(group.head, Anchor):
                join(node, group, operands)

    # ...and otherwise the one that is first to need it.
    for node in reversed(nodes):
        if node not in group_of and users[node]:
            group = group_of[min((user for user, _ in users[node]), key=position)]
            inside = [user for user, _ in users[node] if group_of[user] is group]
            if all(isinstance(user, Map | Reduction) for user in inside):
                join(node, group, users[node])
        group_of.setdefault(node, Group(node))

    groups = [group for node, group in group_of.items() if group.head is node]
    for group in groups:
        group.nodes.sort(key=lambda node: node.serial)
    return sorted(groups, key=lambda group: group.head.serial)
