"""Instance masks: a model's from its prototypes, and the labelled ones from their outlines."""

import numpy as np
from PIL import Image

from ....runtime.errors import DataError
from ....runtime.layer import Array
from ....runtime.preprocess.settings import Placement
from ..probes import Size
from ..segmentation import under_pixels
from .annotations import Annotation, Truth
from .boxes import EXTRAS


def instance_masks(boxes: Array, prototypes: Array, size: Size, enlarge: bool = True) -> Array:
    """Each object's mask within its box, at the input's size or else at the prototypes'."""
    planes, height, width = prototypes.shape
    logits = (boxes[:, EXTRAS:] @ prototypes.reshape(planes, -1)).reshape(-1, height, width)
    grid = size if enlarge else (width, height)
    masks = np.zeros((len(boxes), *grid[::-1]), bool)
    regions = (boxes[:, :4] * np.tile(np.divide(grid, size), 2)).round().clip(0, np.tile(grid, 2))
    to_prototypes = np.tile(np.divide((width, height), grid), 2)
    for mask, plane, region in zip(masks, logits, regions.astype(int), strict=True):
        x1, y1, x2, y2 = region.tolist()
        if x2 > x1 and y2 > y1:
            part = (region * to_prototypes).clip(max=(width, height) * 2).tolist()
            inside = Image.fromarray(plane).resize(
                (x2 - x1, y2 - y1), Image.Resampling.BILINEAR, part
            )
            mask[y1:y2, x1:x2] = np.asarray(inside) > 0
    return masks


def paired_iou(first: Array, second: Array) -> list[float]:
    """Of each mask with the one at its place in the other list. Two empty ones agree."""
    unions = (np.count_nonzero(a | b) for a, b in zip(first, second, strict=True))
    pairs = zip(first, second, unions, strict=True)
    return [np.count_nonzero(a & b) / union if union else 1.0 for a, b, union in pairs]


def mask_likeness(labelled: Array, is_crowd: Array, found: Array) -> Array:
    """The IoU of each with each. For a crowd, it is the share of the found mask that it holds."""
    a, b = (
        x.reshape(len(x), x.shape[1] * x.shape[2]).astype(np.float32) for x in (labelled, found)
    )
    common, areas = a @ b.T, b.sum(axis=1)
    unions = np.where(is_crowd[:, None], areas, a.sum(axis=1)[:, None] + areas - common)
    return common / np.maximum(unions, 1)


def labelled_masks(truth: Truth, place: Placement, shape: tuple[int, ...]) -> Array:
    """On a grid of this shape over the network's input."""
    masks = np.zeros((len(truth.objects), *shape), bool)
    if truth.objects:
        in_file = np.dstack([_in_file(item, truth, place) for item in truth.objects])
        masks[:] = np.moveaxis(under_pixels(in_file, place, shape, outside=0), 2, 0)
    return masks


def _in_file(item: Annotation, truth: Truth, place: Placement) -> Array:
    """An object without an outline fills its box."""
    # Only labelled masks need it, and it is slow to import.
    from faster_coco_eval.core import mask as coco

    width, height = place.source
    if isinstance(runs := item.outline, dict):
        try:
            if runs["size"] == [height, width] and isinstance(runs["counts"], str):
                return coco.decode(runs)
            if runs["size"] == [height, width] and sum(runs["counts"]) == height * width:
                return coco.decode(coco.frPyObjects(runs, height, width))
        except (KeyError, TypeError, ValueError, RuntimeError):
            pass
        raise DataError(f"a mask of its labels holds no runs of {width}x{height} pixels")
    scale = place.source if truth.relative else 1
    polygons = [x[: len(x) // 2 * 2] for x in runs if len(x) >= 6] or [item.box_outline]
    # The work grows with a polygon's length, so a stray point must not lie far outside.
    reach = 2 * max(width, height)
    points = [
        (np.reshape(x, (-1, 2)) * scale).clip(-reach, reach).ravel().tolist() for x in polygons
    ]
    return coco.decode(coco.merge(coco.frPyObjects(points, height, width)))
