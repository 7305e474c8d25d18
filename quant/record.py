"""What `quantize` did and measured, saved as JSON beside the model."""

import hashlib
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from ..runtime.files import StrPath
from ..runtime.formats.load import model_path
from ..runtime.formats.metadata import Metadata
from ..runtime.json_files import read_json, to_json
from ..runtime.preprocess import Preprocessing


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


def record_path(model: StrPath) -> Path:
    """Where the record of the model at this path lies: `out.ncnnq.json` for `out.param`."""
    return Path(model).with_suffix(".ncnnq.json")


def read_record(path: StrPath) -> Record:
    return read_json(path, Record, "record of `ncnnq quantize`")


def saved_preprocessing(model: StrPath) -> dict[str, Preprocessing]:
    """By input name, the preprocessing that `quantize` saved beside this model. Often none."""
    param = model_path(model)
    record = read_record(record_path(param)) if record_path(param).is_file() else None
    saved = record.preprocessing if record and record.is_for(param.with_suffix(".bin")) else {}
    # Version 0.1.0 wrote raw pixels as no mean and no norm.
    return {name: x if x.states_values else replace(x, norm=(1,)) for name, x in saved.items()}
