"""What `quantize` gives back."""

from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path

from ..runtime.compatibility.remedies import oldest_release
from ..runtime.errors import DataError
from ..runtime.execution.ncnn_wheel import missing_layer
from ..runtime.files import StrPath, check_outputs, creating_folder, write_atomically
from ..runtime.formats.metadata import read_metadata
from ..runtime.formats.metadata.ultralytics import METADATA_FILE, metadata_yaml, read_ultralytics
from ..runtime.formats.ncnn import check_destination
from ..runtime.graph import Graph
from ..runtime.net import Net
from .analysis import costs
from .auto.selection import Selection
from .data.samples import Samples
from .data.split import Split
from .plan.plan import Plan
from .recipe import Recipe
from .record import Record, provenance, record_path, sha256

# A layer with this share of the multiply-adds is named if it cannot be int8.
_HEAVY = 0.005
# Ultralytics knows an ncnn model by this in its folder's name.
_FOLDER_ENDING = "_ncnn_model"


@dataclass(frozen=True)
class Quantized:
    """An int8 model, as read back from the bytes of its files, and how it came about."""

    graph: Graph
    plan: Plan
    record: Record
    held_back: Samples
    param: bytes
    weights: bytes
    # The float model's file.
    source: Path | None = field(default=None, kw_only=True)

    def files(self, output: StrPath) -> dict[Path, bytes]:
        record = self.record.written_in(output_files(output)[0].parent)
        contents = [self.param, self.weights, record.to_json().encode()]
        if _is_folder(output):
            sizes = (settings.shape for settings in self.record.preprocessing.values())
            contents.append(metadata_yaml(_export(output, self.source), next(sizes, None)))
        return dict(zip(output_files(output), contents, strict=True))

    def save(self, output: StrPath, others: Mapping[Path, bytes] | None = None) -> list[Path]:
        """Write the .param, the .bin, the record and any `others`: all of them or none."""
        check_output(output, self.source)
        files = {**self.files(output), **(others or {})}
        with _creating(output):
            write_atomically(files)
        return list(files)


def output_files(output: StrPath) -> list[Path]:
    """What is written for a .param, or for a folder in the form that Ultralytics loads."""
    path = Path(output)
    if _is_folder(path):
        return [*output_files(path / "model.ncnn.param"), path / METADATA_FILE]
    if path.suffix.lower() != ".param" or path.name.lower().endswith(".pnnx.param"):
        raise DataError(
            f"{output}: the output must be named like model.int8.param, "
            f"or like model_int8{_FOLDER_ENDING} for Ultralytics"
        )
    return [path, path.with_suffix(".bin"), record_path(path)]


def check_output(
    output: StrPath,
    source: Path | None,
    inputs: Iterable[StrPath] = (),
    others: Iterable[Path] = (),
) -> None:
    """Refuse, before the long work, an output that would fail or cost the user a file."""
    files = output_files(output)
    with _creating(output):
        check_outputs([*files, *others], inputs)
        check_destination(files[0])
    if _is_folder(output):
        _export(output, source)
        # Only a folder that we wrote is written again, and Ultralytics takes any .param in it.
        ours = files if record_path(files[0]).is_file() else []
        present = [*Path(output).glob("*.param"), *Path(output).glob(METADATA_FILE)]
        if foreign := [file for file in present if file not in ours]:
            raise DataError(f"{foreign[0]} belongs to another model; choose another folder")


def _is_folder(output: StrPath) -> bool:
    return Path(output).name.endswith(_FOLDER_ENDING)


def _creating(output: StrPath) -> AbstractContextManager[None]:
    return creating_folder(Path(output)) if _is_folder(output) else nullcontext()


def _export(output: StrPath, source: Path | None) -> Path:
    if source is None or not read_ultralytics(source):
        raise DataError(
            f"{output}: such a folder needs the metadata of an Ultralytics export, and this model "
            "has none. Name the output like model.int8.param."
        )
    return source


def describe(
    original: Graph,
    source_files: list[Path],
    samples: Samples,
    split: Split,
    recipe: Recipe,
    selection: Selection,
    notes: list[str],
) -> Record:
    verified = selection.verified
    graph, plan = verified.graph, verified.plan
    shapes = Net(graph).shapes(split.input_shapes)
    work = {layer: costs.multiply_adds(layer, shapes) for layer in graph}
    heavy = [x for x in graph if not x.has_int8_form and work[x] > _HEAVY * sum(work.values())]
    names = {layer.name for layer in original}
    metadata = read_metadata(source_files[0] if source_files else None)
    return Record(
        version=1,
        preprocessing=samples.preprocessing,
        metadata=metadata if metadata.origin else None,
        carry=dict(samples.carry),
        method=recipe.method,
        chosen=verified.method,
        fitted_samples=split.fitted_count,
        held_back_samples=min(len(samples) - split.fitted_count, len(split.held_back)),
        checked_samples=len(split.checked),
        checked_in="ncnnq" if missing_layer(graph) else "ncnn",
        output_sqnr_db=verified.score.blob_db,
        score_db=selection.scores,
        fp16_check_db={"fp32": verified.fp16.fp32_db, "fp16": verified.fp16.fp16_db},
        oldest_release=oldest_release(graph, shapes),
        int8_share=round(costs.int8_share(graph, shapes), 4),
        int8_layers=len(plan.int8_layers),
        float_bytes=sum(array.nbytes for x in original for array in x.weights.values()),
        bin_bytes=len(verified.files[1]),
        sha256=dict(zip(("param", "bin"), map(sha256, verified.files), strict=True)),
        float_layers=plan.float_reasons
        | {x.name: f"ncnn has no int8 {x.type_name}" for x in heavy},
        added_layers=[x.name for x in graph if x.name.endswith("_levels") and x.name not in names],
        notes=notes,
        curve=selection.curve,
        **provenance(source_files, recipe),
    )
