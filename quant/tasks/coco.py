"""Labelled boxes in YOLO's and COCO's formats, and mAP by COCO's rules."""

import math
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from msgspec import Struct

from ...runtime.errors import DataError
from ...runtime.files import StrPath
from ...runtime.json_files import read_json
from ...runtime.layer import Array
from ..data.labels import check_size, find_entries, label_files, one_each, only_one, text_lines
from ..data.samples import Samples
from .boxes import CLASS, MOST_BOXES, SCORE, overlaps

# COCO's own training set has 450 MB.
_MAX_JSON_BYTES = 2**30
# Boxes that were cut at the picture's edge overshoot it a little.
_MOST_SHARE = 1.1
_NEARLY_A_HIT = 0.49


class Truth(NamedTuple):
    """One picture's boxes. In place of a score, 1 marks a crowd, in which no box counts."""

    boxes: Array
    # In shares of the picture's sides, rather than in pixels.
    relative: bool = False

    def in_pixels(self, width: int, height: int) -> Array:
        return self.boxes * (width, height, width, height, 1, 1) if self.relative else self.boxes


def read_truth(source: StrPath, samples: Samples, names: Sequence[str]) -> list[Truth]:
    if Path(source).suffix.lower() == ".json":
        return _read_coco(Path(source), samples, names)
    found = label_files(source, samples, [".txt"])
    if not any(found):
        raise DataError(f"{source}: it has no .txt file that is named like one of the images")
    # In this format, a picture without objects needs no file.
    return [
        Truth(_read_yolo(only_one(x, source)) if x else _rows([]), relative=True) for x in found
    ]


def _rows(rows: Sequence[Sequence[float]]) -> Array:
    return np.array(rows, np.float64).reshape(-1, 6)


def _read_yolo(path: Path) -> Array:
    rows = []
    for number, line in text_lines(path, "YOLO labels file"):
        if not (words := line.partition("#")[0].split()):
            continue
        try:
            label, *values = map(float, words)
        except ValueError:
            label, values = -1, []
        is_outline = len(values) >= 6 and len(values) % 2 == 0
        if not (len(values) == 4 or is_outline) or not 0 <= label < 2**24 or label % 1:
            raise DataError(f"{path}:{number}: a line must be CLASS X Y W H, not {line[:80]!r}")
        if not all(1 - _MOST_SHARE <= value <= _MOST_SHARE for value in values):
            raise DataError(f"{path}:{number}: YOLO boxes are in shares of the image, from 0 to 1")
        xs, ys = values[::2], values[1::2]
        if not is_outline:
            xs, ys = ([centre - size / 2, centre + size / 2] for centre, size in (xs, ys))
        rows.append((min(xs), min(ys), max(xs), max(ys), 0, label))
    return _rows(rows)


class _Image(Struct):
    id: int | str
    file_name: str


class _Category(Struct):
    id: int
    name: str = ""


class _Annotation(Struct):
    image_id: int | str
    category_id: int
    bbox: tuple[float, float, float, float]
    iscrowd: bool | None = False


class _Dataset(Struct):
    images: list[_Image]
    categories: list[_Category]
    annotations: list[_Annotation]


def _read_coco(path: Path, samples: Samples, names: Sequence[str]) -> list[Truth]:
    check_size(path, _MAX_JSON_BYTES)
    # Labelling tools also write numbers as text.
    dataset = read_json(path, _Dataset, "COCO file", strict=False)
    classes, by_image = _classes(path, dataset.categories, names), defaultdict(list)
    for item in dataset.annotations:
        if item.category_id not in classes or not math.isfinite(sum(item.bbox)):
            raise DataError(f"{path}: image {item.image_id} has a faulty box or category")
        (x, y, width, height), label = item.bbox, classes[item.category_id]
        by_image[str(item.image_id)].append(
            (x, y, x + width, y + height, bool(item.iscrowd), label)
        )
    ids = find_entries(((x.file_name, str(x.id)) for x in dataset.images), samples, path)
    return [Truth(_rows(by_image[key])) for key in one_each(ids, samples, path)]


def _classes(path: Path, categories: list[_Category], names: Sequence[str]) -> dict[int, int]:
    """Each category's class: by its name, or else by its place, which closes COCO's gaps."""
    if not names:
        return {key: index for index, key in enumerate(sorted(x.id for x in categories))}
    # A category that the model does not know is one that it never finds.
    known = {name: index for index, name in enumerate(names)}
    if not any(x.name in known for x in categories):
        raise DataError(f"{path}: none of its categories is among the class names")
    return {x.id: known.get(x.name, len(names) + n) for n, x in enumerate(categories)}


def as_truth(boxes: Array) -> Array:
    """A model's boxes as labels, of which none is a crowd."""
    return boxes * (1, 1, 1, 1, 0, 1)


def _deciding(truths: Sequence[Array], found: Sequence[Array]) -> list[Array]:
    """Without the boxes that come after their class's last possible hit, as those change no AP."""
    hits = np.concatenate(
        [
            boxes[(overlaps(truth, boxes) >= _NEARLY_A_HIT).any(axis=0)]
            for truth, boxes in zip(truths, found, strict=True)
        ]
    )
    hits = hits[np.argsort(hits[:, SCORE])]
    classes, first = np.unique(hits[:, CLASS], return_index=True)
    lowest = dict(zip(classes.tolist(), hits[first, SCORE].tolist(), strict=True))
    return [x[x[:, SCORE] >= [lowest.get(k, np.inf) for k in x[:, CLASS].tolist()]] for x in found]


def average_precision(
    truths: Sequence[Array], found: Sequence[Array]
) -> tuple[float, float] | tuple[None, None]:
    """In percent: the mean over IoU thresholds from 0.5 to 0.95, and at 0.5."""
    from faster_coco_eval import COCO, COCOeval_faster

    classes = np.unique(np.concatenate([boxes[:, CLASS] for boxes in truths])).astype(int).tolist()
    found = _deciding(truths, found)
    if not any((boxes[:, SCORE] == 0).any() for boxes in truths):
        return None, None

    def dataset(pictures: Sequence[Array], key: str) -> Any:
        rows = ((n, *box) for n, boxes in enumerate(pictures) for box in boxes.tolist())
        annotations = [
            {"id": number, "image_id": picture, "category_id": int(label), "iscrowd": 0}
            | {"bbox": [x1, y1, x2 - x1, y2 - y1], "area": 1, key: value}
            for number, (picture, x1, y1, x2, y2, value, label) in enumerate(rows, start=1)
        ]
        images = [{"id": picture} for picture in range(len(pictures))]
        categories = [{"id": label} for label in classes]
        return COCO({"images": images, "categories": categories, "annotations": annotations})

    evaluation = COCOeval_faster(dataset(truths, "iscrowd"), dataset(found, "score"), "bbox")
    settings = evaluation.params
    settings.maxDets, settings.areaRng, settings.areaRngLbl = [MOST_BOXES], [[0, 1e20]], ["all"]
    evaluation.evaluate()
    evaluation.accumulate()
    # By IoU threshold first; -1 where a class has no box.
    precision = np.ma.masked_less(evaluation.eval["precision"], 0)
    return 100 * float(precision.mean()), 100 * float(precision[0].mean())
