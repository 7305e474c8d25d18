"""The published dense heads. Each family looks at the outputs, and offers the heads that fit."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import product, takewhile
from typing import NamedTuple

import numpy as np

from ....runtime.errors import DataError
from ....runtime.layer import Array
from ....runtime.layers.activations import sigmoid
from ..probes import Size
from ..task import TaskContext, are_shares
from . import heads
from .boxes import corners
from .heads import Anchors, Decoder, DenseHead, Field, Grid

_STRIDE_SETS = ((8, 16, 32), (8, 16, 32, 64), (4, 8, 16, 32), (16, 32))
# YOLOv5's anchors for three grids, as width, height, ... from the finest grid on.
_V5_ANCHORS = (10, 13, 16, 30, 33, 23, 30, 61, 62, 45, 59, 119, 116, 90, 156, 198, 373, 326)
_V5_STRIDES = (4, 8, 16, 32, 64)
# The logits of a box's four distances.
_V8_BOX, _NANODET_BOX, _LARGE_NANODET_BOX = 4 * 16, 4 * 8, 4 * 11
_FACE_POINTS = 5
# By stride, the sides of the square anchors.
_RETINAFACE_SIDES = {8: (16, 32), 16: (64, 128), 32: (256, 512)}
_ULTRAFACE_SIDES = {8: (10, 16, 24), 16: (32, 48), 32: (64, 96), 64: (128, 192, 256)}
_ssd_box = partial(heads.offset_and_log_size, variances=(0.1, 0.2))
# Nearly all anchors hold no object. That tells scores from other feature maps.
_EMPTY_SHARE, _EMPTY_LOGIT = 0.1, -2


class Table(NamedTuple):
    """Outputs that have the same number of values for each anchor of all grids."""

    field: Field
    # A row for each anchor of the probed samples.
    rows: Array

    @property
    def width(self) -> int:
        return self.rows.shape[1]

    @property
    def is_one_output(self) -> bool:
        return len(set(self.field.outputs)) == 1


def _tables(context: TaskContext, grids: tuple[Grid, ...]) -> list[Table]:
    """The widest first. There are none if the input is too small to tell the grids apart."""
    if len({grid.shape(context.size) for grid in grids}) < len(grids):
        return []
    names: dict[tuple[int, bool], dict[int, str]] = {}
    for name, array in context.outputs.items():
        for index in range(len(grids)):
            if (view := heads.grid_view(array, context.size, grids, index)) is not None:
                kind = view.shape[2], all(map(are_shares, context.values(name)))
                names.setdefault(kind, {}).setdefault(index, name)
    tables = []
    probes = [probe for probe in context.probes if probe.size == context.size]
    for (width, _), found in sorted(names.items(), reverse=True):
        if len(found) == len(grids):
            field = Field(tuple(found[index] for index in range(len(grids))), range(width))
            views = (
                field.view(probe.outputs, probe.size, grids, index).reshape(-1, width)
                for probe, index in product(probes, range(len(grids)))
            )
            tables.append(Table(field, np.concatenate(list(views))))
    return tables


def _table(tables: Sequence[Table], width: int) -> Table | None:
    return next((table for table in tables if table.width == width), None)


def _plain_grids(strides: Sequence[int], anchors: int = 1) -> tuple[Grid, ...]:
    """For heads that measure in strides."""
    return tuple(Grid(stride, ((stride, stride),) * anchors) for stride in strides)


def _square_grids(sides: Mapping[int, Sequence[int]]) -> tuple[Grid, ...]:
    return tuple(Grid(stride, tuple((x, x) for x in row)) for stride, row in sides.items())


def _each_table(context: TaskContext, anchors: int = 1) -> Iterator[tuple[tuple[Grid, ...], Table]]:
    for strides in _STRIDE_SETS:
        grids = _plain_grids(strides, anchors)
        yield from ((grids, table) for table in _tables(context, grids) if table.width > 4)


def _are_pixels(rows: Array) -> bool:
    """Whether the first two columns run across the picture, and the next two are not negative."""
    return bool(rows[:, :2].mean() > 8 and np.mean(rows[:, 2:4] >= 0) > 0.99)


def _are_corners(rows: Array) -> bool:
    return bool(np.mean(rows[:, 2:4] > rows[:, :2]) > 0.95)


def _pixel_coding(rows: Array) -> heads.Coding:
    return heads.as_given if _are_corners(rows) else heads.centre_and_size


def _are_empty_logits(rows: Array) -> bool:
    return bool(rows.size and rows.mean(axis=0).max() < _EMPTY_LOGIT)


def _end_of_scores(context: TaskContext, rows: Array) -> int:
    """The first column after the box that does not hold only values from 0 to 1."""
    # A mask's coefficients, or an angle, may lie between 0 and 1 by chance.
    extras = prototypes(context)[1] or int("obb" in (context.options.task, context.metadata.task))
    fits = (rows.min(axis=0) >= 0) & (rows.max(axis=0) <= 1)
    return 4 + len(list(takewhile(bool, fits[4 : len(fits) - extras])))


def prototypes(context: TaskContext) -> tuple[str, int]:
    """The output with the planes that instance masks are mixed from, and their number."""
    for name, array in context.outputs.items():
        if array.shape[1:] == Grid(4, ()).shape(context.size):
            return name, len(array)
    return "", 0


def name_extras(decoder: Decoder, context: TaskContext, values: Array) -> bool:
    """Tell a YOLO's decoder what these further values of each object are, if that is plain."""
    width, (output, planes) = values.shape[1], prototypes(context)
    points, coordinates = context.metadata.keypoint_shape or (0, 0)
    if output and width == planes:
        decoder.extra, decoder.prototypes = "instances", output
    elif width == 1:
        decoder.extra = "obb"
    elif width and width == points * coordinates:
        decoder.extra, decoder.keypoints = "pose", points
    elif width and width % 3 == 0 and (are_shares(values[:, 2::3]) or not _are_pixels(values)):
        decoder.extra, decoder.keypoints = "pose", width // 3
    elif width and width % 2 == 0 and values.mean() > 8:
        decoder.extra, decoder.keypoints = "pose", width // 2
    return bool(decoder.extra)


