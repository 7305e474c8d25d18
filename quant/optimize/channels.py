"""The pass that pads channel counts to the packs in which ncnn computes.

With 58 or 116 channels, ncnn falls back from packs of 8 to 4 or 1, and repacks wherever two counts
meet. A *region* is all the blobs that carry the same channels, from the convolutions that make
them to those that mix them again. Its makers get filters of zeros, and its mixers weights of zero.

Slices and shuffles make the place of the padding matter. So each channel is followed through the
region as it is and as it would be, and is given a new place from which it reaches the same blobs.
"""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from ...runtime.compatibility.limits import PACK
from ...runtime.layer import Array, Layer
from ...runtime.layers.arithmetic import Binary, BinaryOp, Eltwise, PReLU
from ...runtime.layers.convolution import Convolution, ConvolutionDepthWise
from ...runtime.layers.elementwise import (
    GELU,
    Clip,
    HardSigmoid,
    HardSwish,
    Mish,
    ReLU,
    Sigmoid,
    Swish,
)
from ...runtime.layers.interp import Interp
from ...runtime.layers.joining import Concat, Slice
from ...runtime.layers.pooling import Pooling
from ...runtime.layers.regions import Crop, Padding
from ...runtime.layers.shuffles import ShuffleChannel
from .convolutions import is_dense, set_weights
from .editor import Editor
from .layouts import channel_ranges, joins_channels

# The most that a count may grow. Padding on to 16, for AVX-512, measures no quicker.
_MOST_GROWTH = 1 / 3
# They give finite values for zeros, so that a weight of zero cancels them.
_ACTIVATIONS = (ReLU, Clip, Sigmoid, Swish, Mish, HardSigmoid, HardSwish, GELU)
_PADDING = -1


class _Region(NamedTuple):
    makers: list[Convolution]
    # In running order.
    carriers: list[Layer]
    mixers: list[Convolution]


def _padded_count(count: int) -> int:
    missing = -count % PACK
    return count + missing if missing <= count * _MOST_GROWTH else count


def pad_channels(editor: Editor, layer: Layer) -> bool:
    if not is_dense(layer) or _padded_count(layer.num_output) == layer.num_output:
        return False
    region = None if layer in editor.visited else _region(editor, layer)
    if not region:
        return False
    counts = {x: _padded_count(x.num_output) for x in region.makers}
    places = _places(region, counts)
    if not places:
        return False
    _widen(editor, region, places)
    return True


def _carries(editor: Editor, layer: Layer) -> bool:
    """Whether each channel that it gives comes from one channel of each input, or of one."""
    match layer:
        case ConvolutionDepthWise():
            return layer.has_stored_weight and layer.is_depthwise and not layer.is_int8
        case BinaryOp():
            return layer.op_type in (Binary.ADD, Binary.SUB, Binary.MUL)
        case Pooling():
            return not layer.global_pooling
        case Padding():
            return not (layer.front or layer.behind or layer.per_channel_pad_data_size)
        case Interp() | Crop():
            return len(layer.inputs) == 1
        case Eltwise() | PReLU() | ShuffleChannel() | Slice():
            return True
    return isinstance(layer, _ACTIVATIONS) or joins_channels(editor, layer)


def _region(editor: Editor, maker: Convolution) -> _Region | None:
    """The region of the maker's output, unless something else than its layers sees a blob of it."""
    graph = editor.graph
    blobs = set(pending := list(maker.outputs))
    makers: set[Convolution] = set()
    mixers: set[Convolution] = set()
    carriers: set[Layer] = set()
    is_closed = True
    while pending:
        blob = pending.pop()
        producer, readers = graph.producer(blob), graph.consumers(blob)
        is_closed &= blob not in editor.pinned and len(editor.shape(blob)) == 3
        if is_dense(producer):
            makers.add(producer)
        mixers.update(x for x in readers if is_dense(x))
        for layer in (producer, *readers):
            is_closed &= layer.name not in editor.options.scaled
            if is_dense(layer) or layer in carriers:
                continue
            if not _carries(editor, layer):
                is_closed = False
                continue
            carriers.add(layer)
            pending += {*layer.inputs, *layer.outputs} - blobs
            blobs.update(layer.inputs, layer.outputs)
    editor.visited.update(makers)
    if not is_closed:
        return None
    return _Region(editor.in_order(makers), editor.in_order(carriers), editor.in_order(mixers))


