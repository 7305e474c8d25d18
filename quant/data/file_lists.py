"""Finding the files that a folder or a list stands for."""

import os
import re
from pathlib import Path

from ...runtime.errors import DataError
from ...runtime.files import StrPath, read_lines
from ...runtime.images import IMAGE_SUFFIXES

ARRAY_SUFFIXES = frozenset({".npy", ".npz"})
SAMPLE_SUFFIXES = IMAGE_SUFFIXES | ARRAY_SUFFIXES
# Room for millions of paths, and a quick refusal of an archive that is given as the list.
MAX_LIST_BYTES = 2**28

_NOTE = re.compile(r"(\s+-?[0-9]+)?(\s+#.*)?$")


def find_files(source: StrPath) -> list[Path]:
    """The files of a folder, the lines of a list, or the one image or array that is named."""
    path = Path(source)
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
    images, arrays = (
        sorted((file for file in files if file.suffix.lower() in suffixes), key=Path.as_posix)
        for suffixes in (IMAGE_SUFFIXES, ARRAY_SUFFIXES)
    )
    if not images and not arrays:
        raise DataError(f"{folder}: this folder holds no image, .npy or .npz file")
    # Arrays beside images are labels or saved results, not inputs.
    return images or arrays


def _listed_files(path: Path) -> list[Path]:
    if path.is_file() and path.stat().st_size > MAX_LIST_BYTES:
        raise DataError(f"{path}: too large for a list of files (over {MAX_LIST_BYTES:,} bytes)")
    files = []
    for number, line in read_lines(path, "list of files"):
        if "\0" in line:
            raise DataError(f"{path}:{number}: not UTF-8 text. Is this the list of files?")
        if file := _locate(line, path.parent):
            files.append(file)
    if not files:
        raise DataError(f"{path}: this list names no files")
    return files


def _locate(line: str, list_folder: Path) -> Path | None:
    """The file that a list's line names, even if it is missing. None for a comment."""
    if line.startswith("#"):
        # Only a name such as "#1.jpg" that exists is no comment.
        spellings = [line] if line[1:2].isalnum() else []
    else:
        # The whole line first. Then without a comment or a label, which upstream ignores too.
        bare = _NOTE.sub("", line)
        spellings = [line, bare, bare.strip('"'), bare.strip('"').replace("\\", "/")]
    for spelling in dict.fromkeys(spellings):
        for file in (Path(spelling), list_folder / spelling):
            # Unlike Path.is_file, this does not raise for a name that is too long.
            if os.path.isfile(file):  # noqa: PTH113
                return file
    return None if line.startswith("#") else Path(line)
