"""The one in-memory form of a model, whatever file it came from."""

from collections.abc import Container, Iterable, Iterator
from pathlib import Path

import numpy as np

from .errors import ModelError, suggestion
from .layer import Array, Layer
from .layers.attention import Attention
from .layers.wiring import Input, Split


def claim_name(stem: str, taken: set[str]) -> str:
    """`stem`, with a number if that is among `taken`, to which it is then added."""
    name, count = stem, 0
    while name in taken:
        count += 1
        name = f"{stem}_{count}"
    taken.add(name)
    return name


class Graph:
    """Layers in running order, joined by blob names.

    A blob may feed several layers here; `with_splits` gives the form that ncnn needs. Rewire
    through the methods, never through a layer's own lists, so that the look-ups stay right.
    """

    def __init__(self, layers: Iterable[Layer] = ()) -> None:
        # The file that it was read from, in or beside which its metadata lies.
        self.path: Path | None = None
        self._layers: list[Layer] = []
        self._producers: dict[str, Layer] = {}
        self._consumers: dict[str, list[Layer]] = {}
        for layer in layers:
            self.append(layer)

    def __iter__(self) -> Iterator[Layer]:
        """Iterate over a snapshot, so that the loop may edit the graph."""
        return iter(tuple(self._layers))

    def __len__(self) -> int:
        return len(self._layers)

    def __contains__(self, layer: Layer) -> bool:
        return any(self._producers.get(blob) is layer for blob in layer.outputs)

    @property
    def blob_names(self) -> list[str]:
        """Every blob, at the index that ncnn gives it."""
        return [blob for layer in self._layers for blob in layer.outputs]

    @property
    def input_names(self) -> list[str]:
        return [
            blob for layer in self._layers if isinstance(layer, Input) for blob in layer.outputs
        ]

    @property
    def cache_names(self) -> list[str]:
        """The inputs that are only attention's cached keys and values. They start out empty."""
        return [
            blob
            for blob in self.input_names
            if (readers := self._consumers[blob])
            and all(isinstance(x, Attention) and blob in x.cache_inputs for x in readers)
        ]

    @property
    def output_names(self) -> list[str]:
        """The blobs that nothing consumes."""
        return [blob for blob in self.blob_names if not self._consumers[blob]]

    @property
    def result_names(self) -> list[str]:
        """The outputs but attention's caches, whose layout is each runtime's own."""
        caches = {blob for x in self._layers if isinstance(x, Attention) for blob in x.outputs[1:]}
        return [blob for blob in self.output_names if blob not in caches]

    def empty_caches(self) -> dict[str, Array]:
        return dict.fromkeys(self.cache_names, np.zeros(0, np.float32))

    def has_blob(self, blob: str) -> bool:
        return blob in self._producers

    def producer(self, blob: str) -> Layer:
        if blob not in self._producers:
            raise ModelError(f"the model has no blob {blob}{suggestion(blob, self._producers)}")
        return self._producers[blob]

    def consumers(self, blob: str) -> list[Layer]:
        """The layers that read `blob`, once for each time that they do."""
        return list(self._consumers[blob])

    def origin(self, blob: str) -> str:
        """The blob that `blob` is a copy of, looking up through Splits."""
        while isinstance(layer := self.producer(blob), Split):
            blob = layer.inputs[0]
        return blob

    def readers(self, blob: str) -> list[Layer]:
        """The layers that read `blob`, looking down through Splits."""
        found: list[Layer] = []
        for layer in self._consumers[blob]:
            if isinstance(layer, Split):
                found += [reader for copy in layer.outputs for reader in self.readers(copy)]
            else:
                found.append(layer)
        return found

    def needed_for(self, blobs: Iterable[str], known: Container[str] = ()) -> list[Layer]:
        """The layers that must run, in order, to get `blobs` from the `known` ones."""
        needed: set[Layer] = set()
        pending = list(blobs)
        while pending:
            blob = pending.pop()
            if blob not in known and (layer := self.producer(blob)) not in needed:
                needed.add(layer)
                pending += layer.inputs
        return [layer for layer in self._layers if layer in needed]

    @property
    def names(self) -> set[str]:
        """Those of its blobs and its layers."""
        return self._producers.keys() | {layer.name for layer in self._layers}

    def unused_name(self, stem: str) -> str:
        """A name that no blob and no layer has."""
        return claim_name(stem, self.names)

    @classmethod
    def fed_by(cls, blobs: Iterable[str], layers: Iterable[Layer]) -> "Graph":
        """Some layers as a model of their own, with an Input for each of `blobs`."""
        return cls([*(Input(blob, [], [blob]) for blob in blobs), *layers])

    def copy(self) -> "Graph":
        """An independent graph that shares the weight arrays."""
        graph = Graph(layer.copy() for layer in self._layers)
        graph.path = self.path
        return graph

    def append(self, layer: Layer) -> None:
        self._link(layer)
        self._layers.append(layer)

    def insert_before(self, successor: Layer, layer: Layer) -> None:
        self._link(layer)
        self._layers.insert(self._layers.index(successor), layer)

    def replace(self, old: Layer, *new: Layer) -> None:
        """Put layers in the place of `old`. They must give each blob of `old` that is in use."""
        self._unlink(old, kept=[blob for layer in new for blob in layer.outputs])
        for layer in new:
            self._link(layer)
        index = self._layers.index(old)
        self._layers[index : index + 1] = new

    def remove(self, layer: Layer) -> None:
        """Drop a layer whose outputs nothing reads."""
        self._unlink(layer)
        self._layers.remove(layer)

    def set_input(self, layer: Layer, index: int, blob: str) -> None:
        self._consumers[layer.inputs[index]].remove(layer)
        self._consumers[blob].append(layer)
        layer.inputs[index] = blob

    def redirect(self, old: str, new: str) -> None:
        """Make every reader of the blob `old` read `new`."""
        for layer in self.consumers(old):
            self.set_input(layer, layer.inputs.index(old), new)

    def rename_blob(self, old: str, new: str) -> None:
        layer = self.producer(old)
        self._claim(new, layer)
        layer.outputs[layer.outputs.index(old)] = new
        self.redirect(old, new)
        del self._producers[old], self._consumers[old]

    def with_splits(self) -> "Graph":
        """A copy in which each blob has at most one consumer, as ncnn requires."""
        graph = self.copy()
        taken = graph.names
        for producer in graph:
            for blob in producer.outputs:
                readers = graph.consumers(blob)
                if len(readers) < 2:
                    continue
                copies = [claim_name(f"{blob}_copy{n}", taken) for n in range(len(readers))]
                split = Split(claim_name(f"{blob}_split", taken), [blob], copies)
                graph.insert_before(graph._layers[graph._layers.index(producer) + 1], split)
                for reader, copy in zip(readers, copies, strict=True):
                    graph.set_input(reader, reader.inputs.index(blob), copy)
        return graph

    def _claim(self, blob: str, layer: Layer) -> None:
        if blob in self._producers:
            raise layer.error(f"blob {blob} is already made by layer {self._producers[blob].name}")
        self._producers[blob] = layer
        self._consumers.setdefault(blob, [])

    def _link(self, layer: Layer) -> None:
        for blob in layer.inputs:
            if blob not in self._producers:
                raise layer.error(
                    f"no earlier layer makes its input {blob} (a missing layer, or a cycle)"
                )
        for blob in layer.outputs:
            self._claim(blob, layer)
        for blob in layer.inputs:
            self._consumers[blob].append(layer)

    def _unlink(self, layer: Layer, kept: Container[str] = ()) -> None:
        for blob in layer.outputs:
            if self._consumers[blob] and blob not in kept:
                raise layer.error(f"its output {blob} is still in use")
        for blob in layer.inputs:
            self._consumers[blob].remove(layer)
        for blob in layer.outputs:
            del self._producers[blob]
