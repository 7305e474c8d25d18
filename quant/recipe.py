"""The options of `quantize`, and the recipe that holds them with the files to read."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from ..runtime.errors import DataError, suggestion
from ..runtime.files import StrPath
from ..runtime.json_files import read_json

Texts = list[str] | str


def as_texts(values: Any) -> list[str]:
    return [values] if isinstance(values, str) else list(values or ())


@dataclass(frozen=True, kw_only=True)
class Options:
    """The keywords of `quantize` that decide what it writes."""

    method: str = "auto"
    target: str = "arm"
    # The release of ncnn to write for.
    ncnn: int | str | None = None
    # Patterns of layer names or types.
    keep_float: Texts = field(default_factory=list)
    # Inner blobs that keep their names and values.
    keep_blobs: Texts = field(default_factory=list)
    all_int8: bool = False
    # Layers are left float until only this share of the multiply-adds is int8.
    int8_share: float | None = None
    # Techniques to switch off, by name.
    without: Texts = field(default_factory=list)
    skip_bad: bool = False
    # For each state of a streaming model, the output that it takes.
    carry: dict[str, str] = field(default_factory=dict)
    # By metric of `compare`, the least value that it must have.
    require: dict[str, float] = field(default_factory=dict)
    # As in `compare`.
    labels: Any = None
    task: str = "auto"
    names: Any = None
    decoder: Any = None
    anchors: Any = None
    confidence: float = 0.25

    def __post_init__(self) -> None:
        for name in (x.name for x in fields(self) if x.type == Texts):
            object.__setattr__(self, name, as_texts(getattr(self, name)))
        object.__setattr__(self, "carry", dict(self.carry or {}))
        limits = {name: float(value) for name, value in (self.require or {}).items()}
        object.__setattr__(self, "require", limits)

    @property
    def is_forced(self) -> bool:
        """Whether the user, and not `auto`, has chosen how accurate the model is."""
        chosen = self.all_int8 or self.int8_share is not None or bool(self.require)
        return chosen or self.method != "auto" or bool(self.without)

    @property
    def speaks_of_task(self) -> bool:
        given = any(x is not None for x in (self.labels, self.names, self.decoder, self.anchors))
        return given or bool(self.require) or self.task != "auto"


@dataclass(frozen=True, kw_only=True)
class Recipe(Options):
    """A run of `ncnnq quantize`, with each value as the option of that name takes it."""

    # A record lacks these two where Python gave objects in place of paths.
    model: str | None = None
    data: Texts = field(default_factory=list)
    # Fields of Preprocessing, for all inputs or by input. A record has its own key for this.
    preprocessing: dict[str, Any] = field(default_factory=dict)
    preset: Texts = field(default_factory=list)
    shape: Texts = field(default_factory=list)
    outputs: Texts = field(default_factory=list)
    inputs: Texts = field(default_factory=list)
    constant: Texts = field(default_factory=list)
    weight_bits: int | None = None
    block: int | None = None
    max_size: str | None = None
    labels: str | None = None
    names: str | None = None
    decoder: str | None = None
    anchors: str | None = None

    @classmethod
    def of(cls, **values: Any) -> Self:
        """From arguments. What a file cannot hold, such as a list of labels, is left out."""
        known = {x.name: values[x.name] for x in fields(cls) if values.get(x.name) is not None}
        known |= {name: _text(known.get(name)) for name in ("model", "labels", "names", "decoder")}
        if not isinstance(anchors := known.get("anchors", ""), str):
            known["anchors"] = ",".join(map(str, np.ravel(anchors)))
        if "ncnn" in known:
            known["ncnn"] = str(known["ncnn"])
        known["data"] = _sources(known.get("data"))
        # NumPy's numbers are no JSON.
        known |= {x: float(known[x]) for x in ("int8_share", "confidence") if x in known}
        return cls(**known).read_in(Path.cwd())

    @property
    def keywords(self) -> dict[str, Any]:
        """Those of `quantize`."""
        return {x.name: getattr(self, x.name) for x in fields(Options)}

    def read_in(self, folder: Path) -> Self:
        """With whole paths, for a recipe that lies in this folder."""
        return self._with_paths(lambda path: _whole(folder / path), folder)

    def written_in(self, folder: Path) -> Self:
        """With paths from this folder, so that a project can be moved as a whole."""

        def relative(path: str) -> str:
            on_one_drive = Path(path).drive == folder.resolve().drive
            text = Path(os.path.relpath(path, folder.resolve()) if on_one_drive else path)
            # A file's name may hold bytes that are not text.
            return text.as_posix().encode(errors="replace").decode()

        return self._with_paths(relative, folder)

    def _with_paths(self, change: Callable[[str], str], folder: Path) -> Self:
        def source(text: str) -> str:
            name, equals, path = text.partition("=")
            if not equals or Path(name).parent.name or os.path.exists(folder / text):  # noqa: PTH110
                name, equals, path = "", "", text
            return text if path == "zeros" else name + equals + change(path)

        model, labels, names = (x and change(x) for x in (self.model, self.labels, self.names))
        data = list(map(source, self.data))
        return replace(self, model=model, data=data, labels=labels, names=names)


def _whole(path: Path) -> str:
    """A link to a file stays one: its .bin or its labels lie beside the link."""
    return str(path.resolve() if path.name == ".." else path.parent.resolve() / path.name)


def _text(value: object) -> str | None:
    return os.fspath(value) if isinstance(value, str | os.PathLike) else None


def _sources(data: Any) -> list[str]:
    """The data as `--data` takes it, or nothing if it is not all in files."""
    if isinstance(data, dict):
        by_input = [[f"{name}={x}" for x in _sources(source)] for name, source in data.items()]
        return [x for texts in by_input for x in texts] if all(by_input) else []
    paths = list(map(_text, data if isinstance(data, list | tuple) else [data]))
    return list(filter(None, paths)) if all(paths) else []


def read_recipe(path: StrPath) -> Recipe:
    """A recipe that was written by hand. Its paths are as the file has them."""
    keys = [x.name for x in fields(Recipe)]
    for key in read_json(path, dict[str, Any], "recipe"):
        if key not in keys:
            raise DataError(
                f"{path}: a recipe has no key {key}{suggestion(key, keys)}. "
                f"Its keys are {', '.join(keys)}"
            )
    recipe = read_json(path, Recipe, "recipe")
    if recipe.preset and recipe.preprocessing:
        raise DataError(f"{path}: a recipe takes a preset or preprocessing, not both")
    return recipe
