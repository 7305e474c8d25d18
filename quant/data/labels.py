"""Reading lists of labels, and finding the entry that belongs to each sample."""

import csv
import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import product, takewhile
from pathlib import Path
from typing import TypeVar

from ...runtime.errors import DataError
from ...runtime.files import StrPath, read_bytes, read_lines
from ...runtime.images import IMAGE_SUFFIXES
from .file_lists import MAX_LIST_BYTES, SAMPLE_SUFFIXES
from .samples import Samples

T = TypeVar("T")
Parts = tuple[str, ...]
Lines = list[tuple[int, str]]

_MOST_SHOWN = 4
_MOST_TITLE_LINES = 5
# What a header may call the column of files, and that of labels. The first that it has counts.
_TITLES = (
    ("path", "file", "filename", "file_name", "image", "image_id", "name", "id"),
    ("label", "class_id", "class", "target", "category", "text"),
)
_SUFFIXES = "|".join(re.escape(suffix) for suffix in sorted(SAMPLE_SUFFIXES))
# A name may hold any separator, so it ends at its quote or at its suffix, if it has either.
_ENTRY = re.compile(
    rf"""(?: "(?P<quoted>[^"]+)" | (?P<file>.+?(?:{_SUFFIXES})) | (?P<word>[^\s,;|]+) )
        (?: [ ]*(?P<separator>[\t,;|])[ ]* | \s+ | $ ) (?P<label>.*)""",
    re.IGNORECASE | re.VERBOSE,
)


@dataclass(frozen=True)
class Label:
    text: str
    # The file and line, for messages.
    place: str = field(compare=False)

    def __str__(self) -> str:
        return f"{self.text!r} at {self.place}"


def find_entries(
    entries: Iterable[tuple[str, T]], samples: Samples, source: StrPath
) -> list[list[T]]:
    """For each sample, the entries whose file name fits it best, and no other sample as well.

    It goes by the longest end of the path, as sets get moved and converted.
    """
    by_stem: dict[str, dict[Parts, list[T]]] = defaultdict(lambda: defaultdict(list))
    for text, value in entries:
        name = _backwards(text)
        by_stem[name[0]][name].append(value)
    files = [_backwards(path.absolute().as_posix()) for path in sample_paths(samples, source)]
    claims = defaultdict(list)
    for file in dict.fromkeys(files):
        for name in _best_fits(file, by_stem[file[0]]):
            claims[name].append(file)
    found: dict[Parts, list[T]] = defaultdict(list)
    for name, rivals in claims.items():
        if len(owners := _best_fits(name, rivals)) == 1:
            found[owners[0]] += by_stem[name[0]][name]
    return [found[file] for file in files]


def _best_fits(name: Parts, others: Iterable[Parts]) -> list[Parts]:
    fits = {other: _fit(name, other) for other in others}
    best = max(fits.values(), default=None)
    return [other for other, fit in fits.items() if fit == best]


def _backwards(name: str) -> Parts:
    """The stem, the suffix, and then the folders from the innermost."""
    file, *folders = name.replace("\\", "/").lower().split("/")[::-1]
    stem, suffix = posixpath.splitext(file)
    start = (stem, suffix) if suffix in SAMPLE_SUFFIXES else (file, "")
    return *start, *(folder for folder in folders if folder not in ("", "."))


def _fit(mine: Parts, theirs: Parts) -> tuple[int, bool, bool]:
    """The folders in common, whether those are all that the entry has, and the same suffix."""
    same = [a == b for a, b in zip(mine[2:], theirs[2:], strict=False)]
    return len(list(takewhile(bool, same))), all(same), mine[1] == theirs[1]


def sample_paths(samples: Samples, source: StrPath) -> list[Path]:
    paths = [path for index in range(len(samples)) if (path := samples.path(index))]
    if len(paths) < len(samples) or len(set(paths)) < len(set(samples.names)):
        raise DataError(f"{source}: these labels go by file name, so each sample needs a file")
    return paths


def one_each(found: list[list[T]], samples: Samples, source: StrPath) -> list[T]:
    """The only entry that was found for each sample."""
    paths = sample_paths(samples, source)
    if missing := [str(path) for path, entries in zip(paths, found, strict=True) if not entries]:
        message = f"it has no label for {len(missing)} of the {len(paths)} samples: {some(missing)}"
        if len({path.stem for path in paths}) < len(set(paths)):
            message += ". Samples that share a name need their folders in the labels"
        raise DataError(f"{source}: {message}")
    return [only_one(entries, source) for entries in found]


def only_one(entries: Sequence[T], source: StrPath) -> T:
    if other := next((entry for entry in entries if entry != entries[0]), None):
        raise DataError(f"{source}: one sample has two labels: {entries[0]} and {other}")
    return entries[0]


def some(items: Iterable[str], separator: str = ", ") -> str:
    """The first few, for a message."""
    items = list(dict.fromkeys(items))
    shown = separator.join(items[:_MOST_SHOWN])
    return f"{shown} and {len(items) - _MOST_SHOWN} more" if len(items) > _MOST_SHOWN else shown


