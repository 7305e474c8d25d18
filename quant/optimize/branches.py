"""Passes that merge convolutions which read the same blob."""

from typing import NamedTuple

import numpy as np

from ...runtime.compatibility.limits import PACK
from ...runtime.layer import Array, Layer, Passes
from ...runtime.layers.convolution import Convolution
from .activations import then_activation
from .affine import as_affine, fits_fp16
from .convolutions import bias_of, is_dense, set_weights, without_activation
from .editor import Editor
from .folding import has_float_weights
from .layouts import ChannelRange, channel_crop

# Siblings share the work on their windows, but their outputs must be copied apart. That pays if a
# window has this many times as many values as they give.
_WINDOW_TO_OUTPUTS = 4


def merge_siblings(editor: Editor, layer: Layer) -> bool:
    """Convolutions of one blob with one window, as in a detector's heads, become one and Crops."""
    if not is_dense(layer) or not editor.may_restructure(layer):
        return False
    source = layer.inputs[0]
    siblings = [
        x
        for x in editor.graph.consumers(source)
        if is_dense(x) and editor.may_restructure(x) and _window(x) == _window(layer)
    ]
    outputs = sum(x.num_output for x in siblings)
    if len(siblings) < 2 or len(editor.shape(source)) != 3:
        return False
    if layer.weights["weight"][0].size < _WINDOW_TO_OUTPUTS * outputs:
        return False
    siblings = editor.in_order(siblings)
    first = siblings[0]
    # A Crop is a plain copy only where it starts on a whole pack.
    siblings.sort(key=lambda x: -np.gcd(x.num_output, 2 * PACK))
    blob = editor.new_name(f"{layer.name}_merged")
    merged = without_activation(editor.rewired(layer, [source], blob))
    weight = np.concatenate([x.weights["weight"] for x in siblings])
    set_weights(merged, weight, np.concatenate([bias_of(x) for x in siblings]))
    editor.insert_before(first, merged)
    start = 0
    for sibling in siblings:
        part = ChannelRange(blob, start, start := start + sibling.num_output)
        crop = channel_crop(editor.new_name(f"{sibling.name}_part"), part, sibling.outputs[0])
        editor.replace(sibling, *then_activation(editor, sibling, crop))
    return True


def _window(layer: Convolution) -> tuple[object, ...]:
    geometry = (layer.stride, layer.dilation, layer.pads, layer.pad_value)
    return (layer.weight_shape[1:], *geometry, layer.feature_mask)


class _Branch(NamedTuple):
    """A term of a sum as a convolution, with the pads that it has."""

    weight: Array
    bias: Array
    pads: tuple[tuple[int, int], ...]


def merge_parallel(editor: Editor, layer: Layer) -> bool:
    """The sum of a convolution and a smaller one, a BatchNorm or the blob itself, as in RepVGG."""
    if Passes.SUM not in layer.passes or len(layer.inputs) != 2:
        return False
    for main_blob, other in (layer.inputs, layer.inputs[::-1]):
        main = editor.private_producer(main_blob)
        if not _is_linear(editor, main) or len(editor.shape(main_blob)) != 3:
            continue
        assert isinstance(main, Convolution)
        branch = _as_branch(editor, other, main)
        weight = _placed(branch, main) if branch else None
        if not branch or weight is None:
            continue
        weight, bias = weight + main.weights["weight"], branch.bias + bias_of(main)
        if fits_fp16(weight, bias):
            merged = editor.rewired(main, main.inputs, layer.outputs[0])
            editor.replace(layer, set_weights(merged, weight, bias))
            return True
    return False


def _is_linear(editor: Editor, layer: Layer | None) -> bool:
    if not has_float_weights(layer) or not isinstance(layer, Convolution):
        return False
    is_plain = not layer.activation_type and not layer.pad_value and layer.dilation == (1, 1)
    return is_plain and min(map(min, layer.pads)) >= 0 and editor.may_restructure(layer)


def _as_branch(editor: Editor, blob: str, main: Convolution) -> _Branch | None:
    source, layer = main.inputs[0], editor.private_producer(blob)
    if isinstance(layer, Convolution) and layer.inputs == [source] and _is_linear(editor, layer):
        alike = (layer.stride, layer.weight_shape[:2]) == (main.stride, main.weight_shape[:2])
        return _Branch(layer.weights["weight"], bias_of(layer), layer.pads) if alike else None
    # In int8 the sum would lose its one exact term, and the filters their resolution.
    if editor.options.for_int8 or main.stride != (1, 1) or main.num_input != main.num_output:
        return None
    channels, per_group = main.weight_shape[:2]
    identity = np.tile(np.eye(per_group), (main.groups, 1)).reshape(channels, per_group, 1, 1)
    no_pads = ((0, 0), (0, 0))
    if blob == source:
        return _Branch(identity, np.zeros(channels), no_pads)
    affine = as_affine(editor, layer) if layer else None
    if not affine or affine.source != source or affine.scale.size not in (1, channels):
        return None
    return _Branch(identity * affine.scale.reshape(-1, 1, 1, 1), affine.shift, no_pads)


def _placed(branch: _Branch, main: Convolution) -> Array | None:
    """The branch's weights within the kernel of `main`, if its windows lie there at every size."""
    margins = np.subtract(main.pads, branch.pads)
    if margins.min() < 0 or tuple(margins.sum(axis=1) + branch.weight.shape[2:]) != main.kernel:
        return None
    return np.pad(branch.weight, [(0, 0), (0, 0), *margins])
