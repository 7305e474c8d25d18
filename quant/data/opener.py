"""Turning the forms of data that users give into rows of lazy inputs."""

import math
import operator
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from ...runtime.errors import DataError
from ...runtime.files import StrPath
from ...runtime.graph import Graph
from ...runtime.images import UnreadableError
from ...runtime.layer import Array
from ...runtime.preprocess import check_size
from . import items
from .clips import CLIP_SUFFIXES, VIDEO_SUFFIXES, is_animated, read_frames
from .file_lists import ARRAY_SUFFIXES, by_number, find_files
from .input_settings import Preprocess, check_input_names, input_specs
from .sources import (
    ArrayFile,
    Broken,
    Frame,
    GivenArray,
    ImageFile,
    LazyInput,
    Picture,
    PixelCache,
    Row,
    Zeros,
    archive_rows,
    array_shapes,
)
from .spool import Spool
from .subset import spread

# A folder, list file, data.yaml, image, video, .npy or .npz; an iterable of those, of pictures,
# arrays, (input, label) pairs or {input: array}; or {input: any of these, or "zeros"}.
Data = Any

ZEROS = "zeros"
_STATES = "A state needs none, but --carry STATE=OUTPUT."
# The clips of one source share this many frames, but each gives a few at least.
_CLIP_FRAMES, _FEWEST_FRAMES = 200, 4


