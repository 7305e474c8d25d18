"""A section of a model, as `ncnnoptimize` cuts one for timing trials."""

from ...runtime.errors import DataError, suggestion
from ...runtime.graph import Graph
from ...runtime.layers.wiring import Input


def section(graph: Graph, first: str, last: str | None = None) -> Graph:
    """The layers from the one named `first` to `last`. What they read from before is an input."""
    layers = list(graph.copy())
    names = [layer.name for layer in layers]
    for name in filter(None, (first, last)):
        if name not in names:
            raise DataError(f"the model has no layer {name}{suggestion(name, names)}")
    layers = layers[names.index(first) : names.index(last) + 1 if last else None]
    if not layers:
        raise DataError(f"layer {last} comes before layer {first}")
    made = {blob for layer in layers for blob in layer.outputs}
    wanted = dict.fromkeys(blob for layer in layers for blob in layer.inputs if blob not in made)
    return Graph([*(Input(f"{blob}_input", [], [blob]) for blob in wanted), *layers])
