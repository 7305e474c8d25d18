"""Running a model a few layers at a time, so that only the blobs in use are held."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from ....runtime.graph import Graph
from ....runtime.layer import Array, Layer
from ....runtime.net import Net
from ....runtime.threads import ordered_map

Blobs = dict[str, Array]


def net_of(layers: Sequence[Layer]) -> Net:
    """Some layers as a model of their own, whose inputs are the other blobs that they read."""
    made = {blob for layer in layers for blob in layer.outputs}
    entries = dict.fromkeys(blob for layer in layers for blob in layer.inputs if blob not in made)
    return Net(Graph.fed_by(entries, (layer.copy() for layer in layers)), threads=1)


class Stepper:
    """A model in the middle of its run on some samples. Each layer runs once.

    `wanted` has each blob as often as it will be taken.
    """

    def __init__(
        self,
        graph: Graph,
        inputs: Sequence[Mapping[str, Array]],
        wanted: Iterable[str],
        threads: int,
    ) -> None:
        self._graph, self._threads = graph, threads
        self._readers = Counter(wanted)
        layers = graph.needed_for(self._readers)
        self._readers.update(blob for layer in layers for blob in layer.inputs)
        self._places = {layer: index for index, layer in enumerate(layers)}
        self._samples = [graph.empty_caches() | dict(blobs) for blobs in inputs]

    def take(self, blobs: Sequence[str]) -> list[Blobs]:
        """Their values in each sample."""
        if layers := self._missing(blobs):
            self._run(layers)
        taken = [{blob: held[blob] for blob in blobs} for held in self._samples]
        self._release(blobs)
        return taken

    def replace(self, blob: str, values: Iterable[Array]) -> None:
        """Give the layers that are still to run other values."""
        if self._readers[blob]:
            for held, value in zip(self._samples, values, strict=True):
                held[blob] = value

    def _missing(self, blobs: Sequence[str]) -> list[Layer]:
        """`Graph.needed_for`, without its pass over the whole model."""
        needed: set[Layer] = set()
        pending = list(blobs)
        for blob in pending:
            if blob not in self._samples[0] and (layer := self._graph.producer(blob)) not in needed:
                needed.add(layer)
                pending += layer.inputs
        return sorted(needed, key=self._places.__getitem__)

    def _run(self, layers: Sequence[Layer]) -> None:
        read = Counter(blob for layer in layers for blob in layer.inputs)
        outputs = [blob for x in layers for blob in x.outputs if self._readers[blob] > read[blob]]
        net = net_of(layers)

        def run(held: Blobs) -> Blobs:
            return net.run({blob: held[blob] for blob in read if blob in held}, outputs)

        results = list(ordered_map(run, self._samples, self._threads))
        for held, result in zip(self._samples, results, strict=True):
            held.update(result)
        self._release(read.elements())

    def _release(self, blobs: Iterable[str]) -> None:
        for blob in blobs:
            self._readers[blob] -= 1
            for held in self._samples if not self._readers[blob] else ():
                held.pop(blob, None)