class Opener:
    def __init__(
        self,
        graph: Graph,
        preprocessing: Preprocess,
        split: str,
        most: int | None,
        states: Sequence[str] = (),
    ) -> None:
        if not graph.input_names:
            raise DataError("the model has no Input layer to feed")
        self.specs = input_specs(graph, preprocessing)
        # These may go without data: a KV cache then starts empty, and another state as zeros.
        self.optional, self.is_streaming = (
            list(dict.fromkeys([*graph.cache_names, *states])),
            bool(states),
        )
        self.zeroed = [name for name in states if name not in graph.cache_names]
        self.required = [name for name in graph.input_names if name not in self.optional]
        self.function = preprocessing if callable(preprocessing) else None
        self.split, self.most = split, most
        self.spool, self.cache = Spool(), PixelCache()
        self.notes: list[str] = []

    def rows(self, data: Data) -> list[Row]:
        rows = self._given_rows(data)
        for name in self.zeroed:
            rows = [x if name in x else x | {name: Zeros.of(self.specs[name])} for x in rows]
        return rows

    def _given_rows(self, data: Data) -> list[Row]:
        if not isinstance(data, Mapping):
            return list(self._expand(data, self.required, self._thinned(data)))
        self._check_complete(data, self.required, "the data")
        check_input_names(data, list(self.specs))
        zeros: Row = {}
        columns = {}
        for name, source in data.items():
            if isinstance(source, str) and source == ZEROS:
                zeros[name] = Zeros.of(self.specs[name])
            else:
                columns[name] = [row[name] for row in self._expand(source, [name])]
        return [row | zeros for row in self._side_by_side(columns)] if columns else [zeros]

    def _thinned(self, source: Data) -> set[int] | None:
        """The items to take of a large Dataset or DataLoader, which would all go to the disk."""
        if not self.most or isinstance(source, str | list | tuple | np.ndarray):
            return None
        # Paths that are still to be listed are chosen later, whatever their order.
        if isinstance(source, Iterator | set | frozenset) or items.is_tensor(source):
            return None
        total, batch_size = operator.length_hint(source), getattr(source, "batch_size", None)
        count = math.ceil(self.most / (batch_size or 1))
        if total <= count:
            return None
        unit = "batches" if batch_size else "items"
        self.notes.append(f"Using {count:,} of the {total:,} {unit}, evenly spread.")
        return set(spread(total, count))

    def _expand(
        self, source: Data, inputs: list[str], wanted: set[int] | None = None
    ) -> Iterator[Row]:
        """The rows that one source gives for `inputs`."""
        if isinstance(source, str | os.PathLike):
            source = self._files(source) if self.function else [source]
        elif isinstance(source, Image.Image) or self._is_one_item(source, inputs):
            source = [source]
        # What a generator makes would pile up in memory.
        transient = bool(self.function) or not isinstance(source, list | tuple | np.ndarray)
        for number, item in items.numbered_items(source, wanted):
            path, name = None, f"sample {number}"
            if self.function:
                if isinstance(item, os.PathLike):
                    path, name = Path(item), os.fspath(item)
                item = self.function(item)
            item = items.without_label(item, inputs)
            if isinstance(item, str | os.PathLike):
                yield from self._listed_rows(self._files(item), inputs)
            else:
                yield from self._item_rows(item, inputs, name, transient, path)

    def _files(self, source: StrPath) -> list[Path]:
        files = find_files(source, self.split)
        return by_number(files) if self.is_streaming and Path(source).is_dir() else files

    def _is_one_item(self, source: Data, inputs: list[str]) -> bool:
        """Whether the data is an array of one sample, rather than a sequence of them."""
        if not isinstance(source, np.ndarray) and not items.is_tensor(source):
            return False
        rank = self.specs[inputs[0]].rank or (3 if source.ndim == 3 else 1)
        return source.ndim <= rank and not self.function

    def _item_rows(
        self, item: Any, inputs: list[str], name: str, transient: bool, path: Path | None
    ) -> list[Row]:
        if not isinstance(item, Mapping):
            item = {self._only(inputs, name): item}
        item = items.by_input(item, inputs)
        self._check_complete(item, inputs, name)
        columns: dict[str, list[LazyInput]] = {}
        for key in [key for key in [*inputs, *self.optional] if key in item]:
            parts = items.batch_parts(item[key])
            columns[key] = [
                source
                for label, part in zip(_row_names(name, len(parts)), parts, strict=True)
                for source in self._values(part, key, label, transient, path)
            ]
        return self._side_by_side(columns)

    def _values(
        self, value: Any, key: str, name: str, transient: bool, path: Path | None
    ) -> Sequence[LazyInput]:
        """The samples that a picture, an array or a stack of either holds for one input."""
        spec = self.specs[key]
        # The arrays that a function gives are finished inputs, whatever they look like.
        if not self.function or isinstance(value, Image.Image):
            pictures = items.as_pictures(value, spec, name)
            if pictures is not None:
                named = zip(_row_names(name, len(pictures)), pictures, strict=True)
                return [self._frame(key, label, pixels, path) for label, pixels in named]
        array = items.as_array(value, name)
        stack = array[None] if spec.batch_size(array.shape) is None else array
        return [
            self._spooled(key, label, one, path)
            if transient
            else GivenArray(label, one, spec, path)
            for label, one in zip(_row_names(name, len(stack)), stack, strict=True)
        ]

    def _spooled(self, key: str, name: str, array: Array, path: Path | None) -> GivenArray:
        spec = self.specs[key]
        return GivenArray(name, self.spool.keep(spec.conform(array, name)), spec, path)

    def _frame(self, key: str, name: str, pixels: Array, path: Path | None) -> Frame:
        settings = self.specs[key].image_preprocessing
        resized = settings.resize_pixels(pixels)
        return Frame(name, settings, self.spool.keep(resized.pixels), resized.placement, path)

    def _listed_rows(self, files: list[Path], inputs: list[str]) -> Iterator[Row]:
        clip_count = sum(file.suffix.lower() in CLIP_SUFFIXES for file in files)
        frames = max(_CLIP_FRAMES // max(clip_count, 1), _FEWEST_FRAMES)
        frames = _CLIP_FRAMES if self.is_streaming else frames
        for path in files:
            suffix = path.suffix.lower()
            try:
                if suffix in ARRAY_SUFFIXES:
                    yield from self._array_file_rows(path, inputs)
                    continue
                if not os.path.isfile(path):  # noqa: PTH113
                    raise UnreadableError(f"{path}: no such file")
                key = self._only(inputs, str(path))
                settings = self.specs[key].image_preprocessing
                # Among photos, a GIF is one more picture, and must not outweigh them.
                if suffix in VIDEO_SUFFIXES or (clip_count == len(files) and is_animated(path)):
                    yield from self._clip_rows(path, key, frames)
                else:
                    yield {key: ImageFile(path, settings, self.cache)}
            except UnreadableError as error:
                yield dict.fromkeys(inputs, Broken(path, str(error)))

    def _clip_rows(self, path: Path, key: str, count: int) -> list[Row]:
        alpha = self.specs[key].image_preprocessing.channels == 4
        return [
            {key: self._frame(key, f"{path}[{frame.number}]", frame.pixels, path)}
            for frame in read_frames(path, count, alpha=alpha, consecutive=self.is_streaming)
        ]

    def _array_file_rows(self, path: Path, inputs: list[str]) -> list[Row]:
        shapes = array_shapes(path)

        def column(key: str, member: str | None, name: str) -> list[LazyInput]:
            spec, shape = self.specs[key], shapes[member]
            count = spec.batch_size(shape)
            try:
                check_size(shape if count is None else shape[1:])
            except DataError as error:
                raise DataError(f"{name}: {error}") from None
            if count is None:
                return [ArrayFile(name, path, spec, member)]
            names = _row_names(name, count)
            if member is None or count == 1:
                return [ArrayFile(names[n], path, spec, member, n) for n in range(count)]
            named = zip(names, archive_rows(path, member), strict=True)
            return [self._spooled(key, label, array, path) for label, array in named]

        if all(key in shapes for key in inputs):
            keys = [key for key in [*inputs, *self.optional] if key in shapes]
            return self._side_by_side({key: column(key, key, str(path)) for key in keys})
        if len(shapes) == 1:
            key = self._only(inputs, str(path))
            return [{key: source} for source in column(key, next(iter(shapes)), str(path))]
        # np.savez(file, *arrays) gives one sample after another.
        if len(inputs) == 1 and all(str(member).startswith("arr_") for member in shapes):
            (key,) = inputs
            return [{key: x} for member in shapes for x in column(key, member, f"{path}[{member}]")]
        raise DataError(
            f"{path}: its arrays are named {', '.join(map(str, shapes))}, "
            f"but the model's inputs {', '.join(inputs)}"
        )

    def _side_by_side(self, columns: Mapping[str, list[LazyInput]]) -> list[Row]:
        """Join each input's samples by position."""
        count = max(map(len, columns.values()))
        joined = {key: self._unstacked(key, column, count) for key, column in columns.items()}
        if any(len(column) != count for column in joined.values()):
            counts = ", ".join(f"{key} has {len(column)}" for key, column in columns.items())
            raise DataError(f"each input needs the same number of samples, but {counts}")
        return [{key: column[n] for key, column in joined.items()} for n in range(count)]

    def _unstacked(self, key: str, column: list[LazyInput], count: int) -> list[LazyInput]:
        """Where the model does not tell an input's rank, the others' count can show a stack."""
        unclear = not self.specs[key].rank and len(column) < count
        if not unclear or any(isinstance(source, Picture | Broken) for source in column):
            return column
        samples: list[LazyInput] = []
        for source in column:
            if (stack := source.load()).ndim < 2:
                return column
            named = zip(_row_names(source.name, len(stack)), stack, strict=True)
            samples += [self._spooled(key, label, array, source.path) for label, array in named]
            if len(samples) > count:
                break
        return samples

    def _only(self, inputs: list[str], name: str) -> str:
        if len(inputs) > 1:
            raise DataError(
                f"{name} feeds one input, but the model has {len(inputs)} "
                f"({', '.join(inputs)}): give data for each by name. {_STATES}"
            )
        return inputs[0]

    def _check_complete(self, given: Mapping[str, Any], inputs: list[str], name: str) -> None:
        if missing := [key for key in inputs if key not in given]:
            # A mistyped name is the likelier fault.
            check_input_names(given, list(self.specs))
            raise DataError(f"{name} has nothing for the input {', '.join(missing)}. {_STATES}")


def _row_names(name: str, count: int) -> list[str]:
    return [name] if count == 1 else [f"{name}[{row}]" for row in range(count)]
