"""Passes that compute a convolution by others that ncnn runs faster, or can run in int8."""

from collections.abc import Sequence
from typing import TypeGuard, TypeVar

import numpy as np

from ...runtime.compatibility.limits import PACK
from ...runtime.layer import Array, Layer
from ...runtime.layers.arithmetic import Binary, BinaryOp
from ...runtime.layers.convolution import Convolution, ConvolutionDepthWise
from ...runtime.layers.interp import Interp
from ...runtime.layers.joining import Concat, Slice
from ...runtime.layers.weighted import Weighted
from .activations import then_activation
from .affine import fits_fp16
from .editor import Editor
from .folding import has_float_weights
from .layouts import joins_channels

W = TypeVar("W", bound=Weighted)

# With fewer multiply-adds for each output than this, int8 gains less than copying the blob costs.
WORTH_A_COPY = 64
# Groups with fewer outputs are quicker in float, as one layer, than in int8 as many.
_WIDE_GROUP = 32


def is_dense(layer: Layer | None) -> TypeGuard[Convolution]:
    """Whether it is a float convolution in which each output reads every channel."""
    return type(layer) is Convolution and has_float_weights(layer)


def is_pointwise(layer: Layer | None) -> TypeGuard[Convolution]:
    if not is_dense(layer):
        return False
    return layer.kernel == layer.stride == (1, 1) and not layer.is_padded


def set_weights(layer: W, weight: Array, bias: Array | None) -> W:
    """Give the layer other weights, and the parameters that count them."""
    layer.weights = {"weight": np.ascontiguousarray(weight, np.float32)}
    layer.num_output, layer.weight_data_size = len(weight), weight.size
    layer.bias_term = bias is not None
    if bias is not None:
        layer.weights["bias"] = np.asarray(bias, np.float32)
    return layer


def bias_of(layer: Weighted) -> Array:
    return layer.weights.get("bias", np.zeros(layer.num_output, np.float32))


def without_activation(layer: W) -> W:
    del layer.activation_type, layer.activation_params
    return layer


