"""Passes that trade a convolution's window for channels, where ncnn has no quick kernel for it."""

import math
from collections.abc import Sequence

import numpy as np

from ...runtime.layer import Array, Layer
from ...runtime.layers.convolution import Convolution
from ...runtime.layers.deconvolution import Deconvolution
from ...runtime.layers.geometry import Pads
from ...runtime.layers.regions import Crop, Padding
from ...runtime.layers.shapes import Permute, Reshape
from ...runtime.layers.shuffles import PixelShuffle, Reorg
from .convolutions import WORTH_A_COPY, is_dense, set_weights, without_activation
from .editor import Editor

# As many channels as a picture has.
_FEW_CHANNELS = 4
# From this side on, gathering a window costs more than two passes over the image.
_LARGE_KERNEL = 5
_NO_PADS = (0, 0)


def deconvolution_to_convolution(editor: Editor, layer: Layer) -> bool:
    """Each position within a stride has its own taps. A convolution gives them all as channels."""
    if type(layer) is not Deconvolution or not layer.has_stored_weight:
        return False
    (rows, columns), name = layer.stride, layer.name
    is_sequence = rows == 1 and editor.shape(layer.outputs[0])[1] == 1
    if layer.dilation != (1, 1) or any(layer.output_size) or min(map(min, layer.pads)) < 0:
        return False
    if (rows != columns and not is_sequence) or not editor.may_restructure(layer):
        return False
    weight = _phase_weights(layer.weights["weight"], layer.stride)
    if columns > 1 and not (editor.options.for_int8 and weight[0].size >= WORTH_A_COPY):
        return False
    geometry = zip(layer.kernel, layer.stride, layer.pads, layer.output_pads, strict=True)
    borders = [_phase_border(*axis) for axis in geometry]
    pads, cuts = tuple(x for x, _ in borders), tuple(x for _, x in borders)
    bias = np.repeat(layer.weights["bias"], rows * columns) if layer.bias_term else None
    convolution = set_weights(Convolution(name, layer.inputs), weight, bias)
    convolution.kernel_h, convolution.kernel_w = weight.shape[2:]
    convolution.activation_type = layer.activation_type
    if layer.activation_params:
        convolution.activation_params = layer.activation_params
    _set_pads(convolution, pads)
    steps: list[Layer] = [convolution]
    if rows > 1:
        steps.append(PixelShuffle("", upscale_factor=rows))
    elif columns > 1:
        steps.append(Reshape("", w=-1, h=columns, c=layer.num_output))
        steps.append(Permute("", order_type=1))
        steps.append(Reshape("", w=-1, h=1, c=layer.num_output))
    if any(map(any, cuts)):
        ends = [-cut if cut else np.iinfo(np.int32).max for _, cut in cuts]
        steps.append(Crop("", starts=[cut for cut, _ in cuts], ends=ends, axes=[1, 2]))
    editor.replace(layer, *_chained(editor, layer, steps))
    return True


