"""`ncnnq run`."""

import io
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from ...runtime.errors import DataError, counted
from ...runtime.files import check_outputs, write_atomically
from ..app import note
from ..options.inputs import CarryOption, InputOptions
from ..options.task import TaskArguments


def run(
    model: Annotated[Path, typer.Argument(help="A .param, .onnx or .pnnx.param; float or int8.")],
    images: Annotated[
        list[str],
        typer.Argument(
            metavar="[INPUT=]IMAGE...", help="Images, .npy or .npz files, folders or lists."
        ),
    ],
    options: TaskArguments,
    inputs: InputOptions,
    carry: CarryOption = None,
    top: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="How many results to show. Default: 5 classes."),
    ] = None,
    blob: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Take this blob in place of the model's outputs."),
    ] = None,
    save: Annotated[
        Path | None,
        typer.Option(
            "--save",
            "-o",
            metavar="PATH",
            help="Save the one output as this .npy, or all in this folder as IMAGE.OUTPUT.npy.",
        ),
    ] = None,
) -> None:
    """Run a model, and show its top classes, the objects that it finds, or a summary.

    Preprocessing defaults to what `ncnnq quantize` saved beside the model.
    """
    from ...quant.data.streams import without_states
    from ...quant.record import saved_preprocessing
    from ...quant.tasks.prediction import array_paths, predict
    from ...quant.tasks.task import TaskOptions

    meaning = TaskOptions(**options.keywords())
    graph = inputs.import_model(model, blob, carry=carry).graph
    samples = inputs.open_samples(
        graph, images, saved_preprocessing(model), split="val", carry=carry
    )
    outputs = blob if blob and carry else without_states(graph.output_names, samples.carry)
    paths = array_paths(save, samples, outputs) if save else []
    if save:
        files = [file for by_output in paths for file in by_output.values()]
        if len(samples) > 1:
            # Results are written as they come, so a bad file must be found first.
            samples.check_readable(inputs.threads)
        if save not in files:
            if save.is_file():
                raise DataError(f"{save}: it is a file. Name a folder, or a .npy for one output.")
            save.mkdir(parents=True, exist_ok=True)
        check_outputs(files, [*options.files_read([model], images), *samples.files])
    for position, found in enumerate(
        predict(graph, samples, meaning, top, inputs.threads, outputs)
    ):
        typer.echo("\n  ".join([found.name, *found.lines]))
        for name, file in paths[position].items() if save else ():
            buffer = io.BytesIO()
            np.save(buffer, found.outputs[name])
            write_atomically({file: buffer.getvalue()})
    if save:
        note(f"wrote {counted(len(files), 'array')} to {save}")
