"""A whole model as one trace, since an object has no NumPy to fall back on."""

import shlex
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..compiler.nodes import Node, View
from ..compiler.operations import constant
from ..compiler.tensor import Tensor
from ..compiler.trace import Signature, UntraceableLayer, trace_layer
from ..errors import ModelError
from ..graph import Graph
from ..layer import Layer, Shape


class Trace(NamedTuple):
    sources: list[Node]
    outputs: list[View]


def trace_model(graph: Graph, shapes: Mapping[str, Shape], outputs: Sequence[str]) -> Trace:
    """The float32 `outputs`, from dense inputs of these shapes."""
    blobs: dict[str, Any] = {
        name: Signature(shape, tuple(range(len(shape)))).tensor() for name, shape in shapes.items()
    }
    sources = [tensor.traced.node for tensor in blobs.values()]
    left_over: list[Layer] = []
    for layer in graph.needed_for(outputs, shapes):
        results = _try_layer(layer, blobs)
        if results is None:
            left_over.append(layer)
        else:
            blobs.update(zip(layer.outputs, results, strict=True))
    if left_over:
        raise _refusal(graph, left_over, blobs, outputs)
    values = [blobs[name].astype(np.float32) for name in outputs]
    return Trace(sources, [x.traced if isinstance(x, Tensor) else constant(x) for x in values])


def _try_layer(layer: Layer, blobs: Mapping[str, Any]) -> list[Any] | None:
    if any(name not in blobs for name in layer.inputs):
        return None
    inputs = [blobs[name] for name in layer.inputs]
    # Any layer may run now if all that it reads is constant.
    if not layer.traced and any(isinstance(x, Tensor) for x in inputs):
        return None
    try:
        return trace_layer(layer, inputs)
    except UntraceableLayer:
        return None


def _refusal(
    graph: Graph, left_over: Sequence[Layer], blobs: Mapping[str, Any], outputs: Sequence[str]
) -> ModelError:
    """It names the first layer that does not trace, and the last blobs before all such."""
    wanted = [*outputs, *(name for layer in left_over for name in layer.inputs)]
    cut = dict.fromkeys(
        graph.origin(name) for name in wanted if isinstance(blobs.get(name), Tensor)
    )
    if cut.keys() <= set(graph.input_names):
        return left_over[0].error("it cannot be compiled, and no layer before it can be kept")
    option = f"--outputs {shlex.quote(','.join(cut))}"
    return left_over[0].error(
        f"it cannot be compiled. Cut the model before it with {option}, and do the rest in the app"
    )