def _decoded(
    context: TaskContext, title: str, grids: tuple[Grid, ...], table: Table, first_class: int
) -> Iterator[DenseHead]:
    """(box in pixels, maybe an objectness, classes, extras), as a YOLO's own export gives."""
    end = _end_of_scores(context, table.rows)
    if end > first_class and _are_pixels(table.rows):
        head = DenseHead(
            title=title,
            grids=grids,
            box=table.field.part(0, 4),
            box_coding=_pixel_coding(table.rows),
            objectness=table.field.part(4, 5) if first_class == 5 else None,
            classes=table.field.part(first_class, end),
        )
        if name_extras(head, context, table.rows[:, end:]):
            head.extras = table.field.part(end)
        yield head


def _v5_box(values: Array, anchors: Anchors) -> Array:
    centres = anchors.centres + (2 * values[:, :2] - 1) * anchors.stride
    return corners(centres, np.square(2 * values[:, 2:]) * anchors.sizes)


def _v5_logit_box(values: Array, anchors: Anchors) -> Array:
    return _v5_box(sigmoid(values), anchors)


def yolov5(context: TaskContext) -> Iterator[DenseHead]:
    """YOLOv5 and YOLOv7: an output for each grid, with three anchors; or one table of boxes."""
    options = context.options
    is_guess = options.task == "auto" and not options.decoder and not options.anchors
    grids = tuple(x for x in _plain_grids(_V5_STRIDES, 3) if _has_v5_output(context, x))
    for table in _tables(context, grids) if len(grids) > 1 else ():
        logits, wanted = not are_shares(table.rows), 6 * len(grids)
        anchors = options.anchors or _V5_ANCHORS
        is_empty = np.median(table.rows[:, 4:5]) < (_EMPTY_LOGIT if logits else _EMPTY_SHARE)
        if table.width <= 5 or (is_guess and not (is_empty and len(anchors) == wanted)):
            continue
        if len(anchors) != wanted:
            raise DataError(f"the model's {len(grids)} grids need --anchors with {wanted} numbers")
        by_grid = np.reshape(anchors, (len(grids), 3, 2)).tolist()
        whose = "the given" if options.anchors else "the default"
        yield DenseHead(
            title=f"YOLOv5 heads with {whose} anchors",
            grids=tuple(Grid(x.stride, sizes) for x, sizes in zip(grids, by_grid, strict=True)),
            box=table.field.part(0, 4),
            box_coding=_v5_logit_box if logits else _v5_box,
            objectness=table.field.part(4, 5),
            classes=table.field.part(5),
            logits=logits,
        )
    for grids, table in _each_table(context, anchors=3):
        yield from _decoded(context, "YOLOv5 boxes", grids, table, first_class=5)


