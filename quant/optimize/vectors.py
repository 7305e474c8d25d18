"""Passes that turn images of one pixel into vectors, as in squeeze-and-excitation blocks."""

from ...runtime.layer import Layer
from ...runtime.layers.arithmetic import BinaryOp, PReLU, Scale
from ...runtime.layers.convolution import Convolution, InnerProduct
from ...runtime.layers.elementwise import Elementwise
from ...runtime.layers.normalization import BatchNorm
from ...runtime.layers.pooling import Pooling
from ...runtime.layers.reduction import Reduce, Reduction
from ...runtime.layers.shapes import Flatten, Reshape
from .editor import Editor
from .folding import has_float_weights
from .layouts import has_fixed_shape

_POOLING_TYPES: dict[int, int] = {Reduce.MEAN: Pooling.AVERAGE, Reduce.MAX: Pooling.MAX}


def reduction_to_pooling(editor: Editor, layer: Layer) -> bool:
    """The mean or the maximum over height and width, in one Reduction or in two."""
    if not isinstance(layer, Reduction) or layer.operation not in _POOLING_TYPES:
        return False
    first = editor.private_producer(layer.inputs[0])
    if isinstance(first, Reduction) and first.operation == layer.operation:
        steps = [first, layer]
    else:
        steps = [layer]
    source = steps[0].inputs[0]
    if len(editor.shape(source)) != 3 or any(step.coeff != 1 for step in steps):
        return False
    # Follow the axes through the steps. One that was reduced but kept becomes "1".
    axes = "chw"
    for step in steps:
        reduced = step.reduced_axes(len(axes))
        mark = "1" if step.keepdims else ""
        axes = "".join(mark if axis in reduced else name for axis, name in enumerate(axes)) or "1"
    if axes != "c" and (axes != "c11" or not _make_vector(editor, layer.outputs[0])):
        return False
    pooling = Pooling(layer.name, [source], layer.outputs, global_pooling=1)
    pooling.pooling_type = _POOLING_TYPES[layer.operation]
    editor.replace(layer, pooling)
    return True


def drop_pixel_reshape(editor: Editor, layer: Layer) -> bool:
    """A Reshape of a vector to (c, 1, 1), where a vector would do."""
    if not has_fixed_shape(layer):
        return False
    source = layer.inputs[0]
    if layer.stated_shape[1:] != (1, 1) or len(x := editor.shape(source)) != 1:
        return False
    return _make_vector(editor, layer.outputs[0], x[0]) and editor.bypass(layer, source)


def _make_vector(editor: Editor, blob: str, channels: int | None = None) -> bool:
    """Prepare for the (c, 1, 1) blob to become (c,), if no result would change its shape."""
    pending, passed = [(blob, channels or (*editor.shape(blob), None)[0])], []
    while pending:
        blob, channels = pending.pop()
        if blob in editor.pinned:
            return False
        for reader in editor.graph.consumers(blob):
            if _keeps_pixel(reader):
                count = reader.num_output if isinstance(reader, Convolution) else channels
                pending.append((reader.outputs[0], count))
                passed.append(reader)
            elif not _ignores_shape(editor, reader, blob, channels):
                return False
    for layer in passed:
        del layer.shape_hints
    return True


def _keeps_pixel(layer: Layer) -> bool:
    """Whether a vector gives a vector of the values that one pixel would give."""
    if isinstance(layer, Convolution):
        return max(map(max, layer.pads)) <= 0 and layer.is_pointwise and has_float_weights(layer)
    kinds = (Elementwise, BinaryOp, BatchNorm, Scale, PReLU)
    return isinstance(layer, kinds) and len(layer.inputs) == 1


def _ignores_shape(editor: Editor, layer: Layer, blob: str, channels: int | None) -> bool:
    if isinstance(layer, BinaryOp):
        # ncnn lays a vector along the channels only if it has their length. The other side must
        # be a real image, since it would not stay (c, 1, 1) if it came from this blob too.
        other = layer.inputs[layer.inputs[0] == blob]
        x = editor.shape(other)
        is_image = len(x) == 3 and not _descends_from_pixel(editor, other)
        return is_image and channels is not None and x[0] == channels
    if isinstance(layer, Reshape):
        return has_fixed_shape(layer)
    return isinstance(layer, Flatten | InnerProduct)


def _descends_from_pixel(editor: Editor, blob: str) -> bool:
    while _keeps_pixel(layer := editor.graph.producer(blob)):
        blob = layer.inputs[0]
    return editor.shape(blob)[1:] == (1, 1)


def convolution_to_inner_product(editor: Editor, layer: Layer) -> bool:
    """A 1x1 convolution of a vector. ncnn would build this InnerProduct anew on each run."""
    if not isinstance(layer, Convolution) or layer.is_int8 or not layer.is_pointwise:
        return False
    if len(editor.shape(layer.outputs[0])) != 1:
        return False
    weights = layer.weights | {"weight": layer.weights["weight"].reshape(layer.num_output, -1)}
    product = InnerProduct(layer.name, layer.inputs, layer.outputs, weights)
    for name in ("num_output", "bias_term", "weight_data_size", "activation_type"):
        setattr(product, name, getattr(layer, name))
    if layer.activation_params:
        product.activation_params = layer.activation_params
    editor.replace(layer, product)
    return True
