"""The options that say what a model's outputs mean, for `compare` and `run`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from .inputs import PARSERS


@dataclass(frozen=True)
class TaskArguments:
    task: Annotated[
        str,
        typer.Option(
            metavar="NAME",
            help="classification, detection, segmentation, embedding, image, text or outputs. "
            "auto goes by the outputs' shapes.",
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
            help="How a detector's outputs become boxes: yolov5, yolov8 (YOLO11 too), yolox, rows, "
            "or one from a --plugin. By default it goes by their shapes.",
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

    def keywords(self) -> dict[str, Any]:
        anchors = self.anchors and PARSERS["mean"]("anchors", self.anchors)
        return vars(self) | {"anchors": anchors or None}
