"""The graph under optimization, with the edits that keep its named blobs intact."""

from collections.abc import Callable, Iterable, Mapping

from ...runtime.graph import Graph
from ...runtime.layer import Array, Layer, PartialShape, Shape
from ...runtime.layers.joining import MemoryData
from ...runtime.layers.wiring import Split
from ...runtime.shapes import partial_shapes


class Editor:
    """A copy of a graph without its Splits, so that each pass sees a blob's real readers."""

    def __init__(
        self,
        graph: Graph,
        keep_blobs: Iterable[str],
        input_shapes: Mapping[str, Shape],
        scaled: Iterable[str],
    ) -> None:
        self.graph = graph.copy()
        # The layers that came with int8 scales, which hold only for the input that they have.
        self.scaled = set(scaled)
        self.pinned = set(graph.input_names)
        for blob in keep_blobs:
            # This raises for a name that the model lacks.
            graph.producer(blob)
            self.pinned.add(blob)
        # A constant that nothing reads is a converter's leftover rather than an output.
        self._outputs = [
            blob
            for blob in graph.output_names
            if not isinstance(graph.producer(graph.origin(blob)), MemoryData)
        ]
        self.pinned.update(self._outputs)
        for layer in self.graph:
            if isinstance(layer, Split):
                self._dissolve(layer)
        self._shapes = partial_shapes(self.graph, input_shapes)

    def _dissolve(self, split: Split) -> None:
        for copy in set(split.outputs) - self.pinned:
            self.graph.redirect(copy, split.inputs[0])
        if kept := [copy for copy in split.outputs if copy in self.pinned]:
            self.graph.replace(split, Split(split.name, split.inputs, kept))
        else:
            self.graph.remove(split)

    def finish(self) -> Graph:
        """The graph with Splits again, and its outputs in their old order: apps may index them."""
        if [blob for blob in self.graph.output_names if blob in self._outputs] != self._outputs:
            for layer in map(self.graph.producer, self._outputs):
                if not any(map(self.graph.consumers, layer.outputs)):
                    self.graph.remove(layer)
                    self.graph.append(layer)
        return self.graph.with_splits()

    def sweep(self, rewrite: Callable[["Editor", Layer], bool]) -> int:
        """Try a pass on each layer in running order, and count the changes."""
        changes = 0
        for layer in self.graph:
            self._infer(layer)
            changes += layer in self.graph and rewrite(self, layer)
        return changes

    def _infer(self, layer: Layer) -> None:
        if layer.inputs or isinstance(layer, MemoryData):
            shape = layer.partial_shape([self.shape(blob) for blob in layer.inputs])
            self._shapes.update(dict.fromkeys(layer.outputs, shape))

    def shape(self, blob: str) -> PartialShape:
        return self._shapes.get(blob, ())

    def constant(self, blob: str) -> Array | None:
        layer = self.graph.producer(blob)
        return layer.forward() if isinstance(layer, MemoryData) else None

    def is_private(self, blob: str) -> bool:
        """Whether one layer alone sees this blob, so that it may change or vanish."""
        return blob not in self.pinned and len(self.graph.consumers(blob)) == 1

    def private_producer(self, blob: str) -> Layer | None:
        return self.graph.producer(blob) if self.is_private(blob) else None

    def replace(self, old: Layer, *new: Layer) -> None:
        """Put layers in the place of `old`. The last one gives its outputs."""
        for layer in new[:-1]:
            self.graph.insert_before(old, layer)
        self.graph.replace(old, new[-1])
        for layer in new:
            if old.feature_mask:
                layer.feature_mask = old.feature_mask
            self._infer(layer)
        self.release(old.inputs)

    def absorb(self, layer: Layer, source: str) -> None:
        """Drop `layer`, whose work the producer of the private blob `source` has taken over."""
        output = layer.outputs[0]
        self.graph.redirect(output, source)
        self.graph.remove(layer)
        self.graph.rename_blob(source, output)
        self._shapes[output] = self.shape(source)
        self.release(layer.inputs)

    def bypass(self, layer: Layer, source: str) -> bool:
        """Let the readers of `layer` read `source`, unless a pinned name would be lost."""
        if layer.outputs[0] not in self.pinned:
            self.graph.redirect(layer.outputs[0], source)
            self.release(layer.outputs)
        elif self.is_private(source):
            self.absorb(layer, source)
        else:
            return False
        return True

    def is_unused(self, layer: Layer) -> bool:
        return not any(blob in self.pinned or self.graph.consumers(blob) for blob in layer.outputs)

    def release(self, blobs: Iterable[str]) -> None:
        """Drop the layers that were there only to make these blobs, if nothing reads them now."""
        pending = list(blobs)
        while pending:
            blob = pending.pop()
            if self.graph.has_blob(blob) and self.is_unused(layer := self.graph.producer(blob)):
                self.graph.remove(layer)
                pending += layer.inputs
