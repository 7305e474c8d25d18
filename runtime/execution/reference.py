"""Running a graph layer by layer with the NumPy references."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from ..graph import Graph
from ..layer import Array, Layer


def run_layer(layer: Layer, inputs: Sequence[Array]) -> list[Array]:
    """The layer's outputs. What NumPy objects to becomes an error that names the layer."""
    try:
        # Overflow to infinity is part of formulas such as the sigmoid's, as it is in ncnn.
        with np.errstate(all="ignore"):
            result = layer.forward(*inputs)
    except (ValueError, IndexError, ZeroDivisionError, OverflowError, MemoryError) as error:
        shapes = " and ".join(str(blob.shape) for blob in inputs)
        raise layer.error(f"it cannot run on {shapes or 'no input'}: {error}") from error
    outputs = list(result) if isinstance(result, Sequence) else [result]
    if len(outputs) != len(layer.outputs):
        raise layer.error(f"it gave {len(outputs)} outputs for {len(layer.outputs)} blobs")
    return [y if y.dtype == np.int8 else y.astype(np.float32, copy=False) for y in outputs]


def evaluate(graph: Graph, inputs: Mapping[str, Array], outputs: Iterable[str]) -> dict[str, Array]:
    """The blobs named in `outputs`. `inputs` may hold any blobs, not only the graph's inputs."""
    outputs = list(outputs)
    blobs = graph.empty_caches() | dict(inputs)
    layers = graph.needed_for(outputs, known=blobs)
    last_reader = {name: layer for layer in layers for name in layer.inputs}
    for layer in layers:
        results = run_layer(layer, [blobs[name] for name in layer.inputs])
        blobs = dict(zip(layer.outputs, results, strict=True)) | blobs
        for name in set(layer.inputs).difference(outputs):
            if last_reader[name] is layer:
                del blobs[name]
    return {name: blobs[name] for name in outputs}
