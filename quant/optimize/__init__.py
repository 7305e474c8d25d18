"""The graph optimizer: rewrites that leave a model's results as they are, at every input size."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping

from ...runtime.graph import Graph
from ...runtime.layer import Layer, Shape
from . import (
    activations,
    attention,
    branches,
    channels,
    cleanup,
    convolutions,
    folding,
    layouts,
    matrices,
    sequences,
    vectors,
    windows,
)
from .editor import Editor, Options

__all__ = ["PASSES", "Options", "optimize", "optimize_and_count"]

# A pass looks at one layer and says whether it changed the graph.
Pass = Callable[[Editor, Layer], bool]

# These run in this order, again and again until none fires. Activations are recognised before
# folding takes their parts away.
SIMPLIFICATIONS: dict[str, Pass] = {
    "no-ops dropped": cleanup.drop_no_op,
    "constant scalars inlined": cleanup.inline_scalar,
    "PReLU made ReLU": activations.prelu_to_relu,
    "HardSigmoid recognised": activations.recognise_hard_sigmoid,
    "Swish and HardSwish recognised": activations.recognise_swish,
    "scales and shifts folded into the layer before": folding.fold_into_producer,
    "scales and shifts folded into the layer after": folding.fold_into_consumers,
    "scales and shifts folded into Gemm or a norm": matrices.fold_columns,
    "chains of scales and shifts merged": folding.merge_chain,
    "Padding folded into a convolution": folding.fold_padding,
    "activations fused": activations.fuse_activation,
    "Reduction made global Pooling": vectors.reduction_to_pooling,
    "Reshape of a vector dropped": vectors.drop_pixel_reshape,
    "Convolution made InnerProduct": vectors.convolution_to_inner_product,
    "InnerProduct of rows made Gemm": matrices.inner_product_to_gemm,
    "Gemm of a vector made InnerProduct": matrices.gemm_to_inner_product,
    "Gemm made a plain linear layer": matrices.make_gemm_linear,
    "Reshapes merged": layouts.merge_reshapes,
    "Permutes merged": layouts.merge_permutes,
    "unused layers dropped": cleanup.drop_unused,
}

# These suit a simplified graph to ncnn's kernels.
KERNEL_REWRITES: dict[str, Pass] = {
    "1-D convolutions made 2-D": sequences.lift_sequences,
    "Deconvolution made Convolution": windows.deconvolution_to_convolution,
    "stem made 3x3": windows.space_to_depth,
    "large kernel separated": windows.separate_columns,
    "grouped convolutions split": convolutions.split_groups,
    "parallel branches merged": branches.merge_parallel,
    "convolutions in a row merged": convolutions.merge_serial,
    "convolution moved before upsampling": convolutions.convolve_before_upsampling,
    "sibling convolutions merged": branches.merge_siblings,
    "cached attention split": attention.split_cached,
    "slices rejoined": layouts.rejoin_slices,
    "channels padded": channels.pad_channels,
    "Scale made BatchNorm": folding.scale_to_batch_norm,
}
PASSES = SIMPLIFICATIONS | KERNEL_REWRITES


def optimize(
    graph: Graph,
    keep_blobs: Iterable[str] = (),
    input_shapes: Mapping[str, Shape] | None = None,
    options: Options | None = None,
) -> Graph:
    """A new graph. Inputs, outputs and `keep_blobs` keep their names, shapes and values.

    Of `input_shapes`, only the number of axes is relied on.
    """
    return optimize_and_count(graph, keep_blobs, input_shapes, options)[0]


def optimize_and_count(
    graph: Graph,
    keep_blobs: Iterable[str] = (),
    input_shapes: Mapping[str, Shape] | None = None,
    options: Options | None = None,
) -> tuple[Graph, dict[str, int]]:
    """Like `optimize`, with how often each of `PASSES` fired, if it did."""
    editor = Editor(graph, keep_blobs, input_shapes or {}, options or Options())
    counts: Counter[str] = Counter()

    def run(passes: Mapping[str, Pass]) -> bool:
        before = counts.total()
        for name, rewrite in passes.items():
            if name not in editor.options.without:
                counts[name] += editor.sweep(rewrite)
        return counts.total() > before

    while run(SIMPLIFICATIONS) or run(KERNEL_REWRITES):
        pass
    return editor.finish(), +counts
