"""How an ONNX model's inputs become ncnn's: the batch axis, the layout and the sizes."""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np
from onnx import NodeProto, ValueInfoProto, helper

from ...errors import DataError, ModelError
from ...layer import Array, Shape
from ...layers.axes import MAX_RANK
from ..builder import Size, ncnn_name
from ..imported import Shapes, shapes_by_name
from .source import Source, attributes, widened

MAX_INPUT_VALUES = 2**26
_CHANNELS_FIRST = (0, 3, 1, 2)
# What exporters put between an image and its first transpose or convolution.
_PREPROCESSING = {
    *("Cast", "DequantizeLinear", "Identity", "Pad"),
    *("Add", "Sub", "Mul", "Div", "Clip", "Relu"),
}


@dataclass(frozen=True)
class Feed:
    """One input. Its ncnn blob has the `axes` of the ONNX tensor, in that order."""

    name: str
    dtype: np.dtype[np.generic]
    # None where the size varies.
    shape: tuple[int | None, ...]
    axes: tuple[int, ...]
    # The blob's shape, if the user gave it.
    given: Shape | None = None

    @property
    def channels_last(self) -> bool:
        return self.axes[-3:] == _CHANNELS_FIRST[1:]

    @property
    def varies(self) -> bool:
        return None in self.shape

    def at_given_shape(self) -> "Feed":
        sizes = dict(zip(self.axes[::-1], (self.given or ())[::-1], strict=False))
        return replace(self, shape=tuple(sizes.get(a, dim) for a, dim in enumerate(self.shape)))

    def one_sample(self) -> "Feed":
        """For a model that was exported with a fixed batch: one sample of it."""
        return replace(self, shape=(1, *self.shape[1:]), axes=self.axes[1:])

    def sizes(self, free: Iterator[Size]) -> tuple[int | Size, ...]:
        return tuple(dim or next(free) for dim in self.shape)

    def to_blob(self, x: Array) -> Array:
        """An ONNX input as ncnn takes it."""
        dropped = [axis for axis in range(x.ndim) if axis not in self.axes]
        shape = [x.shape[axis] for axis in self.axes] or [1]
        return x.transpose(*dropped, *self.axes).reshape(shape).astype(np.float32)


def free_sizes() -> Iterator[Size]:
    return map(Size.free, itertools.count())


def plan_feeds(source: Source, shapes: Shapes | None) -> list[Feed]:
    if not source.inputs:
        raise ModelError("its outputs depend on no input")
    names = {ncnn_name(item.name): item.name for item in source.inputs}
    if isinstance(shapes, Mapping):
        shapes = {ncnn_name(name): shape for name, shape in shapes.items()}
    given = {names[name]: shape for name, shape in shapes_by_name(shapes, list(names)).items()}
    return [_plan_feed(source, item, given.get(item.name)) for item in source.inputs]


def _plan_feed(source: Source, item: ValueInfoProto, given: Shape | None) -> Feed:
    tensor = item.type.tensor_type
    if not tensor.elem_type:
        raise ModelError(f"its input {item.name} is not a tensor")
    if not tensor.HasField("shape") and not given:
        raise ModelError(f"its input {item.name} has no stated shape: give one with --shape")
    shape = [dim.dim_value if dim.dim_value > 0 else None for dim in tensor.shape.dim]
    if given and not tensor.HasField("shape"):
        shape = [None] * (len(given) + 1)
    axes = list(range(len(shape)))
    readers = list(_first_readers(source, item.name))
    if len(shape) == 4 and _is_channels_last(shape, readers):
        axes = list(_CHANNELS_FIRST)
    batch = int(len(shape) == 3 and any(map(_puts_time_first, readers)))
    if len(shape) > 1 and shape[batch] in (1, None):
        shape[batch] = 1
        axes.remove(batch)
    while len(axes) > MAX_RANK and (units := [axis for axis in axes if shape[axis] == 1]):
        axes.remove(units[0])
    for node in readers:
        if node.op_type == "Conv" and node.input[1] in source.constants and len(shape) > 2:
            channels = source.constants[node.input[1]].shape[1] * attributes(node).get("group", 1)
            shape[1] = shape[1] or channels
    dtype = widened(np.empty(0, helper.tensor_dtype_to_np_dtype(tensor.elem_type))).dtype
    feed = Feed(item.name, dtype, tuple(shape), tuple(axes), given)
    _check(feed)
    return feed


def _check(feed: Feed) -> None:
    stated = [feed.shape[axis] for axis in feed.axes]
    if feed.given and len(stated) == len(feed.given) + 1 and feed.axes[0] == 0:
        stated = stated[1:]  # A fixed batch.
    if feed.given and (
        len(stated) != len(feed.given)
        or any(dim not in (None, size) for dim, size in zip(stated, feed.given, strict=True))
    ):
        wanted, got = (",".join(str(d or "any") for d in s[::-1]) for s in (stated, feed.given))
        raise DataError(f"the model's input {feed.name} has the shape {wanted}, not {got}")
    if math.prod(feed.given or filter(None, feed.shape)) > MAX_INPUT_VALUES:
        raise ModelError(f"the shape of its input {feed.name} is past the limit of 2^26 values")


def _first_readers(source: Source, name: str) -> Iterator[NodeProto]:
    """The nodes that read an input, looking through its normalisation."""
    names = {name}
    for node in source.nodes:
        if node.input and not names.isdisjoint(node.input):
            if node.op_type in _PREPROCESSING:
                names.update(node.output)
            elif node.input[0] in names:
                yield node


def _is_channels_last(shape: list[int | None], readers: list[NodeProto]) -> bool:
    kinds = {node.op_type for node in readers}
    if "Conv" in kinds:
        return False
    if any(tuple(attributes(node).get("perm", ())) == _CHANNELS_FIRST for node in readers):
        return True
    # tf2onnx has a Reshape in place of the Transpose for grey images, and may resize first.
    is_image = shape[3] in (1, 3) and all(dim is None or dim > 4 for dim in shape[1:3])
    return is_image and bool(kinds & {"Reshape", "Resize", "Slice", "Gather", "Split"})


def _puts_time_first(node: NodeProto) -> bool:
    return node.op_type in ("RNN", "GRU", "LSTM") and not attributes(node).get("layout")
