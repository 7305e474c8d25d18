"""One decoder for all dense heads: those that predict a box at each anchor of some grids.

They differ in where their values lie (`Field`), where their anchors are (`Grid` and the centres),
and how values stand for a box (the codings). families.py describes each published head so.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from ....runtime.errors import ModelError
from ....runtime.layer import Array
from ....runtime.layers.activations import sigmoid
from ..probes import Outputs, Size
from .boxes import EXTRAS, SCORE, box_iou, corners, rotated_iou, suppress

# What follows the class in an object's row. Each is the name of the task that scores it.
Extra = Literal["", "pose", "instances", "obb"]


@dataclass(kw_only=True)
class Decoder:
    """From a detector's outputs to objects in the pixels of its input."""

    title: str
    class_names: tuple[str, ...] = ()
    extra: Extra = ""
    keypoints: int = 0
    # The output whose planes an instance's coefficients mix into its mask.
    prototypes: str = ""

    def candidates(self, outputs: Outputs, size: Size, floor: float) -> Array:
        """At least the objects whose score reaches `floor`."""
        raise NotImplementedError

    def select(self, found: Array) -> Array:
        return suppress(found, rotated_iou if self.extra == "obb" else box_iou)

    def boxes(self, outputs: Outputs, size: Size, floor: float) -> Array:
        """The objects, best first."""
        with np.errstate(all="ignore"):
            found = self.candidates(outputs, size, floor).astype(np.float32, copy=False)
            return self.select(found[(found[:, SCORE] >= floor) & np.isfinite(found).all(axis=1)])


class Grid(NamedTuple):
    stride: int
    # The width and the height of each anchor of a cell, in pixels.
    anchors: tuple[tuple[float, float], ...]

    def shape(self, size: Size) -> tuple[int, int]:
        """Its rows and columns."""
        return math.ceil(size[1] / self.stride), math.ceil(size[0] / self.stride)

    def count(self, size: Size) -> int:
        return math.prod(self.shape(size)) * len(self.anchors)


def grid_view(array: Array, size: Size, grids: tuple[Grid, ...], index: int) -> Array | None:
    """One grid's values as (cell, anchor, value), from any of the layouts that exporters give."""
    shape, anchors = grids[index].shape(size), len(grids[index].anchors)
    cells = math.prod(shape)
    if array.shape[:-1] in [(anchors, cells), (anchors, *shape)]:
        return array.reshape(anchors, cells, -1).swapaxes(0, 1)
    if array.shape[1:] == shape and len(array) % anchors == 0:
        return array.reshape(anchors, -1, cells).transpose(2, 0, 1)
    table = array if array.ndim == 2 else array.squeeze()
    table = table[:, None] if table.ndim == 1 else table
    counts = [grid.count(size) for grid in grids]
    # Where a table of all grids fits, its other side may equal one grid's count by chance.
    for length, start in ((sum(counts), sum(counts[:index])), (counts[index], 0)):
        if table.ndim == 2 and table.size and length in table.shape:
            rows = table if len(table) == length else table.T
            return rows[start : start + counts[index]].reshape(cells, anchors, -1)
    return None


class Field(NamedTuple):
    """Some of the values of each anchor."""

    # For each grid, the output that holds them. One output may hold several grids.
    outputs: tuple[str, ...]
    columns: range
    # MXNet's softmax has all anchors' backgrounds first, and then their faces.
    anchors_last: bool = False

    def part(self, start: int, stop: int | None = None) -> "Field":
        return self._replace(columns=self.columns[start:stop])

    def view(self, outputs: Outputs, size: Size, grids: tuple[Grid, ...], index: int) -> Array:
        name = self.outputs[index]
        if (values := grid_view(outputs[name], size, grids, index)) is None:
            raise ModelError(
                f"{name} {outputs[name].shape} is no grid of stride {grids[index].stride} "
                f"over an input of {size[0]}x{size[1]}"
            )
        values = values.swapaxes(1, 2) if self.anchors_last else values
        return values[..., self.columns.start : self.columns.stop]


class Anchors(NamedTuple):
    """Those of the rows that are decoded."""

    centres: Array
    sizes: Array
    stride: int
    input_size: Size


# From a cell's column and row to the centre of its anchors.
Centring = Callable[[Array, Grid, Size], Array]
# From some values of each anchor to its box's corners, or to its keypoints.
Coding = Callable[[Array, Anchors], Array]


def cell_corner(cells: Array, grid: Grid, size: Size) -> Array:
    return cells * grid.stride


