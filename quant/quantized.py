"""What `quantize` gives back."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ..runtime.compatibility.remedies import oldest_release
from ..runtime.errors import DataError
from ..runtime.execution.ncnn_wheel import missing_layer
from ..runtime.files import StrPath, write_atomically
from ..runtime.graph import Graph
from ..runtime.net import Net
from .analysis import costs
from .auto.selection import Verified
from .data.samples import Samples
from .data.split import Split
from .plan.plan import Plan
from .record import Record, record_path, sha256

# A layer with this share of the multiply-adds is named if it cannot be int8.
_HEAVY = 0.005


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


def describe(
    original: Graph,
    source_files: Sequence[Path],
    samples: Samples,
    split: Split,
    method: str,
    verified: Verified,
    scores: dict[str, float],
    notes: list[str],
) -> Record:
    graph, plan = verified.graph, verified.plan
    shapes = Net(graph).shapes(split.input_shapes)
    work = {layer: costs.multiply_adds(layer, shapes) for layer in graph}
    heavy = [x for x in graph if not x.has_int8_form and work[x] > _HEAVY * sum(work.values())]
    names = {layer.name for layer in original}
    return Record(
        version=1,
        preprocessing=samples.preprocessing,
        method=method,
        chosen=verified.method,
        fitted_samples=split.fitted_count,
        held_back_samples=len(samples) - split.fitted_count,
        checked_samples=len(split.checked),
        checked_in="ncnnq" if missing_layer(graph) else "ncnn",
        output_sqnr_db=verified.score.blob_db,
        score_db=scores,
        fp16_check_db={"fp32": verified.fp16.fp32_db, "fp16": verified.fp16.fp16_db},
        oldest_release=oldest_release(graph, shapes),
        int8_share=round(costs.int8_share(graph, shapes), 4),
        int8_layers=len(plan.int8_layers),
        float_bytes=sum(array.nbytes for x in original for array in x.weights.values()),
        source_bytes=sum(path.stat().st_size for path in source_files) or None,
        bin_bytes=len(verified.files[1]),
        sha256=dict(zip(("param", "bin"), map(sha256, verified.files), strict=True)),
        float_layers=plan.float_reasons
        | {x.name: f"ncnn has no int8 {x.type_name}" for x in heavy},
        added_layers=[x.name for x in graph if x.name.startswith("levels") and x.name not in names],
        notes=notes,
    )