def _has_v5_output(context: TaskContext, grid: Grid) -> bool:
    blocks = (array for array in context.outputs.values() if array.ndim > 2)
    views = (heads.grid_view(array, context.size, (grid,), 0) for array in blocks)
    return any(view is not None and view.shape[2] > 5 for view in views)


def yolox(context: TaskContext) -> Iterator[DenseHead]:
    """(box, objectness, classes), with the box in pixels or as an offset and a log size."""
    for grids, table in _each_table(context):
        end, field = _end_of_scores(context, table.rows), table.field
        # Given an object, each cell favours some class. In YOLOv8, nearly none does.
        if end <= 5 or are_shares(table.rows) or np.median(table.rows[:, 5:end].max(1)) < 0.05:
            continue
        yield from _decoded(context, "YOLOX boxes", grids, table, first_class=5)
        if not are_shares(table.rows[:, :4]):
            yield DenseHead(
                title="YOLOX raw head",
                grids=grids,
                centring=heads.cell_corner,
                box=field.part(0, 4),
                box_coding=heads.offset_and_log_size,
                objectness=field.part(4, 5),
                classes=field.part(5, end),
            )


def _v8_keypoints(values: Array, anchors: Anchors, count: int) -> Array:
    points = values.reshape(len(values), count, values.shape[1] // count).copy()
    points[..., :2] = anchors.centres[:, None] + (2 * points[..., :2] - 0.5) * anchors.stride
    points[..., 2:] = sigmoid(points[..., 2:])
    return points.reshape(values.shape)


def _v8_angle(values: Array, anchors: Anchors) -> Array:
    return (sigmoid(values) - 0.25) * np.pi


def yolov8(context: TaskContext) -> Iterator[DenseHead]:
    """YOLOv8 and later: as Ultralytics exports them, or raw as in ncnn's examples."""
    for grids, table in _each_table(context):
        yield from _decoded(context, "YOLOv8/11 boxes", grids, table, first_class=4)
        is_raw = table.width > _V8_BOX and _end_of_scores(context, table.rows) == 4
        is_plain = table.is_one_output or _are_empty_logits(table.rows[:, _V8_BOX:])
        if is_raw and not _are_pixels(table.rows) and (is_plain or context.options.decoder):
            head = DenseHead(
                title="YOLOv8/11 raw head",
                grids=grids,
                box=table.field.part(0, _V8_BOX),
                box_coding=heads.distributions,
                classes=table.field.part(_V8_BOX),
                logits=True,
            )
            others = (x for x in _tables(context, grids) if x.field != table.field)
            _find_extras(head, context, others)
            if head.extra == "pose":
                head.extra_coding = partial(_v8_keypoints, count=head.keypoints)
            elif head.extra == "obb":
                head.extra_coding, head.turns_about_anchor = _v8_angle, True
            yield head
    yield from _boxes_and_scores(context)


def _boxes_and_scores(context: TaskContext) -> Iterator[DenseHead]:
    """Boxes in pixels, scores and extras as an output each, as where a TopK was cut off."""
    for grids in map(_plain_grids, _STRIDE_SETS):
        tables = _tables(context, grids)
        boxes = next((x for x in tables if x.width == 4 and _are_pixels(x.rows)), None)
        # The widest, since each cell's best score may be an output too.
        shares = [x for x in tables if are_shares(x.rows) and np.median(x.rows) < _EMPTY_SHARE]
        if boxes and shares:
            head = DenseHead(
                title="boxes and scores of a YOLO head",
                grids=grids,
                box=boxes.field,
                box_coding=_pixel_coding(boxes.rows),
                classes=shares[0].field,
            )
            taken = [x.field for x in (boxes, *shares)]
            _find_extras(head, context, (x for x in tables if x.field not in taken))
            yield head


def _find_extras(head: DenseHead, context: TaskContext, tables: Iterable[Table]) -> None:
    head.extras = next((x.field for x in tables if name_extras(head, context, x.rows)), None)


def nanodet(context: TaskContext) -> Iterator[DenseHead]:
    """NanoDet has classes and distances in outputs of their own. NanoDet-Plus joins them."""
    for grids, table in _each_table(context):
        head = partial(DenseHead, grids=grids, box_coding=heads.distributions)
        if are_shares(table.rows):
            continue
        if table.width in (_NANODET_BOX, _LARGE_NANODET_BOX, _V8_BOX):
            title = "YOLOv8/11 split head" if table.width == _V8_BOX else "NanoDet heads"
            for scores in _tables(context, grids):
                if are_shares(scores.rows) and np.median(scores.rows) < _EMPTY_SHARE:
                    yield head(title=title, box=table.field, classes=scores.field)
        by_class = table.rows[:, :-_NANODET_BOX]
        if by_class.size and (are_shares(by_class) or _are_empty_logits(by_class)):
            yield head(
                title="NanoDet-Plus head",
                centring=heads.cell_corner,
                box=table.field.part(-_NANODET_BOX),
                classes=table.field.part(0, -_NANODET_BOX),
                logits=not are_shares(by_class),
            )


def _faces(
    context: TaskContext, title: str, grids: tuple[Grid, ...], score_width: int
) -> Iterator[DenseHead]:
    """Outputs of their own for scores, boxes and maybe five keypoints, coded as in SSD."""
    tables = _tables(context, grids)
    scores, boxes, points = (_table(tables, x) for x in (score_width, 4, 2 * _FACE_POINTS))
    if scores and boxes and are_shares(scores.rows):
        head = DenseHead(
            title=title,
            grids=grids,
            class_names=("face",),
            box=boxes.field,
            box_coding=_ssd_box,
            classes=scores.field.part(-1),
        )
        if points:
            head.extra, head.keypoints, head.extras = "pose", _FACE_POINTS, points.field
            head.extra_coding = partial(heads.point_offsets, variance=0.1)
        yield head


def scrfd(context: TaskContext) -> Iterator[DenseHead]:
    for grids in (_plain_grids((8, 16, 32), 2), _plain_grids((8, 16, 32, 64, 128))):
        for head in _faces(context, "SCRFD heads", grids, score_width=1):
            head.centring, head.box_coding = heads.cell_corner, heads.distances
            yield replace(head, extra_coding=heads.point_offsets)


def _mxnet_centre(cells: Array, grid: Grid, size: Size) -> Array:
    """The anchors of every grid grow from one of 16 pixels."""
    return cells * grid.stride + 8


def retinaface(context: TaskContext) -> Iterator[DenseHead]:
    """The PyTorch port has three tables. InsightFace's own, from MXNet, has planes by grid."""
    for head in _faces(context, "RetinaFace heads", _square_grids(_RETINAFACE_SIDES), 2):
        if len(set(head.box.outputs)) > 1 and context.outputs[head.box.outputs[0]].ndim == 3:
            head.grids = tuple(Grid(grid.stride, grid.anchors[::-1]) for grid in head.grids)
            head.centring, head.classes = _mxnet_centre, head.classes._replace(anchors_last=True)
            head.box_coding, head.extra_coding = heads.offset_and_log_size, heads.point_offsets
        yield head


def _spread_centre(cells: Array, grid: Grid, size: Size) -> Array:
    """The cells share the picture evenly, also where the stride does not divide it."""
    return (cells + 0.5) * np.divide(size, grid.shape(size)[::-1])


def _ultraface_box(values: Array, anchors: Anchors) -> Array:
    return _ssd_box(values, anchors._replace(sizes=np.minimum(anchors.sizes, anchors.input_size)))


def _corner_shares(values: Array, anchors: Anchors) -> Array:
    return values * np.tile(anchors.input_size, 2)


def ultraface(context: TaskContext) -> Iterator[DenseHead]:
    """Its ncnn files leave the boxes coded. Its ONNX files give corners, in shares of the input."""
    for head in _faces(context, "UltraFace head", _square_grids(_ULTRAFACE_SIDES), 2):
        is_decoded = _are_corners(context.outputs[head.box.outputs[0]].reshape(-1, 4))
        head.box_coding = _corner_shares if is_decoded else _ultraface_box
        yield replace(head, centring=_spread_centre)


# In the order in which they are tried.
FAMILIES = (yolov5, nanodet, yolox, yolov8, scrfd, retinaface, ultraface)