def label_files(folder: StrPath, samples: Samples, suffixes: Container[str]) -> list[list[Path]]:
    """For each sample, the files of its name in a folder of labels."""
    if not (root := Path(folder)).is_dir():
        raise DataError(f"{folder}: for this task, the labels must be a folder")
    files = (file for file in sorted(root.rglob("[!.]*")) if file.suffix.lower() in suffixes)
    entries = ((f"{x.relative_to(root).with_suffix('')}.png", x) for x in files)
    return find_entries(entries, samples, folder)


def label_images(folder: StrPath, samples: Samples) -> list[Path]:
    return one_each(label_files(folder, samples, IMAGE_SUFFIXES), samples, folder)


def check_size(path: Path, limit: int = MAX_LIST_BYTES) -> None:
    if path.is_file() and path.stat().st_size > limit:
        raise DataError(f"{path}: too large for a file of labels (over {limit:,} bytes)")


def text_lines(source: StrPath, kind: str) -> Lines:
    check_size(Path(source))
    lines = read_lines(source, kind)
    if binary := next((number for number, line in lines if "\0" in line), None):
        raise DataError(f"{source}:{binary}: not UTF-8 text. Save the {kind} as UTF-8.")
    return lines


def read_labels(
    source: StrPath | Sequence[object], samples: Samples, *, free_text: bool = False
) -> list[Label]:
    """Each sample's label: from lines of `FILE LABEL`, from class folders, or in the data's order.

    With `free_text`, all the rest of a line is its label.
    """
    if not isinstance(source, str | os.PathLike):
        labels = [Label(str(item), f"label {index}") for index, item in enumerate(source)]
        return _in_order(labels, samples, "the labels")
    if Path(source).is_dir():
        return [_class_folder(Path(source), path) for path in sample_paths(samples, source)]
    lines = text_lines(source, "list of labels")
    entries = list(_by_header(lines, source)) or list(_by_line(lines, source, free_text))
    if entries and all(not label.text and "." not in name for name, label in entries):
        return _in_order([Label(name, label.place) for name, label in entries], samples, source)
    return one_each(find_entries(entries, samples, source), samples, source)


def _by_header(lines: Lines, source: StrPath) -> Iterator[tuple[str, Label]]:
    """Each line's file and label, if this is a table whose header names both columns."""
    for (start, (_, header)), separator in product(enumerate(lines[:_MOST_TITLE_LINES]), ",;\t"):
        titles = [title.strip('" ').lower() for title in header.split(separator)]
        file, label = (next((x for x in known if x in titles), "") for known in _TITLES)
        for number, line in lines[start + 1 :] if file and label else ():
            if len(line) > csv.field_size_limit():
                raise DataError(f"{source}:{number}: this line is too long for a label")
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
            if any(cells[len(titles) :]):
                raise DataError(f"{source}:{number}: it has more columns than the header")
            row = defaultdict(str, zip(titles, map(str.strip, cells), strict=False))
            yield row[file], Label(row[label], f"{source}:{number}")


def _by_line(lines: Lines, source: StrPath, free_text: bool) -> Iterator[tuple[str, Label]]:
    for number, line in lines:
        match = _ENTRY.fullmatch(line)
        if not match or (line.startswith("#") and not (match["file"] and line[1].isalnum())):
            continue
        text, separator = match["label"], match["separator"] or ""
        if not free_text:
            text = re.sub(r"\s+#.*", "", text).strip(f" \t{separator}")
        # A spreadsheet's quotes go, but those of a text after a tab are its own.
        if text.startswith('"') and text.endswith('"') and not (free_text and separator == "\t"):
            text = text[1:-1].replace('""', '"').strip()
        name = match["quoted"] or match["file"] or match["word"]
        yield name.strip(), Label(text, f"{source}:{number}")


def _in_order(labels: list[Label], samples: Samples, source: StrPath) -> list[Label]:
    if samples.skipped:
        raise DataError(f"{source}: labels without file names do not go with skipped samples")
    if len(samples) != len(labels) == len(samples.whole):
        return [labels[position] for position in samples.whole.positions_of(samples)]
    if len(labels) != len(samples):
        raise DataError(
            f"{source}: {len(labels)} labels without file names, for {len(samples.whole)} samples. "
            "Give one for each sample, or lines of FILE LABEL."
        )
    return labels


def _class_folder(root: Path, path: Path) -> Label:
    # Class folders are often made of links, so only the folders are resolved.
    for folder in path.absolute().parents:
        if folder.parent.resolve() == root.resolve():
            return Label(folder.name, str(root / folder.name))
    raise DataError(f"{path}: it lies in no class folder of {root}")


def read_names(source: StrPath) -> list[str]:
    """A class name, or a character of a text model, for each line. A space is a character too."""
    if not text_lines(source, "list of class names"):
        raise DataError(f"{source}: this list of class names is empty")
    # Bytes split at line ends only; text would also split at characters that a model may read.
    lines = [line.decode("utf-8-sig") for line in read_bytes(source).splitlines()]
    names = [line if len(line) == 1 else " ".join(line.split()) for line in lines]
    while not names[-1]:
        names.pop()
    return names
