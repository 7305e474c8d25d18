"""Finding attention in its parts, to make it a MultiHeadAttention or an SDPA layer.

Exporters split and join the heads in many ways, so those steps are not matched: they are run on
numbered values, which shows where each column of a projection goes.
"""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ...execution.reference import run_layer
from ...layer import Array, Layer
from ...layers.arithmetic import Binary, BinaryOp
from ...layers.matrix import Gemm, MatMul
from ...layers.reduction import Softmax
from .axes import expand
from .core import Builder, Value
from .elementwise import binary, with_rank
from .layout import arrange, emit, reshape, swap_last
from .sizes import Dim, NeedsShape, is_fixed

_MOVING = {"Reshape", "Flatten", "Permute", "Crop"}
# How many tokens the numbered values have, where their count varies. Few sizes are multiples.
_TRIAL_TOKENS = 13


@dataclass
class _Core:
    """softmax(scale * query @ key.T + masks) @ value, each (heads, tokens, features)."""

    query: Value
    key: Value
    value: Value
    scale: float
    masks: list[Value]
    # The layers that compute it, the last one first.
    layers: list[Layer] = field(default_factory=list)


class _Projection(NamedTuple):
    """A linear layer whose outputs are in the order of the heads."""

    source: str
    weight: Array
    bias: Array
    layers: list[Layer]


