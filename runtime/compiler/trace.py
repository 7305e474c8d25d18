"""Compiling a run of layers for the sizes of its inputs."""

import contextlib
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..errors import ModelError
from ..execution.reference import run_layer
from ..kernels.target import Target
from ..layer import Array, Layer, Shape
from ..threads import COMPILER_LOCK
from .arena import ARENA
from .constants import freeze
from .executable import Executable, StepTime
from .layout import dense_in_order
from .nodes import Source, Untraceable, View
from .sizes import Recording
from .tensor import Tensor

# OCR users meet a new width with almost every line. Each holds up to a megabyte.
_MOST_SIZES = 256
# Where a layer needs the value of a size, a template serves little else. Past this many in a row
# that were never used again, no more are made.
_MOST_MISSES = 12
_MOST_TEMPLATES = 64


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


class _Template(NamedTuple):
    """A trace in which the sizes that have been seen to vary are free."""

    # With 0 for each free size.
    signatures: tuple[Signature, ...]
    recording: Recording
    compiled: _Compiled

    def fitted(self, signatures: Sequence[Signature]) -> _Compiled | None:
        sizes = []
        for signature, pattern in zip(signatures, self.signatures, strict=True):
            if (signature.order, signature.is_int8) != (pattern.order, pattern.is_int8):
                return None
            for size, fixed in zip(signature.shape, pattern.shape, strict=True):
                if not fixed:
                    sizes.append(size)
                elif size != fixed:
                    return None
        if (values := self.recording.replay(sizes)) is None:
            return None
        executable = self.compiled.executable
        return self.compiled._replace(executable=executable and executable.resized(values))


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
        self._templates: list[_Template] = []
        self._misses = 0

    def _bind(self, blobs: Mapping[str, Array]) -> tuple[_Compiled, list[Array]]:
        prepared = [_prepare(blobs[name]) for name in self.inputs]
        key = tuple([signature for signature, _ in prepared])
        if (compiled := self._compiled.get(key)) is None:
            # Threads that start together would each trace the same size.
            with COMPILER_LOCK:
                compiled = self._compiled[key] = self._compiled.get(key) or self._for_size(key)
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
        prepared = [_prepare(blobs[name]) for name in self.inputs]
        executable = self._compile([signature for signature, _ in prepared]).executable
        arrays = [array for _, array in prepared]
        return executable.profile(arrays, threads, repeats) if executable else []

    def _for_size(self, signatures: Sequence[Signature]) -> _Compiled:
        for index, template in enumerate(self._templates):
            if compiled := template.fitted(signatures):
                self._templates.insert(0, self._templates.pop(index))
                self._misses = 0
                return compiled
        # The first size gets a trace of its own, whose tiles fit it best.
        if self._compiled and self._misses < _MOST_MISSES:
            self._misses += 1
            # A layer may need a real int. If the fault is the model's, a plain trace reports it.
            with contextlib.suppress(UntraceableLayer, ModelError, AttributeError):
                self._templates = [self._template(signatures), *self._templates][:_MOST_TEMPLATES]
                if compiled := self._templates[0].fitted(signatures):
                    return compiled
        return self._compile(signatures)

    def _template(self, signatures: Sequence[Signature]) -> _Template:
        patterns = []
        sizes: list[int] = []
        for index, signature in enumerate(signatures):
            earlier = (key[index] for key in self._compiled)
            seen = [other.shape for other in earlier if other.order == signature.order]
            varies = [len(set(column)) > 1 for column in zip(signature.shape, *seen, strict=True)]
            sizes += itertools.compress(signature.shape, varies)
            shape = [0 if free else n for n, free in zip(signature.shape, varies, strict=True)]
            patterns.append(signature._replace(shape=tuple(shape)))
        recording = Recording(sizes)
        free = iter(recording.inputs)
        traced = [x._replace(shape=tuple([n or next(free) for n in x.shape])) for x in patterns]
        return _Template(tuple(patterns), recording, self._compile(traced))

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
