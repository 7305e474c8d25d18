"""What a model says of itself: its preprocessing, size, task and class names."""

from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

from ...errors import NcnnqError
from ...files import StrPath
from ...json_files import read_json
from .facts import Metadata
from .hugging_face import CONFIG_FILE, PROCESSOR_FILE, config_folder, read_hugging_face
from .ultralytics import METADATA_FILE, read_ultralytics

__all__ = ["Metadata", "read_metadata"]


def read_metadata(model: StrPath | None) -> Metadata:
    """The metadata in or beside the model file at this path, such as a Graph's `path`.

    Files of these names may be anyone's, so one that cannot be used is no error, only a `fault`.
    """
    if model is None or not (path := Path(model)).is_file():
        return Metadata()
    folder = config_folder(path)
    files = [path, path.with_name(METADATA_FILE), _record_file(path)]
    files += [folder / CONFIG_FILE, folder / PROCESSOR_FILE]
    states = [file.stat() for file in files if file.is_file()]
    return _read(path, tuple((x.st_ino, x.st_size, x.st_mtime_ns) for x in states))


# An ONNX file must be parsed whole, and a command asks several times.
@lru_cache(maxsize=8)
def _read(model: Path, file_versions: object) -> Metadata:
    fault = ""
    for reader in (read_ultralytics, read_hugging_face, _read_record):
        try:
            if found := reader(model):
                return found
        except NcnnqError as error:
            fault = fault or str(error)
    return Metadata(fault=fault)


@dataclass(frozen=True)
class _Record:
    metadata: Metadata | None = None


def _record_file(model: Path) -> Path:
    return model.with_suffix(".ncnnq.json")


def _read_record(model: Path) -> Metadata | None:
    """What an int8 model's source said, but for the preprocessing, which options may change."""
    file = _record_file(model)
    saved = read_json(file, _Record, "record").metadata if file.is_file() else None
    return replace(saved, origin=str(file), preprocessing=None) if saved and saved.origin else None
