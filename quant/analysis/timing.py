"""Timing models side by side."""

import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from typing import NamedTuple, TypeVar

import numpy as np

from ...runtime.errors import DataError
from ...runtime.graph import Graph
from ...runtime.layer import Array, Shape
from ...runtime.layers.wiring import Input
from ...runtime.net import Net

Key = TypeVar("Key", bound=Hashable)

# After a run, ncnn's threads spin for 20 ms. They must not take a core from the next contender.
_SETTLING_SECONDS = 0.03
_FEWEST_RUNS_PER_TURN = 2


def interleaved_medians(
    contenders: Mapping[Key, Callable[[], object]], seconds: float = 1.0, turns: int = 5
) -> dict[Key, float]:
    """Each contender's median time per call, from about `seconds` of calls.

    They take turns, so that a machine whose speed drifts treats all alike. Each turn starts with
    a call that is not timed, which wakes threads and fills caches. A call that returns a float
    has timed itself.
    """
    times: dict[Key, list[float]] = {key: [] for key in contenders}
    for _ in range(turns):
        for key, call in contenders.items():
            time.sleep(_SETTLING_SECONDS)
            call()
            turn: list[float] = []
            deadline = time.perf_counter() + seconds / turns
            while len(turn) < _FEWEST_RUNS_PER_TURN or time.perf_counter() < deadline:
                started, result = time.perf_counter(), call()
                turn.append(result if isinstance(result, float) else time.perf_counter() - started)
            times[key] += turn
    return {key: statistics.median(values) for key, values in times.items()}


def noise_inputs(graph: Graph, sizes: Mapping[str, Shape | None]) -> dict[str, Array]:
    """Seeded inputs. A size is (w, h, c) or, if it is None, the one that the model states."""
    rng, inputs = np.random.default_rng(0), {}
    for name in graph.input_names:
        layer, size = graph.producer(name), sizes.get(name)
        shape = size[::-1] if size else layer.shape if isinstance(layer, Input) else None
        if not shape or min(shape) < 1:
            raise DataError(f"the model does not state the size of {name}: give --shape w,h,c")
        inputs[name] = rng.random(shape, np.float32)
    return inputs


class LayerTime(NamedTuple):
    """A layer's time includes the elementwise layers that are fused onto it."""

    name: str
    type: str
    precision: str
    seconds: float


def layer_times(net: Net, inputs: Mapping[str, Array], repeats: int = 20) -> list[LayerTime]:
    """The slowest first."""
    totals: dict[str, float] = defaultdict(float)
    for step in net.profile(inputs, repeats):
        totals[step.layer] += step.seconds
    layers = {layer.name: layer for layer in net.graph}
    rows = []
    for name, seconds in totals.items():
        if layer := layers.get(name):
            precision = "int8" if layer.is_int8 else "float"
            rows.append(LayerTime(name, layer.type_name, precision, seconds))
        else:
            rows.append(LayerTime("(outputs)", "copy", "float", seconds))
    return sorted(rows, key=lambda row: -row.seconds)
