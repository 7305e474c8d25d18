"""What `quantize` gives back."""

from dataclasses import dataclass
from pathlib import Path

from ..runtime.errors import DataError
from ..runtime.files import StrPath, write_atomically
from ..runtime.graph import Graph
from .data.samples import Samples
from .plan.plan import Plan
from .record import Record, record_path


@dataclass(frozen=True)
class Quantized:
    """An int8 model, as read back from the bytes of its files, and how it came about."""

    graph: Graph
    plan: Plan
    record: Record
    held_back: Samples
    param: bytes
    weights: bytes

    def files(self, param: StrPath) -> dict[Path, bytes]:
        contents = (self.param, self.weights, self.record.to_json().encode())
        return dict(zip(output_files(param), contents, strict=True))

    def save(self, param: StrPath) -> None:
        """Write the .param, and the .bin and the record beside it: all three or none."""
        write_atomically(self.files(param))


def output_files(param: StrPath) -> list[Path]:
    path = Path(param)
    if path.suffix.lower() != ".param" or path.name.lower().endswith(".pnnx.param"):
        raise DataError(f"{param}: the output must be named like model.int8.param")
    return [path, path.with_suffix(".bin"), record_path(path)]
