"""Building the graph anew with some layers replaced, once all of it is known."""

from collections import Counter
from collections.abc import Callable

from ...graph import Graph
from ...layer import Layer
from .core import Builder, Value
from .layout import arrange

# Gives what stands in for a layer of one output, in the shape of that blob, or None to keep it.
Rule = Callable[[Builder, Layer], Value | None]


def share_repeats(builder: Builder, layer: Layer) -> Value | None:
    """An earlier layer that does the same to the same blobs, as each block's mask does."""
    if layer.weights or not layer.inputs or len(layer.outputs) > 1:
        return None
    key = (layer.type_name, *layer.inputs, *sorted(layer.params.items()))
    if key in builder.rearranged:
        return builder.rearranged[key]
    builder.rearranged[key] = builder.whole(layer.outputs[0])
    return None


def rewrite(builder: Builder, rule: Rule) -> None:
    """Try `rule` on each layer that the outputs need. It sees only the layers before that one."""
    old = builder.graph
    layers = old.needed_for([*old.input_names, *builder.outputs.values()])
    builder.readers = Counter(blob for layer in layers for blob in layer.inputs)
    builder.readers.update(builder.outputs.values())
    builder.shared.update(old.blob_names)
    builder.graph = Graph()
    builder.rearranged.clear()
    renamed: dict[str, str] = {}
    for layer in layers:
        layer.inputs = [renamed.get(blob, blob) for blob in layer.inputs]
        builder.scope = layer.name
        y = rule(builder, layer)
        if y is None:
            builder.graph.append(layer)
            continue
        [blob] = layer.outputs
        renamed[blob] = made = arrange(y, [(axis,) for axis in range(y.ndim)]).blob
        builder.readers[made] += builder.readers[blob]
        builder.shared.add(made)
        if blob in builder.labels:
            builder.labels.setdefault(made, builder.labels[blob])
    builder.outputs = {name: renamed.get(blob, blob) for name, blob in builder.outputs.items()}
