"""Decoding image files into 8-bit pixels."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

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

# The EXIF orientations that swap the axes, then swap left and right, then top and bottom.
_SIDEWAYS = (5, 6, 7, 8)
_MIRRORED = (2, 3, 6, 7)
_FLIPPED = (3, 4, 7, 8)


class UnreadableError(DataError):
    """A sample's file is missing or corrupt."""


def read_image(path: StrPath, *, alpha: bool = False) -> Array:
    """The upright picture as uint8 (height, width, channels): RGB, or with `alpha` RGBA."""
    with open_image(path) as image:
        return upright_pixels(image, alpha=alpha)


def read_image_view(path: StrPath, *, alpha: bool = False) -> Array:
    """The same pixels as `read_image`, with any strides. A photo is neither copied nor turned."""
    with open_image(path) as image:
        if not alpha and image.mode == "RGB" and image.format in ("JPEG", "MPO"):
            # Pillow keeps four bytes for a pixel, and decodes into the memory that it finds.
            padded = np.empty((image.height, image.width, 4), np.uint8)
            image.im = memory = Image.frombuffer("RGBX", image.size, padded, "raw", "RGBX", 0, 1).im
            image.load()
            if image.im is memory:
                return _turned(padded[..., :3], _orientation(image))
        return upright_pixels(image, alpha=alpha)


def image_size(path: StrPath) -> tuple[int, int]:
    """The upright picture's width and height, from the header alone."""
    with open_image(path) as image:
        return image.size[::-1] if _orientation(image) in _SIDEWAYS else image.size


def read_thumbnail(path: StrPath, side: int) -> Array:
    """The picture stretched to a small square. A JPEG is decoded at an eighth of its size."""
    with open_image(path) as image:
        image.draft(None, (side, side))
        return thumbnail(upright_pixels(image), side)


def thumbnail(pixels: Array, side: int) -> Array:
    return np.asarray(Image.fromarray(pixels[..., :3]).resize((side, side), Image.Resampling.BOX))


@contextmanager
def open_image(path: StrPath) -> Iterator[Image.Image]:
    """Whatever goes wrong while the file is open makes it unreadable."""
    try:
        with Image.open(path) as image:
            if image.width * image.height > MAX_PIXELS:
                raise ValueError(f"{image.width}x{image.height} is over {MAX_PIXELS:,} pixels")
            yield image
    except UnidentifiedImageError:
        raise UnreadableError(f"{path}: not an image, or one of an unknown format") from None
    # Pillow's decoders report damage by many exception types.
    except Exception as error:
        reason = getattr(error, "strerror", None) or str(error) or type(error).__name__
        raise UnreadableError(f"{path}: cannot read it: {reason}") from None


def upright_pixels(image: Image.Image, *, alpha: bool = False) -> Array:
    image.load()
    if image.getexif().get(ExifTags.Base.Orientation, 1) != 1:
        image = ImageOps.exif_transpose(image)
    return _pixels(image, "RGBA" if alpha else "RGB")


def _orientation(image: Image.Image) -> int:
    # A PNG's own method decodes all pixels, in search of a late EXIF chunk.
    return Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)


def _turned(pixels: Array, orientation: int) -> Array:
    if orientation in _SIDEWAYS:
        pixels = pixels.swapaxes(0, 1)
    if orientation in _MIRRORED:
        pixels = pixels[:, ::-1]
    return pixels[::-1] if orientation in _FLIPPED else pixels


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
