"""A set of model inputs, loaded one sample at a time from whatever form the user has."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, overload

import numpy as np

from ...runtime.errors import DataError, suggestion
from ...runtime.graph import Graph
from ...runtime.images import UnreadableError
from ...runtime.layer import Array
from ...runtime.preprocess import Preprocessing, check_size, preset
from ...runtime.threads import ordered_map
from .file_lists import ARRAY_SUFFIXES, find_files
from .sources import (
    ArrayFile,
    Broken,
    ImageFile,
    InMemory,
    InputSpec,
    LazyInput,
    Spool,
    Zeros,
    archive_rows,
    array_shapes,
)

# A folder, list file, image, .npy or .npz; an iterable of those, of arrays or of {input: array};
# or {input: any of these, or "zeros"}.
Data = Any
# Settings or a preset's name, for all inputs or by input; or a function that turns each file's
# path or each item into an array or {input: array}.
Preprocess = Preprocessing | str | Mapping[str, Preprocessing] | Callable[[Any], Any] | None
Row = dict[str, LazyInput]

ZEROS = "zeros"
_MOST_FAULTS_SHOWN = 100


@dataclass(frozen=True, eq=False, repr=False)
class Samples:
    """A lazy, picklable sequence of `{input name: float32 array}`. `open_samples` makes one."""

    rows: Sequence[Row]
    # Why each sample that `skip_bad` dropped could not be read.
    skipped: Sequence[str] = ()
    # The set that this one is a part of.
    _whole: "Samples | None" = field(default=None)

    def __len__(self) -> int:
        return len(self.rows)

    @overload
    def __getitem__(self, index: int) -> dict[str, Array]: ...
    @overload
    def __getitem__(self, index: slice) -> "Samples": ...
    def __getitem__(self, index: int | slice) -> "dict[str, Array] | Samples":
        if isinstance(index, slice):
            return self.subset(range(len(self))[index])
        return {name: source.load() for name, source in self.rows[index].items()}

    def __iter__(self) -> Iterator[dict[str, Array]]:
        return (self[index] for index in range(len(self)))

    def __reduce__(self) -> tuple[Any, ...]:
        return Samples, (self.rows, self.skipped)

    def name(self, index: int) -> str:
        names = (source.name for source in self.rows[index].values())
        return " + ".join(dict.fromkeys(name for name in names if name != ZEROS)) or ZEROS

    @property
    def names(self) -> list[str]:
        return [self.name(index) for index in range(len(self))]

    def path(self, index: int) -> Path | None:
        """The file behind a sample's first input that has one."""
        return next((source.path for source in self.rows[index].values() if source.path), None)

    @property
    def files(self) -> set[Path]:
        return {source.path for row in self.rows for source in row.values() if source.path}

    @property
    def preprocessing(self) -> dict[str, Preprocessing]:
        """For each input that is fed images, what is done to them, with nothing left open."""
        return {
            name: source.preprocessing
            for row in self.rows
            for name, source in row.items()
            if isinstance(source, ImageFile)
        }

    def subset(self, indices: Iterable[int]) -> "Samples":
        return Samples([self.rows[index] for index in indices], self.skipped, self._whole or self)

    def canonical(self) -> "Samples":
        """Sorted by file, so that a list's order does not matter. Arrays keep their order."""

        def files(index: int) -> list[tuple[str, ...]]:
            sources = self.rows[index].values()
            return [source.path.parts[::-1] if source.path else () for source in sources]

        return self.subset(sorted(range(len(self)), key=files))

    def check_readable(self, threads: int | None = None) -> None:
        """Raise one error that lists every unreadable file of the whole set, if there is any."""
        whole = self._whole or self
        if faults := [fault for faults in whole._faults(threads) for fault in faults]:
            raise _unreadable(faults, "Mend or remove them, or go on with --skip-bad.")

    def readable(self, threads: int | None = None) -> "Samples":
        """Without the samples that cannot be read. It loads each one to find out."""
        by_row = self._faults(threads)
        rows = [row for row, faults in zip(self.rows, by_row, strict=True) if not faults]
        skipped = [fault for faults in by_row for fault in faults]
        if not rows:
            raise _unreadable(skipped, "No sample is left.")
        return Samples(rows, [*self.skipped, *skipped])

    def _faults(self, threads: int | None) -> list[list[str]]:
        return list(ordered_map(_row_faults, self.rows, threads))


