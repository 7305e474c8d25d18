"""Where one input of one sample comes from: an image, an array file, memory or zeros."""

import math
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import IO, Any, Protocol

import numpy as np

from ...runtime.errors import DataError
from ...runtime.graph import Graph
from ...runtime.images import UnreadableError, image_size, read_thumbnail, thumbnail
from ...runtime.layer import Array, Shape
from ...runtime.layers.wiring import Input
from ...runtime.preprocess import Preprocessing, check_size
from ...runtime.preprocess.settings import Placement, Resized
from ...runtime.shapes import rank_taken
from .spool import SpooledArray

# Room for 1,400 pictures of 224x224, or 170 of 640x640.
_MOST_CACHED_BYTES = 200 * 2**20
# Most pictures of a large set are read once, so past this one has to be asked for twice.
_MOST_CACHED_AT_ONCE = 32 * 2**20
_CHOICES = """\
nothing says how pictures become its values, and a wrong guess would ruin the model. \
Say what your app does:
  --preset imagenet            classifiers from torchvision and timm
  --preset yolo                YOLO: 0 to 1, in a letterbox
  --norm 1/255                 0 to 1
  --mean 127.5 --norm 1/127.5  -1 to 1: many models for faces and text, and from TensorFlow
  --preset caffe               Caffe: BGR, less ImageNet's mean
  --norm 1                     raw pixels, 0 to 255
ncnn2table takes preset=yolo or norm=[1]. Python takes "yolo" or Preprocessing(norm=(1,))."""


class LazyInput(Protocol):
    """One input's value in one sample."""

    @property
    def name(self) -> str: ...
    @property
    def path(self) -> Path | None: ...
    def load(self) -> Array: ...


@dataclass(frozen=True)
class InputSpec:
    """What is known about one input of a model."""

    name: str
    preprocessing: Preprocessing
    # The Input layer's shape. It is only a hint, so arrays may have other sizes.
    model_shape: Shape | None
    rank: int | None
    # The size that a preset or the metadata gives to pictures, as (c, h, w).
    picture_shape: Shape | None = None
    takes_ids: bool = False
    # Where the settings came from, and why the metadata could not be used.
    origin: str = ""
    metadata_fault: str = ""

    @classmethod
    def of(cls, graph: Graph, name: str, preprocessing: Preprocessing) -> "InputSpec":
        layer = graph.producer(name)
        hint = layer.shape if isinstance(layer, Input) else None
        shape = preprocessing.shape or hint
        return cls(name, preprocessing, hint, len(shape) if shape else rank_taken(graph, name))

    @cached_property
    def image_preprocessing(self) -> Preprocessing:
        if not self.preprocessing.states_values:
            raise DataError(f"input {self.name}: {_CHOICES}\n{self.metadata_fault}".strip())
        try:
            return self.preprocessing.for_images(self.model_shape or self.picture_shape)
        except DataError as error:
            raise DataError(f"input {self.name}: {error}") from None

    def batch_size(self, shape: Shape) -> int | None:
        """How many samples an array of this shape stacks, or None if it has no batch axis."""
        rank = self.rank or (3 if len(shape) < 5 else 4)
        return shape[0] if len(shape) == rank + 1 else None

    def conform(self, array: Array, name: str) -> Array:
        """One sample's `array`, without a batch axis, as contiguous float32."""
        if array.dtype.kind not in "fiub":
            raise DataError(f"{name}: expected numbers, not {array.dtype} of shape {array.shape}")
        wanted = (self.preprocessing.shape or ())[::-1]
        fits = array.ndim == len(wanted) and all(
            size <= 0 or size == actual for size, actual in zip(wanted, array.shape, strict=True)
        )
        if (wanted and not fits) or array.ndim > 4:
            expected = f"{wanted}: the shape {list(wanted[::-1])} read backwards"
            raise DataError(
                f"{name}: its shape is {array.shape}, but input {self.name} takes "
                + (expected if wanted else "at most 4 axes")
            )
        with np.errstate(over="ignore"):
            values = np.array(array, np.float32, order="C", ndmin=1)
        # Rounding a sound's 32-bit samples does no harm, but a rounded id is another token.
        if self.takes_ids and array.dtype.kind in "iu" and (values != array).any():
            raise DataError(f"{name}: token ids must be within {2**24:,}")
        return values


class PixelCache:
    """Resized pictures, as calibration passes over them several times and decoding is slow."""

    def __init__(self) -> None:
        self.pictures: dict[ImageFile, Resized] = {}
        self.seen: set[ImageFile] = set()
        self.size = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return PixelCache, ()

    def resized(self, image: "ImageFile") -> Resized:
        if (found := self.pictures.get(image)) is None:
            found = image.preprocessing.resize_file(image.path)
            room = _MOST_CACHED_BYTES if image in self.seen else _MOST_CACHED_AT_ONCE
            self.seen.add(image)
            if self.size + found.pixels.nbytes <= room:
                self.size += found.pixels.nbytes
                self.pictures[image] = found
        return found


