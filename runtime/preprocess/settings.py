"""The settings that turn an image into an input, and the usual sets of them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple, Self

import numpy as np

from ..errors import DataError, choose
from ..files import StrPath
from ..images import read_image_view
from ..layer import FLOAT_MAX, Array, Shape
from .resize import resize_bilinear

# Each pixel form's channels, as indices into RGBA. RAW is what OpenCV decodes: BGR.
PIXEL_FORMS = {
    "RGB": (0, 1, 2),
    "BGR": (2, 1, 0),
    "GRAY": (0,),
    "RGBA": (0, 1, 2, 3),
    "BGRA": (2, 1, 0, 3),
    "RAW": (2, 1, 0),
}
RESIZE_MODES = ("stretch", "letterbox", "crop")
ALIGNMENTS = ("center", "start")
# The most values in one input, or in the resized picture that it is cut from: 8K RGBA fits.
MAX_INPUT_VALUES = 2**27

_FORM_BY_CHANNELS = {1: "GRAY", 4: "RGBA"}
GREY_WEIGHTS = np.array([77, 150, 29], np.uint16)


class Placement(NamedTuple):
    """Where a picture lies in the network's input. Sizes are (width, height)."""

    source: tuple[int, int]
    resized: tuple[int, int]
    network: tuple[int, int]
    # The resized picture's top left corner: positive under letterbox, negative under crop.
    offset: tuple[int, int]

    def to_network(self, points: Array) -> Array:
        """Map source pixels to network pixels. The last axis holds x, y, x, y ..."""
        pairs = np.reshape(points, (-1, 2)) * np.divide(self.resized, self.source) + self.offset
        return pairs.reshape(np.shape(points))

    def to_source(self, points: Array) -> Array:
        """The inverse of `to_network`."""
        pairs = (np.reshape(points, (-1, 2)) - self.offset) * np.divide(self.source, self.resized)
        return pairs.reshape(np.shape(points))


class Resized(NamedTuple):
    pixels: Array
    placement: Placement


