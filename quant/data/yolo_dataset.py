"""The data.yaml of a YOLO data set: where its pictures are, and what its classes are called."""

from dataclasses import dataclass, field
from pathlib import Path

from ...runtime.errors import DataError, choose
from ...runtime.files import StrPath
from ...runtime.formats.metadata.facts import class_names
from ...runtime.json_files import read_yaml

# The split that is asked for, and those that serve where the file names no such split.
_SPLITS = {
    "train": ("train", "val", "test"),
    "val": ("val", "test", "train"),
    "test": ("test",),
}


@dataclass(frozen=True)
class _Content:
    path: str = ""
    train: str | list[str] = ""
    val: str | list[str] = ""
    validation: str | list[str] = ""
    test: str | list[str] = ""
    names: dict[int, str] | list[str] = field(default_factory=list)
    kpt_shape: tuple[int, int] | None = None


@dataclass(frozen=True)
class YoloDataset:
    file: Path
    # The `path` entry, and by split the folders or lists below it, as they are written.
    root: str
    splits: dict[str, list[str]]
    names: tuple[str, ...]
    keypoint_shape: tuple[int, int] | None

    def sources(self, split: str) -> list[Path]:
        """The folders or lists of a split's pictures."""
        named = [x for x in _SPLITS[choose("the split", split, _SPLITS)] if x in self.splits]
        if not named:
            raise DataError(f"{self.file}: it has no entry `{split}:`. Is it a YOLO data.yaml?")
        return [self._locate(named[0], entry) for entry in self.splits[named[0]]]

    def _locate(self, split: str, entry: str) -> Path:
        root, below = (text.replace("\\", "/") for text in (self.root, entry))
        folder = self.file.parent
        # The file's own folder also serves where the set was moved, and `path` was not changed.
        roots = [folder / root, Path(root), Path("datasets", root), folder] if root else [folder]
        # Roboflow writes ../train/images for a folder beside the file.
        for start in roots:
            for place in (start / below, start / below.removeprefix("../")):
                if place.exists():
                    return place
        raise DataError(
            f"{self.file}: the `{split}` pictures are not at {roots[0] / below}. "
            "Set its `path` to the data set's folder, or give the pictures' folder itself."
        )


def is_yolo_dataset(path: StrPath) -> bool:
    return Path(path).suffix.lower() in (".yaml", ".yml") and not Path(path).is_dir()


def read_yolo_dataset(path: StrPath) -> YoloDataset:
    content = read_yaml(path, _Content, "YOLO data.yaml")
    given = {"train": content.train, "val": content.val or content.validation, "test": content.test}
    splits = {name: [x] if isinstance(x, str) else x for name, x in given.items() if x}
    try:
        names = class_names(content.names)
    except DataError as error:
        raise DataError(f"{path}: {error}") from None
    return YoloDataset(Path(path), content.path, splits, names, content.kpt_shape)
