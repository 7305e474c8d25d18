"""Which layers can hold their weights in blocks, and giving them those."""

from collections import Counter
from collections.abc import Collection, Mapping

import numpy as np

from ...runtime.compatibility.releases import BLOCKS_RELEASE
from ...runtime.errors import ModelError, counted
from ...runtime.graph import Graph
from ...runtime.layer import Layer
from ...runtime.layers.blocks import BlockMatrix, BlockQuantizable, in_layout
from ...runtime.layers.matrix import Gemm
from ..plan.decisions import float_lines

Fitted = dict[BlockQuantizable, list[BlockMatrix]]


def obstacle(layer: BlockQuantizable) -> str | None:
    """Why ncnn cannot store this layer in blocks."""
    if layer.int8_scale_term:
        return "it is already quantized"
    if not isinstance(layer, Gemm):
        return None
    if layer.constantA or layer.transA or not layer.constantB or not layer.transB:
        return "only a constant, transposed B can be in blocks"
    if layer.output_N1M or layer.output_transpose or layer.output_elempack:
        return "ncnn's block Gemm cannot rearrange its output"
    if layer.output_elemtype > 1 or (layer.alpha, layer.beta) != (1, 1):
        return "ncnn's block Gemm is only for fp32, with alpha and beta of 1"
    return None


def block_layers(graph: Graph) -> list[BlockQuantizable]:
    """The layers that ncnn can store in blocks."""
    return [x for x in graph if isinstance(x, BlockQuantizable) and not obstacle(x)]


def check_any(layers: Collection[Layer]) -> None:
    if not layers:
        raise ModelError(
            "no layer would be in blocks: that takes a float MultiHeadAttention, or a Gemm with "
            "a constant, transposed B"
        )


def float_reasons(graph: Graph, kept: Collection[str] = ()) -> dict[str, str]:
    """Why each layer with matrices or filters is not quantized."""
    reasons = {}
    for layer in (x for x in graph if x.has_int8_form):
        if layer.name in kept:
            reasons[layer.name] = "kept float on request"
        elif layer.weights and not layer.is_quantized:
            why = obstacle(layer) if isinstance(layer, BlockQuantizable) else "it has no block form"
            reasons[layer.name] = why or "the table has no row for it"
    return reasons


def describe_blocks(graph: Graph, reasons: Mapping[str, str] | None = None) -> list[str]:
    """How many layers have each format, and why the others stay float."""
    blocked = [x for x in graph if isinstance(x, BlockQuantizable) and x.is_blocked]
    counts = Counter(layer.block_format for layer in blocked)
    release = f"the sources before {BLOCKS_RELEASE}" if blocked[0].tags_blocks else BLOCKS_RELEASE
    reasons = float_reasons(graph) if reasons is None else reasons
    return [
        *(f"{form}: {counted(count, 'layer')}" for form, count in sorted(counts.items())),
        *float_lines(reasons),
        f"note: the layout is that of ncnn {release}; see --ncnn. Earlier releases cannot run it.",
    ]


def check_finite(layer: BlockQuantizable) -> None:
    for matrix in layer.matrices():
        if not np.isfinite(layer.weights[matrix.name]).all():
            raise layer.error(f"its {matrix.name} holds NaN or infinity")


def with_blocks(layer: BlockQuantizable, blocks: list[BlockMatrix]) -> BlockQuantizable:
    layer = layer.copy()
    layer.store_blocks(blocks)
    return layer


def converted(graph: Graph, fitted: Fitted, tagged: bool = False) -> Graph:
    """A copy of `graph` with these blocks, in the layout with tags or in that without."""
    quantized: dict[Layer, Layer] = {x: with_blocks(x, blocks) for x, blocks in fitted.items()}
    return Graph(in_layout(quantized.get(layer, layer), tagged) for layer in graph)
