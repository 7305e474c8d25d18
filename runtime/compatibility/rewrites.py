"""Other ways to write the layers that some builds of ncnn get wrong."""

from ..layer import FLOAT_MAX, Layer
from ..layers.activations import Activation
from ..layers.arithmetic import Scale
from ..layers.convolution import Convolution
from ..layers.geometry import SAME_LOWER, SAME_UPPER, same_pads
from ..layers.joining import Concat
from ..layers.normalization import BatchNorm
from ..layers.pooling import Pooling
from ..layers.regions import Crop
from .rule import Context

# The end of the name of the layer that takes spare columns off again.
CROPPED = "_cropped"


def on_a_copy(layer: Layer, context: Context) -> list[Layer]:
    name = context.graph.unused_name(f"copy_for_{layer.name}")
    reader = layer.copy()
    reader.inputs = [name]
    return [Concat(name, layer.inputs, [name]), reader]


def as_batch_norm(layer: Scale, _: Context) -> list[Layer]:
    terms = layer.weights["scale"], layer.weights.get("bias")
    return [BatchNorm.scaling(layer.name, layer.inputs, layer.outputs, *terms)]


def with_clip(layer: Convolution, _: Context) -> list[Layer]:
    """ncnn takes another kernel for any activation but ReLU."""
    layer = layer.copy()
    layer.activation_params = (0 if layer.activation else -FLOAT_MAX, FLOAT_MAX)
    layer.activation_type = Activation.CLIP
    return [layer]


def _same_mode(layer: Convolution | Pooling) -> int | None:
    if isinstance(layer, Convolution):
        return layer.pad_left if layer.pad_left in (SAME_UPPER, SAME_LOWER) else None
    if layer.global_pooling or layer.adaptive_pooling:
        return None
    return {Pooling.SAME_UPPER: SAME_UPPER, Pooling.SAME_LOWER: SAME_LOWER}.get(layer.pad_mode)


def _extents(layer: Convolution | Pooling) -> list[int]:
    gaps = layer.dilation if isinstance(layer, Convolution) else (1, 1)
    return [gap * (taps - 1) + 1 for taps, gap in zip(layer.kernel, gaps, strict=True)]


def may_pad_negatively(layer: Convolution | Pooling, _: Context) -> bool:
    """Whether SAME can ask for a border on one axis, and for less than none on the other."""
    if not _same_mode(layer) or min(layer.kernel) < 1:
        return False
    (height, width), (down, across) = _extents(layer), layer.stride
    return (height < down and width > 1) or (width < across and height > 1)


def without_negative_pads(layer: Convolution | Pooling, context: Context) -> list[Layer]:
    mode, extents, layer = _same_mode(layer), _extents(layer), layer.copy()
    if 1 in extents:
        # That axis is never padded, so its stride can be taken first, whatever the size.
        name = context.graph.unused_name(f"{layer.outputs[0]}_strided")
        step = Pooling(name, layer.inputs, [name], kernel_w=1, pad_mode=Pooling.VALID)
        (down, across), layer.inputs = layer.stride, [name, *layer.inputs[1:]]
        step.stride_h, step.stride_w = (down, 1) if extents[0] == 1 else (1, across)
        layer.stride_h, layer.stride_w = (1, across) if extents[0] == 1 else (down, 1)
        step.inputs = step.inputs[:1]
        return [step, layer]
    sizes = [size for size in context.shape(layer.inputs[0])[1:] if size]
    if len(sizes) != 2 or mode is None:
        raise layer.error(
            "ncnn gets its SAME padding wrong, as its window is shorter than its stride. "
            "State the input's size, so that the pads can be written out"
        )
    pads = [same_pads(*axis, mode) for axis in zip(sizes, extents, layer.stride, strict=True)]
    (layer.pad_top, layer.pad_bottom), (layer.pad_left, layer.pad_right) = pads
    if isinstance(layer, Pooling):
        layer.pad_mode = Pooling.VALID
    return [layer]


def with_spare_columns(layer: Convolution, context: Context) -> list[Layer]:
    """Right at any width, but clear of the fault only at the known one."""
    spare, wide = -(context.width(layer) or 0) % 4, layer.copy()
    (wide.pad_top, wide.pad_bottom), (wide.pad_left, right) = layer.pads
    wide.pad_right = right + spare * layer.stride_w
    wide.outputs = [context.graph.unused_name(f"{layer.outputs[0]}_wide")]
    name = context.graph.unused_name(layer.name) + CROPPED
    return [wide, Crop(name, wide.outputs, layer.outputs, starts=[0], ends=[-spare], axes=[2])]
