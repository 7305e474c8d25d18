"""How an ONNX model's inputs become ncnn's: the batch axis, the layout and the sizes."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from onnx import NodeProto, TensorProto, ValueInfoProto, helper

from ...errors import DataError, ModelError
from ...layer import Array, Shape
from ...layers.axes import AXIS_LETTERS, MAX_RANK
from ..builder import Size, ncnn_name
from ..imported import Shapes, shapes_by_name
from .evaluator import run_source
from .source import WIDE_INTEGERS, Source, attributes, name_of, pruned, widened

MAX_INPUT_VALUES = 2**26
_RECURRENT = ("RNN", "GRU", "LSTM")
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
    # What the model calls each axis's size, or "".
    names: tuple[str, ...] = ()
    # If it holds token ids, the tables that they are looked up in, by the name of each Gather.
    lookups: Mapping[str, Array] = field(default_factory=dict)

    def size_name(self, axis: int) -> str:
        """The same for axes of several inputs that the model says are equally long."""
        name = self.names[axis] if self.names else ""
        return (
            name if name.isidentifier() and self.names.count(name) == 1 else f"{self.name}:{axis}"
        )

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

    def sizes(self, free: Mapping[str, Size]) -> tuple[int | Size, ...]:
        return tuple(dim or free[self.size_name(axis)] for axis, dim in enumerate(self.shape))

    def to_blob(self, x: Array) -> Array:
        """An ONNX input as ncnn takes it."""
        dropped = [axis for axis in range(x.ndim) if axis not in self.axes]
        shape = [x.shape[axis] for axis in self.axes] or [1]
        return x.transpose(*dropped, *self.axes).reshape(shape).astype(np.float32)


def free_sizes() -> Mapping[str, Size]:
    """A new size for each name."""
    return defaultdict(map(Size.free, itertools.count()).__next__)


def shape_advice(feeds: Sequence[Feed]) -> str:
    """The options that would fix every size, or nothing if none varies."""
    options = []
    for feed in feeds:
        if feed.varies:
            letters = AXIS_LETTERS[len(feed.axes)].upper()
            sizes = [str(feed.shape[axis] or n) for axis, n in zip(feed.axes, letters, strict=True)]
            prefix = f"{ncnn_name(feed.name)}=" if len(feeds) > 1 else ""
            options.append(f"--shape {prefix}{','.join(sizes[::-1])}")
    return f"Fix the input size with {' '.join(options)}." if options else ""


def plan_feeds(source: Source, shapes: Shapes | None) -> list[Feed]:
    if not source.inputs:
        raise ModelError("its outputs depend on no input")
    names = {ncnn_name(item.name): item.name for item in source.inputs}
    if isinstance(shapes, Mapping):
        shapes = {ncnn_name(name): shape for name, shape in shapes.items()}
    given = {names[name]: shape for name, shape in shapes_by_name(shapes, list(names)).items()}
    feeds = [_plan_feed(source, item, given.get(item.name)) for item in source.inputs]
    feeds = [_without_inner_batch(source, feed, feeds) for feed in feeds]
    for feed in feeds:
        _check(feed)
    return feeds


def _without_inner_batch(source: Source, feed: Feed, feeds: Sequence[Feed]) -> Feed:
    """A recurrent state is (layers, batch, features). Its batch is 1, as the other inputs' is."""
    batches = {other.size_name(0) for other in feeds if other.shape and 0 not in other.axes}
    if feed.axes != (0, 1, 2) or not feed.shape[0] or feed.shape[1] or not batches:
        return feed
    is_named = bool(feed.names and feed.names[1])
    if feed.size_name(1) not in batches if is_named else not _is_recurrent(source.nodes):
        return feed
    if feed.given and len(feed.given) == 3:
        return feed
    return replace(feed, shape=(feed.shape[0], 1, feed.shape[2]), axes=(0, 2))


def _is_recurrent(nodes: Iterable[NodeProto]) -> bool:
    return any(
        node.op_type in _RECURRENT or any(_is_recurrent(item.g.node) for item in node.attribute)
        for node in nodes
    )


def _plan_feed(source: Source, item: ValueInfoProto, given: Shape | None) -> Feed:
    tensor = item.type.tensor_type
    if tensor.elem_type in (TensorProto.UNDEFINED, TensorProto.STRING):
        raise ModelError(f"its input {item.name} is not a tensor of numbers")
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
    if given and len(given) == 2 and len(shape) == 4 and (planes := shape[axes[0]]):
        # A picture's width and height are enough.
        given = (planes, *given)
    dtype = widened(np.empty(0, helper.tensor_dtype_to_np_dtype(tensor.elem_type))).dtype
    names = tuple(dim.dim_param for dim in tensor.shape.dim)
    lookups = _lookups(source, item.name) if dtype.kind in "iu" else {}
    return Feed(item.name, dtype, tuple(shape), tuple(axes), given, names, lookups)


def _lookups(source: Source, name: str) -> dict[str, Array]:
    names, found = {name}, {}
    for node in source.nodes:
        if is_view(node) and node.input[0] in names:
            names.update(node.output)
        elif node.op_type == "Gather" and node.input[1] in names:
            part = pruned(replace(source, outputs=[node.input[0]]))
            if not part.inputs and not attributes(node).get("axis"):
                [found[name_of(node)]] = run_source(part, {})
    return found


def is_view(node: NodeProto) -> bool:
    """Whether the node leaves a row of whole numbers as it is."""
    if node.op_type == "Cast":
        return attributes(node)["to"] in WIDE_INTEGERS
    return node.op_type in ("Identity", "Reshape", "Squeeze", "Unsqueeze", "Flatten")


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
    return node.op_type in _RECURRENT and not attributes(node).get("layout")
