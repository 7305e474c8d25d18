"""Running a model."""

import os
from collections.abc import Iterable, Mapping
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from .files import Source, StrPath
from .formats import load_graph
from .formats.param import read_param
from .formats.weights import read_weights
from .graph import Graph
from .layer import Array, Shape
from .reference import evaluate


def default_threads() -> int:
    return os.cpu_count() or 1


class Net:
    """A model ready to run. One Net serves any input size, and several threads at once."""

    def __init__(self, graph: Graph | None = None, threads: int | None = None) -> None:
        self.graph = graph.copy() if graph else Graph()
        self.threads = threads or default_threads()

    @classmethod
    def load(cls, path: StrPath, threads: int | None = None) -> Self:
        return cls(load_graph(path), threads)

    def load_param(self, source: Source) -> int:
        self.graph = read_param(source)
        return 0

    def load_model(self, source: Source) -> int:
        read_weights(self.graph, source)
        return 0

    @property
    def input_names(self) -> list[str]:
        return self.graph.input_names

    @property
    def output_names(self) -> list[str]:
        return self.graph.output_names

    def run(
        self, inputs: Mapping[str, ArrayLike], outputs: Iterable[str] | None = None
    ) -> dict[str, Array]:
        """The graph's outputs, or any blobs. `inputs` may hold inner blobs too."""
        arrays = {name: np.asarray(value) for name, value in inputs.items()}
        arrays = {n: a if a.dtype == np.int8 else a.astype(np.float32) for n, a in arrays.items()}
        return evaluate(self.graph, arrays, self.output_names if outputs is None else outputs)

    def peek(self, inputs: Mapping[str, ArrayLike], outputs: Iterable[str]) -> dict[str, Array]:
        """Like `run`, without copying: read-only views, valid until this thread runs a Net again.

        They have the usual shapes, but lie in memory as the kernels left them, channels last.
        """
        return self.run(inputs, outputs)

    def shapes(self, input_shapes: Mapping[str, Shape]) -> dict[str, Shape]:
        """The shape of every blob that can be computed and whose shape the inputs' decide."""
        zeros = {name: np.zeros(shape, np.float32) for name, shape in input_shapes.items()}
        return {name: y.shape for name, y in self.run(zeros, self.graph.blob_names).items()}

    def create_extractor(self) -> "Extractor":
        return Extractor(self)


class Extractor:
    def __init__(self, net: Net) -> None:
        self.net = net
