"""Holding one sample's results against the float model's."""

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from ...runtime.errors import ModelError
from ...runtime.graph import Graph
from ...runtime.kernels.counting import peak
from ...runtime.layer import Array
from ...runtime.net import Net
from .metrics import energy


class Errors(NamedTuple):
    """With a row for each blob."""

    # Of the float result, the other result and their difference.
    energies: Array
    # The largest difference.
    peaks: Array
    # The blobs in which the other model gave NaN or infinity.
    non_finite: list[str]


def measure_errors(
    graph: Graph,
    inputs: Mapping[str, Array],
    expected: Mapping[str, Array],
    actual: dict[str, Array],
    blobs: Iterable[str],
) -> Errors:
    """`expected` is from the float `graph`. `actual` is given its shapes, and 0 for NaN."""
    energies, peaks, non_finite = [], [], []
    for name in blobs:
        if not math.isfinite(signal := energy(expected[name])):
            raise non_finite_error(graph, inputs, name)
        actual[name] = _shaped_like(name, expected[name], actual[name])
        if not math.isfinite(found := energy(actual[name])):
            actual[name] = finite(actual[name])
            found = energy(actual[name])
            non_finite.append(name)
        difference = actual[name] - expected[name]
        energies.append((signal, found, energy(difference)))
        peaks.append(peak(difference))
    return Errors(np.reshape(energies, (-1, 3)), np.array(peaks), non_finite)


def finite(array: Array) -> Array:
    return np.nan_to_num(array, posinf=0, neginf=0)


def _shaped_like(name: str, expected: Array, actual: Array) -> Array:
    """An optimizer may drop axes of size 1. Any other difference means another network."""
    if actual.squeeze().shape != expected.squeeze().shape:
        raise ModelError(
            f"the output {name} has the shape {expected.shape} in the float model, but "
            f"{actual.shape} in the int8 model. Are they the same network?"
        )
    return actual.reshape(expected.shape)


def non_finite_error(graph: Graph, inputs: Mapping[str, Array], blob: str) -> ModelError:
    """An error that names the layer where the NaN or infinity in `blob` began."""
    blobs = [name for layer in graph.needed_for([blob]) for name in layer.outputs]
    values = Net(graph, threads=1).run(inputs, blobs)
    # Masks hold infinities by design, so follow the bad values back from where they did harm.
    while bad := [
        name for name in graph.producer(blob).inputs if not np.isfinite(values[name]).all()
    ]:
        blob = bad[0]
    what = "NaN" if np.isnan(values[blob]).any() else "infinity"
    if blob in inputs:
        return ModelError(f"the data for input {blob} holds {what}")
    return graph.producer(blob).error(f"it gives {what} in the float model")
