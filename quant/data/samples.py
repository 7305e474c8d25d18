"""A set of model inputs, loaded one sample at a time from whatever form the user has."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, overload

from ...runtime.errors import DataError, counted
from ...runtime.graph import Graph
from ...runtime.images import UnreadableError
from ...runtime.layer import Array
from ...runtime.preprocess import Preprocessing
from ...runtime.threads import ordered_map
from .input_settings import Preprocess
from .opener import ZEROS, Data, Opener
from .sources import Broken, Picture, Row
from .streams import Carry, State, complete_carry, state_of, with_states
from .subset import varied_subset

__all__ = ["Data", "Preprocess", "Samples", "open_samples"]

_MOST_FAULTS_SHOWN = 100


@dataclass(frozen=True, eq=False, repr=False)
class Samples:
    """A lazy, picklable sequence of `{input name: float32 array}`. `open_samples` makes one."""

    rows: Sequence[Row]
    # Why each sample that `skip_bad` dropped could not be read.
    skipped: Sequence[str] = ()
    # What the user should know about how these samples were chosen.
    notes: Sequence[str] = ()
    # By input, where the settings for its pictures came from.
    origins: Mapping[str, str] = field(default_factory=dict)
    # Of a streaming model. Each sample then has the states that the model gave it.
    carry: Carry = field(default_factory=dict)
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
        return Samples, (self.rows, self.skipped, (), {}, self.carry)

    def name(self, index: int) -> str:
        names = (x.name for x in self.rows[index].values() if not isinstance(x, State))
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
            if isinstance(source, Picture)
        }

    def follows(self, index: int) -> bool:
        """Whether this sample is the next step of the one before it."""
        if not index or not (state := state_of(self.rows[index])):
            return False
        before = state_of(self.rows[index - 1])
        return before is not None and (before.stream, before.step + 1) == (state.stream, state.step)

    def subset(self, indices: Iterable[int]) -> "Samples":
        return replace(self, rows=[self.rows[n] for n in indices], _whole=self.whole)

    @property
    def whole(self) -> "Samples":
        return self._whole or self

    def positions_of(self, part: "Samples") -> list[int]:
        """Where the samples of a subset lie among these."""
        positions = {id(row): index for index, row in enumerate(self.rows)}
        return [positions[id(row)] for row in part.rows]

    def canonical(self) -> "Samples":
        """Sorted by file, so that a list's order does not matter. Arrays keep their order."""
        if self.carry:
            return self

        def files(index: int) -> list[tuple[str, ...]]:
            sources = self.rows[index].values()
            return [source.path.parts[::-1] if source.path else () for source in sources]

        return self.subset(sorted(range(len(self)), key=files))

    def varied(self, most: int, threads: int | None = None) -> "Samples":
        """At most that many samples, which are the same for any order of the files."""
        if len(self) <= most:
            return self
        ordered = self.canonical()
        chosen = ordered.subset(varied_subset(ordered.rows, most, threads))
        note = f"Using a varied subset of {most:,} of the {len(self):,} samples."
        return replace(chosen, notes=[*self.notes, note])

    def check_readable(self, threads: int | None = None) -> None:
        """Raise one error that lists every unreadable file of the whole set, if there is any."""
        if faults := [fault for faults in self.whole._faults(threads) for fault in faults]:
            raise _unreadable(faults, "Mend or remove them, or go on with --skip-bad.")

    def readable(self, threads: int | None = None) -> "Samples":
        """Without the samples that cannot be read. It loads each one to find out."""
        by_row = self._faults(threads)
        rows = [row for row, faults in zip(self.rows, by_row, strict=True) if not faults]
        skipped = [fault for faults in by_row for fault in faults]
        if not rows:
            raise _unreadable(skipped, "No sample is left.")
        return replace(self, rows=rows, skipped=[*self.skipped, *skipped], _whole=None)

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
    return DataError(f"{counted(len(faults), 'file')} cannot be read:{listed}\n{advice}")


def open_samples(
    data: Data,
    graph: Graph,
    preprocessing: Preprocess = None,
    *,
    skip_bad: bool = False,
    threads: int | None = None,
    split: str = "train",
    most: int | None = None,
    carry: Carry | None = None,
) -> Samples:
    """The samples that `data` holds for the inputs of `graph`, in the order given.

    `split` is the part of a YOLO data.yaml to read. Of more than `most`, a varied subset is taken.
    With `carry`, the samples are the steps of streams, and all are kept.
    """
    samples, carry = data, complete_carry(graph, carry) if carry else {}
    if not isinstance(samples, Samples):
        opener = Opener(graph, preprocessing, split, None if carry else most, list(carry))
        origins = {name: spec.origin for name, spec in opener.specs.items()}
        samples = Samples(opener.rows(data), notes=opener.notes, origins=origins)
    if not samples:
        raise DataError("the data holds no samples")
    broken = any(isinstance(source, Broken) for row in samples.rows for source in row.values())
    if broken and not skip_bad:
        samples.check_readable(threads)
    if most and not (carry or samples.carry):
        samples = samples.varied(most, threads)
    samples = samples.readable(threads) if skip_bad else samples
    if carry:
        return replace(samples, rows=with_states(samples.rows, graph, carry), carry=carry)
    return samples