def _phase_weights(weight: Array, stride: Sequence[int]) -> Array:
    """(outputs x rows x columns of a stride, inputs, taps down, taps across)"""
    missing = [(0, -size % step) for size, step in zip(weight.shape[2:], stride, strict=True)]
    whole = np.pad(weight, [(0, 0), (0, 0), *missing])
    outputs, inputs, height, _ = whole.shape
    taps = whole.reshape(outputs, inputs, height // stride[0], stride[0], -1, stride[1])
    phases = taps[:, :, ::-1, :, ::-1].transpose(0, 3, 5, 1, 2, 4)
    return phases.reshape(-1, *phases.shape[3:])


def _phase_border(
    kernel: int, stride: int, cut: tuple[int, int], output_pad: int
) -> tuple[tuple[int, int], tuple[int, int]]:
    """The convolution's pads on one axis, and what is then left to cut off its shuffled result."""
    full = math.ceil(kernel / stride) - 1
    surplus = (cut[0], cut[1] + -kernel % stride - output_pad)
    before, after = (max(full - size // stride, 0) for size in surplus)
    left = (surplus[0] - (full - before) * stride, surplus[1] - (full - after) * stride)
    return (before, after), left


def space_to_depth(editor: Editor, layer: Layer) -> bool:
    """A 6x6 or 5x5 stem of stride 2, as in YOLOv5, is a 3x3 one of the picture's 2x2 blocks."""
    if not is_dense(layer) or not _has_plain_border(editor, layer):
        return False
    if layer.num_input > _FEW_CHANNELS:
        return False
    if layer.stride != (2, 2) or layer.dilation != (1, 1) or not set(layer.kernel) <= {5, 6}:
        return False
    (top, bottom), (left, right) = layer.pads
    # A sixth row or column of zero weights needs one more of the border to lie on.
    down, across = (6 - size for size in layer.kernel)
    border = Padding("", top=top, bottom=bottom + down, left=left, right=right + across)
    weight = np.pad(layer.weights["weight"], [_NO_PADS, _NO_PADS, (0, down), (0, across)])
    blocks = weight.reshape(len(weight), -1, 3, 2, 3, 2).transpose(0, 1, 3, 5, 2, 4)
    small = editor.rewired(layer, layer.inputs, layer.outputs[0])
    small.kernel_h = small.kernel_w = 3
    small.stride_h = small.stride_w = 1
    _set_pads(small, (_NO_PADS, _NO_PADS))
    set_weights(small, blocks.reshape(len(weight), -1, 3, 3), layer.weights.get("bias"))
    editor.replace(layer, *_chained(editor, layer, [border, Reorg("", stride=2), small]))
    return True


def separate_columns(editor: Editor, layer: Layer) -> bool:
    """A large kernel with few outputs, as ends an image generator, is spent on gathering windows.

    So one convolution gives each column of the kernel as a channel, and another adds them up.
    """
    if not is_dense(layer) or not _has_plain_border(editor, layer):
        return False
    if min(layer.kernel) < _LARGE_KERNEL:
        return False
    outputs, inputs, height, width = layer.weight_shape
    if outputs > _FEW_CHANNELS or inputs < outputs * width:
        return False
    columns = without_activation(editor.rewired(layer, layer.inputs, layer.outputs[0]))
    # These would follow the width's if they were not stated.
    columns.kernel_h, columns.stride_h = height, layer.stride_h
    columns.dilation_h = layer.dilation_h
    columns.kernel_w = columns.stride_w = columns.dilation_w = 1
    _set_pads(columns, (layer.pads[0], _NO_PADS))
    weight = layer.weights["weight"].transpose(0, 3, 1, 2).reshape(-1, inputs, height, 1)
    set_weights(columns, weight, None)
    total = editor.rewired(layer, layer.inputs, layer.outputs[0])
    total.name = editor.new_name(f"{layer.name}_sum")
    total.kernel_h = total.stride_h = total.dilation_h = 1
    _set_pads(total, (_NO_PADS, layer.pads[1]))
    picks = np.eye(outputs * width).reshape(outputs, width, -1, 1).transpose(0, 2, 3, 1)
    set_weights(total, picks, layer.weights.get("bias"))
    editor.replace(layer, *_chained(editor, layer, [columns, total]))
    return True


def _has_plain_border(editor: Editor, layer: Convolution) -> bool:
    """Whether the convolution reads an image with stated pads of zeros, and may be taken apart."""
    if not editor.may_restructure(layer) or len(editor.shape(layer.inputs[0])) != 3:
        return False
    return not layer.pad_value and min(map(min, layer.pads)) >= 0


def _set_pads(layer: Convolution, pads: Pads) -> None:
    (layer.pad_top, layer.pad_bottom), (layer.pad_left, layer.pad_right) = pads


def _chained(editor: Editor, old: Layer, steps: Sequence[Layer]) -> Sequence[Layer]:
    """Wire the steps one after another, from the input of `old` to its output."""
    source = old.inputs[0]
    for step in steps:
        step.name = step.name or editor.new_name(f"{old.name}_{step.type_name.lower()}")
        output = old.outputs[0] if step is steps[-1] else editor.new_name(f"{step.name}_out")
        step.inputs, step.outputs, source = [source], [output], output
    return steps
