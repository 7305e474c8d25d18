"""From a detector's outputs to boxes in the pixels of its input.

Each decoder looks at the first sample's outputs, and takes the model if it knows their layout.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import product, takewhile
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np

from ...runtime.errors import DataError, ModelError, choose
from ...runtime.layer import Array
from ...runtime.layers.activations import sigmoid
from ...runtime.layers.detection import DetectionOutput, YoloDetectionOutput
from .boxes import NO_BOXES, SCORE, best_first, corners, suppress
from .task import Outputs, Size, TaskContext

UserDecoder = Callable[[Outputs, Size], Any]
Function = TypeVar("Function", bound=UserDecoder)

# YOLOv5's anchors for three grids, as width, height, ... from the finest grid on.
_ANCHORS = (10, 13, 16, 30, 33, 23, 30, 61, 62, 45, 59, 119, 116, 90, 156, 198, 373, 326)
_CELL_ANCHORS = 3
_STRIDE_SETS = ((8, 16, 32), (8, 16, 32, 64), (4, 8, 16, 32), (16, 32))
# YOLOv8 gives each side of a box as a distribution over this many distances.
_DISTANCES = 16
_RAW_BOX = 4 * _DISTANCES

_registered: dict[str, UserDecoder] = {}


def register_decoder(function: Function) -> Function:
    """Make `function(outputs, (width, height))` a decoder of its own name.

    It returns rows of (x1, y1, x2, y2, score, class) in the input's pixels. Overlapping boxes are
    suppressed afterwards.
    """
    _registered[function.__name__] = function
    return function


class Decoder:
    details: str

    @classmethod
    def recognise(cls, context: TaskContext) -> Self | None:
        raise NotImplementedError

    def candidates(self, outputs: Outputs, size: Size, floor: float) -> Array:
        """At least the boxes whose score reaches `floor`."""
        raise NotImplementedError

    def boxes(self, outputs: Outputs, size: Size, floor: float) -> Array:
        with np.errstate(all="ignore"):
            found = self.candidates(outputs, size, floor).astype(np.float32)
            return suppress(found[(found[:, SCORE] >= floor) & np.isfinite(found).all(axis=1)])


@dataclass
class Rows(Decoder):
    """ncnn's own output layers: (class + 1, score, box in shares of the input)."""

    output: str
    details = "DetectionOutput rows"

    @classmethod
    def recognise(cls, context: TaskContext) -> Self | None:
        for name, array in context.outputs.items():
            layer = context.graph.producer(context.graph.origin(name))
            asked = context.options.decoder and array.shape[1:] == (6,)
            if asked or isinstance(layer, DetectionOutput | YoloDetectionOutput):
                return cls(name)
        return None

    def boxes(self, outputs: Outputs, size: Size, floor: float) -> Array:
        rows = outputs[self.output].reshape(-1, 6)
        found = np.column_stack([rows[:, 2:] * np.tile(size, 2), rows[:, 1], rows[:, 0] - 1])
        return best_first(found[(rows[:, 1] >= floor) & np.isfinite(found).all(axis=1)])


