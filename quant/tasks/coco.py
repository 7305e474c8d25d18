"""Labelled boxes in YOLO's and COCO's formats, and mAP by COCO's rules."""

import json
import math
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...runtime.errors import DataError
from ...runtime.files import StrPath, read_bytes
from ...runtime.layer import Array
from ..data.labels import (
    FileIndex,
    check_size,
    files_by_sample,
    one_each,
    only_file,
    sample_paths,
    text_lines,
)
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
    if not Path(source).is_dir():
        raise DataError(f"{source}: boxes must be a COCO .json, or a folder of YOLO .txt files")
    index = files_by_sample(source, [".txt"])
    found = index.find(sample_paths(samples, source))
    if not any(found):
        raise DataError(f"{source}: it has no .txt file that is named like one of the images")
    # In this format, a picture without objects needs no file.
    return [Truth(_read_yolo(only_file(x)) if x else _rows([]), relative=True) for x in found]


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


def _read_coco(path: Path, samples: Samples, names: Sequence[str]) -> list[Truth]:
    check_size(path, _MAX_JSON_BYTES)
    try:
        content = json.loads(read_bytes(path))
        classes = _classes(path, content["categories"], names)
        by_image = defaultdict(list)
        for item in content["annotations"]:
            x, y, width, height = map(float, item["bbox"])
            if not math.isfinite(x + y + width + height):
                raise ValueError(f"image {item['image_id']} has the box {item['bbox']}")
            crowd, label = bool(int(item.get("iscrowd") or 0)), classes[int(item["category_id"])]
            by_image[str(item["image_id"])].append((x, y, x + width, y + height, crowd, label))
        index = FileIndex(
            (str(image["file_name"]), str(image["id"])) for image in content["images"]
        )
        found = one_each(index, samples, path)
        if twice := next((ids for ids in found if len(ids) > 1), None):
            raise DataError(f"{path}: the images {twice[0]} and {twice[1]} fit the same file")
        return [Truth(_rows(by_image[ids[0]])) for ids in found]
    except (
        ValueError,
        OverflowError,
        KeyError,
        TypeError,
        AttributeError,
        RecursionError,
    ) as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise DataError(f"{path}: cannot read it as COCO annotations: {reason}") from None


def _classes(path: Path, categories: list[Any], names: Sequence[str]) -> dict[int, int]:
    """Each category's class: by its name, or else by its place, which closes COCO's gaps."""
    if not names:
        return {key: index for index, key in enumerate(sorted(int(x["id"]) for x in categories))}
    # A category that the model does not know is one that it never finds.
    known = {name: index for index, name in enumerate(names)}
    if not any(x["name"] in known for x in categories):
        raise DataError(f"{path}: none of its categories is among the class names")
    return {int(x["id"]): known.get(x["name"], len(names) + n) for n, x in enumerate(categories)}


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
        annotations: list[dict[str, Any]] = []
        for picture, boxes in enumerate(pictures):
            for x1, y1, x2, y2, value, label in boxes.tolist():
                annotations.append(
                    {
                        "id": len(annotations) + 1,
                        "image_id": picture,
                        "category_id": int(label),
                        "bbox": [x1, y1, x2 - x1, y2 - y1],
                        "area": max((x2 - x1) * (y2 - y1), 0),
                        "iscrowd": 0,
                        key: value,
                    }
                )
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