def _follow(
    region: _Region, made: Mapping[str, Array], before: Mapping[str, Array] | None = None
) -> dict[str, Array] | None:
    """The labels of each blob's channels, from those of the makers. A sum has its first term's.

    With the labels from `before` the padding, cuts move in proportion. None if one cannot.
    """
    labels = dict(made)
    for layer in region.carriers:
        x, *others = (labels[blob] for blob in layer.inputs)
        if isinstance(layer, Slice | Crop):
            count = len(before[layer.inputs[0]]) if before else len(x)
            cuts = np.array([part[1:] for part in channel_ranges(layer, count)]) * len(x)
            if not cuts.size or (cuts % count).any():
                return None
            results = [x[start:stop] for start, stop in cuts // count]
        elif isinstance(layer, ShuffleChannel):
            if len(x) % layer.group:
                return None
            results = [_shuffled(layer, x)]
        elif isinstance(layer, BinaryOp | Eltwise):
            if any(len(other) != len(x) for other in others):
                return None
            results = [x]
        else:
            results = [np.concatenate([x, *others])]
        labels.update(zip(layer.outputs, results, strict=True))
    return labels


def _numbered(counts: Mapping[Convolution, int]) -> dict[str, Array]:
    numbers = np.split(np.arange(sum(counts.values())), np.cumsum(list(counts.values()))[:-1])
    return {maker.outputs[0]: x for maker, x in zip(counts, numbers, strict=True)}


def _routes(labels: Mapping[str, Array]) -> dict[int, tuple[str, ...]]:
    """The blobs that each channel reaches."""
    blobs = defaultdict(list)
    for blob, values in labels.items():
        for label in values.tolist():
            blobs[label].append(blob)
    return {label: tuple(route) for label, route in sorted(blobs.items())}


def _places(region: _Region, counts: Mapping[Convolution, int]) -> dict[str, Array] | None:
    """For each blob, which of its channels each of the padded blob's is, or `_PADDING`."""
    old = _follow(region, _numbered({x: x.num_output for x in region.makers}))
    new = _follow(region, _numbered(counts), old) if old else None
    if not old or not new or any(len(old[x.inputs[0]]) != x.num_input for x in region.mixers):
        return None
    free = defaultdict(list)
    for slot, route in _routes(new).items():
        free[route].append(slot)
    holds = {}
    for label, route in _routes(old).items():
        if not free[route]:
            return None
        holds[free[route].pop(0)] = label
    made = {}
    for maker in region.makers:
        blob = maker.outputs[0]
        first = old[blob][0]
        made[blob] = np.array([holds[x] - first if x in holds else _PADDING for x in new[blob]])
    return _carried(region, made)


def _carried(region: _Region, made: Mapping[str, Array]) -> dict[str, Array] | None:
    """The places in every blob, from those of the makers. None if a layer would mix them up."""
    places = dict(made)
    for layer in region.carriers:
        inputs = [places[blob] for blob in layer.inputs]
        x, count = inputs[0], _count(inputs[0])
        if isinstance(layer, Slice | Crop):
            results = []
            for _, start, stop in channel_ranges(layer, count):
                part = x[start * len(x) // count : stop * len(x) // count]
                if sorted(part[part != _PADDING]) != list(range(start, stop)):
                    return None
                results.append(_renumbered(part, np.arange(count) - start))
        elif isinstance(layer, ShuffleChannel):
            moves = np.argsort(_shuffled(layer, np.arange(count)))
            results = [_renumbered(_shuffled(layer, x), moves)]
        elif isinstance(layer, Concat):
            starts = np.cumsum([0, *map(_count, inputs[:-1])])
            parts = zip(inputs, starts, strict=True)
            results = [np.concatenate([_renumbered(p, np.arange(len(p)) + n) for p, n in parts])]
        elif all(np.array_equal(x, other) for other in inputs):
            results = [x]
        else:
            return None
        places.update(zip(layer.outputs, results, strict=True))
    return places


def _count(places: Array) -> int:
    return int(places.max()) + 1


def _renumbered(places: Array, numbers: Array) -> Array:
    return np.where(places == _PADDING, _PADDING, numbers[places])


def _shuffled(layer: ShuffleChannel, labels: Array) -> Array:
    return layer.forward(labels.reshape(-1, 1, 1)).ravel()


def _spread(values: Array, places: Array, axis: int = 0) -> Array:
    """`values` at their new places along an axis, with zeros between."""
    zeros = np.zeros_like(values.take([0], axis))
    return np.concatenate([values, zeros], axis).take(places, axis)


def _widen(editor: Editor, region: _Region, places: Mapping[str, Array]) -> None:
    for layer in (*region.makers, *region.carriers):
        made = places[layer.outputs[0]]
        if isinstance(layer, Convolution):
            bias = _spread(layer.weights["bias"], made) if layer.bias_term else None
            set_weights(layer, _spread(layer.weights["weight"], made), bias)
        if isinstance(layer, ConvolutionDepthWise):
            layer.group = len(made)
        elif isinstance(layer, PReLU) and layer.num_slope > 1:
            layer.weights["slope"], layer.num_slope = (
                _spread(layer.weights["slope"], made),
                len(made),
            )
        elif isinstance(layer, Slice):
            layer.slices = [len(places[blob]) for blob in layer.outputs]
            del layer.indices
        elif isinstance(layer, Crop):
            whole = places[layer.inputs[0]]
            count = _count(whole)
            (part,) = channel_ranges(layer, count)
            layer.starts, layer.ends = ([cut * len(whole) // count] for cut in part[1:])
    for mixer in region.mixers:
        weight = _spread(mixer.weights["weight"], places[mixer.inputs[0]], axis=1)
        set_weights(mixer, weight, mixer.weights.get("bias"))
    for layer in (*region.makers, *region.carriers):
        del layer.shape_hints
    for blob, held in places.items():
        if not np.array_equal(held, np.arange(len(held))):
            editor.graph.rename_blob(blob, editor.new_name(f"{blob}_padded"))
