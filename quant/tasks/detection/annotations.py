"""Labelled objects in YOLO's and COCO's formats."""

import math
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from msgspec import Struct

from ....runtime.errors import DataError
from ....runtime.json_files import read_json
from ....runtime.layer import Array
from ....runtime.preprocess.settings import Placement
from ...data.labels import (
    check_size,
    find_entries,
    label_files,
    one_each,
    only_one,
    sample_paths,
    text_lines,
)
from ...data.yolo_dataset import is_yolo_dataset
from ..task import TaskContext

# COCO's own training set has 450 MB.
_MAX_JSON_BYTES = 2**30
# Boxes that were cut at the picture's edge overshoot it a little.
_MOST_SHARE = 1.1


class Annotation(NamedTuple):
    corners: Sequence[float]
    label: int
    # No object that is found in a crowd counts, as right or as wrong.
    is_crowd: bool = False
    # (x, y, visibility) for each. A visibility of 0 means that it has no label.
    keypoints: Sequence[float] = ()
    # Polygons of x, y, x, y ..., or a mask in COCO's run-length form.
    outline: Sequence[Sequence[float]] | dict[str, Any] = ()

    @property
    def box_outline(self) -> Sequence[float]:
        x1, y1, x2, y2 = self.corners
        return x1, y1, x2, y1, x2, y2, x1, y2


class Truth(NamedTuple):
    """One picture's objects."""

    objects: list[Annotation]
    # In shares of the picture's sides, rather than in pixels.
    relative: bool = False

    def to_network(self, points: Array | Sequence[float], place: Placement) -> Array:
        """As rows of (x, y), in the pixels of the network's input."""
        pairs = np.reshape(points, (-1, 2))
        return place.to_network(pairs * place.source if self.relative else pairs)

    def boxes(self, place: Placement) -> Array:
        rows = np.array([(*x.corners, 1, x.label) for x in self.objects], float).reshape(-1, 6)
        rows[:, :4] = self.to_network(rows[:, :4], place).reshape(-1, 4)
        return rows

    @property
    def crowds(self) -> Array:
        return np.array([x.is_crowd for x in self.objects], bool)


def read_truth(context: TaskContext, keypoints: int) -> list[Truth]:
    """From a COCO .json, a folder of YOLO .txt files, or a YOLO data.yaml."""
    source, samples = Path(context.labels_path), context.samples
    if source.suffix.lower() == ".json":
        return _read_coco(source, context)
    if is_yolo_dataset(source):
        found = [_beside_images(path) for path in sample_paths(samples, source)]
        missing = "no image has a .txt file of its name, in labels/ where it lies in images/"
    else:
        found = label_files(source, samples, [".txt"])
        missing = "it has no .txt file that is named like one of the images"
    if not any(found):
        raise DataError(f"{source}: {missing}")
    # In this format, a picture without objects needs no file.
    return [Truth(_read_yolo(only_one(x, source), keypoints) if x else [], True) for x in found]


def _beside_images(image: Path) -> list[Path]:
    """Where Ultralytics looks: the innermost `images` folder becomes `labels`."""
    before, images, after = image.absolute().as_posix().rpartition("/images/")
    file = Path(f"{before}/labels/{after}" if images else after).with_suffix(".txt")
    return [file] if file.is_file() else []


def _read_yolo(path: Path, keypoints: int) -> list[Annotation]:
    lines = ((n, line.partition("#")[0]) for n, line in text_lines(path, "YOLO labels file"))
    return [_yolo_object(line, keypoints, f"{path}:{n}") for n, line in lines if line.strip()]


def _yolo_object(line: str, keypoints: int, place: str) -> Annotation:
    try:
        label, *values = map(float, line.split())
    except ValueError:
        label, values = -1, []
    points = np.zeros((0, 3))
    if keypoints and len(values) - 4 in (2 * keypoints, 3 * keypoints):
        values, points = values[:4], np.reshape(values[4:], (keypoints, -1))
        if points.shape[1] == 2:
            points = np.column_stack([points, (points >= 0).all(axis=1)])
    is_outline = len(values) >= 6 and len(values) % 2 == 0
    if not (len(values) == 4 or is_outline) or not 0 <= label < 2**24 or label % 1:
        rest = f", and then may have {keypoints} keypoints" if keypoints else ""
        raise DataError(f"{place}: a line must be CLASS X Y W H{rest}, not {line[:80]!r}")
    shares = [*values, *points[points[:, 2] != 0, :2].flat]
    if not all(1 - _MOST_SHARE <= value <= _MOST_SHARE for value in shares):
        raise DataError(f"{place}: YOLO labels are in shares of the image, from 0 to 1")
    xs, ys = values[::2], values[1::2]
    if not is_outline:
        xs, ys = ([centre - size / 2, centre + size / 2] for centre, size in (xs, ys))
    box, outline = (min(xs), min(ys), max(xs), max(ys)), [values] if is_outline else []
    return Annotation(box, int(label), keypoints=points.ravel().tolist(), outline=outline)


class _Image(Struct):
    id: int | str
    file_name: str


class _Category(Struct):
    id: int
    name: str = ""


class _Object(Struct):
    image_id: int | str
    category_id: int
    bbox: tuple[float, float, float, float]
    iscrowd: bool | None = False
    keypoints: list[float] | None = None
    segmentation: list[list[float]] | dict[str, Any] | None = None


class _Dataset(Struct):
    images: list[_Image]
    categories: list[_Category]
    annotations: list[_Object]


def _read_coco(path: Path, context: TaskContext) -> list[Truth]:
    check_size(path, _MAX_JSON_BYTES)
    # Labelling tools also write numbers as text.
    dataset = read_json(path, _Dataset, "COCO file", strict=False)
    classes, by_image = _classes(path, dataset.categories, context), defaultdict(list)
    for item in dataset.annotations:
        if item.category_id not in classes or not math.isfinite(sum(item.bbox)):
            raise DataError(f"{path}: image {item.image_id} has a faulty box or category")
        (x, y, width, height), label = item.bbox, classes[item.category_id]
        extras = item.keypoints or (), item.segmentation or ()
        by_image[str(item.image_id)].append(
            Annotation((x, y, x + width, y + height), label, bool(item.iscrowd), *extras)
        )
    ids = find_entries(((x.file_name, str(x.id)) for x in dataset.images), context.samples, path)
    return [Truth(by_image[key]) for key in one_each(ids, context.samples, path)]


def _classes(path: Path, categories: list[_Category], context: TaskContext) -> dict[int, int]:
    """Each category's class: by its name, or else by its place, which closes COCO's gaps."""
    names: Sequence[str] = context.options.names
    if not names and any(x.name in context.metadata.names for x in categories):
        names = context.metadata.names
    if not names:
        return {key: index for index, key in enumerate(sorted(x.id for x in categories))}
    # A category that the model does not know is one that it never finds.
    known = {name: index for index, name in enumerate(names)}
    if not any(x.name in known for x in categories):
        raise DataError(f"{path}: none of its categories is among the class names")
    return {x.id: known.get(x.name, len(names) + n) for n, x in enumerate(categories)}
