"""Running a model: `Net.run`, and ncnn's own Extractor."""

import contextlib
import functools
import os
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Self, overload

import numpy as np
from numpy.typing import ArrayLike

from .errors import DataError, ModelError, NcnnqError
from .files import Readable, StrPath
from .formats import load_graph
from .formats.param import read_param
from .formats.weights import read_weights
from .graph import Graph
from .layer import Array, Shape
from .layers.convolution import Convolution
from .layers.wiring import Input
from .threads import COMPILER_LOCK, MAX_THREADS, thread_count

if TYPE_CHECKING:
    from .compiler.executable import StepTime
    from .execution.engine import Engine

Inputs = Mapping[str, ArrayLike]

# One image gains little from more.
_MOST_DEFAULT_THREADS = 8


class Net:
    """A model ready to run. One Net serves any input size, and several threads at once.

    It works on a copy of the graph, and compiles for each input size when it first meets it.
    """

    def __init__(self, graph: Graph | None = None, threads: int | None = None) -> None:
        if threads is not None and not 1 <= threads <= MAX_THREADS:
            raise DataError(f"threads must be 1 to {MAX_THREADS}, not {threads}")
        self.threads = threads or min(thread_count(), _MOST_DEFAULT_THREADS)
        self._adopt(graph.copy() if graph else Graph())

    def _adopt(self, graph: Graph) -> None:
        self.graph = graph
        self._output_names = graph.output_names
        self._empty_caches = graph.empty_caches()
        self._image_inputs = {name for name in graph.input_names if _takes_images(graph, name)}
        self._compiles_whole = all(layer.traced or isinstance(layer, Input) for layer in graph)
        self._started: Engine | None = None

    def __reduce__(self) -> tuple[type[Self], tuple[Graph, int]]:
        """Compiled code belongs to one process, so only the graph travels."""
        return type(self), (self.graph, self.threads)

    @classmethod
    def load(cls, path: StrPath, threads: int | None = None) -> Self:
        """Open a .param with its .bin beside it, an .onnx, or a .pnnx.param."""
        return cls(load_graph(path), threads)

    def load_param(self, source: Readable) -> int:
        """Read a .param from a path, bytes or a file object. It returns 0, as ncnn does."""
        self._adopt(read_param(source))
        return 0

    def load_model(self, source: Readable) -> int:
        """Read the .bin that belongs to the loaded .param."""
        if not self.graph:
            raise ModelError("call load_param before load_model")
        read_weights(self.graph, source)
        self._adopt(self.graph)
        return 0

    @property
    def input_names(self) -> list[str]:
        return self.graph.input_names

    @property
    def output_names(self) -> list[str]:
        return list(self._output_names)

    @property
    def _engine(self) -> "Engine":
        if self._started is None:
            if not self.graph:
                raise ModelError("no model is loaded")
            for layer in self.graph:
                if any(weight.name not in layer.weights for weight in layer.weight_layout()):
                    raise layer.error("it has no weights yet: call load_model")
            with COMPILER_LOCK:
                # The compiler is imported by the first run, so that commands start quickly.
                from .execution.engine import Engine

                # Another thread may have got here first.
                self._started = self._started or Engine(self.graph)
        return self._started

    @overload
    def run(self, inputs: Inputs, outputs: Iterable[str] | None = None) -> dict[str, Array]: ...
    @overload
    def run(
        self, inputs: Sequence[Inputs], outputs: Iterable[str] | None = None
    ) -> list[dict[str, Array]]: ...
    def run(
        self, inputs: Inputs | Sequence[Inputs], outputs: Iterable[str] | None = None
    ) -> dict[str, Array] | list[dict[str, Array]]:
        """The graph's outputs, or any blobs. `inputs` may hold inner blobs too.

        A batch runs one sample per thread. It is a list of such dicts, which gives a list, or
        images as (n, c, h, w), which give arrays with a leading batch axis.
        """
        names = self._wanted(outputs)
        if isinstance(inputs, list | tuple):
            return self._run_batch([self._arrays(sample) for sample in inputs], names)
        arrays = self._arrays(inputs)
        if not any(
            array.ndim == 4 and name in self._image_inputs for name, array in arrays.items()
        ):
            return self._engine.run(arrays, names, self.threads)
        if len({len(array) for array in arrays.values()}) > 1:
            raise DataError("every input of a batch needs the same number of samples")
        samples = [
            dict(zip(arrays, rows, strict=True)) for rows in zip(*arrays.values(), strict=True)
        ]
        results = self._run_batch(samples, names)
        for name in names:
            if len({result[name].shape for result in results}) > 1:
                raise DataError(f"{name} differs in size between samples: pass a list of dicts")
        return {name: np.stack([result[name] for result in results]) for name in names}

    def _run_batch(
        self, samples: list[dict[str, Array]], names: list[str]
    ) -> list[dict[str, Array]]:
        engine = self._engine
        if self.threads == 1 or len(samples) < self.threads:
            return [engine.run(sample, names, self.threads) for sample in samples]
        pool = _batch_pool(os.getpid(), self.threads)
        return list(pool.map(lambda sample: engine.run(sample, names, 1), samples))

    def peek(self, inputs: Inputs, outputs: Iterable[str]) -> dict[str, Array]:
        """Like `run`, without copying: read-only views, valid until this thread runs a Net again.

        They have the usual shapes, but lie in memory as the kernels left them, channels last.
        `copy(order="K")` keeps that layout, which a Net reads in place.
        """
        return self._engine.run(self._arrays(inputs), self._wanted(outputs), self.threads, True)

    def shapes(self, input_shapes: Mapping[str, Shape]) -> dict[str, Shape]:
        """The shape of every blob that can be computed and whose shape the inputs' decide."""
        with COMPILER_LOCK:
            from .execution.engine import infer_shapes

        empty = {name: cache.shape for name, cache in self._empty_caches.items()}
        return infer_shapes(self.graph, empty | dict(input_shapes))

    def profile(self, inputs: Inputs, repeats: int = 10) -> list["StepTime"]:
        """The time of each kernel call, with the layer that it starts from."""
        return self._engine.profile(self._arrays(inputs), self._output_names, self.threads, repeats)

    def create_extractor(self) -> "Extractor":
        return Extractor(self)

    def _wanted(self, outputs: Iterable[str] | None) -> list[str]:
        if outputs is None:
            return self._output_names
        return [outputs] if isinstance(outputs, str) else list(outputs)

    def _arrays(self, inputs: object) -> dict[str, Array]:
        if not isinstance(inputs, Mapping):
            raise DataError(f"inputs must be a dict of arrays by name: {self.input_names}")
        given = {name: self._array(name, value) for name, value in inputs.items()}
        return self._empty_caches | given

    def _array(self, name: str, value: ArrayLike) -> Array:
        self.graph.producer(name)
        array = np.asarray(value)
        if not array.size and name not in self._empty_caches:
            raise DataError(f"{name} is empty: its shape is {array.shape}")
        if array.dtype.kind not in "fiub" or not array.ndim:
            raise DataError(f"{name} must be an array of numbers, not {array.dtype} {array.shape}")
        return array if array.dtype == np.int8 else array.astype(np.float32, copy=False)


