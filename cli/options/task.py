"""The options that say what a model's outputs mean, for `compare`, `quantize` and `run`."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from ...runtime.errors import DataError
from ...runtime.files import StrPath
from ...runtime.formats.load import model_files
from .inputs import PARSERS, parse_number

LabelsOption = Annotated[
    Path | None,
    typer.Option(
        metavar="PATH",
        help="Lines of FILE LABEL, a folder of class folders, a COCO .json, a YOLO "
        "data.yaml, or a folder of YOLO .txt files, masks or target images. Without it, the "
        "float model is the truth.",
    ),
]


def parse_limits(option: str, texts: Iterable[str] | None) -> dict[str, float]:
    limits = {}
    for text in texts or ():
        name, equals, value = text.partition("=")
        if not equals:
            raise DataError(f"{option} takes METRIC=VALUE, such as agreement=95, not {text!r}")
        limits[name.strip()] = parse_number(name, value.removesuffix("%"), float)
    return limits


@dataclass(frozen=True)
class TaskArguments:
    task: Annotated[
        str,
        typer.Option(
            metavar="NAME",
            help="classification, detection, pose, instances, obb, segmentation, embedding, image, "
            "text, language or outputs. auto goes by the model's metadata and its outputs.",
        ),
    ] = "auto"
    names: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="A line for each class name, or character of a text."),
    ] = None
    decoder: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="How a detector's outputs become boxes: yolov5, yolov8 (YOLO11 too), yolox, "
            "end2end, nanodet, scrfd, retinaface, ultraface, rows, or one from a --plugin. "
            "By default it goes by their shapes.",
        ),
    ] = None
    anchors: Annotated[
        str | None,
        typer.Option(
            metavar="W,H,...",
            help="For raw YOLOv5 heads, from the finest grid on. Default: YOLOv5's own.",
        ),
    ] = None
    confidence: Annotated[
        float, typer.Option(metavar="SCORE", help="The score from which a box counts.")
    ] = 0.25

    def files_read(self, models: Iterable[Path], sources: Iterable[str]) -> list[StrPath]:
        """What a command with these options and `[INPUT=]SOURCE` arguments must not replace."""
        from ...quant.record import record_path

        files: list[StrPath] = [self.names] if self.names else []
        for model in models:
            files += [*model_files(model), record_path(model)]
        return files + [path for x in sources for path in (x, x.partition("=")[2]) if path]

    def keywords(self) -> dict[str, Any]:
        anchors = self.anchors and PARSERS["mean"]("anchors", self.anchors)
        return vars(self) | {"anchors": anchors or None}
