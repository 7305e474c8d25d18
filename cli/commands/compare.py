"""`ncnnq compare`."""

from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from ...runtime.errors import ModelError, NcnnqError
from ...runtime.files import check_outputs, write_atomically
from ...runtime.formats.load import load_graph
from ...runtime.graph import Graph
from ..app import LIMIT_MISSED, note, progress_bars
from ..options.inputs import CarryOption, DataOption, InputOptions
from ..options.report import check_report_name
from ..options.scheduling import SchedulerOption
from ..options.task import LabelsOption, TaskArguments, parse_limits


def compare(
    float_model: Annotated[Path, typer.Argument(help="A .param, .onnx or .pnnx.param.")],
    int8_model: Annotated[Path, typer.Argument(help="A .param, made by any tool.")],
    data: DataOption,
    options: TaskArguments,
    inputs: InputOptions,
    carry: CarryOption = None,
    labels: LabelsOption = None,
    layers: Annotated[
        bool, typer.Option("--layers", help="Measure each int8 layer, and rank them by blame.")
    ] = False,
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write a report. It implies --layers.")
    ] = None,
    json: Annotated[bool, typer.Option("--json", help="Print JSON in place of text.")] = False,
    engine: Annotated[
        str, typer.Option(metavar="ncnnq|ncnn", help="ncnn scores with the stock ncnn wheel.")
    ] = "ncnnq",
    fail_under: Annotated[
        list[str] | None,
        typer.Option(
            metavar="METRIC=VALUE", help=f"Exit with {LIMIT_MISSED} if a metric is lower."
        ),
    ] = None,
    scheduler: SchedulerOption = None,
) -> None:
    """Show what an int8 model loses against its float original, and which layer is to blame.

    Preprocessing defaults to what `ncnnq quantize` saved beside the int8 model.
    """
    from ...quant.comparison import driver
    from ...quant.comparison.pair import LoadedModel, Pair

    limits = parse_limits("--fail-under", fail_under)
    quantized = LoadedModel(load_graph(int8_model), int8_model)
    original = LoadedModel(_import_like(quantized.graph, float_model, inputs, carry), float_model)
    saved = driver.saved_for(Pair.of(original, quantized), quantized)
    samples = inputs.open_samples(original.graph, data, saved, split="val", carry=carry)
    if html:
        check_report_name(html)
        read = options.files_read([float_model, int8_model], data)
        check_outputs([html], [*read, *samples.files, *filter(None, [labels])])
    with progress_bars() as progress:
        result = driver.compare(
            original,
            quantized,
            samples,
            labels=labels,
            layers=layers or bool(html),
            engine=engine,
            timed=True,
            fail_under=limits,
            threads=inputs.threads,
            scheduler=scheduler,
            progress=progress,
            **options.keywords(),
        )
    typer.echo(result.to_json() if json else str(result))
    if html:
        write_atomically({html: result.to_html().encode()})
        note(f"wrote {html}")
    elif result.verdict.grade != "good" and not layers:
        note("To find the layers to blame, add --layers or --html report.html.")
    for failure in result.failures:
        note(f"failed: {failure}")
    if result.failures:
        raise typer.Exit(LIMIT_MISSED)


def _import_like(int8: Graph, path: Path, inputs: InputOptions, carry: list[str] | None) -> Graph:
    """A float model that ends in what ncnn lacks, such as TopK, is cut where the int8 one ends."""
    try:
        return inputs.import_model(path, carry=carry).graph
    except ModelError:
        with suppress(NcnnqError):
            return inputs.import_model(path, int8.output_names).graph
        raise
