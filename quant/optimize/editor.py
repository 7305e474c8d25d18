"""The graph under optimization, with the edits that keep its named blobs intact."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from ...runtime.compatibility.releases import DEFAULT_RELEASE
from ...runtime.graph import Graph, claim_name
from ...runtime.layer import Array, Layer, PartialShape, Shape
from ...runtime.layers.arithmetic import GLU, BinaryOp
from ...runtime.layers.convolution import Convolution, InnerProduct
from ...runtime.layers.deconvolution import Deconvolution
from ...runtime.layers.joining import Concat, MemoryData, Slice
from ...runtime.layers.regions import Crop, Padding
from ...runtime.layers.wiring import Input, Split
from ...runtime.shapes import partial_shapes

L = TypeVar("L", bound=Layer)


@dataclass(frozen=True)
class Options:
    # The layers that came with int8 scales. Their inputs stay as they are, and each of their
    # filters is only ever multiplied.
    scaled: Collection[str] = ()
    # The layers that the caller will look for by name. They are neither merged nor split.
    whole: Collection[str] = ()
    # Whether to make the rewrites that pay only once their layers are int8.
    for_int8: bool = False
    # The release of ncnn that must be able to run the result.
    release: int = DEFAULT_RELEASE
    # The passes to leave out, by name.
    without: Collection[str] = ()


def _adds_no_rows(layer: Layer) -> bool:
    """Whether an image of one row, which is how sequences are run, comes out as one."""
    match layer:
        case Convolution():
            return max(layer.pads[0]) <= 0
        case Deconvolution():
            return layer.kernel_h == 1 and not layer.output_pad_bottom and layer.has_stored_weight
        case Padding():
            return not any(layer.pads[1])
        case Concat():
            return layer.axis % 3 != 1
    return layer.keeps_shape or isinstance(layer, BinaryOp | Slice | Crop | GLU)


class Editor:
    """A copy of a graph without its Splits, so that each pass sees a blob's real readers."""

    def __init__(
        self,
        graph: Graph,
        keep_blobs: Iterable[str],
        input_shapes: Mapping[str, Shape],
        options: Options,
    ) -> None:
        self.graph, self.options = graph.copy(), options
        # For a pass that works on many layers at once: those that this sweep has dealt with.
        self.visited: set[Layer] = set()
        self._positions: dict[Layer, int] = {}
        self._names = graph.names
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
        for layer in self.graph:
            if isinstance(layer, Input):
                self._fix_width(layer, input_shapes)
        self._infer_all()

    def _fix_width(self, layer: Input, input_shapes: Mapping[str, Shape]) -> None:
        """A matrix whose rows an InnerProduct maps has that width: another would be flattened."""
        for blob in layer.outputs:
            shape, readers = input_shapes.get(blob) or layer.shape or (), self.graph.consumers(blob)
            widths = [x.num_input for x in readers if isinstance(x, InnerProduct)]
            if len(shape) == 2 and shape[1] in widths:
                self._shapes[blob] = (None, shape[1])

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
        self.visited.clear()
        self._positions = {layer: index for index, layer in enumerate(self.graph)}
        changes = 0
        for layer in self.graph:
            if changes and layer in self.graph:
                self._infer(layer)
            changes += layer in self.graph and rewrite(self, layer)
        if changes:
            self._infer_all()
        return changes

    def _infer_all(self) -> None:
        for layer in self.graph:
            self._infer(layer)

    def in_order(self, layers: Iterable[L]) -> list[L]:
        """Layers that were there when the sweep began, in running order."""
        return sorted(layers, key=self._positions.__getitem__)

    def _infer(self, layer: Layer) -> None:
        if layer.inputs or isinstance(layer, MemoryData):
            inputs = [self.shape(blob) for blob in layer.inputs]
            shape = layer.partial_shape(inputs)
            if len(shape) == 3 and all(x[1:-1] == (1,) for x in inputs) and _adds_no_rows(layer):
                shape = (shape[0], 1, shape[2])
            self._shapes.update(dict.fromkeys(layer.outputs, shape))

    def shape(self, blob: str) -> PartialShape:
        return self._shapes.get(blob, ())

    def channels(self, blob: str) -> int | None:
        """The channel count of an image, if it is known to be one."""
        shape = self.shape(blob)
        return shape[0] if len(shape) == 3 else None

    def new_name(self, stem: str) -> str:
        """A name that no blob or layer has or had, so that none changes its meaning."""
        return claim_name(stem, self._names)

    def may_restructure(self, layer: Layer) -> bool:
        """Whether the layer may be merged with another, or split."""
        return layer.name not in self.options.scaled and layer.name not in self.options.whole

    @staticmethod
    def rewired(layer: L, inputs: Sequence[str], output: str) -> L:
        """A copy between other blobs, whose shapes may differ."""
        copy = layer.copy()
        copy.inputs, copy.outputs = list(inputs), [output]
        del copy.shape_hints
        return copy

    def constant(self, blob: str) -> Array | None:
        layer = self.graph.producer(blob)
        return layer.forward() if isinstance(layer, MemoryData) else None

    def is_private(self, blob: str) -> bool:
        """Whether one layer alone sees this blob, so that it may change or vanish."""
        return blob not in self.pinned and len(self.graph.consumers(blob)) == 1

    def private_producer(self, blob: str) -> Layer | None:
        return self.graph.producer(blob) if self.is_private(blob) else None

    def replace(self, old: Layer, *new: Layer) -> None:
        """Put layers in the place of `old`. They give those of its outputs that are in use."""
        self.graph.replace(old, *new)
        for layer in new:
            if old.feature_mask:
                layer.feature_mask |= old.feature_mask
            self._infer(layer)
        self.release(old.inputs)

    def insert_before(self, successor: Layer, layer: Layer) -> None:
        self.graph.insert_before(successor, layer)
        self._infer(layer)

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

    def is_used(self, blob: str) -> bool:
        return blob in self.pinned or bool(self.graph.consumers(blob))

    def is_unused(self, layer: Layer) -> bool:
        return not any(map(self.is_used, layer.outputs))

    def release(self, blobs: Iterable[str]) -> None:
        """Drop the layers that were there only to make these blobs, if nothing reads them now."""
        pending = list(blobs)
        while pending:
            blob = pending.pop()
            if self.graph.has_blob(blob) and self.is_unused(layer := self.graph.producer(blob)):
                self.graph.remove(layer)
                pending += layer.inputs
