"""Small pictures of inputs and results, for the report."""

import colorsys
from collections.abc import Mapping, Sequence
from itertools import pairwise

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from ...runtime.layer import Array
from ...runtime.preprocess import PIXEL_FORMS, Preprocessing

KEPT, LOST, GAINED = "#1fbf5c", "#d7191c", "#2166f3"

_SIDE = 480
# Hues start at yellow, since red marks what is lost.
_YELLOW, _GOLDEN_TURN = 0.15, 0.618034
_BODY_POINTS = 17
# From ear to ear, from hand to hand, from foot to foot, and the two sides of the trunk.
_LIMBS = ([3, 1, 0, 2, 4], [9, 7, 5, 6, 8, 10], [15, 13, 11, 12, 14, 16], [5, 11], [6, 12])
_SKELETON = [list(bone) for limb in _LIMBS for bone in pairwise(limb)]


def _fitted(image: Image.Image, resample: Image.Resampling) -> Image.Image:
    ratio = _SIDE / max(image.size)
    width, height = (max(round(side * ratio), 1) for side in image.size)
    return image.resize((width, height), resample).convert("RGB")


def planes_picture(planes: Array, pixel: str | None = None) -> Image.Image:
    """From (c, h, w) values between 0 and 1, in the channel order `pixel`."""
    order = np.argsort(PIXEL_FORMS[pixel or "RGB"])[:3] if len(planes) > 2 else [0, 0, 0]
    pixels = (planes[order].clip(0, 1) * 255).round().astype(np.uint8)
    return _fitted(Image.fromarray(pixels.transpose(1, 2, 0)), Image.Resampling.BILINEAR)


def input_picture(
    inputs: Mapping[str, Array], preprocessing: Mapping[str, Preprocessing]
) -> Image.Image | None:
    """What the model saw, after any crop or letterbox. None if no input looks like an image."""
    for name, planes in inputs.items():
        if settings := preprocessing.get(name):
            mean, norm = (
                np.reshape(x, (-1, 1, 1)) for x in (settings.mean or 0, settings.norm or 1)
            )
            return planes_picture((planes / norm + mean) / 255, settings.pixel_form)
        if planes.ndim == 3 and len(planes) in (1, 3):
            return planes_picture((planes - planes.min()) / (np.ptp(planes) or 1))
    return None


def with_boxes(
    picture: Image.Image, outlines: Array, captions: Sequence[str], colours: Sequence[str]
) -> Image.Image:
    """`outlines` has four corners for each, in shares of the picture. Changed ones lie on top."""
    picture = picture.copy()
    pen, font = ImageDraw.Draw(picture), ImageFont.load_default(19)
    items = zip(outlines.clip(-1, 2) * picture.size, captions, colours, strict=True)
    for points, caption, colour in sorted(items, key=lambda item: item[2] != KEPT):
        pen.line([*points.flat, *points[:2].flat], colour, 3 if colour == KEPT else 4, "curve")
        if colour != KEPT:
            left, top = points.min(axis=0).tolist()
            corner = (max(min(left, picture.width - font.getlength(caption)), 0), max(top - 22, 0))
            pen.rectangle(pen.textbbox(corner, caption, font, stroke_width=2), fill=colour)
            pen.text(corner, caption, "white", font)
    return picture


def with_keypoints(picture: Image.Image, points: Array, visible: Array) -> Image.Image:
    """Each object's points, in shares of the picture. COCO's 17 are joined into a body."""
    picture = picture.copy()
    pen, colours = ImageDraw.Draw(picture), _palette(len(points))[1:].tolist()
    for body, shown, colour in zip(
        points.clip(-1, 2) * picture.size, visible, colours, strict=True
    ):
        for bone in _SKELETON if len(body) == _BODY_POINTS else ():
            if shown[bone].all():
                pen.line(body[bone].ravel().tolist(), tuple(colour), 3)
        for point in body[shown].tolist():
            pen.circle(point, 3, "white", "black")
    return picture


def _palette(count: int) -> Array:
    """Black, and then colours of which neighbours differ most."""
    hues = ((_YELLOW + index * _GOLDEN_TURN) % 1 for index in range(count))
    return np.array([(0, 0, 0), *(colorsys.hsv_to_rgb(hue, 0.8, 255) for hue in hues)], np.uint8)


def with_mask(picture: Image.Image | None, mask: Array) -> Image.Image:
    """Each class but 0 in a colour of its own."""
    coloured = _fitted(Image.fromarray(_palette(int(mask.max()))[mask]), Image.Resampling.NEAREST)
    return Image.blend(picture.resize(coloured.size), coloured, 0.55) if picture else coloured


def with_instances(picture: Image.Image, masks: Array) -> Image.Image:
    """Where masks overlap, the smaller one shows."""
    numbers = np.zeros(masks.shape[1:], int)
    for index in np.argsort(-masks.sum(axis=(1, 2))):
        numbers[masks[index]] = index + 1
    return with_mask(picture, numbers)


def difference_picture(strength: Array) -> Image.Image:
    """From white at 0 to red at 1."""
    return planes_picture(1 - strength.clip(0, 1) * np.reshape((0.15, 0.9, 0.9), (3, 1, 1)))
