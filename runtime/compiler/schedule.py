"""Turning groups into steps, from the outputs backwards.

By the time a group is reached, all of its readers have said where and in which format they want
its values. Its kernel stores them just so: quantized for the next layer, inside that layer's
border, or in their part of a concatenation. A copy is made only where that is impossible.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from ..kernels.lookup import Lookup
from ..kernels.runner import Repeat
from ..kernels.target import Target
from .arena import plan_arena
from .banding import in_bands
from .fusion import Group, fuse, reachable
from .job import FIRST_SLOT, Job
from .layout import Layout, dense
from .lower_anchors import anchor_step
from .lower_loops import border_step, copy_step, elementwise_step, is_transposition, reduce_step
from .nodes import Anchor, Assembly, Constant, Map, Node, Pool, Reduction, Rows, Scan, Source, View
from .operations import copy, whole
from .programs import Work
from .steps import FLOATS, Argument, Buffer, Format, Place, Step, natural_format, vector_width


def schedule(
    sources: Sequence[Node], outputs: Sequence[View], target: Target, lends: bool = False
) -> tuple[list[Step], list[Place]]:
    """The steps, and where the outputs will be: in the caller's arrays or, if lent, the arena."""
    slots = {n: Buffer(n.size, FLOATS, slot=FIRST_SLOT + i) for i, n in enumerate(sources)}
    scheduler, results, outputs = _Scheduler(slots, target), [], in_bands(outputs)
    if lends:
        outputs = [_lendable(view) for view in outputs]
        results = [scheduler.read(view, natural_format(view)) for view in outputs]
    else:
        for slot, view in enumerate(outputs, FIRST_SLOT + len(sources)):
            buffer = Buffer(view.layout.size, natural_format(view), slot=slot)
            results.append(Place(buffer, dense(view.layout.shape)))
            scheduler.write(view, results[-1])
    return scheduler.steps(view.node for view in outputs), results


def _lendable(view: View) -> View:
    """Only what is in the arena can be lent, and NumPy has no tables."""
    if view.layout.has_tables or not view.node.views:
        return copy(view, view.layout.order())
    return view


