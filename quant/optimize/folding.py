"""Passes that move scales, shifts and padding into the weights and parameters of a neighbour."""

from typing import TypeGuard

import numpy as np

from ...runtime.layer import Array, Layer
from ...runtime.layers.activations import Activation
from ...runtime.layers.convolution import Convolution, InnerProduct
from ...runtime.layers.regions import Padding
from ...runtime.layers.weighted import Quantizable, Weighted, per_channel
from .affine import Affine, affine_layers, as_affine, fits_float32
from .editor import Editor
from .outlines import Outline

# A blob has one int8 scale. Scales before a layer that differ by more than this are evening out
# its channels, and stay.
_WIDEST_SPREAD = 4
# A scale before a layer that is this far from 1 could push its weights out of fp16's range.
_FARTHEST_SCALE = 1024


def has_float_weights(layer: Layer | None) -> TypeGuard[Weighted]:
    is_int8 = isinstance(layer, Quantizable) and layer.int8_scale_term
    return isinstance(layer, Weighted) and layer.has_stored_weight and not is_int8


def _set_weights(layer: Weighted, weight: Array, bias: Array) -> None:
    layer.weights["weight"] = weight.astype(np.float32)
    if layer.bias_term or bias.any():
        layer.bias_term = 1
        layer.weights["bias"] = np.full(layer.num_output, bias, np.float32)


def fold_into_producer(editor: Editor, layer: Layer) -> bool:
    """BatchNorm, Scale, Mul, Add and their like, after a convolution or an inner product."""
    affine = as_affine(editor, layer)
    producer = editor.private_producer(affine.source) if affine else None
    if not affine or not has_float_weights(producer) or producer.activation_type != Activation.NONE:
        return False
    if not affine.is_scalar:
        # On a matrix, an inner product's outputs are the columns, but the channels are the rows.
        on_rows = isinstance(producer, InnerProduct) and len(editor.outline(affine.source)) != 1
        if on_rows or affine.scale.size != producer.num_output:
            return False
    weight = producer.weights["weight"]
    weight = weight * per_channel(affine.scale, weight.ndim)
    bias = producer.weights.get("bias", 0) * affine.scale + affine.shift
    if not fits_float32(weight, bias):
        return False
    _set_weights(producer, weight, bias)
    editor.absorb(layer, affine.source)
    return True


def fold_into_consumers(editor: Editor, layer: Layer) -> bool:
    """The same layers before convolutions or inner products, where all readers can take them."""
    affine = as_affine(editor, layer)
    if not affine or layer.outputs[0] in editor.pinned:
        return False
    low, high = np.abs(affine.scale).min(), np.abs(affine.scale).max()
    if high > low * _WIDEST_SPREAD or not 1 / _FARTHEST_SCALE <= low <= _FARTHEST_SCALE:
        return False
    readers = editor.graph.consumers(layer.outputs[0])
    x = editor.outline(affine.source)
    takers = [reader for reader in readers if _takes_affine(reader, affine, x)]
    if len(takers) != len(readers):
        return False
    folded = [_weights_after(affine, taker) for taker in takers]
    if not all(fits_float32(*arrays) for arrays in folded):
        return False
    for taker, arrays in zip(takers, folded, strict=True):
        _set_weights(taker, *arrays)
    return editor.bypass(layer, affine.source)


def _takes_affine(layer: Layer, affine: Affine, x: Outline) -> TypeGuard[Weighted]:
    if not has_float_weights(layer):
        return False
    if isinstance(layer, InnerProduct):
        by_channel = len(x) not in (0, 2) and layer.num_input % affine.scale.size == 0
        return affine.is_scalar or by_channel
    if not isinstance(layer, Convolution) or affine.scale.size not in (1, layer.num_input):
        return False
    # The border would have to be shifted too, and int8 can pad only with zero.
    return not any(map(any, layer.pads)) or not (affine.shifts or layer.pad_value)


def _weights_after(affine: Affine, layer: Weighted) -> tuple[Array, Array]:
    """The weight and the bias with which `layer` does the work of `affine` too."""
    groups = 1 if affine.is_scalar else layer.groups
    scale, shift = (term.reshape(groups, 1, -1, 1) for term in (affine.scale, affine.shift))
    weight = layer.weights["weight"].reshape(groups, layer.num_output // groups, scale.shape[2], -1)
    bias = (weight * shift).sum(axis=(2, 3)).ravel() + layer.weights.get("bias", 0)
    return (weight * scale).reshape(layer.weight_shape), bias


def merge_chain(editor: Editor, layer: Layer) -> bool:
    """Several scales and shifts in a row become one layer, or two if the channels are unknown."""
    affine, length = as_affine(editor, layer), 1
    if not affine:
        return False
    while (producer := editor.private_producer(affine.source)) and (
        earlier := as_affine(editor, producer)
    ):
        if len({earlier.scale.size, affine.scale.size} - {1}) > 1:
            return False
        affine, length = earlier.then(affine), length + 1
        if not fits_float32(affine.scale, affine.shift):
            return False
    layers = affine_layers(editor, affine, layer)
    if len(layers) >= length:
        return False
    editor.replace(layer, *layers)
    return True


def fold_padding(editor: Editor, layer: Layer) -> bool:
    """A border of zeros before a convolution. Other values would be wrong once it is int8."""
    if not isinstance(layer, Convolution) or layer.pad_value or min(map(min, layer.pads)) < 0:
        return False
    padding = editor.private_producer(layer.inputs[0])
    if not isinstance(padding, Padding) or padding.type != Padding.CONSTANT:
        return False
    if padding.value or padding.per_channel_pad_data_size or padding.front or padding.behind:
        return False
    if len(editor.outline(padding.inputs[0])) == 1:
        return False
    (top, bottom), (left, right) = layer.pads
    layer.pad_top, layer.pad_bottom = top + padding.top, bottom + padding.bottom
    layer.pad_left, layer.pad_right = left + padding.left, right + padding.right
    return editor.bypass(padding, padding.inputs[0])
