"""Finding the files that a folder or a list stands for."""

import os
import re
from pathlib import Path

from ...runtime.errors import DataError
from ...runtime.files import StrPath, read_lines
from ...runtime.images import IMAGE_SUFFIXES
from .clips import VIDEO_SUFFIXES
from .yolo_dataset import is_yolo_dataset, read_yolo_dataset

ARRAY_SUFFIXES = frozenset({".npy", ".npz"})
SAMPLE_SUFFIXES = IMAGE_SUFFIXES | ARRAY_SUFFIXES | VIDEO_SUFFIXES
# Room for millions of paths, and a quick refusal of an archive that is given as the list.
MAX_LIST_BYTES = 2**28

# A class number or a comment after the path, which upstream ignores too.
_NOTE = re.compile(r"(\s+-?[0-9]+)?(\s+#.*)?$")


def find_files(source: StrPath, split: str = "train") -> list[Path]:
    """The files of a folder, a list or the `split` of a data.yaml, or the one that is named."""
    path = Path(source)
    if is_yolo_dataset(path):
        places = read_yolo_dataset(path).sources(split)
        return [file for place in places for file in _files_at(place)]
    return _files_at(path)


def by_number(files: list[Path]) -> list[Path]:
    """Sorted so that frame9 comes before frame10, and each folder's files stay together."""

    def padded(path: Path) -> list[str]:
        parts = path.parent.as_posix(), path.name
        return [re.sub(r"\d+", lambda number: number[0].zfill(20), part) for part in parts]

    return sorted(files, key=padded)


def _files_at(path: Path) -> list[Path]:
    if path.is_dir():
        return _folder_files(path)
    if path.suffix.lower() in SAMPLE_SUFFIXES:
        return [path]
    return _listed_files(path)


def _folder_files(folder: Path) -> list[Path]:
    files, visited = [], set()
    for parent, folders, names in os.walk(folder, followlinks=True):
        visited.add(Path(parent).resolve())
        # Hidden entries include the "._" twins that macOS leaves beside each image.
        folders[:] = sorted(
            name
            for name in folders
            if not name.startswith(".") and Path(parent, name).resolve() not in visited
        )
        files += [Path(parent, name) for name in names if not name.startswith(".")]
    files.sort(key=Path.as_posix)
    # Arrays beside images are labels or saved results, not inputs.
    for suffixes in (IMAGE_SUFFIXES, ARRAY_SUFFIXES, VIDEO_SUFFIXES):
        if found := [file for file in files if file.suffix.lower() in suffixes]:
            return found
    raise DataError(f"{folder}: this folder holds no image, video, .npy or .npz file")


def _listed_files(path: Path) -> list[Path]:
    if path.is_file() and path.stat().st_size > MAX_LIST_BYTES:
        raise DataError(f"{path}: too large for a list of files (over {MAX_LIST_BYTES:,} bytes)")
    # A list that was written for a folder above it also works from elsewhere.
    files, folders = [], [Path(), path.parent, *path.absolute().parents[1:]]
    for _, line in read_lines(path, "list of files"):
        bare = _NOTE.sub("", line).strip('"').replace("\\", "/")
        places = (folder / name for name in (line, bare) for folder in folders)
        # Unlike Path.is_file, os.path.isfile does not raise for a name that is too long.
        found = next(filter(os.path.isfile, places), None)
        if found or not line.startswith("#"):
            files.append(found or Path(line))
    if not files:
        raise DataError(f"{path}: this list names no files")
    return files
