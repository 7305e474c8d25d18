"""Ultralytics' exports: the metadata inside an ONNX file, and an ncnn folder's metadata.yaml."""

import ast
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import msgspec

from ...errors import DataError
from ...files import read_text
from ...json_files import read_yaml
from ...layer import Shape
from ...preprocess import PRESETS
from .facts import Metadata, class_names

METADATA_FILE = "metadata.yaml"

_TASKS = {
    "classify": "classification",
    "detect": "detection",
    "obb": "obb",
    "pose": "pose",
    "segment": "instances",
    "semantic": "segmentation",
}
# ONNX holds only texts, so these values are stored as Python prints them.
_LITERALS = {"stride", "batch", "imgsz", "names", "args", "channels", "end2end"}
_LITERALS |= {"kpt_shape", "kpt_names"}


@dataclass(frozen=True)
class _Arguments:
    nms: bool | None = None


@dataclass(frozen=True)
class _Export:
    task: str
    names: dict[int, str] | list[str]
    # Height, then width.
    imgsz: tuple[int, int] | None = None
    channels: int = 3
    kpt_shape: tuple[int, int] | None = None
    end2end: bool | None = None
    description: str = ""
    head: str = ""
    args: _Arguments = field(default_factory=_Arguments)


def read_ultralytics(model: Path) -> Metadata | None:
    file = model.with_name(METADATA_FILE)
    if entries := _onnx_entries(model):
        origin = f"Ultralytics' metadata in {model}"
        try:
            export = msgspec.convert(entries, _Export, strict=False)
        except msgspec.ValidationError as error:
            raise DataError(f"{model}: cannot use Ultralytics' metadata: {error}") from None
    elif file.is_file():
        origin, export = str(file), read_yaml(file, _Export, "metadata of Ultralytics")
    else:
        return None
    resize = "letterbox"
    if export.task == "classify":
        resize = "crop"
    elif "RTDETR" in export.head or "RT-DETR" in export.description.upper():
        resize = "stretch"
    shape = (*export.imgsz[::-1], export.channels) if export.imgsz else None
    return Metadata(
        origin,
        replace(PRESETS["yolo"], shape=shape, pixel=None, resize=resize),
        _TASKS.get(export.task),
        class_names(export.names),
        export.kpt_shape,
        bool(export.end2end or export.args.nms),
    )


def metadata_yaml(model: Path, shape: Shape | None = None) -> bytes:
    """The metadata.yaml for an ncnn model made from this export, for inputs of this (w, h, c)."""
    import yaml

    file = model.with_name(METADATA_FILE)
    entries = _onnx_entries(model) or yaml.safe_load(read_text(file, "metadata of Ultralytics"))
    if shape and min(shape) > 0:
        entries["imgsz"] = [shape[1], shape[0]]
    # Ultralytics would feed such a model pictures of many sizes.
    if (entries.get("args") or {}).get("dynamic"):
        entries["args"]["dynamic"] = False
    return yaml.safe_dump(entries, sort_keys=False, allow_unicode=True).encode()


def _onnx_entries(model: Path) -> dict[str, Any]:
    if model.suffix.lower() != ".onnx":
        return {}
    from ..onnx.source import parse_file

    content = parse_file(model)
    texts = {entry.key: entry.value for entry in content.metadata_props}
    if "names" not in texts or "stride" not in texts:
        return {}
    # YOLOv5 states no task. Its classifiers, the only ones with two axes, are prepared otherwise.
    if "task" not in texts:
        if len(content.graph.output[0].type.tensor_type.shape.dim) != 3:
            return {}
        texts["task"] = "detect"
    try:
        return {k: ast.literal_eval(text) if k in _LITERALS else text for k, text in texts.items()}
    except (ValueError, TypeError, SyntaxError, RecursionError) as error:
        raise DataError(f"{model}: cannot use Ultralytics' metadata: {error}") from None
