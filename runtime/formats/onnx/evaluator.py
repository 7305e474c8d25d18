"""Running ONNX nodes, to fold constants and to check a conversion.

onnx's reference evaluator does the work. The functions here stand in for it where it is too slow
or too large for a real model, or gives an old opset the meaning of a newer one.
"""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np
from onnx import NodeProto, helper
from onnx.reference import ReferenceEvaluator

from ...errors import ModelError
from ...layer import Array
from ...layers.geometry import resolve_pads, same_pads
from ...layers.primitives import convolve, convolve_transposed, windows
from ...layers.weighted import per_channel
from .source import FLOAT_TYPES, Source, attributes, describe, operator_of, reads, widened
from .windows import border, transposed_border

_NEWEST_RESIZE = 19
_NEWEST_QUANTIZE = 23


def run_source(source: Source, inputs: Mapping[str, Array]) -> list[Array]:
    """The model's outputs."""
    tensors = source.constants | dict(inputs)
    readers = Counter([*source.outputs, *(name for node in source.nodes for name in reads(node))])
    for node in source.nodes:
        try:
            tensors.update(zip(node.output, run_node(node, tensors, source.opset), strict=False))
        except ModelError as error:
            raise ModelError(f"{describe(node)}: {error}") from None
        for name in reads(node):
            readers[name] -= 1
            if not readers[name]:
                del tensors[name]
    return [tensors[name] for name in source.outputs]


def run_node(node: NodeProto, tensors: Mapping[str, Array], opset: int) -> list[Array]:
    """The outputs of one node, with floats as float32."""
    try:
        with np.errstate(all="ignore"):
            if stand_in := _stand_in(node, opset):
                arrays = [tensors[name] if name else None for name in node.input]
                return [widened(np.asarray(stand_in(*arrays, **attributes(node))))]
            if node.op_type in ("QuantizeLinear", "DequantizeLinear"):
                opset = max(opset, _NEWEST_QUANTIZE)
            return _reference(node, {name: tensors[name] for name in reads(node)}, opset)
    except Exception as error:  # The evaluator raises whatever NumPy does.
        raise ModelError(f"it cannot be computed: {error.__cause__ or error}") from None


def resize(x: Array, scales: Array | None, sizes: Array | None = None, **settings: Any) -> Array:
    """ONNX's newest Resize."""
    feeds = {"x": x, "scales": scales} if sizes is None else {"x": x, "sizes": sizes}
    names = ["x", "", "scales"] if sizes is None else ["x", "", "", "sizes"]
    node = helper.make_node("Resize", names, ["y"], **settings)
    return _reference(node, feeds, _NEWEST_RESIZE)[0]


def old_resize_settings(scales: Sequence[float], mode: str) -> dict[str, Any]:
    """The attributes that say what Upsample and the Resize of opset 10 do."""
    return {
        "mode": "nearest" if mode == "nearest" else "linear",
        "coordinate_transformation_mode": "asymmetric",
        "nearest_mode": "floor" if min(scales) >= 1 else "ceil",
    }


def _reference(node: NodeProto, feeds: Mapping[str, Any], opset: int) -> list[Array]:
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in feeds.items()
    ]
    outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
    graph = helper.make_graph([node], "node", inputs, outputs)
    results = iter(ReferenceEvaluator(graph, opsets={"": opset}).run(None, dict(feeds)))
    return [widened(np.asarray(next(results) if name else ())) for name in node.output]


def _stand_in(node: NodeProto, opset: int) -> Callable[..., Array] | None:
    function, last_opset = _STAND_INS.get(operator_of(node), (None, 0))
    if node.op_type == "Cast" and attributes(node)["to"] not in FLOAT_TYPES:
        return None
    return function if opset <= last_opset else None


