"""Finding activations that an exporter has spelled out in arithmetic.

Exporters differ in how they order the steps, so the steps are not matched: a run of layers
that is a function of one blob is tried on a grid of values, against ncnn's activation layers.
"""

from functools import cache
from typing import Any

import numpy as np

from ...execution.reference import run_layer
from ...graph import Graph
from ...layer import Array, Layer, layer_type

_MAX_STEPS = 10
_POINTWISE = {
    *("BinaryOp", "UnaryOp", "Clip", "ReLU", "Sigmoid"),
    *("HardSigmoid", "TanH", "Erf", "Softplus"),
}
_KNOWN: tuple[tuple[str, dict[str, Any]], ...] = (
    ("Swish", {}),
    ("Mish", {}),
    ("GELU", {}),
    ("GELU", {"fast_gelu": 1}),
    ("HardSwish", {"alpha": 1 / 6, "beta": 0.5}),
    ("HardSwish", {"alpha": 0.2, "beta": 0.5}),
    ("HardSigmoid", {"alpha": 1 / 6, "beta": 0.5}),
)
_TAIL = np.geomspace(8, 1e9, 40)
_GRID = np.concatenate([-_TAIL, np.linspace(-8, 8, 321), _TAIL]).astype(np.float32)
# Loose enough for constants that were stored as fp16.
_TOLERANCE = 4e-4


def recognise_activations(graph: Graph) -> None:
    """Replace the last layer of each such run. The others stay until unused layers are dropped."""
    # From the end, so that the longest run wins.
    replaced: set[Layer] = set()
    position = {layer: index for index, layer in enumerate(graph)}
    for last in reversed(list(graph)):
        if last.type_name != "BinaryOp" or last in replaced:
            continue
        steps, sources = [last], set(last.inputs)
        found = None
        while len(steps) < _MAX_STEPS:
            latest = max(map(graph.producer, sources), key=position.__getitem__)
            if latest.type_name not in _POINTWISE:
                break
            steps.insert(0, latest)
            sources = sources - set(latest.outputs) | set(latest.inputs)
            if len(sources) == 1 and (match := _match(steps, *sources)):
                found = match
                replaced.update(steps)
        if found:
            graph.replace(last, found)


def _match(steps: list[Layer], source: str) -> Layer | None:
    blobs = {source: _GRID}
    for layer in steps:
        [blobs[layer.outputs[0]]] = run_layer(layer, [blobs[name] for name in layer.inputs])
    last = steps[-1]
    with np.errstate(all="ignore"):
        errors = np.abs(_curves() - blobs[last.outputs[0]]) / np.maximum(np.abs(_curves()), 1)
    best = int(errors.max(axis=1).argmin())
    if not errors[best].max() < _TOLERANCE:
        return None
    kind, params = _KNOWN[best]
    return layer_type(kind)(last.name, [source], last.outputs, **params)


@cache
def _curves() -> Array:
    layers = [layer_type(kind)(kind, ["x"], ["y"], **params) for kind, params in _KNOWN]
    return np.stack([run_layer(layer, [_GRID])[0] for layer in layers])