def _row_faults(row: Row) -> list[str]:
    faults = []
    for source in row.values():
        try:
            source.load()
        except UnreadableError as error:
            faults.append(str(error))
    return list(dict.fromkeys(faults))


def _unreadable(faults: Sequence[str], advice: str) -> DataError:
    lines = list(faults[:_MOST_FAULTS_SHOWN])
    if len(faults) > len(lines):
        lines.append(f"... and {len(faults) - len(lines)} more")
    listed = "".join(f"\n  {line}" for line in lines)
    return DataError(f"{len(faults)} file(s) cannot be read:{listed}\n{advice}")


def open_samples(
    data: Data,
    graph: Graph,
    preprocessing: Preprocess = None,
    *,
    skip_bad: bool = False,
    threads: int | None = None,
) -> Samples:
    """The samples that `data` holds for the inputs of `graph`, in the order given."""
    samples = data
    if not isinstance(samples, Samples):
        samples = Samples(_Opener(graph, preprocessing).rows(data))
    if not samples:
        raise DataError("the data holds no samples")
    if skip_bad:
        return samples.readable(threads)
    if any(isinstance(source, Broken) for row in samples.rows for source in row.values()):
        samples.check_readable(threads)
    return samples


class _Opener:
    """Turns the forms that users give into rows of sources."""

    def __init__(self, graph: Graph, preprocessing: Preprocess) -> None:
        self.inputs = graph.input_names
        if not self.inputs:
            raise DataError("the model has no Input layer to feed")
        self.function = preprocessing if callable(preprocessing) else None
        self.spool = Spool()
        self.specs = {
            name: InputSpec.of(graph, name, settings)
            for name, settings in self._settings(graph, preprocessing).items()
        }

    def _settings(self, graph: Graph, given: Preprocess) -> dict[str, Preprocessing]:
        if isinstance(given, str):
            return {name: preset_for(graph, name, given) for name in self.inputs}
        if isinstance(given, Preprocessing):
            return dict.fromkeys(self.inputs, given)
        by_input = given if isinstance(given, Mapping) else {}
        check_input_names(by_input, self.inputs)
        return {name: by_input.get(name, Preprocessing()) for name in self.inputs}

    def rows(self, data: Data) -> list[Row]:
        if not isinstance(data, Mapping):
            return list(self._expand(data, self.inputs))
        self._check_complete(data, self.inputs, "the data")
        zeros: Row = {}
        columns = {}
        for name, source in data.items():
            if isinstance(source, str) and source == ZEROS:
                zeros[name] = Zeros.of(self.specs[name])
            else:
                columns[name] = list(self._expand(source, [name]))
        return [row | zeros for row in _side_by_side(columns)] if columns else [zeros]

    def _expand(self, source: Data, inputs: list[str]) -> Iterator[Row]:
        """The rows that one source gives for `inputs`."""
        if isinstance(source, str | os.PathLike):
            source = find_files(source) if self.function else [source]
        elif isinstance(source, np.ndarray) and self._is_whole(source, inputs):
            source = [source]
        elif not isinstance(source, Iterable) and not hasattr(source, "__getitem__"):
            raise DataError(f"data must be a path or an iterable, not {type(source).__name__}")
        # What a generator makes would pile up in memory.
        transient = not isinstance(source, list | tuple | np.ndarray)
        for number, item in enumerate(source):
            if self.function:
                path = Path(item) if isinstance(item, os.PathLike) else None
                name = str(path or f"sample {number}")
                yield from self._array_rows(self.function(item), inputs, name, True, path)
            elif isinstance(item, str | os.PathLike):
                for path in find_files(item):
                    yield from self._file_rows(path, inputs)
            else:
                yield from self._array_rows(item, inputs, f"sample {number}", transient)

    def _is_whole(self, array: Array, inputs: list[str]) -> bool:
        """Whether an array given as the data is one sample, rather than a sequence of them."""
        rank = self.specs[inputs[0]].rank or (3 if array.ndim == 3 else 1)
        return array.ndim <= rank and not self.function

    def _array_rows(
        self, value: Any, inputs: list[str], name: str, transient: bool, path: Path | None = None
    ) -> list[Row]:
        if not isinstance(value, Mapping):
            value = {self._only(inputs, name): value}
        self._check_complete(value, inputs, name)
        columns: dict[str, list[Row]] = {}
        for key in inputs:
            spec = self.specs[key]
            try:
                array = np.asarray(value[key])
            except ValueError as error:
                raise DataError(f"{name}: not an array: {error}") from None
            stack = array[None] if spec.batch_size(array.shape) is None else array
            sources = [
                InMemory(label, one, spec, path)
                for label, one in zip(_row_names(name, len(stack)), stack, strict=True)
            ]
            columns[key] = [{key: self.spool.keep(s) if transient else s} for s in sources]
        return _side_by_side(columns)

    def _file_rows(self, path: Path, inputs: list[str]) -> list[Row]:
        try:
            if path.suffix.lower() in ARRAY_SUFFIXES:
                return self._array_file_rows(path, inputs)
            if not os.path.isfile(path):  # noqa: PTH113
                raise UnreadableError(f"{path}: no such file")
        except UnreadableError as error:
            return [dict.fromkeys(inputs, Broken(path, str(error)))]
        key = self._only(inputs, str(path))
        return [{key: ImageFile(path, self.specs[key].image_preprocessing)}]

    def _array_file_rows(self, path: Path, inputs: list[str]) -> list[Row]:
        shapes = array_shapes(path)

        def column(key: str, member: str | None, name: str) -> list[Row]:
            spec, shape = self.specs[key], shapes[member]
            count = spec.batch_size(shape)
            try:
                check_size(shape if count is None else shape[1:])
            except DataError as error:
                raise DataError(f"{name}: {error}") from None
            if count is None:
                return [{key: ArrayFile(name, path, spec, member)}]
            names = _row_names(name, count)
            if member is None or count == 1:
                return [{key: ArrayFile(names[n], path, spec, member, n)} for n in range(count)]
            return [
                {key: self.spool.keep(InMemory(label, array, spec, path))}
                for label, array in zip(names, archive_rows(path, member), strict=True)
            ]

        if all(key in shapes for key in inputs):
            return _side_by_side({key: column(key, key, str(path)) for key in inputs})
        if len(shapes) == 1:
            return column(self._only(inputs, str(path)), next(iter(shapes)), str(path))
        # np.savez(file, *arrays) gives one sample after another.
        if len(inputs) == 1 and all(str(member).startswith("arr_") for member in shapes):
            return [row for key in shapes for row in column(inputs[0], key, f"{path}[{key}]")]
        raise DataError(
            f"{path}: its arrays are named {', '.join(map(str, shapes))}, "
            f"but the model's inputs {', '.join(inputs)}"
        )

    def _only(self, inputs: list[str], name: str) -> str:
        if len(inputs) > 1:
            raise DataError(
                f"{name} feeds one input, but the model has {len(inputs)} "
                f"({', '.join(inputs)}): give data for each by name"
            )
        return inputs[0]

    def _check_complete(self, given: Mapping[str, Any], inputs: list[str], name: str) -> None:
        check_input_names(given, self.inputs)
        if missing := [key for key in inputs if key not in given]:
            raise DataError(f"{name} has nothing for the input {', '.join(missing)}")


def preset_for(graph: Graph, input_name: str, name: str) -> Preprocessing:
    """A preset, whose shape gives way to the one that the model states."""
    settings = preset(name)
    stated = InputSpec.of(graph, input_name, settings).model_shape
    return replace(settings, shape=None) if stated else settings


def check_input_names(names: Iterable[str], inputs: Sequence[str]) -> None:
    for name in names:
        if name not in inputs:
            raise DataError(
                f"the model has no input {name}{suggestion(str(name), inputs)}; "
                f"it has {', '.join(inputs)}"
            )


def _row_names(name: str, count: int) -> list[str]:
    return [name] if count == 1 else [f"{name}[{row}]" for row in range(count)]


def _side_by_side(columns: Mapping[str, list[Row]]) -> list[Row]:
    """Join each input's rows by position."""
    if len({len(rows) for rows in columns.values()}) > 1:
        counts = ", ".join(f"{name} has {len(rows)}" for name, rows in columns.items())
        raise DataError(f"each input needs the same number of samples, but {counts}")
    return [
        {name: source for part in parts for name, source in part.items()}
        for parts in zip(*columns.values(), strict=True)
    ]