@dataclass(frozen=True)
class ImageFile:
    path: Path
    preprocessing: Preprocessing
    cache: PixelCache = field(compare=False)

    @property
    def name(self) -> str:
        return str(self.path)

    @property
    def placement(self) -> Placement:
        return self.preprocessing.placement(*image_size(self.path))

    def thumbnail(self, side: int) -> Array:
        return read_thumbnail(self.path, side)

    def load(self) -> Array:
        return self.preprocessing.finish(self.cache.resized(self))


@dataclass(frozen=True)
class Frame:
    """A picture without a file of its own, from a video or from the user's program."""

    name: str
    preprocessing: Preprocessing
    # Resized already.
    pixels: Array | SpooledArray
    placement: Placement
    path: Path | None = None

    def thumbnail(self, side: int) -> Array:
        return thumbnail(np.asarray(self.pixels), side)

    def load(self) -> Array:
        return self.preprocessing.finish(Resized(np.asarray(self.pixels), self.placement))


Picture = ImageFile | Frame
# One sample, by input name.
Row = dict[str, LazyInput]


def first_picture(row: Row) -> Picture | None:
    return next((source for source in row.values() if isinstance(source, Picture)), None)


@dataclass(frozen=True)
class ArrayFile:
    """A .npy, or the `member` of a .npz, or one `row` of either."""

    name: str
    path: Path
    spec: InputSpec
    member: str | None = None
    row: int | None = None

    def load(self) -> Array:
        with reading_arrays(self.path):
            if self.member is None:
                array = np.lib.format.open_memmap(self.path, mode="r")
            else:
                with np.load(self.path) as archive:
                    array = archive[self.member]
        return self.spec.conform(array if self.row is None else array[self.row], self.name)


@dataclass(frozen=True)
class GivenArray:
    name: str
    array: Array | SpooledArray
    spec: InputSpec
    path: Path | None = None

    def load(self) -> Array:
        return self.spec.conform(np.asarray(self.array), self.name)


@dataclass(frozen=True)
class Zeros:
    shape: Shape
    name: str = "zeros"
    path: None = None

    @classmethod
    def of(cls, spec: InputSpec) -> "Zeros":
        given = spec.preprocessing.shape
        shape = given[::-1] if given else spec.model_shape
        if not shape or min(shape) <= 0:
            raise DataError(f"input {spec.name}: zeros need a shape, and the model states none")
        check_size(shape)
        return cls(shape)

    def load(self) -> Array:
        return np.zeros(self.shape, np.float32)


@dataclass(frozen=True)
class Broken:
    """A file that failed when it was opened. It holds its place, so that pairs stay aligned."""

    path: Path
    fault: str

    @property
    def name(self) -> str:
        return str(self.path)

    def load(self) -> Array:
        raise UnreadableError(self.fault)


@contextmanager
def reading_arrays(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UnreadableError(f"{path}: cannot read it: {error.strerror or error}") from None
    # NumPy, its header parser and zipfile report damage by many exception types.
    except Exception as error:
        raise UnreadableError(f"{path}: not a readable array of numbers: {error}") from None


def array_shapes(path: Path) -> dict[str | None, Shape]:
    """The shape of each member of a .npz, or under None that of a .npy, from the headers alone."""
    with reading_arrays(path):
        if path.suffix.lower() != ".npz":
            return {None: np.lib.format.open_memmap(path, mode="r").shape}
        shapes: dict[str | None, Shape] = {}
        with zipfile.ZipFile(path) as archive:
            for member in archive.namelist():
                with archive.open(member) as file:
                    shapes[member.removesuffix(".npy")] = _read_header(file)[0]
        return shapes


def archive_rows(path: Path, member: str) -> Iterator[Array]:
    """The rows of a stacked member of a .npz, which cannot be mapped into memory."""
    with (
        reading_arrays(path),
        zipfile.ZipFile(path) as archive,
        archive.open(f"{member}.npy") as file,
    ):
        shape, fortran_order, dtype = _read_header(file)
        if not fortran_order:
            size = math.prod(shape[1:]) * dtype.itemsize
            for _ in range(shape[0]):
                yield np.frombuffer(file.read(size), dtype).reshape(shape[1:])
            return
        file.seek(0)
        yield from np.lib.format.read_array(file)


def _read_header(file: IO[bytes]) -> tuple[Shape, bool, np.dtype[Any]]:
    if np.lib.format.read_magic(file) == (1, 0):
        return np.lib.format.read_array_header_1_0(file)
    return np.lib.format.read_array_header_2_0(file)
