"""Compiling a run of layers for the sizes of its inputs."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..execution.reference import run_layer
from ..kernels.target import Target
from ..layer import Array, Layer, Shape
from ..threads import COMPILER_LOCK
from .arena import ARENA
from .constants import freeze
from .executable import Executable, StepTime
from .layout import dense_in_order
from .nodes import Source, Untraceable, View
from .tensor import Tensor

# OCR users meet a new width with almost every line. Each holds up to a megabyte.
_MOST_SIZES = 256


class UntraceableLayer(Exception):
    def __init__(self, layer: Layer) -> None:
        self.layer = layer


class Signature(NamedTuple):
    shape: Shape
    # The axes as they lie in memory. A channels-last array is read in place.
    order: tuple[int, ...]
    is_int8: bool = False

    def tensor(self) -> Tensor:
        node = Source(tuple(self.shape[axis] for axis in self.order))
        scale = 1.0 if self.is_int8 else None
        return Tensor(View(node, dense_in_order(self.shape, self.order), scale))


def _prepare(array: Array) -> tuple[Signature, Array]:
    order, physical = tuple(range(array.ndim)), array
    if not array.flags.c_contiguous:
        order = tuple(sorted(order, key=lambda axis: -array.strides[axis]))
        physical = array.transpose(order)
    signature = Signature(array.shape, order, array.dtype == np.int8)
    # What an earlier run lent would be overwritten while it is being read.
    is_lent = np.may_share_memory(array, ARENA.memory)
    return signature, np.array(physical, np.float32, order="C", copy=is_lent or None)


def trace_layer(layer: Layer, inputs: Sequence[Any]) -> list[Any]:
    """The layer's outputs: Tensors, or arrays where they do not depend on the data."""
    try:
        results: list[Any] = run_layer(layer, inputs)
    except (Untraceable, TypeError):
        # A TypeError is an argument that NumPy has and Tensor lacks. A real one recurs in NumPy.
        raise UntraceableLayer(layer) from None
    pending = [result.traced.node for result in results if isinstance(result, Tensor)]
    while pending:
        node = pending.pop()
        if not node.layer:
            node.layer = layer.name
            pending += [view.node for view in node.views]
    return results


class _Compiled(NamedTuple):
    executable: Executable | None
    computed: list[str]
    constants: dict[str, Array]


class CompiledLayers:
    """Layers that all trace, as one function from some blobs to others."""

    def __init__(
        self,
        layers: Sequence[Layer],
        inputs: Sequence[str],
        outputs: Sequence[str],
        target: Target,
        lends: bool,
    ) -> None:
        self.layers, self.inputs, self.outputs = layers, inputs, outputs
        self._target, self._lends = target, lends
        self._compiled: dict[tuple[Signature, ...], _Compiled] = {}

    def _bind(self, blobs: Mapping[str, Array]) -> tuple[_Compiled, list[Array]]:
        prepared = [_prepare(blobs[name]) for name in self.inputs]
        key = tuple([signature for signature, _ in prepared])
        if (compiled := self._compiled.get(key)) is None:
            # Threads that start together would each trace the same size.
            with COMPILER_LOCK:
                compiled = self._compiled[key] = self._compiled.get(key) or self._compile(key)
                if len(self._compiled) > _MOST_SIZES:
                    del self._compiled[next(iter(self._compiled))]
        return compiled, [array for _, array in prepared]

    def run(self, blobs: Mapping[str, Array], threads: int) -> dict[str, Array]:
        (executable, computed, constants), arrays = self._bind(blobs)
        results = {name: array.copy() for name, array in constants.items()}
        if executable:
            results.update(zip(computed, executable.run(arrays, threads), strict=True))
        return results

    def profile(self, blobs: Mapping[str, Array], threads: int, repeats: int) -> list[StepTime]:
        compiled, arrays = self._bind(blobs)
        return compiled.executable.profile(arrays, threads, repeats) if compiled.executable else []

    def _compile(self, signatures: Sequence[Signature]) -> _Compiled:
        blobs: dict[str, Any] = {
            n: s.tensor() for n, s in zip(self.inputs, signatures, strict=True)
        }
        sources = [tensor.traced.node for tensor in blobs.values()]
        for layer in self.layers:
            results = trace_layer(layer, [blobs[name] for name in layer.inputs])
            for weight in layer.weights.values():
                freeze(weight)
            for name, result in zip(layer.outputs, results, strict=True):
                blobs.setdefault(name, result)
        computed = [name for name in self.outputs if isinstance(blobs[name], Tensor)]
        views = [blobs[name].traced for name in computed]
        return _Compiled(
            Executable(sources, views, self._target, self._lends) if views else None,
            computed,
            {name: blobs[name] for name in self.outputs if not isinstance(blobs[name], Tensor)},
        )
