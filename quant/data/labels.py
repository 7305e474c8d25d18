"""Reading lists of labels, and finding the entry that belongs to each sample."""

import csv
import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import product
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

from ...runtime.errors import DataError
from ...runtime.files import StrPath, read_bytes, read_lines
from .file_lists import MAX_LIST_BYTES, SAMPLE_SUFFIXES
from .samples import Samples

T = TypeVar("T")
Parts = tuple[str, ...]
Lines = list[tuple[int, str]]

_MOST_MISSING_SHOWN = 5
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


class Label(NamedTuple):
    text: str
    # The file and line, for messages.
    place: str


class FileIndex(Generic[T]):
    """Finds a file's entry by the longest end of its path, as sets get moved and converted."""

    def __init__(self, entries: Iterable[tuple[str, T]]) -> None:
        self._by_stem: dict[str, dict[Parts, list[T]]] = {}
        for name, value in entries:
            parts = _backwards(name)
            self._by_stem.setdefault(parts[0], {}).setdefault(parts, []).append(value)

    def find(self, paths: Sequence[Path]) -> list[list[T]]:
        """For each file, all the entries that fit it equally well, and no other file as well."""
        files = [_backwards(path.absolute().as_posix()) for path in paths]
        chosen = {file: _best_fits(file, self._by_stem.get(file[0], {})) for file in files}
        claims = defaultdict(list)
        for file, names in chosen.items():
            for name in names:
                claims[name].append(file)
        owners = {name: _best_fits(name, rivals) for name, rivals in claims.items()}
        return [
            [x for name in chosen[file] if owners[name] == [file] for x in self._values(name)]
            for file in files
        ]

    def _values(self, name: Parts) -> list[T]:
        return self._by_stem[name[0]][name]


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
    return [*same, False].index(False), all(same), mine[1] == theirs[1]


def sample_paths(samples: Samples, source: StrPath) -> list[Path]:
    paths = [path for index in range(len(samples)) if (path := samples.path(index))]
    if len(paths) < len(samples) or len(set(paths)) < len(set(samples.names)):
        raise DataError(f"{source}: these labels go by file name, so each sample needs a file")
    return paths


def one_each(index: FileIndex[T], samples: Samples, source: StrPath) -> list[list[T]]:
    """The entries that fit each sample. Every sample must have one."""
    paths = sample_paths(samples, source)
    found = index.find(paths)
    if missing := [str(path) for path, entries in zip(paths, found, strict=True) if not entries]:
        more = ", ..." * (len(missing) > _MOST_MISSING_SHOWN)
        if len({path.stem for path in paths}) < len(set(paths)):
            more += ". Samples that share a name need their folders in the labels"
        raise DataError(
            f"{source}: it has no label for {len(missing)} of the {len(paths)} samples: "
            f"{', '.join(missing[:_MOST_MISSING_SHOWN])}{more}"
        )
    return found


def files_by_sample(folder: StrPath, suffixes: Iterable[str]) -> FileIndex[Path]:
    """The files in a folder of labels, to be found by their samples' paths."""
    root, suffixes = Path(folder), set(suffixes)
    if not root.is_dir():
        raise DataError(f"{folder}: for this task, the labels must be a folder")
    files = (file for file in sorted(root.rglob("[!.]*")) if file.suffix.lower() in suffixes)
    return FileIndex((f"{x.relative_to(root).with_suffix('')}.png", x) for x in files)


def only_file(files: Sequence[Path]) -> Path:
    if len(files) > 1:
        raise DataError(f"{files[0]} and {files[1]} are labels for the same sample")
    return files[0]


def check_size(path: Path, limit: int = MAX_LIST_BYTES) -> None:
    if path.is_file() and path.stat().st_size > limit:
        raise DataError(f"{path}: too large for a file of labels (over {limit:,} bytes)")


def text_lines(source: StrPath, kind: str) -> Lines:
    check_size(Path(source))
    lines = read_lines(source, kind)
    for number, line in lines:
        if "\0" in line:
            raise DataError(f"{source}:{number}: not UTF-8 text. Save the {kind} as UTF-8.")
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
    rows = _by_header(lines, source) or _by_line(lines, free_text)
    entries = [(name.strip(), Label(text, f"{source}:{number}")) for number, name, text in rows]
    if entries and all(not label.text and "." not in name for name, label in entries):
        return _in_order([Label(name, label.place) for name, label in entries], samples, source)
    found = one_each(FileIndex(entries), samples, source)
    for first, *others in found:
        if other := next((label for label in others if label.text != first.text), None):
            raise DataError(f"{other.place}: this file has another label at {first.place}")
    return [labels[0] for labels in found]


def _by_header(lines: Lines, source: StrPath) -> list[tuple[int, str, str]]:
    """Each line's number, file and label, if this is a table whose header names both columns."""
    for (start, (_, header)), separator in product(enumerate(lines[:_MOST_TITLE_LINES]), ",;\t"):
        titles = [title.strip('" ').lower() for title in header.split(separator)]
        columns = [next((titles.index(x) for x in known if x in titles), -1) for known in _TITLES]
        if min(columns) >= 0:
            rows = []
            for number, line in lines[start + 1 :]:
                if len(line) > csv.field_size_limit():
                    raise DataError(f"{source}:{number}: this line is too long for a label")
                cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
                if any(cells[len(titles) :]):
                    raise DataError(f"{source}:{number}: it has more columns than the header")
                name, label = ((cells + [""] * len(titles))[index].strip() for index in columns)
                rows.append((number, name, label))
            return rows
    return []


def _by_line(lines: Lines, free_text: bool) -> Iterator[tuple[int, str, str]]:
    for number, line in lines:
        match = _ENTRY.fullmatch(line)
        if match and (not line.startswith("#") or (match["file"] and line[1].isalnum())):
            name = match["quoted"] or match["file"] or match["word"]
            yield number, name, _cell(match["label"], match["separator"], free_text)


def _cell(text: str, separator: str | None, free_text: bool) -> str:
    """A label without a spreadsheet's quotes and empty columns."""
    if not free_text:
        text = re.sub(r"\s+#.*", "", text).strip(f" \t{separator or ''}")
    if text.startswith('"') and text.endswith('"') and (separator != "\t" or not free_text):
        return text[1:-1].replace('""', '"').strip()
    return text


def _in_order(labels: list[Label], samples: Samples, source: StrPath) -> list[Label]:
    if samples.skipped:
        raise DataError(f"{source}: labels without file names do not go with skipped samples")
    if len(labels) != len(samples):
        raise DataError(
            f"{source}: {len(labels)} labels without file names, for {len(samples)} samples. "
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
