"""Decoding image files into 8-bit pixels."""

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from .errors import DataError
from .files import StrPath
from .layer import Array

# What counts as an image in a folder. A file that a list names may have any suffix.
IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".webp", ".avif", ".gif"}
    | {".tif", ".tiff", ".tga", ".ppm", ".pgm", ".pbm", ".pnm"}
)
# Above the 64-megapixel photos of phones, and below where Pillow itself starts to warn.
MAX_PIXELS = 80_000_000


class UnreadableError(DataError):
    """A sample's file is missing or corrupt."""


def read_image(path: StrPath, *, alpha: bool = False) -> Array:
    """The upright picture as uint8 (height, width, channels): RGB, or with `alpha` RGBA."""
    try:
        with Image.open(path) as image:
            if image.width * image.height > MAX_PIXELS:
                raise ValueError(f"{image.width}x{image.height} is over {MAX_PIXELS:,} pixels")
            ImageOps.exif_transpose(image, in_place=True)
            return _pixels(image, "RGBA" if alpha else "RGB")
    except UnidentifiedImageError:
        raise UnreadableError(f"{path}: not an image, or one of an unknown format") from None
    # Pillow's decoders report damage by many exception types.
    except Exception as error:
        reason = getattr(error, "strerror", None) or str(error) or type(error).__name__
        raise UnreadableError(f"{path}: cannot read it: {reason}") from None


def _pixels(image: Image.Image, mode: str) -> Array:
    if image.mode == "F":
        raise ValueError("float pixels have no fixed range; save the input as .npy")
    if image.mode.startswith("I"):
        # Pillow would clip 16-bit grey at 255. For 16-bit colour it keeps the high byte too.
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    elif image.mode == "P":
        # Pillow warns when a palette with transparency goes straight to RGB.
        image = image.convert("RGBA")
    return np.asarray(image if image.mode == mode else image.convert(mode))
