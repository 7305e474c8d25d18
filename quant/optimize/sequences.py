"""The pass that runs 1-D convolutions in ncnn's 2-D kernels, which are quicker and have int8.

A sequence (c, w) becomes an image of one row, (c, 1, w): the kernels gather their windows fastest
along the width. A Reshape repacks its whole blob, so all that lies between two such convolutions
stays in that form.
"""

from collections.abc import Callable, Iterable

from ...runtime.layer import Layer
from ...runtime.layers.arithmetic import GLU, BinaryOp, Eltwise, PReLU, Scale
from ...runtime.layers.convolution import Convolution, ConvolutionDepthWise
from ...runtime.layers.convolution_nd import Convolution1D, Deconvolution1D
from ...runtime.layers.deconvolution import Deconvolution, DeconvolutionDepthWise
from ...runtime.layers.elementwise import Elementwise
from ...runtime.layers.joining import Concat, Slice
from ...runtime.layers.normalization import BatchNorm
from ...runtime.layers.regions import Crop, Padding
from ...runtime.layers.shapes import Reshape
from ...runtime.layers.weighted import Weighted
from .editor import Editor

# The axis of an image that each axis of a sequence becomes.
_AXES = {0: 0, -2: 0, 1: 2, -1: 2}


def _convolves(layer: Layer) -> bool:
    if not isinstance(layer, Convolution1D | Deconvolution1D) or not layer.has_stored_weight:
        return False
    # A Deconvolution could not be told to leave the height as it is while it cuts to a width.
    return isinstance(layer, Convolution1D) or not layer.output_w


def _lifts(editor: Editor, layer: Layer) -> bool:
    """Whether `_lifted` can make the layer do to images of one row what it does to sequences."""
    if _convolves(layer):
        return True
    if any(len(editor.shape(blob)) != 2 for blob in layer.inputs):
        return False
    match layer:
        case Elementwise() | BinaryOp() | Eltwise() | BatchNorm() | PReLU():
            return True
        case Scale():
            return len(layer.inputs) == 1
        case Concat() | Slice() | GLU():
            return layer.axis in _AXES
        case Padding():
            others = (layer.top, layer.bottom, layer.front, layer.behind)
            return not any(others) and not layer.per_channel_pad_data_size
        case Crop() if len(layer.inputs) == 1 and layer.ends and not any(layer.expressions):
            return bool(layer.axes) and set(layer.axes) <= _AXES.keys()
    return False


def _lifted(layer: Layer) -> Layer:
    if isinstance(layer, Convolution1D | Deconvolution1D):
        return _plane_convolution(layer)
    layer = layer.copy()
    del layer.shape_hints
    if isinstance(layer, Concat | Slice | GLU):
        layer.axis = _AXES[layer.axis]
    elif isinstance(layer, Crop):
        layer.axes = [_AXES[axis] for axis in layer.axes]
    return layer


def _plane_convolution(layer: Convolution1D | Deconvolution1D) -> Layer:
    """The 2-D types keep the parameters of the width under the keys that the 1-D ones have."""
    plane: Convolution | Deconvolution
    if isinstance(layer, Convolution1D):
        plane = (ConvolutionDepthWise if layer.groups > 1 else Convolution)(layer.name)
    else:
        plane = (DeconvolutionDepthWise if layer.groups > 1 else Deconvolution)(layer.name)
    shared = layer.declared_params.keys() & plane.declared_params.keys()
    plane.params = {key: value for key, value in layer.params.items() if key in shared}
    del plane.shape_hints
    plane.kernel_h = plane.dilation_h = plane.stride_h = 1
    # SAME is stated on all sides, and adds no row to a kernel of one.
    plane.pad_top = plane.pad_bottom = min(layer.pad_left, 0)
    if isinstance(plane, Deconvolution):
        plane.output_pad_bottom = 0
    plane.weights = layer.weights | {"weight": layer.weights["weight"].reshape(plane.weight_shape)}
    return plane


def _reached(start: Iterable[Layer], step: Callable[[Layer], Iterable[Layer]]) -> set[Layer]:
    found = set(pending := list(start))
    while pending:
        new = set(step(pending.pop())) - found
        found |= new
        pending += new
    return found


def lift_sequences(editor: Editor, layer: Layer) -> bool:
    """At the first 1-D convolution, lift all of them, and the layers on the paths between them."""
    if not _convolves(layer):
        return False
    graph = editor.graph
    liftable = {x for x in graph if _lifts(editor, x)}
    ends = [x for x in liftable if _convolves(x)]
    after = _reached(ends, lambda x: liftable & {y for b in x.outputs for y in graph.consumers(b)})
    before = _reached(ends, lambda x: liftable & set(map(graph.producer, x.inputs)))
    images: dict[str, str] = {}
    for old in graph:
        if old in after and old in before:
            _lift(editor, old, images)
    editor.release(images)
    return True


def _lift(editor: Editor, old: Layer, images: dict[str, str]) -> None:
    """`images` has the image for each sequence. The Reshapes back to sequences may go unused."""

    def image_for(blob: str) -> str:
        images[blob] = editor.new_name(f"{blob}_2d")
        return images[blob]

    layers: list[Layer] = []
    for blob in old.inputs:
        if blob not in images:
            name = image_for(blob)
            # In a Reshape, 0 keeps a size and -1 takes what is left.
            channels = old.num_input if isinstance(old, Weighted) else editor.shape(blob)[0]
            width = -1 if channels else 0
            layers.append(Reshape(name, [blob], [name], w=width, h=1, c=channels or -1))
    layers.append(new := _lifted(old))
    new.inputs, new.outputs = [images[b] for b in old.inputs], list(map(image_for, old.outputs))
    for blob in old.outputs:
        channels = editor.shape(blob)[0]
        name = editor.new_name(f"{blob}_1d")
        layers.append(
            Reshape(name, [images[blob]], [blob], w=-1 if channels else 0, h=channels or -1)
        )
    editor.replace(old, *layers)
