"""Passes that move scales, shifts and padding into the weights and parameters of a neighbour."""

from collections.abc import Callable, Sequence
from typing import TypeGuard

import numpy as np

from ...runtime.layer import Layer, PartialShape
from ...runtime.layers.activations import Activation
from ...runtime.layers.affine import fold_after, fold_before
from ...runtime.layers.arithmetic import Scale
from ...runtime.layers.convolution import Convolution, InnerProduct
from ...runtime.layers.normalization import BatchNorm
from ...runtime.layers.regions import Padding
from ...runtime.layers.weighted import Weighted
from .affine import Affine, affine_layers, as_affine, fits_fp16
from .editor import Editor

# A blob has one int8 scale. Scales before a layer that differ by more than this are evening out
# its channels, and stay.
_WIDEST_SPREAD = 4
# A scale before a layer that is this far from 1 could push its weights out of fp16's range.
_FARTHEST_SCALE = 1024


def has_float_weights(layer: Layer | None) -> TypeGuard[Weighted]:
    return isinstance(layer, Weighted) and layer.has_stored_weight and not layer.is_int8


def fold_weights(layers: Sequence[Weighted], fold: Callable[..., None], affine: Affine) -> bool:
    """Fold into all of the layers, or into none if fp16 could not hold the new weights."""
    copies = [layer.copy() for layer in layers]
    with np.errstate(over="ignore"):
        for copy in copies:
            fold(copy, affine.scale, affine.shift)
    if not all(fits_fp16(x.weights["weight"], *x.weights.values()) for x in copies):
        return False
    for layer, copy in zip(layers, copies, strict=True):
        layer.params, layer.weights = copy.params, copy.weights
    return True


def fold_into_producer(editor: Editor, layer: Layer) -> bool:
    """BatchNorm, Scale, Mul, Add and their like, after a convolution or an inner product."""
    affine = as_affine(editor, layer)
    producer = editor.private_producer(affine.source) if affine else None
    if not affine or not has_float_weights(producer) or producer.activation_type != Activation.NONE:
        return False
    if not affine.is_scalar:
        # On a matrix, an inner product's outputs are the columns, but the channels are the rows.
        on_rows = isinstance(producer, InnerProduct) and len(editor.shape(affine.source)) != 1
        if on_rows or affine.scale.size != producer.num_output:
            return False
        # The filters of a group share one stored scale, which could not follow them all.
        if producer.name in editor.options.scaled and producer.groups not in (
            1,
            producer.num_output,
        ):
            return False
    if not fold_weights([producer], fold_after, affine):
        return False
    editor.absorb(layer, affine.source)
    return True


def is_mild(affine: Affine) -> bool:
    """Whether the layer after it is no worse off for taking it in."""
    low, high = np.abs(affine.scale).min(), np.abs(affine.scale).max()
    return bool(high <= low * _WIDEST_SPREAD and 1 / _FARTHEST_SCALE <= low <= _FARTHEST_SCALE)


def fold_into_consumers(editor: Editor, layer: Layer) -> bool:
    """The same layers before convolutions or inner products, where all readers can take them."""
    affine = as_affine(editor, layer)
    if not affine or layer.outputs[0] in editor.pinned or not is_mild(affine):
        return False
    readers = editor.graph.consumers(layer.outputs[0])
    if any(reader.name in editor.options.scaled for reader in readers):
        return False
    x = editor.shape(affine.source)
    takers = [reader for reader in readers if _takes_affine(reader, affine, x)]
    if len(takers) != len(readers) or not fold_weights(takers, fold_before, affine):
        return False
    return editor.bypass(layer, affine.source)


def _takes_affine(layer: Layer, affine: Affine, x: PartialShape) -> TypeGuard[Weighted]:
    if not has_float_weights(layer):
        return False
    if isinstance(layer, InnerProduct):
        by_channel = len(x) not in (0, 2) and layer.num_input % affine.scale.size == 0
        return affine.is_scalar or by_channel
    if not isinstance(layer, Convolution) or affine.scale.size not in (1, layer.num_input):
        return False
    # The border would have to be shifted too, and int8 can pad only with zero.
    return not any(map(any, layer.pads)) or not (affine.shifts or layer.pad_value)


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
        if not fits_fp16(affine.scale, affine.shift):
            return False
    layers = affine_layers(editor, affine, layer)
    if len(layers) >= length:
        return False
    editor.replace(layer, *layers)
    return True


def scale_to_batch_norm(editor: Editor, layer: Layer) -> bool:
    """On ARM, Scale has no fp16 kernel and BatchNorm has. Releases of 2024 misrun Scale there."""
    if not isinstance(layer, Scale) or not layer.weights:
        return False
    terms = layer.weights["scale"], layer.weights.get("bias")
    editor.replace(layer, BatchNorm.scaling(layer.name, layer.inputs, layer.outputs, *terms))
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
    if len(editor.shape(padding.inputs[0])) == 1:
        return False
    (top, bottom), (left, right) = layer.pads
    layer.pad_top, layer.pad_bottom = top + padding.top, bottom + padding.bottom
    layer.pad_left, layer.pad_right = left + padding.left, right + padding.right
    return editor.bypass(padding, padding.inputs[0])
