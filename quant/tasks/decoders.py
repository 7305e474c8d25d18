"""From a detector's outputs to boxes in the pixels of its input.

Each decoder looks at the first sample's outputs, and takes the model if it knows their layout.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Self, TypeVar

import numpy as np

from ...runtime.errors import DataError, ModelError, choose
from ...runtime.layer import Array
from ...runtime.layers.activations import sigmoid
from ...runtime.layers.detection import DetectionOutput, YoloDetectionOutput
from .base import Outputs, Setup, Size
from .boxes import NO_BOXES, SCORE, best_first, from_centres, suppress

UserDecoder = Callable[[Outputs, Size], Any]
Function = TypeVar("Function", bound=UserDecoder)

# By the number of grids: YOLOv5's anchors as width, height, ... from the finest grid on.
_ANCHORS = {
    3: (10, 13, 16, 30, 33, 23, 30, 61, 62, 45, 59, 119, 116, 90, 156, 198, 373, 326),
}
_ANCHORS_PER_CELL = 3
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
    def recognise(cls, setup: Setup) -> Self | None:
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
    def recognise(cls, setup: Setup) -> Self | None:
        for name, array in setup.outputs.items():
            layer = setup.graph.producer(setup.graph.origin(name))
            asked = setup.reading.decoder and array.shape[1:] == (6,)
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
    def recognise(cls, setup: Setup) -> Self | None:
        heads = {}
        for name, array in setup.outputs.items():
            for stride in (4, 8, 16, 32, 64):
                if (head := _anchored_head(array, setup.size, stride)) is not None:
                    heads[name] = stride, head
        widths = {head.shape[1] for _, head in heads.values()}
        strides = dict(sorted(((k, v[0]) for k, v in heads.items()), key=lambda item: item[1]))
        if len(set(strides.values())) != len(heads) or len(heads) < 2 or len(widths) > 1:
            return None
        has_sigmoid = all(_are_shares(head) for _, head in heads.values())
        # Nearly all cells hold no object, which tells these heads from other feature maps.
        objectness = max(np.median(head[:, 4]) for _, head in heads.values())
        is_guess = setup.reading.task == "auto" and not setup.reading.decoder
        if is_guess and objectness > (0.1 if has_sigmoid else -2):
            return None
        anchors = setup.reading.anchors or _ANCHORS.get(len(heads), ())
        if len(anchors) != (wanted := 2 * _ANCHORS_PER_CELL * len(heads)):
            if is_guess and not setup.reading.anchors:
                return None
            raise DataError(f"the model's {len(heads)} grids need --anchors with {wanted} numbers")
        whose = "the given" if setup.reading.anchors else "YOLOv5's default"
        details = f"YOLOv5 heads, {widths.pop() - 5} classes, {whose} anchors"
        return cls(strides, np.reshape(anchors, (len(heads), -1, 2)), has_sigmoid, details)

    def candidates(self, outputs: Outputs, size: Size, floor: float) -> Array:
        found = []
        least = floor if self.has_sigmoid else _logit(floor)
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
            found.append(from_centres(centres, sizes, scores, classes))
        return np.concatenate(found)


def _anchored_head(array: Array, size: Size, stride: int) -> Array | None:
    """A grid's values as (anchor, value, cell), from any of the layouts that exporters give."""
    width, height = _grid(size, stride)
    if array.shape[:-1] in (
        (_ANCHORS_PER_CELL, height * width),
        (_ANCHORS_PER_CELL, height, width),
    ):
        head = array.reshape(_ANCHORS_PER_CELL, height * width, -1).swapaxes(1, 2)
    elif array.shape[1:] == (height, width) and len(array) % _ANCHORS_PER_CELL == 0:
        head = array.reshape(_ANCHORS_PER_CELL, -1, height * width)
    else:
        return None
    return head if head.shape[1] > 5 else None


@dataclass
class Table(Decoder):
    """One output with a row, or a column, for each cell of all grids."""

    output: str
    transposed: bool
    strides: tuple[int, ...]
    classes: int
    details: str

    rows_per_cell = 1
    title = ""

    @classmethod
    def count_classes(cls, rows: Array) -> int:
        """0 if the rows are not of this kind."""
        raise NotImplementedError

    def decode(self, rows: Array, cells: Array, floor: float) -> Array:
        """`cells` has the x, the y and the stride of each cell."""
        raise NotImplementedError

    @classmethod
    def recognise(cls, setup: Setup) -> Self | None:
        for name, transposed, rows in _tables(setup.outputs):
            for strides in _STRIDE_SETS:
                fits = len(rows) == cls.rows_per_cell * len(_cells(setup.size, strides))
                if fits and rows.shape[1] > 4 and (classes := cls.count_classes(rows)) > 0:
                    details = f"{cls.title}, {classes} classes"
                    return cls(name, transposed, strides, classes, details)
        return None

    def candidates(self, outputs: Outputs, size: Size, floor: float) -> Array:
        rows, cells = outputs[self.output].squeeze(), _cells(size, self.strides)
        rows = rows.T if self.transposed else rows
        if len(rows) != self.rows_per_cell * len(cells):
            raise ModelError(f"{self.output} has {len(rows)} boxes for {len(cells)} grid cells")
        return self.decode(rows, cells, floor)

    def scored(self, rows: Array, floor: float) -> tuple[Array, Array, Array]:
        """The rows that reach `floor` by objectness times class, their scores and classes."""
        by_class = rows[:, 5 : 5 + self.classes]
        likely = np.flatnonzero(rows[:, 4] >= floor)
        by_class = by_class[likely]
        return likely, rows[likely, 4] * by_class.max(axis=1), by_class.argmax(axis=1)


