"""Passes that recognise activations from their parts, and fuse them into weighted layers."""

from typing import NamedTuple

import numpy as np

from ...runtime.layer import FLOAT_MAX, Layer
from ...runtime.layers.activations import Activation
from ...runtime.layers.arithmetic import Binary, BinaryOp, PReLU
from ...runtime.layers.elementwise import Clip, HardSigmoid, HardSwish, Mish, ReLU, Sigmoid, Swish
from ...runtime.layers.weighted import Quantizable, Weighted
from .affine import Affine, as_affine, scalar_op
from .editor import Editor


def prelu_to_relu(editor: Editor, layer: Layer) -> bool:
    """A PReLU whose slopes are all the same is a leaky ReLU, which can be fused."""
    if not isinstance(layer, PReLU):
        return False
    slopes = layer.weights["slope"]
    if not np.isfinite(slopes[0]) or (slopes != slopes[0]).any():
        return False
    editor.replace(layer, ReLU(layer.name, layer.inputs, layer.outputs, slope=slopes[0]))
    return True


class _Ramp(NamedTuple):
    """`height * hard_sigmoid(source, alpha, beta)`"""

    source: str
    alpha: float
    beta: float
    height: float


def _ramp(editor: Editor, blob: str) -> _Ramp | None:
    """A private blob as a HardSigmoid, or as the clipped line that exporters write for one."""
    layer = editor.private_producer(blob)
    if isinstance(layer, HardSigmoid):
        return _Ramp(layer.inputs[0], layer.alpha, layer.beta, 1)
    if not isinstance(layer, Clip) or layer.min != 0 or not 0 < layer.max < FLOAT_MAX:
        return None
    before = editor.private_producer(layer.inputs[0])
    line = as_affine(editor, before) if before else None
    # ncnn's HardSigmoid is right only for a rising line.
    if not line or not line.is_scalar or line.scale[0] <= 0:
        return None
    return _Ramp(line.source, line.scale[0] / layer.max, line.shift[0] / layer.max, layer.max)


def recognise_hard_sigmoid(editor: Editor, layer: Layer) -> bool:
    """clip(x + 3, 0, 6) / 6 and its like."""
    last = as_affine(editor, layer)
    ramp = _ramp(editor, last.source) if last else None
    if not last or not ramp:
        return False
    if not Affine(last.source, last.scale * ramp.height, last.shift).is_identity:
        return False
    gate = HardSigmoid(layer.name, [ramp.source], layer.outputs, alpha=ramp.alpha, beta=ramp.beta)
    editor.replace(layer, gate)
    return True


def recognise_swish(editor: Editor, layer: Layer) -> bool:
    """x times the sigmoid or the hard sigmoid of x."""
    if not isinstance(layer, BinaryOp) or layer.op_type != Binary.MUL or layer.with_scalar:
        return False
    name, output = layer.name, layer.outputs[0]
    for x, gate in (layer.inputs, layer.inputs[::-1]):
        sigmoid = editor.private_producer(gate)
        if isinstance(sigmoid, Sigmoid) and sigmoid.inputs == [x]:
            editor.replace(layer, Swish(name, [x], [output]))
            return True
        if (ramp := _ramp(editor, gate)) and ramp.source == x:
            swish = HardSwish(name, [x], [output], alpha=ramp.alpha, beta=ramp.beta)
            if ramp.height == 1:
                editor.replace(layer, swish)
            else:
                # This factor will usually cancel against a division that follows.
                swish.outputs = [middle := editor.new_name(f"{output}_unit")]
                factor = scalar_op(middle, middle, output, Binary.MUL, ramp.height)
                editor.replace(layer, swish, factor)
            return True
    return False


def _fused_form(layer: Layer) -> tuple[Activation, tuple[float, ...]] | None:
    match layer:
        case ReLU():
            return (Activation.LEAKY_RELU, (layer.slope,)) if layer.slope else (Activation.RELU, ())
        case Clip():
            return Activation.CLIP, (layer.min, layer.max)
        case Sigmoid():
            return Activation.SIGMOID, ()
        case Mish():
            return Activation.MISH, ()
        case HardSwish():
            return Activation.HARD_SWISH, (layer.alpha, layer.beta)
    return None


def _standalone_form(layer: Weighted, name: str, source: str, output: str) -> Layer:
    wiring, params = (name, [source], [output]), layer.activation_params
    match layer.activation_type:
        case Activation.RELU:
            return ReLU(*wiring)
        case Activation.LEAKY_RELU:
            return ReLU(*wiring, slope=params[0])
        case Activation.CLIP:
            return Clip(*wiring, min=params[0], max=params[1])
        case Activation.SIGMOID:
            return Sigmoid(*wiring)
        case Activation.MISH:
            return Mish(*wiring)
    return HardSwish(*wiring, alpha=params[0], beta=params[1])


def then_activation(editor: Editor, layer: Weighted, *steps: Layer) -> list[Layer]:
    """`steps`, which give the output of `layer`, with its fused activation as a layer after."""
    if not layer.activation_type:
        return list(steps)
    output = layer.outputs[0]
    steps[-1].outputs = [linear := editor.new_name(f"{output}_linear")]
    name = editor.new_name(f"{layer.name}_activation")
    return [*steps, _standalone_form(layer, name, linear, output)]


def fuse_activation(editor: Editor, layer: Layer) -> bool:
    form = _fused_form(layer)
    producer = editor.private_producer(layer.inputs[0]) if form else None
    if not form or not isinstance(producer, Weighted) or producer.activation_type:
        return False
    kind, params = form
    # Only ReLU gives the same before rounding to int8 as after it.
    if isinstance(producer, Quantizable) and producer.requantizes and kind != Activation.RELU:
        return False
    producer.activation_type = kind
    if params:
        producer.activation_params = params
    editor.absorb(layer, layer.inputs[0])
    return True