@functools.lru_cache(maxsize=1)
def _batch_pool(process: int, threads: int) -> ThreadPoolExecutor:
    """It is kept, as each of its threads has an arena to fill. A forked child needs its own."""
    return ThreadPoolExecutor(threads, "ncnnq-batch")


def _takes_images(graph: Graph, name: str) -> bool:
    """Whether this input is surely (c, h, w), so that a fourth axis can only be a batch."""
    layer = graph.producer(name)
    return (isinstance(layer, Input) and len(layer.shape or ()) == 3) or any(
        isinstance(reader, Convolution) and graph.origin(reader.inputs[0]) == name
        for reader in graph.readers(name)
    )


class Extractor:
    """One inference, as in ncnn. Nothing runs before `extract`, and nothing runs twice."""

    def __init__(self, net: Net) -> None:
        self._net = net
        self.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.clear()

    def clear(self) -> None:
        self._given = dict(self._net._empty_caches)
        self._computed: dict[str, Array] = {}

    def input(self, blob: str | int, array: ArrayLike) -> int:
        name = self._name(blob)
        self._given[name] = self._net._array(name, array).copy(order="K")
        self._computed = {}
        return 0

    def extract(self, blob: str | int) -> tuple[int, Array]:
        """ncnn's status, which is always 0 as failures raise, and the blob."""
        name, net = self._name(blob), self._net
        if name in self._given:
            return 0, self._given[name].copy()
        if not self._computed and name in net.output_names and net._compiles_whole:
            # Who extracts one output wants the others next, and one compiled run gives them all.
            # If another cannot be computed, this one still may be.
            with contextlib.suppress(NcnnqError):
                self._computed = net._engine.run(self._given, net.output_names, net.threads)
        if name not in self._computed:
            self._compute(name)
        # An inner blob may be needed again, so the caller gets a copy of it.
        is_output = name in net.output_names
        return 0, self._computed[name] if is_output else self._computed[name].copy()

    def _compute(self, name: str) -> None:
        """Compute a blob, and keep those on the way that the layers not yet run will read."""
        net, known = self._net, self._computed | self._given
        layers = net.graph.needed_for([name], known)
        running, wanted = set(layers), [name]
        for blob in (blob for layer in layers for blob in layer.outputs if blob != name):
            if not (readers := net.graph.consumers(blob)) or not running.issuperset(readers):
                wanted.append(blob)
        used = {blob: known[blob] for layer in layers for blob in layer.inputs if blob in known}
        self._computed |= net._engine.run(used, wanted, net.threads)

    def _name(self, blob: str | int) -> str:
        if isinstance(blob, str):
            return blob
        names = self._net.graph.blob_names
        if not 0 <= blob < len(names):
            raise ModelError(f"the model has no blob {blob}: it has {len(names)}")
        return names[blob]


Model = StrPath | Graph | Net


def as_graph(model: Model) -> Graph:
    if isinstance(model, Net):
        return model.graph
    return model if isinstance(model, Graph) else load_graph(model)
