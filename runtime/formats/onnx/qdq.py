"""Quantized models in QDQ form: back to float, keeping the scales that ncnn can use."""

from collections import Counter
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from onnx import NodeProto, helper

from ...compatibility.rule import Context
from ...compatibility.rules import INPUT_SCALE_OVERFLOWS, WINOGRAD_OVERFLOWS
from ...errors import ModelError, counted
from ...graph import Graph
from ...layer import Array
from ...layers.primitives import INT8_MAX
from ...layers.weighted import Quantizable, per_channel
from ..builder import ncnn_name
from ..imported import StoredScales
from .folding import fold, is_random
from .saturation import Grid, Saturation
from .source import Source, attributes, name_of, pruned, reads


class Quantized(NamedTuple):
    """A weighted node of a QDQ model: the step of its input, and its weights as whole numbers."""

    step: float | None
    # For each output channel, the largest magnitude.
    peaks: Array


def dequantize(source: Source) -> tuple[Source, dict[str, Quantized] | None]:
    """The float model, and its quantized nodes by name. None if the model was float already."""
    if not any(node.op_type == "DequantizeLinear" for node in source.nodes):
        return source, None
    constants = dict(source.constants)
    makers = {name: node for node in source.nodes for name in node.output}
    grids: dict[str, Grid] = {}
    # The steps of each dequantized constant.
    steps: dict[str, Array] = {}
    quantized: dict[str, Quantized] = {}
    nodes = []
    saturation = Saturation(source, constants)
    for node in source.nodes:
        kind, first = node.op_type, next(iter(node.input), "")
        if all(name in constants for name in reads(node)) and _fold(node, constants, source.opset):
            if kind == "DequantizeLinear":
                steps[node.output[0]] = _steps(node, constants)
            elif kind in ("Transpose", "Identity", "Cast") and first in steps:
                [steps[node.output[0]]] = fold(node, steps, source.opset)
            continue
        if kind == "DequantizeLinear" and (pair := _pair(node, makers, constants)):
            origin, grids[node.output[0]] = pair
            node = saturation.clamp(origin, pair[1], node)
        elif kind in ("Conv", "Gemm", "MatMul") and node.input[1] in steps:
            grid = grids.get(first)
            whole = np.abs(constants[node.input[1]] / steps[node.input[1]])
            if kind != "Conv" and not attributes(node).get("transB"):
                whole = whole.T
            step = grid.step if grid and grid.is_symmetric else None
            peaks = whole.reshape(len(whole), -1).max(axis=1).round()
            quantized[ncnn_name(name_of(node))] = Quantized(step, peaks)
        nodes.append(node)
        saturation.follow(node)
    return pruned(replace(source, nodes=nodes, constants=constants)), quantized


def carry_over(
    graph: Graph, quantized: dict[str, Quantized]
) -> tuple[dict[str, StoredScales], str]:
    """The scales that ncnn can run safely, and a note that says what became of the others."""
    scales: dict[str, StoredScales] = {}
    reasons: Counter[str] = Counter()
    for layer in graph:
        if isinstance(layer, Quantizable) and layer.name in quantized:
            found = _scales(layer, quantized[layer.name])
            if isinstance(found, str):
                reasons[found] += 1
            else:
                scales[layer.name] = found
    if rest := len(quantized) - len(scales) - reasons.total():
        reasons["ncnn has no fixed input scale for such a layer"] = rest
    note = f"QDQ model: the int8 scales of {len(scales)} of {len(quantized)} layers carry over"
    if len(scales) < len(quantized):
        note += "; the rest is dequantized, for `ncnnq quantize` to recalibrate"
    lines = (f"  {counted(count, 'layer')}: {reason}" for reason, count in reasons.items())
    return scales, "\n".join([note, *lines])


def _scales(layer: Quantizable, stored: Quantized) -> StoredScales | str:
    """The layer's scales, or why it cannot keep them."""
    if stored.step is None:
        return "its input is not symmetric int8"
    rows = layer.scale_groups()
    largest, peaks = np.abs(rows).max(axis=1), stored.peaks.reshape(len(rows), -1).max(axis=1)
    scales = np.divide(peaks, largest, np.ones_like(largest), where=largest > 0)
    whole = rows * per_channel(scales, 2)
    # -128 is let through: ncnn takes it as -127, which is within the rounding of a step.
    if whole.max() > INT8_MAX + 0.5 or peaks.max() > INT8_MAX + 1:
        return "its weights are not symmetric int8"
    if np.abs(whole - whole.round()).max() > 0.01:
        return "its weights have other than one scale per filter or group"
    int8 = layer.to_int8([scales], 1 / stored.step)
    for rule in (INPUT_SCALE_OVERFLOWS, WINOGRAD_OVERFLOWS):
        if rule.applies(int8, Context(Graph())):
            return rule.reason
    return StoredScales(scales, 1 / stored.step)


def _fold(node: NodeProto, constants: dict[str, Array], opset: int) -> bool:
    """Add the node's outputs to `constants`. If that fails, the conversion will say why."""
    if is_random(node):
        return False
    try:
        constants.update(zip(node.output, fold(node, constants, opset), strict=False))
    except ModelError:
        return False
    return True


def _steps(node: NodeProto, constants: dict[str, Array]) -> Array:
    """The step of each value of a dequantized constant. For blocks, the smallest stands in."""
    x, step = constants[node.input[0]], constants[node.input[1]]
    if step.ndim == 1 and step.size > 1:
        step = per_channel(step, x.ndim - attributes(node).get("axis", 1) % x.ndim)
    else:
        step = np.asarray(step.min())
    return np.broadcast_to(np.where(step, step, 1), x.shape)


def _pair(
    node: NodeProto, makers: dict[str, NodeProto], constants: dict[str, Array]
) -> tuple[str, Grid] | None:
    """The float tensor that `node` restores, and the grid that it was rounded to."""
    quantize = makers.get(node.input[0])
    while quantize and quantize.op_type in ("Cast", "Identity"):
        quantize = makers.get(quantize.input[0])
    if not quantize or quantize.op_type != "QuantizeLinear":
        return None
    settings = []
    for item in (quantize, node):
        if not all(name in constants for name in item.input[1:] if name):
            return None
        step, *rest = (constants[name] for name in item.input[1:] if name)
        settings.append((step, rest[0] if rest else np.zeros(1, np.uint8)))
    (step, zero), (same_step, same_zero) = settings
    if step.size > 1 or zero.dtype.kind not in "iu" or not step > 0:
        return None
    if np.any(step != same_step) or np.any(zero != same_zero):
        return None
    stated = attributes(quantize).get("output_dtype")
    limits = np.iinfo(helper.tensor_dtype_to_np_dtype(stated) if stated else zero.dtype)
    low, high = ((limit - zero.item()) * step.item() for limit in (limits.min, limits.max))
    grid = Grid(step.item(), low, high)
    # ncnn's int8 has no -128, and the float graph should stand for the int8 one.
    return quantize.input[0], grid._replace(low=-high) if grid.is_symmetric else grid