@dataclass
class Heads(Decoder):
    """YOLOv5 and YOLOv7 before their last step: an output for each grid, with anchors."""

    # Each output's stride.
    strides: dict[str, int]
    anchors: Array
    has_sigmoid: bool
    details: str

    @classmethod
    def recognise(cls, context: TaskContext) -> Self | None:
        heads = {}
        for name, array in context.outputs.items():
            for stride in (4, 8, 16, 32, 64):
                if (head := _anchored_head(array, context.size, stride)) is not None:
                    heads[name] = stride, head
        widths = {head.shape[1] for _, head in heads.values()}
        strides = dict(sorted(((k, v[0]) for k, v in heads.items()), key=lambda item: item[1]))
        if len(set(strides.values())) != len(heads) or len(heads) < 2 or len(widths) > 1:
            return None
        has_sigmoid = all(_are_shares(head) for _, head in heads.values())
        # Nearly all cells hold no object, which tells these heads from other feature maps.
        objectness = max(np.median(head[:, 4]) for _, head in heads.values())
        is_guess = context.options.task == "auto" and not context.options.decoder
        if is_guess and objectness > (0.1 if has_sigmoid else -2):
            return None
        anchors = context.options.anchors or _ANCHORS
        if len(anchors) != (wanted := 2 * _CELL_ANCHORS * len(heads)):
            if is_guess and not context.options.anchors:
                return None
            raise DataError(f"the model's {len(heads)} grids need --anchors with {wanted} numbers")
        whose = "the given" if context.options.anchors else "YOLOv5's default"
        details = f"YOLOv5 heads, {widths.pop() - 5} classes, {whose} anchors"
        return cls(strides, np.reshape(anchors, (len(heads), -1, 2)), has_sigmoid, details)

    def candidates(self, outputs: Outputs, size: Size, floor: float) -> Array:
        found = []
        least = floor if self.has_sigmoid else math.log(floor / (1 - floor))
        activate = np.asarray if self.has_sigmoid else sigmoid
        for (name, stride), anchors in zip(self.strides.items(), self.anchors, strict=True):
            head = _anchored_head(outputs[name], size, stride)
            if head is None:
                raise ModelError(f"{name} {outputs[name].shape} is no grid of stride {stride}")
            anchor, cell = np.nonzero(head[:, 4] >= least)
            rows = head[anchor, :, cell]
            classes = rows[:, 5:].argmax(axis=1)
            scores = activate(rows[:, 4]) * activate(rows[np.arange(len(rows)), 5 + classes])
            box = 2 * activate(rows[:, :4])
            centres = (box[:, :2] - 0.5 + _cells(size, (stride,))[cell, :2]) * stride
            sizes = box[:, 2:] ** 2 * anchors[anchor].astype(np.float32)
            found.append(np.column_stack([corners(centres, sizes), scores, classes]))
        return np.concatenate(found)


def _anchored_head(array: Array, size: Size, stride: int) -> Array | None:
    """A grid's values as (anchor, value, cell), from any of the layouts that exporters give."""
    width, height = _grid(size, stride)
    if array.shape[:-1] in [(_CELL_ANCHORS, height * width), (_CELL_ANCHORS, height, width)]:
        head = array.reshape(_CELL_ANCHORS, height * width, -1).swapaxes(1, 2)
    elif array.shape[1:] == (height, width) and len(array) % _CELL_ANCHORS == 0:
        head = array.reshape(_CELL_ANCHORS, -1, height * width)
    else:
        return None
    return head if head.shape[1] > 5 else None


def _centre_and_size(rows: Array, cells: Array) -> Array:
    return corners(rows[:, :2], rows[:, 2:4])


def _offset_and_log_size(rows: Array, cells: Array) -> Array:
    return corners(rows[:, :2] + cells[:, :2], np.exp(rows[:, 2:4])) * cells[:, 2:]


def _distributions(rows: Array, cells: Array) -> Array:
    sides = rows[:, :_RAW_BOX].reshape(-1, 4, _DISTANCES)
    weights = np.exp(sides - sides.max(axis=2, keepdims=True))
    reach = weights @ np.arange(_DISTANCES, dtype=np.float32) / weights.sum(axis=2)
    centre = cells[:, :2] + 0.5
    return np.hstack([centre - reach[:, :2], centre + reach[:, 2:]]) * cells[:, 2:]


class Layout(NamedTuple):
    """What a table's rows hold: a box, maybe an objectness, and the classes' scores."""

    family: str
    title: str
    # From rows, and the x, y and stride of their cells, to the corners of their boxes.
    box_coding: Callable[[Array, Array], Array]
    classes: range
    has_objectness: bool = False
    has_logits: bool = False


def _layouts(rows: Array, rows_per_cell: int) -> Iterator[Layout]:
    """Those that the values fit, the likeliest first."""
    end = 4 + len(list(takewhile(_are_shares, rows[:, 4:].T)))
    if rows_per_cell == _CELL_ANCHORS:
        if _are_pixels(rows):
            yield Layout("yolov5", "YOLOv5 boxes", _centre_and_size, range(5, end), True)
    elif _are_pixels(rows):
        # Given an object, every cell of YOLOX favours some class. In YOLOv8, nearly none does.
        if end > 5 and np.median(rows[:, 5:end].max(axis=1)) > 0.05:
            yield Layout("yolox", "YOLOX boxes", _centre_and_size, range(5, end), True)
        yield Layout("yolov8", "YOLOv8/11 boxes", _centre_and_size, range(4, end))
    elif end == 4:
        classes = range(_RAW_BOX, rows.shape[1])
        yield Layout("yolov8", "YOLOv8/11 raw head", _distributions, classes, has_logits=True)
    elif not _are_shares(rows):
        yield Layout("yolox", "YOLOX raw head", _offset_and_log_size, range(5, end), True)


