"""Where each sample's picture lies in the network's input."""

from PIL import ExifTags, Image

from ...runtime.preprocess.settings import Placement
from ..data.samples import Samples
from ..data.sources import ImageFile
from .base import Size

# The EXIF orientations that swap the width and the height.
_SIDEWAYS = (5, 6, 7, 8)


class Frames:
    def __init__(self, samples: Samples) -> None:
        self._images = [
            next((source for source in row.values() if isinstance(source, ImageFile)), None)
            for row in samples.rows
        ]

    def placement(self, position: int, size: Size) -> Placement:
        """It reads only the file's header. An array is its own picture."""
        if (source := self._images[position]) is None:
            return Placement(size, size, size, (0, 0))
        with Image.open(source.path) as image:
            # A PNG's own method decodes all pixels, in search of a late EXIF chunk.
            sideways = Image.Image.getexif(image).get(ExifTags.Base.Orientation) in _SIDEWAYS
            width, height = image.size[::-1] if sideways else image.size
        return source.preprocessing.placement(width, height)
