"""The graph optimizer: rewrites that leave a model's results as they are, at every input size."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping

from ...runtime.graph import Graph
from ...runtime.layer import Layer, Shape
from . import activations, cleanup, folding, vectors
from .editor import Editor

__all__ = ["PASSES", "optimize", "optimize_and_count"]

# A pass looks at one layer and says whether it changed the graph. They run in this order, again
# and again until none does. Activations are recognised before folding takes their parts away.
PASSES: dict[str, Callable[[Editor, Layer], bool]] = {
    "no-ops dropped": cleanup.drop_no_op,
    "constant scalars inlined": cleanup.inline_scalar,
    "PReLU made ReLU": activations.prelu_to_relu,
    "HardSigmoid recognised": activations.recognise_hard_sigmoid,
    "Swish and HardSwish recognised": activations.recognise_swish,
    "scales and shifts folded into the layer before": folding.fold_into_producer,
    "scales and shifts folded into the layer after": folding.fold_into_consumers,
    "chains of scales and shifts merged": folding.merge_chain,
    "Padding folded into a convolution": folding.fold_padding,
    "activations fused": activations.fuse_activation,
    "Reduction made global Pooling": vectors.reduction_to_pooling,
    "Reshape of a vector dropped": vectors.drop_pixel_reshape,
    "Convolution made InnerProduct": vectors.convolution_to_inner_product,
    "unused layers dropped": cleanup.drop_unused,
}


def optimize(
    graph: Graph,
    keep_blobs: Iterable[str] = (),
    input_shapes: Mapping[str, Shape] | None = None,
    scaled: Iterable[str] = (),
) -> Graph:
    """A new graph. Inputs, outputs and `keep_blobs` keep their names, shapes and values.

    Of `input_shapes`, only the number of axes is relied on. `scaled` names the layers that came
    with int8 scales: their inputs stay as they are, and each filter is only ever multiplied.
    """
    return optimize_and_count(graph, keep_blobs, input_shapes, scaled)[0]


def optimize_and_count(
    graph: Graph,
    keep_blobs: Iterable[str] = (),
    input_shapes: Mapping[str, Shape] | None = None,
    scaled: Iterable[str] = (),
) -> tuple[Graph, dict[str, int]]:
    """Like `optimize`, with how often each of `PASSES` fired, if it did."""
    editor = Editor(graph, keep_blobs, input_shapes or {}, scaled)
    counts: Counter[str] = Counter()
    total = -1
    while total != counts.total():
        total = counts.total()
        for name, rewrite in PASSES.items():
            counts[name] += editor.sweep(rewrite)
    return editor.finish(), +counts