class DecodedV5(Table):
    """(centre, size, objectness, classes) in pixels, as YOLOv5's own export gives."""

    rows_per_cell = _ANCHORS_PER_CELL
    title = "YOLOv5 boxes"

    @classmethod
    def count_classes(cls, rows: Array) -> int:
        return (_score_columns(rows) - 1) * _are_pixels(rows)

    def decode(self, rows: Array, cells: Array, floor: float) -> Array:
        chosen, scores, classes = self.scored(rows, floor)
        return from_centres(rows[chosen, :2], rows[chosen, 2:4], scores, classes)


class DecodedX(DecodedV5):
    """The same with one row for a cell, as YOLOX gives when it decodes in the model."""

    rows_per_cell = 1
    title = "YOLOX boxes"

    @classmethod
    def count_classes(cls, rows: Array) -> int:
        # Given an object, every cell favours some class. In YOLOv8, nearly none does.
        classes = super().count_classes(rows)
        return classes if classes > 0 and np.median(rows[:, 5 : 5 + classes].max(1)) > 0.05 else 0


class RawX(Table):
    """(offset, log size, objectness, classes), in strides."""

    title = "YOLOX raw head"

    @classmethod
    def count_classes(cls, rows: Array) -> int:
        return (_score_columns(rows) - 1) * (not _are_pixels(rows) and not _are_shares(rows))

    def decode(self, rows: Array, cells: Array, floor: float) -> Array:
        chosen, scores, classes = self.scored(rows, floor)
        rows, cell, stride = rows[chosen, :4], cells[chosen, :2], cells[chosen, 2:]
        centres, sizes = (rows[:, :2] + cell) * stride, np.exp(rows[:, 2:]) * stride
        return from_centres(centres, sizes, scores, classes)


class DecodedV8(Table):
    """(centre, size, classes) in pixels, as Ultralytics exports. Masks or key points may follow."""

    title = "YOLOv8/11 boxes"

    @classmethod
    def count_classes(cls, rows: Array) -> int:
        return _score_columns(rows) * _are_pixels(rows)

    def decode(self, rows: Array, cells: Array, floor: float) -> Array:
        scores = rows[:, 4 : 4 + self.classes].max(axis=1)
        rows = rows[(chosen := scores >= floor)]
        classes = rows[:, 4 : 4 + self.classes].argmax(axis=1)
        return from_centres(rows[:, :2], rows[:, 2:4], scores[chosen], classes)


class RawV8(Table):
    """(distributions of four distances, class logits), as in ncnn's examples."""

    title = "YOLOv8/11 raw head"

    @classmethod
    def count_classes(cls, rows: Array) -> int:
        return 0 if _score_columns(rows) or _are_pixels(rows) else rows.shape[1] - _RAW_BOX

    def decode(self, rows: Array, cells: Array, floor: float) -> Array:
        logits = rows[:, _RAW_BOX:].max(axis=1)
        chosen = logits >= _logit(floor)
        rows, centre, stride = rows[chosen], cells[chosen, :2] + 0.5, cells[chosen, 2:]
        sides = rows[:, :_RAW_BOX].reshape(-1, 4, _DISTANCES)
        weights = np.exp(sides - sides.max(axis=2, keepdims=True))
        reach = weights @ np.arange(_DISTANCES, dtype=np.float32) / weights.sum(axis=2)
        box = np.hstack([centre - reach[:, :2], centre + reach[:, 2:]]) * stride
        return np.column_stack([box, sigmoid(logits[chosen]), rows[:, _RAW_BOX:].argmax(axis=1)])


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
    "yolov5": (Heads, DecodedV5),
    "yolox": (DecodedX, RawX),
    "yolov8": (DecodedV8, RawV8),
}


def find_decoder(setup: Setup) -> Decoder | None:
    """The one that the user names, or else a plugin's only one, or else one that fits."""
    asked, names = setup.reading.decoder, list(_FAMILIES)
    if not asked and len(_registered) == 1:
        (asked,) = _registered
    if isinstance(asked, str):
        names = [choose("the decoder", asked, [*_FAMILIES, *_registered])]
        asked = _registered.get(names[0])
    if asked:
        return Custom(asked, f"the decoder {getattr(asked, '__name__', asked)}")
    found = (kind.recognise(setup) for name in names for kind in _FAMILIES[name])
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


def _score_columns(rows: Array) -> int:
    """How many columns after the box hold only values from 0 to 1."""
    return [*map(_are_shares, rows[:, 4:].T), False].index(False)


def _logit(share: float) -> float:
    return math.log(share / (1 - share))
