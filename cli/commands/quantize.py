"""`ncnnq quantize`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from ...quant.data.subset import MOST_SAMPLES
from ...quant.recipe import Recipe
from ...runtime.compatibility.releases import BLOCKS_RELEASE
from ...runtime.files import StrPath
from ...runtime.formats.load import model_files, model_path
from ...runtime.json_files import to_json
from ..app import LIMIT_MISSED, quietly
from ..options.blocks import BlockOptions
from ..options.inputs import CarryOption, DataOption, InputOptions, parse_carry
from ..options.recipe import RecipeFile, RecipeOption
from ..options.release import ReleaseOption
from ..options.report import check_report_name
from ..options.scheduling import SchedulerOption
from ..options.task import LabelsOption, TaskArguments, parse_limits


def quantize(
    model: Annotated[
        Path,
        typer.Argument(help="A .param with its .bin, an .onnx, a .pnnx.param or a folder."),
    ],
    data: DataOption,
    output: Annotated[
        Path,
        typer.Option(
            "-o",
            "--output",
            metavar="OUT.param",
            help="OUT.bin and the record OUT.ncnnq.json go beside it. "
            "NAME_ncnn_model writes a folder that Ultralytics loads.",
        ),
    ],
    inputs: InputOptions,
    blocks: BlockOptions,
    task: TaskArguments,
    recipe_path: RecipeOption = None,
    method: Annotated[
        str, typer.Option(metavar="NAME", help="auto, kl, aciq, eq, minmax, percentile or mse.")
    ] = "auto",
    target: Annotated[
        str,
        typer.Option(
            metavar="arm|x86|vulkan|compiled",
            help="Where the model is to be quick: in ncnn, or from `ncnnq compile`. "
            "The files are right everywhere.",
        ),
    ] = "arm",
    ncnn: ReleaseOption = None,
    carry: CarryOption = None,
    keep_float: Annotated[
        list[str] | None,
        typer.Option(metavar="PATTERN", help="Layers by name or type, such as 'head*' or Gemm."),
    ] = None,
    keep_blobs: Annotated[
        list[str] | None,
        typer.Option(
            "--keep-blob",
            metavar="NAME",
            help="An inner blob that your app extracts: it stays float.",
        ),
    ] = None,
    all_int8: Annotated[
        bool,
        typer.Option(
            "--all-int8/--no-all-int8", help="Leave no layer float for speed or accuracy."
        ),
    ] = False,
    int8_share: Annotated[
        float | None,
        typer.Option(
            min=0,
            max=1,
            metavar="SHARE",
            help="Gain accuracy by leaving layers float, down to this share of int8 multiply-adds. "
            "By default they are left float only while that pays.",
        ),
    ] = None,
    require: Annotated[
        list[str] | None,
        typer.Option(
            metavar="METRIC=VALUE",
            help="Write the quickest model whose metric of `ncnnq compare` is at least this, such "
            f"as sqnr_db=30, box_recall=98 or top1_change=-0.5; or else exit with {LIMIT_MISSED}.",
        ),
    ] = None,
    labels: LabelsOption = None,
    without: Annotated[list[str] | None, typer.Option(hidden=True)] = None,
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write a report, layer by layer.")
    ] = None,
    json: Annotated[bool, typer.Option("--json", help="Print JSON in place of text.")] = False,
    quiet: Annotated[bool, typer.Option("--quiet", "-q", help="Print only warnings.")] = False,
    verbose: Annotated[
        bool, typer.Option("--verbose", "-v", help="Also say why each float layer is float.")
    ] = False,
    scheduler: SchedulerOption = None,
) -> None:
    """Make an int8 model for stock ncnn from a float model and sample inputs, and check it."""
    from ...quant.quantized import check_output
    from ...quant.requirements import RequirementError
    from ..quantizing import QuantizeRun
    from ..summary import closing_lines, next_step

    earlier = RecipeFile.read(recipe_path) if recipe_path else None
    ncnn = ncnn or (str(BLOCKS_RELEASE) if blocks.is_wanted else None)
    recipe = Recipe.of(
        model=model,
        data=data,
        method=method,
        target=target,
        ncnn=ncnn,
        carry=parse_carry(carry),
        keep_float=keep_float,
        keep_blobs=keep_blobs,
        all_int8=all_int8,
        int8_share=int8_share,
        without=without,
        require=parse_limits("--require", require),
        labels=labels,
        **vars(inputs),
        **vars(blocks),
        **vars(task),
    )
    reports = [check_report_name(html)] if html else []
    check_output(output, model_path(model), model_files(model), reports)
    with quietly(quiet):
        source = inputs.import_model(model, ncnn=ncnn, carry=carry)
        saved = earlier.preprocessing(source.graph.input_names) if earlier else None
        most = None if labels else MOST_SAMPLES
        samples = inputs.open_samples(source.graph, data, saved, most=most, carry=carry)
        read: list[StrPath] = [*samples.files, *data, *filter(None, [labels, task.names])]
        # A record may be written anew from itself, but a hand-written recipe must stay.
        read += [earlier.path] if earlier and not earlier.record else []
        check_output(output, source.graph.path, read, reports)
        # The importer's notes have been shown already.
        run = QuantizeRun(
            recipe, replace(source, notes=[]), samples, task.keywords(), inputs.threads
        )
        try:
            result = (
                run.in_blocks(blocks, scheduler) if blocks.is_wanted else run.in_int8(scheduler)
            )
        except RequirementError as error:
            if json:
                typer.echo(to_json({"failure": str(error), "metrics": error.metrics}))
            typer.echo(f"failed: {error}", err=True)
            raise typer.Exit(LIMIT_MISSED) from None
        speed = run.speed(result) if html or json or not quiet else None
        report = {html: run.report(result, speed, output).to_html().encode()} if html else {}
    files = result.save(output, report)
    warnings = [*result.record.notes, *(earlier.changes(result.record) if earlier else [])]
    for warning in warnings:
        typer.echo(f"warning: {warning}", err=True)
    if json:
        record = result.record.written_in(files[0].parent)
        paths = [str(file).encode(errors="replace").decode() for file in files]
        typer.echo(to_json({**vars(record), "files": paths, "speed": speed, "warnings": warnings}))
    elif not quiet:
        typer.echo("\n".join(closing_lines(result, speed, files, verbose)))
        typer.echo(next_step(result.record, model, output, html))
