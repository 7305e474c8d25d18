"""Where stock ncnn can hand int8 from layer to layer, and where its int8 layers go wrong."""

from collections.abc import Iterable

from ...runtime.graph import Graph
from ...runtime.layer import Layer
from ...runtime.layers.convolution import Convolution, ConvolutionDepthWise
from ...runtime.layers.wiring import Input
from ..optimize.outlines import infer_outline, input_outlines
from .decisions import Plan

# The channels that ncnn packs together in int8.
_PACK = 8


def output_scales(graph: Graph, plan: Plan, keep_blobs: Iterable[str] = ()) -> dict[str, float]:
    """The convolutions that can requantize, since all their readers would quantize alike."""
    kept = {graph.origin(blob) for blob in (*keep_blobs, *graph.output_names)}
    chosen = plan.int8_layers
    input_scales: dict[Layer, float | None] = {
        layer: chosen[layer.name].input_scale
        for layer in graph
        if isinstance(layer, Convolution) and layer.name in chosen
    }
    found = {}
    for layer in input_scales:
        wanted = {input_scales.get(reader) for reader in graph.readers(layer.outputs[0])}
        if layer.outputs[0] not in kept and len(wanted) == 1 and (scale := wanted.pop()):
            found[layer.name] = scale
    return found


def safe_plan(graph: Graph, plan: Plan, keep_blobs: Iterable[str] = ()) -> Plan:
    """`plan`, but float wherever stock ncnn would compute garbage because of a layer's place."""
    keep_blobs = list(keep_blobs)
    plan = plan.keeping_float(
        _vector_convolutions(graph) & plan.layers.keys(),
        "ncnn's int8 Convolution misreads a 1-D input; ncnnoptimize makes it an InnerProduct",
    )
    grouped = {layer.name for layer in graph if _must_requantize(layer)}
    # A layer that turns float stops the one before it from requantizing.
    while grouped & plan.int8_layers.keys():
        requantizing = output_scales(graph, plan, keep_blobs)
        if not (unsafe := grouped & plan.int8_layers.keys() - requantizing.keys()):
            break
        plan = plan.keeping_float(
            unsafe, "on x86, ncnn corrupts the float output of this int8 grouped convolution"
        )
    return plan


def _must_requantize(layer: Layer) -> bool:
    if not isinstance(layer, ConvolutionDepthWise) or not layer.has_stored_weight:
        return False
    return layer.num_output // layer.groups % _PACK == 0


def _vector_convolutions(graph: Graph) -> set[str]:
    outlines = input_outlines(graph, {})
    for layer in graph:
        if not isinstance(layer, Input):
            outline = infer_outline(layer, [outlines[blob] for blob in layer.inputs])
            outlines.update(dict.fromkeys(layer.outputs, outline))
    return {x.name for x in graph if isinstance(x, Convolution) and len(outlines[x.inputs[0]]) == 1}
