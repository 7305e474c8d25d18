"""The shapes of a model's blobs, as far as ncnn's faults depend on them."""

from collections.abc import Mapping

from ...runtime.compatibility.rule import Shapes
from ...runtime.errors import NcnnqError
from ...runtime.graph import Graph
from ...runtime.layer import Shape
from ...runtime.layers.convolution import Convolution
from ...runtime.layers.wiring import Input
from ...runtime.net import Net

# Fits the strides of nearly all image models.
_TRIAL_SIZE = 224


def ranks_only(shapes: Mapping[str, Shape]) -> Shapes:
    return {blob: (None,) * len(shape) for blob, shape in shapes.items()}


def stated_shapes(graph: Graph) -> Shapes:
    """From the sizes that the inputs state. For an image of any size, a trial gives the ranks."""
    inputs = [layer for layer in graph if isinstance(layer, Input)]
    stated = {layer.outputs[0]: layer.shape for layer in inputs if layer.shape}
    trial = {
        blob: (reader.num_input, _TRIAL_SIZE, _TRIAL_SIZE)
        for blob in graph.input_names
        for reader in graph.readers(blob)
        if blob not in stated and isinstance(reader, Convolution) and reader.has_stored_weight
    }
    try:
        shapes = Net(graph, threads=1).shapes(stated | trial)
    except NcnnqError:
        # A stated size is only a hint, and may be stale.
        return {}
    return ranks_only(shapes) if trial else shapes