class _Scheduler:
    def __init__(self, sources: dict[Node, Buffer], target: Target) -> None:
        self._target = target
        self._buffers = {(node, FLOATS): buffer for node, buffer in sources.items()}
        # Where each node must be stored, in layouts of its own shape.
        self._places: dict[Node, list[Place]] = defaultdict(list)
        self._reversed_steps: list[Step] = []
        self._borders: list[Step] = []
        self._layer = ""

    def read(self, view: View, form: Format) -> Place:
        """Where the view's values will be, in this format."""
        node = view.node
        if (node, form) not in self._buffers:
            if isinstance(node, Constant) and form == FLOATS:
                buffer = Buffer(node.size, form, array=node.array)
            else:
                buffer = Buffer(node.size, form)
                self._places[node].append(Place(buffer, node.layout))
            self._buffers[node, form] = buffer
        return Place(self._buffers[node, form], view.layout)

    def write(self, view: View, place: Place) -> None:
        """Have the view's values put in `place`."""
        layout = self._direct_layout(view, place)
        if layout:
            self._places[view.node].append(place.with_layout(layout))
        else:
            self._copy(view, place)

    def steps(self, outputs: Iterable[Node]) -> list[Step]:
        """The steps that make all that was asked for through `read` and `write`."""
        for group in reversed(fuse(reachable(outputs))):
            head = group.head
            self._layer = head.layer
            if isinstance(head, Assembly):
                self._assemble(head)
            elif isinstance(head, Source | Constant):
                for place in self._places[head]:
                    self._convert(head, place)
            elif isinstance(head, Rows):
                self._look_up(head)
            elif isinstance(head, Scan):
                self._scan(head)
            else:
                self._add(self._group_step(group))
        return self._reversed_steps[::-1]

    def _add(self, step: Step) -> None:
        step = step._replace(layer=self._layer)
        if step.overlaps_next:
            self._borders.append(step)
        else:
            # A border is filled alongside the step before it, which saves a wait.
            self._reversed_steps += [step, *self._borders]
            self._borders = []

    def _direct_layout(self, view: View, place: Place) -> Layout | None:
        """The place in the shape of the view's node, if that node's kernel can store there."""
        node, order = view.node, view.covering_order()
        if order is None or isinstance(node, Source | Constant):
            return None
        layout = place.layout.transpose(order).reshape(node.shape)
        # A border or a copy has no order of its own to keep.
        any_order = isinstance(node, Assembly) and len(node.views) == 1
        return layout if layout and (any_order or layout.inner_step == 1) else None

    def _copy(self, view: View, place: Place) -> None:
        node, form = view.node, place.format
        # Quantizing at the source moves fewer bytes, unless most of them are not wanted.
        at_source = view.layout.size >= node.size and not isinstance(node, Source | Constant)
        converts_later = form.scale is not None and not at_source
        if converts_later and not is_transposition(Place(place.buffer, view.layout), place):
            form = FLOATS
        self._add(copy_step(self.read(view, form), place, node.nonnegative, self._target))

    def _convert(self, node: Node, place: Place) -> None:
        self._add(copy_step(self.read(whole(node), FLOATS), place, False, self._target))

    def _assemble(self, node: Assembly) -> None:
        for place in self._places[node]:
            if node.fill is not None:
                inside = node.views[0].layout.shape
                self._add(border_step(place, node.starts[0], inside, node.fill))
            for part, start in zip(node.views, node.starts, strict=True):
                self.write(part, place.with_layout(place.layout.box(start, part.layout.shape)))

    def _dense_result(self, node: Node) -> Place:
        """For a kernel that stores only dense floats. They are copied to the other places."""
        result = self.read(whole(node), FLOATS)
        for place in self._places[node]:
            if place != result:
                self._convert(node, place)
        return result

    def _look_up(self, node: Rows) -> None:
        result, indices = self._dense_result(node), self.read(node.views[0], FLOATS)
        table = np.ascontiguousarray(node.table)
        width = vector_width(table.shape[1], self._target.lanes)
        kernel = Lookup("int8" if table.dtype == np.int8 else "float32", width)
        arguments: list[Argument] = [indices, table, result, *table.shape]
        self._add(Step(kernel, arguments, indices.layout.size, node.size / width))

    def _scan(self, node: Scan) -> None:
        result = self._dense_result(node)
        steps, (next_state,) = schedule(node.sources, [node.next_state], self._target)
        offsets, arena_bytes = plan_arena(steps, ())
        job = Job(steps, offsets)
        sizes = node.shape[0], 4 * node.sources[0].size, next_state.buffer.bytes, arena_bytes
        operands = [self.read(view, FLOATS) for view in node.views]
        arguments: list[Argument] = [job, *operands, result, *sizes]
        self._add(Step(Repeat(), arguments, 1, 0, arena_bytes + job.scratch_bytes))

    def _group_step(self, group: Group) -> Step:
        head, work = group.head, Work()
        registers: dict[Node, int] = {}
        # Quantizing keeps the order of values, so a maximum may be taken after it.
        formats = {place.format for place in self._places[head]}
        is_bare_maximum = isinstance(head, Pool) and head.combine == "max" and len(group.nodes) == 1
        pooled = formats.pop() if is_bare_maximum and len(formats) == 1 else FLOATS

        def register(operand: View | float) -> int:
            if not isinstance(operand, View):
                return work.number(operand)
            if operand.node in registers:
                return registers[operand.node]
            loaded = work.load(self.read(operand, natural_format(operand)))
            return loaded if operand.scale is None else work.apply("to_float", loaded)

        for node in group.nodes:
            if isinstance(node, Reduction):
                register(node.views[0])
                return reduce_step(work, self._finish(node), node.shape, node.combine, self._target)
            if isinstance(node, Map):
                registers[node] = work.apply(node.function, *map(register, node.operands))
            else:
                registers[node] = work.apply("root")
            for place in self._places[node]:
                encoded = place.format == pooled
                work.store(registers[node], place, nonnegative=node.nonnegative, encoded=encoded)
        if isinstance(head, Anchor):
            return anchor_step(head, work, self.read, pooled, self._target)
        return elementwise_step(work, self._target)

    def _finish(self, node: Reduction) -> Work:
        work = Work()
        result = work.apply("multiply", work.apply("root"), work.apply("scalar", node.factor))
        for place in self._places[node]:
            work.store(result, place, nonnegative=node.nonnegative)
        return work
