"""What `quantize` did and measured, saved as JSON beside the model."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from ..runtime.files import StrPath
from ..runtime.formats.load import model_path
from ..runtime.formats.metadata import Metadata
from ..runtime.json_files import read_json, to_json
from ..runtime.preprocess import Preprocessing
from .recipe import Recipe


@dataclass(frozen=True)
class CurvePoint:
    """One choice of layers on the trade-off, as the cost model and each layer's noise predict."""

    # As a share of the float model's time on the target.
    time: float
    bytes: int
    expected_db: float
    chosen: bool = False
    # If it was tried against a requirement: those metrics, and whether they were enough. Fitted
    # samples are judged too for the chosen point, but not for every other.
    metrics: dict[str, float | None] = field(default_factory=dict)
    meets: bool | None = None


@dataclass(frozen=True)
class Record:
    """Ratios of signal to noise are in dB, against the float model, on the held-back samples."""

    # It goes up when a field changes its meaning or goes away, not when one is added.
    version: Literal[1]
    # What is done to the images of each input.
    preprocessing: dict[str, Preprocessing]
    # The method that was asked for, and the one whose result was written.
    method: str = ""
    chosen: str = ""
    # Methods other than `auto` fit on all samples, and so are checked on some of those.
    fitted_samples: int = 0
    held_back_samples: int = 0
    checked_samples: int = 0
    # `ncnn`, or `ncnnq` for a model with a custom layer that the wheel cannot hold.
    checked_in: str = "ncnnq"
    # By output blob: the plain ratio of the written model.
    output_sqnr_db: dict[str, float] = field(default_factory=dict)
    # By method: the figure that decides, which takes each part of each output on its own scale.
    score_db: dict[str, float] = field(default_factory=dict)
    # That figure for the written model on a few samples: as on a PC, and with blobs in fp16.
    fp16_check_db: dict[str, float] = field(default_factory=dict)
    # The oldest release of ncnn that runs the files.
    oldest_release: int | None = None
    int8_share: float = 0.0
    int8_layers: int = 0
    # The weights in float32, the files that the user gave, and the written .bin.
    float_bytes: int = 0
    source_bytes: int | None = None
    bin_bytes: int = 0
    # Of the written files, by `param` and `bin`.
    sha256: dict[str, str] = field(default_factory=dict)
    # By layer name: why it is not int8.
    float_layers: dict[str, str] = field(default_factory=dict)
    # The layers that were added to the model, to scale a layer's input.
    added_layers: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    # By input, the output that was fed back to it.
    carry: dict[str, str] = field(default_factory=dict)
    # What the float model said of itself, such as its class names.
    metadata: Metadata | None = None
    # As `compare` has them, on the held-back samples.
    grade: str = ""
    verdict: str = ""
    metrics: dict[str, float | None] = field(default_factory=dict)
    # What it takes to repeat the run: ncnnq's version, the float model's files, and the options.
    tool_version: str = ""
    source_sha256: dict[str, str] = field(default_factory=dict)
    recipe: Recipe | None = None
    # From the quickest choice to the most accurate.
    curve: list[CurvePoint] = field(default_factory=list)

    @property
    def stated_preprocessing(self) -> dict[str, Preprocessing]:
        """Version 0.1.0 wrote raw pixels as no mean and no norm."""
        saved = self.preprocessing.items()
        return {name: x if x.states_values else replace(x, norm=(1,)) for name, x in saved}

    def written_in(self, folder: Path) -> "Record":
        return replace(self, recipe=self.recipe and self.recipe.written_in(folder))

    def is_for(self, weights: Path) -> bool:
        """Whether this .bin is the one that was written. Another tool may have replaced it."""
        if not self.bin_bytes:
            return True
        if not weights.is_file() or weights.stat().st_size != self.bin_bytes:
            return False
        return self.sha256.get("bin") in (None, sha256(weights.read_bytes()))

    def to_json(self) -> str:
        return to_json(self) + "\n"


def sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def file_hashes(files: Iterable[Path]) -> dict[str, str]:
    """By file name."""
    hashes = {}
    for path in files:
        with path.open("rb") as file:
            name = path.name.encode(errors="replace").decode()
            hashes[name] = hashlib.file_digest(file, "sha256").hexdigest()
    return hashes


def provenance(source_files: list[Path], recipe: Recipe) -> dict[str, Any]:
    """The fields of a record that say where the model came from."""
    from importlib.metadata import version

    return {
        "tool_version": version("ncnnq"),
        "source_bytes": sum(path.stat().st_size for path in source_files) or None,
        "source_sha256": file_hashes(source_files),
        "recipe": recipe,
    }


def record_path(model: StrPath) -> Path:
    """Where the record of the model at this path lies: `out.ncnnq.json` for `out.param`."""
    return Path(model).with_suffix(".ncnnq.json")


def read_record(path: StrPath) -> Record:
    return read_json(path, Record, "record of `ncnnq quantize`")


def saved_preprocessing(model: StrPath) -> dict[str, Preprocessing]:
    """By input name, the preprocessing that `quantize` saved beside this model. Often none."""
    param = model_path(model)
    record = read_record(record_path(param)) if record_path(param).is_file() else None
    is_its_own = record and record.is_for(param.with_suffix(".bin"))
    return record.stated_preprocessing if record and is_its_own else {}