def split_groups(editor: Editor, layer: Layer) -> bool:
    """With a multiple of 8 outputs per group, int8 is right in ncnn only if it hands on int8."""
    if not has_float_weights(layer) or not isinstance(layer, ConvolutionDepthWise):
        return False
    name, output, groups = layer.name, layer.outputs[0], layer.group
    if groups == 1 and name not in editor.options.scaled and editor.channels(layer.inputs[0]):
        editor.replace(layer, _group(layer, 0, name, layer.inputs[0], output))
        return True
    if not editor.options.for_int8 or not editor.may_restructure(layer) or groups == 1:
        return False
    filters = layer.num_output // groups
    if filters % PACK or filters < _WIDE_GROUP or layer.weights["weight"][0].size < WORTH_A_COPY:
        return False
    readers = editor.graph.consumers(output)
    if output not in editor.pinned and all(map(is_dense, readers)):
        return False
    parts = [editor.new_name(f"{name}_in{index}") for index in range(groups)]
    sizes = [layer.num_input // groups] * groups
    cut = Slice(editor.new_name(f"{name}_slice"), layer.inputs, parts, slices=sizes)
    results = [editor.new_name(f"{name}_group{index}") for index in range(groups)]
    convolutions = [
        _group(layer, index, results[index] if index else name, parts[index], results[index])
        for index in range(groups)
    ]
    join = Concat(editor.new_name(f"{name}_concat"), results, [output])
    editor.replace(layer, cut, *convolutions, join)
    return True


def _group(layer: ConvolutionDepthWise, index: int, name: str, source: str, output: str) -> Layer:
    part = Convolution(name, [source], [output])
    part.params = {key: x for key, x in layer.params.items() if key in part.declared_params}
    del part.shape_hints
    weight, bias = (
        np.split(x, layer.group)[index] for x in (layer.weights["weight"], bias_of(layer))
    )
    return set_weights(part, weight, bias if layer.bias_term else None)


def merge_serial(editor: Editor, layer: Layer) -> bool:
    """A 1x1 convolution of another that has no activation, if one in all is no more work."""
    first = editor.private_producer(layer.inputs[0]) if is_pointwise(layer) else None
    if not is_dense(layer) or not is_dense(first) or first.activation_type:
        return False
    if not editor.may_restructure(first) or not editor.may_restructure(layer):
        return False
    filters = first.weights["weight"].reshape(first.num_output, -1)
    if layer.num_input != first.num_output:
        return False
    if layer.num_output * filters.shape[1] > first.weight_data_size + layer.weight_data_size:
        return False
    mix = layer.weights["weight"].reshape(layer.num_output, -1).astype(np.float64)
    weight, bias = mix @ filters, mix @ bias_of(first) + bias_of(layer)
    if not fits_fp16(weight, bias):
        return False
    merged = editor.rewired(first, first.inputs, layer.outputs[0])
    set_weights(merged, weight.reshape(-1, *first.weight_shape[1:]), bias)
    merged.name, merged.activation_type = layer.name, layer.activation_type
    if layer.activation_params:
        merged.activation_params = layer.activation_params
    editor.replace(layer, merged)
    return True


def convolve_before_upsampling(editor: Editor, layer: Layer) -> bool:
    """A 1x1 convolution commutes with resizing, so its enlarged channels can be mixed first.

    In a feature pyramid they are joined with others, whose part of the sum is added afterwards.
    """
    if not isinstance(layer, Interp) or not _enlarges(layer):
        return False
    blob = large = layer.outputs[0]
    channels, parts = editor.channels(layer.inputs[0]), [large]
    if editor.is_private(large) and joins_channels(editor, x := editor.graph.consumers(large)[0]):
        blob, parts = x.outputs[0], list(x.inputs)
    readers = [x for x in editor.graph.consumers(blob) if is_pointwise(x)]
    if not channels or blob in editor.pinned or readers != editor.graph.consumers(blob):
        return False
    if not all(map(editor.may_restructure, readers)):
        return False
    # More channels to resize than before would cost what the smaller product saves.
    if channels < WORTH_A_COPY or sum(x.num_output for x in readers) > channels:
        return False
    index = parts.index(large)
    before, after = ([editor.channels(x) for x in xs] for xs in (parts[:index], parts[index + 1 :]))
    if all(before):
        start = sum(filter(None, before))
    elif all(after):
        start = readers[0].num_input - channels - sum(filter(None, after))
    else:
        return False
    others = parts[:index] + parts[index + 1 :]
    if len(others) > 1:
        rest = editor.new_name(f"{blob}_rest")
        editor.insert_before(editor.graph.producer(blob), Concat(rest, others, [rest]))
        others = [rest]
    for reader in readers:
        steps = _in_two_sizes(editor, reader, layer, slice(start, start + channels), others)
        editor.replace(reader, *then_activation(editor, reader, *steps))
    return True


def _enlarges(layer: Interp) -> bool:
    if len(layer.inputs) > 1 or layer.size_expr or layer.output_height or layer.output_width:
        return False
    return min(layer.height_scale, layer.width_scale) >= 2


def _in_two_sizes(
    editor: Editor, layer: Convolution, resize: Interp, part: slice, others: Sequence[str]
) -> list[Layer]:
    name, output = layer.name, layer.outputs[0]
    weight, bias = layer.weights["weight"], layer.weights.get("bias")

    def mix(source: str, suffix: str) -> Convolution:
        blob = editor.new_name(f"{name}_{suffix}")
        return without_activation(editor.rewired(layer, [source], blob))

    small = set_weights(mix(resize.inputs[0], "small"), weight[:, part], bias)
    enlarged = editor.rewired(resize, small.outputs, output)
    enlarged.name = editor.new_name(f"{name}_interp")
    if not others:
        return [small, enlarged]
    small.name, enlarged.outputs = small.outputs[0], [enlarged.name]
    large = set_weights(mix(others[0], "large"), np.delete(weight, part, axis=1), None)
    terms = [*large.outputs, *enlarged.outputs]
    total = BinaryOp(editor.new_name(f"{name}_add"), terms, [output], op_type=Binary.ADD)
    return [small, enlarged, large, total]