def fuse_multihead(builder: Builder, last: Layer) -> Value | None:
    """The MultiHeadAttention that ends in this output projection."""
    if not isinstance(last, Gemm):
        return None
    joining = _steps_to(builder, last.inputs[0])
    mix = builder.graph.producer(joining[0].inputs[0] if joining else last.inputs[0])
    core = _find_core(builder, mix)
    if not core or not is_fixed(core.query.shape[0], core.query.shape[2]):
        return None
    q, k, v = (_projection(x) for x in (core.query, core.key, core.value))
    columns = _joined_columns(core, joining)
    if not (q and k and v) or columns is None:
        return None
    # Before 20240820 the queries must be as wide as the heads together.
    width, heads = len(q.weight), int(core.query.shape[0])
    sizes = {len(k.weight), len(v.weight), q.weight.shape[1], last.constantN, last.constantK}
    inner = {*q.layers, *k.layers, *v.layers, *core.layers, *joining}
    if sizes != {width} or not _is_private(builder, inner, last):
        return None
    # Old releases also know no other scale than the usual one.
    gain = core.scale * (width // heads) ** 0.5
    arrays = [q.weight * gain, q.bias * gain, k.weight, k.bias, v.weight, v.bias]
    arrays += [last.weights["B"][:, columns], _bias(last)]
    sources = [q.source, k.source, v.source]
    while len(sources) > 1 and sources[-1] == sources[-2]:
        sources.pop()
    try:
        masks = _full_mask(core)
    except NeedsShape:
        return None
    return emit(
        "MultiHeadAttention",
        [*map(builder.whole, sources), *masks],
        builder.stored[last.outputs[0]],
        [(0,), (1,)],
        arrays,
        embed_dim=width,
        num_heads=heads,
        weight_data_size=q.weight.size,
        kdim=k.weight.shape[1],
        vdim=v.weight.shape[1],
        attn_mask=len(masks),
    )


def fuse_sdpa(builder: Builder, mix: Layer) -> Value | None:
    """The SDPA that ends in this product with the values."""
    core = _find_core(builder, mix)
    if not core or not builder.has("SDPA") or not _is_private(builder, set(core.layers[1:]), mix):
        return None
    groups = [(0,), (1,), (2,)]
    try:
        masks = _full_mask(core)
    except NeedsShape:
        return None
    inputs = [*(arrange(x, groups) for x in (core.query, core.key, core.value)), *masks]
    shape = (*core.query.shape[:2], core.value.shape[2])
    y = emit("SDPA", inputs, shape, groups, attn_mask=len(masks), scale=core.scale)
    return reshape(y, builder.stored[mix.outputs[0]])


def _find_core(builder: Builder, mix: Layer) -> _Core | None:
    if not isinstance(mix, MatMul):
        return None
    softmax = builder.graph.producer(mix.inputs[0])
    shape = builder.stored[mix.inputs[0]]
    if not isinstance(softmax, Softmax) or softmax.axis != len(shape) - 1 or len(shape) > 3:
        return None
    scale, masks, layers = 1.0, [], [mix, softmax]
    layer = builder.graph.producer(softmax.inputs[0])
    while not isinstance(layer, MatMul):
        side = _side(builder, layer)
        if factor := _factor(layer):
            scale *= factor
        elif isinstance(layer, BinaryOp) and layer.op_type == Binary.ADD and not layer.with_scalar:
            mask = builder.whole(layer.inputs[1 - side])
            if mask.ndim != len(shape):
                return None
            masks.append(binary("mul", with_rank(mask, 3), scale))
        else:
            return None
        layers.append(layer)
        layer = builder.graph.producer(layer.inputs[side])
    query, key, value = (with_rank(builder.whole(b), 3) for b in (*layer.inputs, mix.inputs[1]))
    key = key if layer.transB else swap_last(key)
    value = swap_last(value) if mix.transB else value
    is_whole = builder.stored[layer.outputs[0]] == shape
    if not is_whole or not query.shape[0] == key.shape[0] == value.shape[0]:
        return None
    return _Core(query, key, value, scale, masks, [*layers, layer])


def _side(builder: Builder, layer: Layer) -> int:
    """Which of the layer's inputs holds the scores, if the other is a mask."""
    for index, blob in enumerate(layer.inputs):
        maker = builder.graph.producer(blob)
        while isinstance(maker, BinaryOp):
            maker = builder.graph.producer(maker.inputs[0])
        if isinstance(maker, MatMul):
            return index
    return 0


def _factor(layer: Layer) -> float | None:
    """What the layer multiplies by, if it does no more."""
    if not isinstance(layer, BinaryOp) or not layer.with_scalar or not layer.b:
        return None
    factors: dict[int, float] = {Binary.MUL: layer.b, Binary.DIV: 1 / layer.b}
    return factors.get(layer.op_type)


def _steps_to(builder: Builder, blob: str) -> list[Layer]:
    """The layers before `blob` that only move or scale values, in running order."""
    steps: list[Layer] = []
    while len((layer := builder.graph.producer(blob)).inputs) == 1 and (
        layer.type_name in _MOVING or _factor(layer)
    ):
        steps.insert(0, layer)
        [blob] = layer.inputs
    return steps


def _moved(steps: list[Layer], x: Array) -> Array:
    for layer in steps:
        x = x if _factor(layer) else run_layer(layer, [x])[0]
    return x


def _trial_size(tokens: Dim) -> int:
    return tokens if isinstance(tokens, int) else _TRIAL_TOKENS


def _projection(x: Value) -> _Projection | None:
    """The linear layer of which `x` is a part, if its tokens are that layer's."""
    builder = x.builder
    steps = _steps_to(builder, x.blob)
    gemm = builder.graph.producer(steps[0].inputs[0] if steps else x.blob)
    if not isinstance(gemm, Gemm):
        return None
    tokens, width = builder.stored[gemm.outputs[0]]
    if x.shape[1] != tokens or not is_fixed(x.shape[0], x.shape[2]):
        return None
    shape = (int(x.shape[0]), _trial_size(tokens), int(x.shape[2]))
    rows, columns = (
        _moved(steps, numbers)
        .reshape([shape[axis] for axis in x.order])
        .transpose(np.argsort(x.order))
        for numbers in np.indices((shape[1], int(width)), np.float32)
    )
    if (rows != np.arange(shape[1])[:, None]).any() or (columns != columns[:, :1]).any():
        return None
    picked = columns[:, 0].ravel().astype(int)
    gain = np.float32(np.prod([_factor(layer) or 1 for layer in steps]))
    weight, bias = gemm.weights["B"][picked] * gain, _bias(gemm)[picked] * gain
    return _Projection(gemm.inputs[0], weight, bias, [gemm, *steps])


def _joined_columns(core: _Core, steps: list[Layer]) -> Array | None:
    """For each feature of each head, the column that `steps` put it in."""
    if any(map(_factor, steps)) or not is_fixed(core.value.shape[2]):
        return None
    heads, tokens = int(core.query.shape[0]), _trial_size(core.query.shape[1])
    features = int(core.value.shape[2])
    head, token, feature = np.indices((heads, tokens, features), np.float32)
    rank = len(core.query.stored)
    rows, places = (
        _moved(steps, numbers.reshape(numbers.shape[-rank:]))
        for numbers in (token, head * features + feature)
    )
    if rows.shape != (tokens, heads * features) or (rows != np.arange(tokens)[:, None]).any():
        return None
    return None if (places != places[0]).any() else np.argsort(places[0])


def _bias(gemm: Gemm) -> Array:
    return gemm.weights.get("C", np.zeros(gemm.constantN, np.float32)).ravel()


def _is_private(builder: Builder, layers: set[Layer], last: Layer) -> bool:
    """Whether `layers` work for `last` alone. Else they would have to run as well."""
    reads = Counter(blob for layer in (*layers, last) for blob in layer.inputs)
    return all(reads[blob] == builder.readers[blob] for layer in layers for blob in layer.outputs)


def _full_mask(core: _Core) -> list[Value]:
    """The mask, if any, with a row for each query: Vulkan does not broadcast it."""
    if not core.masks:
        return []
    mask, *others = core.masks
    for other in others:
        mask = binary("add", mask, other)
    builder, plane = mask.builder, (core.query.shape[1], core.key.shape[1])
    key = ("mask", mask.blob, *plane)
    if key not in builder.rearranged:
        full = expand(mask, plane)
        groups = [(1,), (2,)] if full.shape[0] == 1 else [(0,), (1,), (2,)]
        builder.rearranged[key] = arrange(full, groups)
    return [builder.rearranged[key]]
