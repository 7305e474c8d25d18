"""Choosing a detector's decoder: a dense head's, that of a finished list, or the user's own."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from ....runtime.errors import ModelError, choose, counted
from ....runtime.layer import Array
from ....runtime.layers.detection import DetectionOutput, YoloDetectionOutput
from ..probes import Outputs, Size
from ..task import TaskContext, are_shares
from .boxes import CLASS, EXTRAS, SCORE, best_first, corners
from .families import FAMILIES, name_extras
from .heads import Decoder, DenseHead, with_visibility

UserDecoder = Callable[[Outputs, Size], Any]
Function = TypeVar("Function", bound=UserDecoder)

_registered: dict[str, UserDecoder] = {}


def register_decoder(function: Function) -> Function:
    """Make `function(outputs, (width, height))` a decoder of its own name.

    It returns rows of (x1, y1, x2, y2, score, class) in the input's pixels. Overlapping boxes are
    suppressed afterwards.
    """
    _registered[function.__name__] = function
    return function


@dataclass(kw_only=True)
class Custom(Decoder):
    function: UserDecoder

    def candidates(self, outputs: Outputs, size: Size, floor: float) -> Array:
        try:
            rows = np.asarray(self.function(outputs, size), np.float32)
        # It is the user's code, which may raise anything.
        except Exception as error:
            raise ModelError(f"{self.title} failed: {type(error).__name__}: {error}") from error
        if rows.size and rows.shape[1:] != (EXTRAS,):
            raise ModelError(
                f"{self.title} must give rows of (x1, y1, x2, y2, score, class), "
                f"not an array of shape {rows.shape}"
            )
        return rows.reshape(-1, EXTRAS)


@dataclass(kw_only=True)
class FinishedList(Decoder):
    """Rows of (box, score, class, extras) that need no NMS, as YOLOv10 and YOLO26 give."""

    output: str

    def candidates(self, outputs: Outputs, size: Size, floor: float) -> Array:
        rows = _rows(outputs[self.output])
        box = corners(rows[:, :2], rows[:, 2:4]) if self.extra == "obb" else rows[:, :4]
        extras = rows[:, EXTRAS:]
        extras = with_visibility(extras, self.keypoints) if self.keypoints else extras
        return np.column_stack([box, rows[:, SCORE], rows[:, CLASS].round(), extras])

    def select(self, found: Array) -> Array:
        return best_first(found)


class DetectionRows(FinishedList):
    """ncnn's own output layers: (class + 1, score, box in shares of the input)."""

    def candidates(self, outputs: Outputs, size: Size, floor: float) -> Array:
        rows = outputs[self.output].reshape(-1, EXTRAS)
        return np.column_stack([rows[:, 2:] * np.tile(size, 2), rows[:, 1], rows[:, 0] - 1])


def _rows(array: Array) -> Array:
    return array.reshape(-1, array.shape[-1])


def rows(context: TaskContext) -> Iterator[Decoder]:
    for name, array in context.outputs.items():
        layer = context.graph.producer(context.graph.origin(name))
        asked = context.options.decoder and array.shape[1:] == (EXTRAS,)
        if asked or isinstance(layer, DetectionOutput | YoloDetectionOutput):
            yield DetectionRows(title="DetectionOutput rows", output=name)


def end2end(context: TaskContext) -> Iterator[Decoder]:
    for name, array in context.outputs.items():
        if array.squeeze().ndim != 2 or array.shape[-1] < EXTRAS:
            continue
        table = np.concatenate([_rows(values) for values in context.values(name)])
        has_classes = (table[:, CLASS] == np.abs(table[:, CLASS].round())).all()
        has_pixels = context.options.decoder or table[:, :4].max() > 8
        if has_classes and has_pixels and are_shares(table[:, SCORE]):
            decoder = FinishedList(title="a list of boxes without NMS", output=name)
            # Exports with an NMS inside fill the list up with zeros.
            extras = table[table.any(axis=1), EXTRAS:]
            if table.shape[1] == EXTRAS or name_extras(decoder, context, extras):
                yield decoder


_BUILT_IN = {family.__name__: family for family in (rows, *FAMILIES, end2end)}


def find_decoder(context: TaskContext) -> Decoder | None:
    """The one that the user names, or else a plugin's only one, or else the first that fits."""
    asked, names = context.options.decoder, list(_BUILT_IN)
    if not asked and len(_registered) == 1:
        (asked,) = _registered
    if isinstance(asked, str):
        names = [choose("the decoder", asked, [*_BUILT_IN, *_registered])]
        asked = _registered.get(names[0])
    if asked:
        return Custom(title=f"the decoder {getattr(asked, '__name__', asked)}", function=asked)
    return next((decoder for name in names for decoder in _BUILT_IN[name](context)), None)


def describe_decoder(decoder: Decoder) -> str:
    parts = [decoder.title]
    if isinstance(decoder, DenseHead):
        parts.append(counted(len(decoder.classes.columns), "class", "classes"))
    if decoder.keypoints:
        parts.append(counted(decoder.keypoints, "keypoint"))
    return ", ".join(parts)