def cell_centre(cells: Array, grid: Grid, size: Size) -> Array:
    return (cells + 0.5) * grid.stride


def as_given(values: Array, anchors: Anchors) -> Array:
    return values


def centre_and_size(values: Array, anchors: Anchors) -> Array:
    return corners(values[:, :2], values[:, 2:])


def distances(values: Array, anchors: Anchors) -> Array:
    """To the left, top, right and bottom side, in strides."""
    reach = values * anchors.stride
    return np.hstack([anchors.centres - reach[:, :2], anchors.centres + reach[:, 2:]])


def distributions(values: Array, anchors: Anchors) -> Array:
    """Each distance as logits over 0, 1, 2 ... strides."""
    steps = values.shape[1] // 4
    sides = values.reshape(-1, 4, steps)
    weights = np.exp(sides - sides.max(axis=2, keepdims=True))
    return distances(weights @ np.arange(steps, dtype=np.float32) / weights.sum(axis=2), anchors)


def offset_and_log_size(
    values: Array, anchors: Anchors, variances: tuple[float, float] = (1, 1)
) -> Array:
    """In the anchor's sizes, as in Faster R-CNN and SSD."""
    centres = anchors.centres + values[:, :2] * variances[0] * anchors.sizes
    return corners(centres, np.exp(values[:, 2:] * variances[1]) * anchors.sizes)


def point_offsets(values: Array, anchors: Anchors, variance: float = 1) -> Array:
    points = values.reshape(len(values), values.shape[1] // 2, 2) * variance
    return (anchors.centres[:, None] + points * anchors.sizes[:, None]).reshape(values.shape)


def with_visibility(points: Array, count: int) -> Array:
    """Rows of (x, y, visibility) for each of `count` keypoints. Those without one are visible."""
    if points.shape[1] == 3 * count:
        return points
    return np.insert(points, np.arange(2, 2 * count + 1, 2), 1, axis=1)


@dataclass(kw_only=True)
class DenseHead(Decoder):
    grids: tuple[Grid, ...]
    centring: Centring = cell_centre
    box: Field
    box_coding: Coding
    classes: Field
    objectness: Field | None = None
    # Whether the scores are still to go through a sigmoid.
    logits: bool = False
    extras: Field | None = None
    extra_coding: Coding = as_given
    # Whether a rotated box turns about its anchor, rather than about its own centre.
    turns_about_anchor: bool = False

    def candidates(self, outputs: Outputs, size: Size, floor: float) -> Array:
        by_grid = [self._decode(outputs, size, floor, index) for index in range(len(self.grids))]
        return np.concatenate(by_grid)

    def _decode(self, outputs: Outputs, size: Size, floor: float, index: int) -> Array:
        def view(field: Field) -> Array:
            return field.view(outputs, size, self.grids, index)

        activate = sigmoid if self.logits else np.asarray
        least = math.log(floor / (1 - floor)) if self.logits else floor
        # Nearly all anchors hold nothing, so one value of each decides which are looked at.
        by_class = view(self.classes)
        likeliest = view(self.objectness)[..., 0] if self.objectness else by_class.max(axis=2)
        cells, slots = np.divmod(np.flatnonzero(likeliest >= least), likeliest.shape[1])
        by_class = by_class[cells, slots]
        classes = by_class.argmax(axis=1)
        scores = activate(by_class[np.arange(len(classes)), classes])
        if self.objectness:
            scores = scores * activate(likeliest[cells, slots])
            cells, slots, classes, scores = (
                x[scores >= floor] for x in (cells, slots, classes, scores)
            )
        chosen = cells, slots

        grid = self.grids[index]
        places = np.column_stack(np.divmod(cells, grid.shape(size)[1])[::-1]).astype(np.float32)
        sizes = np.array(grid.anchors, np.float32)[slots]
        anchors = Anchors(self.centring(places, grid, size), sizes, grid.stride, size)
        columns = [self.box_coding(view(self.box)[chosen], anchors), scores, classes]
        if self.extras:
            extras = self.extra_coding(view(self.extras)[chosen], anchors)
            columns.append(with_visibility(extras, self.keypoints) if self.keypoints else extras)
        found = np.column_stack(columns)
        if self.turns_about_anchor:
            offsets = (found[:, :2] + found[:, 2:4]) / 2 - anchors.centres
            angles = found[:, EXTRAS, None]
            turned = offsets * np.cos(angles) + offsets[:, ::-1] * (-1, 1) * np.sin(angles)
            found[:, :4] += np.tile(turned - offsets, 2)
        return found