def _pool(
    x: Array,
    maximum: bool,
    *,
    kernel_shape: Sequence[int],
    strides: Sequence[int] = (),
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    auto_pad: str = "",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    storage_order: int = 0,
) -> Array:
    rank = len(kernel_shape)
    strides, dilations = strides or [1] * rank, dilations or [1] * rank
    stated = border(auto_pad, pads, rank)
    borders, tails = [(0, 0)], [(0, 0)]
    for axis, (size, step) in enumerate(zip(x.shape[2:], strides, strict=True)):
        extent = dilations[axis] * (kernel_shape[axis] - 1) + 1
        before, after = (
            same_pads(size, extent, step, stated) if isinstance(stated, int) else stated[axis]
        )
        span = size + before + after - extent
        tail = -span % step if ceil_mode else 0
        borders.append((before, after))
        tails.append((0, tail if span + tail < size + before else 0))

    def combined(planes: Array, inside: float, outside: float) -> Array:
        planes = np.pad(planes, borders, constant_values=inside)
        planes = np.pad(planes, tails, constant_values=outside)
        view = windows(planes, tuple(kernel_shape), tuple(strides), tuple(dilations))
        taps = (view[..., *tap] for tap in np.ndindex(*kernel_shape))
        return reduce(np.maximum if maximum else np.add, taps)

    planes = x.reshape(-1, *x.shape[2:])
    if maximum:
        y = combined(planes, -np.inf, -np.inf)
    else:
        y = combined(planes, 0, 0) / combined(np.ones_like(planes[:1]), count_include_pad, 0)
    return y.reshape(*x.shape[:2], *y.shape[1:])


def _conv(x: Array, weight: Array, bias: Array | None = None, **settings: Any) -> Array:
    rank, kernel = x.ndim - 2, weight.shape[2:]
    strides, dilations = (settings.get(name, [1] * rank) for name in ("strides", "dilations"))
    stated = border(settings.get("auto_pad", ""), settings.get("pads"), rank)
    pads = ((stated, stated),) if isinstance(stated, int) else tuple(stated)
    x = np.pad(x, ((0, 0), (0, 0), *resolve_pads(pads, x.shape[2:], kernel, strides, dilations)))
    groups = settings.get("group", 1)
    y = np.stack([convolve(item, weight, strides, dilations, groups) for item in x])
    return y if bias is None else y + per_channel(bias, rank + 1)


def _conv_transpose(x: Array, weight: Array, bias: Array | None = None, **settings: Any) -> Array:
    rank, groups = x.ndim - 2, settings.get("group", 1)
    strides, dilations = (settings.get(name, [1] * rank) for name in ("strides", "dilations"))
    extra = settings.get("output_padding", [0] * rank)
    auto_pad, shape = settings.get("auto_pad", ""), settings.get("output_shape")
    cuts = border(auto_pad, settings.get("pads"), rank)
    if shape or isinstance(cuts, int):
        kernel = weight.shape[2:]
        cuts = transposed_border(x.shape[2:], kernel, strides, dilations, extra, auto_pad, shape)
    filters = np.concatenate([part.swapaxes(0, 1) for part in np.split(weight, groups)])
    y = np.stack([convolve_transposed(item, filters, strides, dilations, groups) for item in x])
    for axis, ((before, after), more) in enumerate(zip(cuts, extra, strict=True), start=2):
        kept = np.arange(before, y.shape[axis] + more - after)
        y = np.pad(y, [(0, (more + abs(after)) * (a == axis)) for a in range(y.ndim)])
        y = y.take(kept, axis)
    return y if bias is None else y + per_channel(bias, rank + 1)


def _batch_norm(x: Array, *statistics: Array, epsilon: float = 1e-5, **_: Any) -> Array:
    scale, bias, mean, variance = (per_channel(item, x.ndim - 1) for item in statistics)
    return (x - mean) / np.sqrt(variance + epsilon) * scale + bias


def _flat_log_softmax(x: Array, axis: int = 1) -> Array:
    rows = x.reshape(math.prod(x.shape[:axis]), -1)
    rows = rows - rows.max(axis=1, keepdims=True)
    return (rows - np.log(np.exp(rows).sum(axis=1, keepdims=True))).reshape(x.shape)


def _old_resize(x: Array, scales: Sequence[float], mode: str = "nearest") -> Array:
    return resize(x, np.asarray(scales, np.float32), **old_resize_settings(scales, mode))


def _erf(x: Array) -> Array:
    from scipy.special import erf

    return erf(x)


# Each with the last opset in which it stands in.
_STAND_INS: dict[str, tuple[Callable[..., Array], float]] = {
    "AveragePool": (lambda x, **settings: _pool(x, False, **settings), math.inf),
    "MaxPool": (lambda x, **settings: _pool(x, True, **settings), math.inf),
    "Conv": (_conv, math.inf),
    "ConvTranspose": (_conv_transpose, math.inf),
    "Erf": (_erf, math.inf),
    "Cast": (lambda x, **_: x.astype(np.float32), math.inf),
    "BatchNormalization": (_batch_norm, 13),
    "LogSoftmax": (_flat_log_softmax, 12),
    "Softmax": (lambda x, axis=1: np.exp(_flat_log_softmax(x, axis)), 12),
    "Resize": (_old_resize, 10),
    "Upsample": (_old_resize, math.inf),
}
