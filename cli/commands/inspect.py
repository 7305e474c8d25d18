"""`ncnnq inspect`."""

from pathlib import Path
from typing import Annotated

import typer

from ...runtime.errors import DataError
from ...runtime.layer import Shape
from ...runtime.preprocess import Preprocessing
from ..app import note
from ..options.inputs import InputOptions, ModelPart


def inspect(
    model: Annotated[Path, typer.Argument(help="A .param, .onnx or .pnnx.param; float or int8.")],
    part: ModelPart,
    shape: Annotated[
        list[str] | None,
        typer.Option(
            metavar="[INPUT=]W,H,C",
            help="The input size. By default it is the one that `ncnnq quantize` saved, or else "
            "the model's own.",
        ),
    ] = None,
    json: Annotated[bool, typer.Option("--json", help="Print JSON in place of text.")] = False,
) -> None:
    """List a model's layers with their shapes, MACs, bytes and precision.

    Shapes are shown as CxHxW.
    """
    from ...quant.record import saved_preprocessing
    from ...quant.reports.inspection import inspect_graph

    inputs = InputOptions(shape=shape, **vars(part))
    graph = inputs.import_model(model).graph
    settings = inputs.preprocessing(graph, saved_preprocessing(model))
    shapes = {name: size for name, item in settings.items() if (size := _fixed_shape(item))}
    if shape and not shapes:
        raise DataError("every size of the shape must be positive")
    result = inspect_graph(graph, shapes)
    typer.echo(result.to_json() if json else str(result))
    if not all(result.inputs.values()):
        note("The model does not state its input size. For shapes and MACs, give --shape W,H,C.")


def _fixed_shape(settings: Preprocessing) -> Shape | None:
    return settings.shape[::-1] if settings.shape and min(settings.shape) > 0 else None
