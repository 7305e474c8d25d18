"""Small pictures of inputs and results, for the report."""

import colorsys
from collections.abc import Mapping, Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from ...runtime.layer import Array
from ...runtime.preprocess import PIXEL_FORMS, Preprocessing

KEPT, LOST, GAINED = "#1fbf5c", "#d7191c", "#2166f3"

_SIDE = 480
_GOLDEN_TURN = 0.618034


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
    picture: Image.Image, corners: Array, captions: Sequence[str], colours: Sequence[str]
) -> Image.Image:
    """`corners` are in shares of the picture. Boxes that changed are drawn over the others."""
    picture = picture.copy()
    pen, font = ImageDraw.Draw(picture), ImageFont.load_default(19)
    boxes = np.sort((corners.clip(0, 1) * np.tile(picture.size, 2)).reshape(-1, 2, 2), axis=1)
    items = zip(boxes.reshape(-1, 4).tolist(), captions, colours, strict=True)
    for box, caption, colour in sorted(items, key=lambda item: item[2] != KEPT):
        pen.rectangle(box, outline=colour, width=3 if colour == KEPT else 4)
        if colour != KEPT:
            corner = (min(box[0], picture.width - font.getlength(caption)), max(box[1] - 22, 0))
            pen.rectangle(pen.textbbox(corner, caption, font, stroke_width=2), fill=colour)
            pen.text(corner, caption, "white", font)
    return picture


def with_mask(picture: Image.Image | None, mask: Array) -> Image.Image:
    """Each class but 0 in a colour of its own."""
    hues = (index * _GOLDEN_TURN % 1 for index in range(int(mask.max())))
    palette = np.array([(0, 0, 0), *(colorsys.hsv_to_rgb(hue, 0.8, 255) for hue in hues)], np.uint8)
    coloured = _fitted(Image.fromarray(palette[mask]), Image.Resampling.NEAREST)
    return Image.blend(picture.resize(coloured.size), coloured, 0.55) if picture else coloured


def difference_picture(strength: Array) -> Image.Image:
    """From white at 0 to red at 1."""
    return planes_picture(1 - strength.clip(0, 1) * np.reshape((0.15, 0.9, 0.9), (3, 1, 1)))