@dataclass(frozen=True)
class Preprocessing:
    """How an image becomes an input: `(pixel - mean) * norm`, with pixels from 0 to 255.

    `shape` is in the order of ncnn's tools, (w, h) or (w, h, c). A side of zero or less follows
    from the other by the picture's aspect ratio; two such sides keep its size.
    """

    shape: Shape | None = None
    mean: tuple[float, ...] = ()
    norm: tuple[float, ...] = ()
    # None: by the shape's channel count, and RGB where it has none.
    pixel: str | None = None
    resize: str = "stretch"
    # Letterbox: the border's pixel value, where the picture goes, and, unless zero, to pad only
    # up to a multiple of this stride rather than to the whole shape.
    pad_value: float = 114.0
    align: str = "center"
    stride: int = 0
    # Crop: the share of the picture's fitting side that is kept, such as 224/256.
    crop_fraction: float = 1.0

    def __post_init__(self) -> None:
        normalised = {
            "shape": None if self.shape is None else tuple(map(int, self.shape)),
            "mean": tuple(map(float, np.ravel(self.mean))),
            "norm": tuple(map(float, np.ravel(self.norm))),
            "pixel": self.pixel and choose("pixel", self.pixel, PIXEL_FORMS),
            "resize": choose("resize", self.resize, RESIZE_MODES),
            "align": choose("align", self.align, ALIGNMENTS),
            "pad_value": float(self.pad_value),
            "stride": int(self.stride),
            "crop_fraction": float(self.crop_fraction),
        }
        for name, value in normalised.items():
            object.__setattr__(self, name, value)
        if not all(abs(x) < FLOAT_MAX for x in (*self.mean, *self.norm, self.pad_value)):
            raise DataError("mean, norm and the pad value must be finite")
        if 0 in self.norm:
            raise DataError("a norm of 0 erases the picture: pixels are multiplied by it")
        if not 0 < self.crop_fraction <= 1 or self.stride < 0:
            raise DataError("the crop fraction must be in (0, 1], and the stride not negative")
        if self.shape is not None:
            if not 1 <= len(self.shape) <= 4:
                raise DataError(f"a shape has 1 to 4 sizes, not {list(self.shape)}")
            check_size(self.shape)

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        for key in values:
            choose("a preprocessing key", key, [field.name for field in fields(cls)])
        try:
            return cls(**values)
        except (TypeError, ValueError, OverflowError) as error:
            raise DataError(f"malformed preprocessing: {error}") from None

    @property
    def states_values(self) -> bool:
        """Whether the range of the values was chosen. A norm of 1 chooses raw pixels."""
        return bool(self.mean or self.norm)

    @property
    def pixel_form(self) -> str:
        channels = self.shape[2] if self.shape and len(self.shape) > 2 else 3
        return self.pixel or _FORM_BY_CHANNELS.get(channels, "RGB")

    @property
    def channels(self) -> int:
        return len(PIXEL_FORMS[self.pixel_form])

    def for_images(self, model_shape: Shape | None = None) -> Self:
        """A checked copy with nothing left open. `model_shape` is the Input's (c, h, w)."""
        shape = self.shape
        if model_shape and len(model_shape) == 3:
            if shape is None:
                shape = model_shape[::-1]
            elif len(shape) == 2 and not self.pixel:
                shape = (*shape, model_shape[0])
        if shape is None:
            raise DataError(
                "the model does not state its input size, so give the shape as w,h,c "
                "(0,0 keeps each image's own size)"
            )
        if len(shape) not in (2, 3):
            raise DataError(f"the shape of an image input is w,h or w,h,c, not {list(shape)}")
        sized = replace(self, shape=shape)
        form, channels = sized.pixel_form, sized.channels
        if len(shape) == 3 and 0 < shape[2] != channels:
            raise DataError(
                f"the shape {list(shape)} (w,h,c) has {shape[2]} channels, "
                f"but {form} pixels have {channels}"
            )
        for name, values in (("mean", self.mean), ("norm", self.norm)):
            if len(values) not in (0, 1, channels):
                raise DataError(
                    f"{name} has {len(values)} values, but {form} pixels have {channels} channels"
                )
        return replace(self, shape=(*shape[:2], channels), pixel=form)

    def placement(self, width: int, height: int) -> Placement:
        """Where a picture of this size goes."""
        source = (width, height)
        resized = network = self._frame(width, height)
        ratios = (network[0] / width, network[1] / height)
        if self.resize != "stretch":
            ratio = min(ratios) if self.resize == "letterbox" else max(ratios) / self.crop_fraction
            resized = (max(round(width * ratio), 1), max(round(height * ratio), 1))
        if self.resize == "letterbox" and (stride := self.stride):
            columns, rows = (math.ceil(side / stride) for side in resized)
            network = (columns * stride, rows * stride)
        offset = (0, 0)
        if self.align == "center":
            offset = (int((network[0] - resized[0]) / 2), int((network[1] - resized[1]) / 2))
        return Placement(source, resized, network, offset)

    def _frame(self, width: int, height: int) -> tuple[int, int]:
        """The shape's width and height, with open sides rounded as upstream ncnn2table does."""
        w, h = (self.shape or (0, 0))[:2]
        if w <= 0 and h <= 0:
            return width, height
        if h <= 0:
            h = int(height / float(np.float32(width / w)))
        elif w <= 0:
            w = int(width / float(np.float32(height / h)))
        return max(w, 1), max(h, 1)

    def load(self, path: StrPath) -> Array:
        """The input for an image file."""
        return self.finish(self.resize_file(path))

    def apply(self, pixels: Array) -> Array:
        """The float32 (c, h, w) input for uint8 RGB or RGBA `pixels` of shape (h, w, 3 or 4)."""
        return self.finish(self.resize_pixels(pixels))

    def resize_file(self, path: StrPath) -> Resized:
        pixels = read_image_view(path, alpha=self.channels == 4)
        try:
            return self.resize_pixels(pixels)
        except DataError as error:
            raise DataError(f"{path}: {error}") from None

    def resize_pixels(self, pixels: Array) -> Resized:
        """The first half of `apply`. Its result is small, and so the one to keep."""
        place = self.placement(pixels.shape[1], pixels.shape[0])
        for size in (place.resized, place.network):
            check_size((*size, self.channels))
        return Resized(resize_bilinear(pixels, *place.resized), place)

    def finish(self, resized: Resized) -> Array:
        """The second half of `apply`: crop or pad, order the channels, and normalise."""
        pixels, place = resized
        (x, y), (width, height) = place.offset, place.network
        pixels = pixels[max(-y, 0) :, max(-x, 0) :][:height, :width]
        planes = np.empty((self.channels, height, width), np.float32)
        if pixels.shape[:2] != (height, width):
            planes.fill(self.pad_value)
        inside = planes[:, max(y, 0) :, max(x, 0) :][:, : pixels.shape[0], : pixels.shape[1]]
        if self.pixel_form == "GRAY":
            pixels = (pixels[..., :3] @ GREY_WEIGHTS >> 8)[..., None]
        for plane, channel in zip(inside, PIXEL_FORMS[self.pixel_form], strict=True):
            plane[...] = pixels[..., channel] if channel < pixels.shape[2] else 255
        return self.normalise(planes)

    def normalise(self, planes: Array) -> Array:
        """Apply the mean and the norm to float32 (c, h, w), in place."""
        mean = np.array(self.mean or [0], np.float32).reshape(-1, 1, 1)
        norm = np.array(self.norm or [1], np.float32).reshape(-1, 1, 1)
        # In this order, as ncnn's substract_mean_normalize.
        planes *= norm
        planes -= mean * norm
        return planes

    @property
    def value_range(self) -> tuple[float, float]:
        """The lowest and the highest value that an input can hold."""
        ends = self.normalise(np.tile(np.array([0, 255], np.float32), (self.channels, 1, 1)))
        return float(ends.min()), float(ends.max())

    def describe(self) -> str:
        """One line that says what is done to an image, and the values that result."""
        resize = self._describe_size()
        if self.resize == "letterbox":
            multiple = f" up to a multiple of {self.stride}" if self.stride else ""
            resize += f" (at the {self.align}, padded with {self.pad_value:g}{multiple})"
        elif self.resize == "crop":
            resize += f" ({self.crop_fraction:.1%} of the picture, at the {self.align})"
        mean, norm = (
            ",".join(f"{value:.6g}" for value in values)
            for values in (self.mean or [0], self.norm or [1])
        )
        low, high = self.value_range
        return (
            f"{self.pixel_form}, {resize}, mean {mean}, norm {norm}: "
            f"values from {low:.4g} to {high:.4g}"
        )

    def _describe_size(self) -> str:
        width, height = (self.shape or (0, 0))[:2]
        if width > 0 and height > 0:
            return f"{self.resize} to {width}x{height}"
        if width > 0:
            return f"resize to a width of {width}"
        return f"resize to a height of {height}" if height > 0 else "at their own size"


def check_size(shape: Shape) -> None:
    if math.prod(max(size, 1) for size in shape) > MAX_INPUT_VALUES:
        raise DataError(f"an input of {list(shape)} is over {MAX_INPUT_VALUES:,} values")


_IMAGENET = Preprocessing(
    (224, 224), (123.675, 116.28, 103.53), (1 / 58.395, 1 / 57.12, 1 / 57.375), "RGB", "crop"
)
# A preset's shape serves only where the model states none.
PRESETS = {
    "imagenet": _IMAGENET,
    "caffe": Preprocessing((224, 224), (104, 117, 123), pixel="BGR"),
    "yolo": Preprocessing((640, 640), norm=(1 / 255,), pixel="RGB", resize="letterbox"),
    "ppocr": Preprocessing(
        (320, 48), (127.5,), (1 / 127.5,), "BGR", "letterbox", pad_value=127.5, align="start"
    ),
    "ppocr-det": replace(_IMAGENET, shape=(640, 640), pixel="BGR", resize="letterbox", stride=32),
}


def preset(name: str) -> Preprocessing:
    return PRESETS[choose("the preset", name, PRESETS)]