@dataclass
class Table(Decoder):
    """One output with a row, or a column, for each cell of all grids."""

    output: str
    transposed: bool
    strides: tuple[int, ...]
    layout: Layout
    details: str

    @classmethod
    def recognise(cls, context: TaskContext) -> Self | None:
        asked = context.options.decoder
        for (name, transposed, rows), strides in product(_tables(context.outputs), _STRIDE_SETS):
            per_cell = len(rows) / len(_cells(context.size, strides))
            fits = per_cell in (1, _CELL_ANCHORS) and rows.shape[1] > 4
            for layout in _layouts(rows, int(per_cell)) if fits else ():
                if layout.classes and (not asked or asked.lower() == layout.family):
                    details = f"{layout.title}, {len(layout.classes)} classes"
                    return cls(name, transposed, strides, layout, details)
        return None

    def candidates(self, outputs: Outputs, size: Size, floor: float) -> Array:
        rows, cells, layout = (
            outputs[self.output].squeeze(),
            _cells(size, self.strides),
            self.layout,
        )
        rows = rows.T if self.transposed else rows
        if len(rows) % len(cells):
            raise ModelError(f"{self.output} has {len(rows)} boxes for {len(cells)} grid cells")
        by_class = rows[:, layout.classes.start : layout.classes.stop]
        scores = sigmoid(by_class.max(axis=1)) if layout.has_logits else by_class.max(axis=1)
        if layout.has_objectness:
            scores *= rows[:, 4]
        chosen = np.flatnonzero(scores >= floor)
        boxes = layout.box_coding(rows[chosen], cells[chosen % len(cells)])
        return np.column_stack([boxes, scores[chosen], by_class[chosen].argmax(axis=1)])


@dataclass
class Custom(Decoder):
    function: UserDecoder
    details: str

    def candidates(self, outputs: Outputs, size: Size, floor: float) -> Array:
        try:
            rows = np.asarray(self.function(outputs, size), np.float32)
        # It is the user's code, which may raise anything.
        except Exception as error:
            raise ModelError(f"{self.details} failed: {type(error).__name__}: {error}") from error
        if rows.size and rows.shape[1:] != (6,):
            raise ModelError(
                f"{self.details} must give rows of (x1, y1, x2, y2, score, class), "
                f"not an array of shape {rows.shape}"
            )
        return rows if rows.size else NO_BOXES


_FAMILIES: dict[str, tuple[type[Decoder], ...]] = {
    "rows": (Rows,),
    "yolov5": (Heads, Table),
    "yolox": (Table,),
    "yolov8": (Table,),
}


def find_decoder(context: TaskContext) -> Decoder | None:
    """The one that the user names, or else a plugin's only one, or else one that fits."""
    asked, names = context.options.decoder, list(_FAMILIES)
    if not asked and len(_registered) == 1:
        (asked,) = _registered
    if isinstance(asked, str):
        names = [choose("the decoder", asked, [*_FAMILIES, *_registered])]
        asked = _registered.get(names[0])
    if asked:
        return Custom(asked, f"the decoder {getattr(asked, '__name__', asked)}")
    found = (kind.recognise(context) for name in names for kind in _FAMILIES[name])
    return next(filter(None, found), None)


def _tables(outputs: Outputs) -> Iterator[tuple[str, bool, Array]]:
    """Each 2-D output, both ways round. The widest come first, ahead of mask coefficients."""
    for name, array in sorted(outputs.items(), key=lambda item: -item[1].size):
        if (rows := array.squeeze()).ndim == 2:
            yield from ((name, False, rows), (name, True, rows.T))


def _grid(size: Size, stride: int) -> Size:
    return -(-size[0] // stride), -(-size[1] // stride)


@lru_cache(maxsize=16)
def _cells(size: Size, strides: tuple[int, ...]) -> Array:
    grids = []
    for stride in strides:
        y, x = np.indices(_grid(size, stride)[::-1], np.float32).reshape(2, -1)
        grids.append(np.column_stack([x, y, np.full_like(x, stride)]))
    return np.concatenate(grids)


def _are_shares(values: Array) -> bool:
    return bool(values.min() >= 0 and values.max() <= 1)


def _are_pixels(rows: Array) -> bool:
    """Whether the first two columns run across the picture, and the next two are sizes."""
    return bool(rows[:, :2].mean() > _DISTANCES / 2 and rows[:, 2:4].min() >= 0)
