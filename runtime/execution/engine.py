"""Running a graph: compiled wherever its layers trace, and with NumPy in between."""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from ..compiler.executable import StepTime
from ..compiler.tensor import Tensor
from ..compiler.trace import CompiledLayers, Signature, UntraceableLayer, trace_layer
from ..errors import ModelError
from ..graph import Graph
from ..kernels.target import current_target
from ..layer import Array, Layer, Shape
from ..layers.wiring import Input
from .reference import run_layer

T = TypeVar("T")
Stage = CompiledLayers | Layer

_MOST_ROUTES = 256


class Engine:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._target = current_target()
        self._interpreted = {layer for layer in graph if not layer.traced}
        self._routes: dict[tuple[Any, ...], list[Stage]] = {}

    def run(
        self, inputs: Mapping[str, Array], outputs: Sequence[str], threads: int, lends: bool = False
    ) -> dict[str, Array]:
        def attempt(stages: list[Stage]) -> dict[str, Array]:
            blobs = dict(inputs)
            for stage in stages:
                blobs = _run_stage(stage, blobs, threads) | blobs
            return {name: blobs[name] for name in outputs}

        return self._retrying(attempt, tuple(inputs), tuple(outputs), lends)

    def profile(
        self, inputs: Mapping[str, Array], outputs: Sequence[str], threads: int, repeats: int
    ) -> list[StepTime]:
        def attempt(stages: list[Stage]) -> list[StepTime]:
            blobs, times = dict(inputs), []
            for stage in stages:
                started = time.perf_counter()
                blobs = _run_stage(stage, blobs, threads) | blobs
                if isinstance(stage, Layer):
                    times.append(StepTime(stage.name, "NumPy", time.perf_counter() - started))
                else:
                    times += stage.profile(blobs, threads, repeats)
            return times

        return self._retrying(attempt, tuple(inputs), tuple(outputs), False)

    def _retrying(
        self,
        attempt: Callable[[list[Stage]], T],
        known: tuple[str, ...],
        outputs: tuple[str, ...],
        lends: bool,
    ) -> T:
        """Each layer that turns out not to trace is handed to NumPy, and the run starts over."""
        key = (known, outputs, lends)
        while True:
            if (stages := self._routes.get(key)) is None:
                if len(self._routes) >= _MOST_ROUTES:
                    self._routes = {}
                stages = self._routes.setdefault(key, self._route(known, outputs, lends))
            try:
                return attempt(stages)
            except UntraceableLayer as failure:
                self._interpreted.add(failure.layer)
                self._routes = {}
            except MemoryError:
                raise ModelError("there is not enough memory to run it at this size") from None

    def _route(self, known: Sequence[str], outputs: Sequence[str], lends: bool) -> list[Stage]:
        """As few compiled stages as the interpreted layers allow."""
        available = set(known)
        pending = self._graph.needed_for(outputs, available)
        stages: list[Stage] = []
        while pending:
            before = available.copy()
            traced, pending = self._take_ready(pending, available, interpreted=False)
            wanted = dict.fromkeys([*outputs, *(blob for x in pending for blob in x.inputs)])
            if exports := [blob for blob in wanted if blob in available and blob not in before]:
                imports = dict.fromkeys(b for layer in traced for b in layer.inputs if b in before)
                # A later stage would overwrite what an earlier one lent.
                is_lent = lends and not pending
                stages.append(CompiledLayers(traced, list(imports), exports, self._target, is_lent))
            interpreted, pending = self._take_ready(pending, available, interpreted=True)
            stages += interpreted
        return stages

    def _take_ready(
        self, layers: list[Layer], available: set[str], interpreted: bool
    ) -> tuple[list[Layer], list[Layer]]:
        ready, rest = [], []
        for layer in layers:
            if (layer in self._interpreted) == interpreted and available.issuperset(layer.inputs):
                ready.append(layer)
                available.update(layer.outputs)
            else:
                rest.append(layer)
        return ready, rest


def _run_stage(stage: Stage, blobs: Mapping[str, Array], threads: int) -> dict[str, Array]:
    if isinstance(stage, Layer):
        inputs = [blobs[name] for name in stage.inputs]
        # A layer may hand back its input or its weights, which the caller must not get to write.
        results = [np.array(result, order="C") for result in run_layer(stage, inputs)]
        return dict(zip(stage.outputs, results, strict=True))
    if all(blobs[name].size for name in stage.inputs):
        return stage.run(blobs, threads)
    # An empty list of detections has no layout to compile for.
    made = dict(blobs)
    for layer in stage.layers:
        made = _run_stage(layer, made, threads) | made
    return made


def infer_shapes(graph: Graph, input_shapes: Mapping[str, Shape]) -> dict[str, Shape]:
    """Trace without compiling. A layer that does not trace runs on zeros."""

    def stand_in(shape: Shape, dtype: Any = np.float32) -> Tensor:
        return Signature(tuple(shape), tuple(range(len(shape))), dtype == np.int8).tensor()

    blobs: dict[str, Any] = {
        name: stand_in(shape) if all(shape) else np.zeros(shape, np.float32)
        for name, shape in input_shapes.items()
    }
    for layer in graph:
        runs = type(layer).forward is not Layer.forward and not isinstance(layer, Input)
        if not runs or layer.shape_follows_data or any(name not in blobs for name in layer.inputs):
            continue
        inputs = [blobs[name] for name in layer.inputs]
        try:
            if not layer.traced:
                raise UntraceableLayer(layer)
            results = trace_layer(layer, inputs)
        except UntraceableLayer:
            arrays = [np.zeros(x.shape, x.dtype) if isinstance(x, Tensor) else x for x in inputs]
            results = [stand_in(y.shape, y.dtype) for y in run_layer(layer, arrays)]
        for name, result in zip(layer.outputs, results, strict=True):
            blobs.setdefault(name, result)
    return {name: blob.shape for name, blob in blobs.items()}
