"""Short ways to try one layer."""

import re

import pytest

from ncnnq.runtime import Net
from ncnnq.runtime.errors import ModelError
from ncnnq.runtime.execution.reference import evaluate
from ncnnq.runtime.layer import layer_type
from support.graphs import check_against_wheel, graph_of, noise

# One shape of each rank. ncnn packs first axes that are multiples of 4, and not the others.
RANKS = [(12,), (8, 5), (4, 5, 7), (3, 2, 4, 5)]


def make(type_name, inputs=1, outputs=1, **params):
    sources, results = [f"in{n}" for n in range(inputs)], [f"out{n}" for n in range(outputs)]
    return layer_type(type_name)("tried", sources, results, **params)


def _arrays(blobs):
    return [noise(blob, n) if isinstance(blob, tuple) else blob for n, blob in enumerate(blobs)]


def check(type_name, *blobs, outputs=1, tolerance=1e-4, **params):
    """The layer gives what the wheel gives. A blob is an array, or a shape to fill with noise."""
    layer = make(type_name, len(blobs), outputs, **params)
    arrays = _arrays(blobs)
    check_against_wheel(layer, *arrays, tolerance=tolerance)
    if layer.traced:
        # A forward that fails to trace would still be right, but slow.
        inputs = dict(zip(layer.inputs, arrays, strict=True))
        steps = Net(graph_of(layer), threads=1).profile(inputs, repeats=1)
        assert "NumPy" not in [step.kernel for step in steps]


def run(type_name, *blobs, **params):
    layer = make(type_name, len(blobs), **params)
    inputs = dict(zip(layer.inputs, _arrays(blobs), strict=True))
    return Net(graph_of(layer), threads=1).run(inputs)["out0"]


def check_refused(message, type_name, *blobs, outputs=1, **params):
    """Its parameters or its inputs are refused, by name, by the reference and by the engine."""
    layer = make(type_name, len(blobs), outputs, **params)
    inputs = dict(zip(layer.inputs, _arrays(blobs), strict=True))
    for engine in (
        lambda: evaluate(graph_of(layer), inputs, layer.outputs),
        lambda: Net(graph_of(layer), threads=1).run(inputs),
    ):
        with pytest.raises(ModelError, match=rf"tried \({type_name}\): .*{re.escape(message)}"):
            layer.validate()
            engine()
