"""`ncnnq quantize`."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ...quant.data.subset import MOST_SAMPLES
from ...runtime.compatibility.releases import BLOCKS_RELEASE
from ...runtime.errors import DataError
from ...runtime.formats.load import model_files, model_path
from ..app import progress_bars
from ..options.blocks import BlockOptions, block_summary
from ..options.inputs import CarryOption, DataOption, InputOptions
from ..options.release import ReleaseOption, needs_line
from ..options.report import check_report_name
from ..options.scheduling import SchedulerOption

if TYPE_CHECKING:
    from ...quant.record import Record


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
    method: Annotated[
        str, typer.Option(metavar="NAME", help="auto, kl, aciq, eq, minmax, percentile or mse.")
    ] = "auto",
    target: Annotated[
        str,
        typer.Option(
            metavar="arm|x86|vulkan",
            help="Where the model is to be quick. The files are right on all three.",
        ),
    ] = "arm",
    ncnn: ReleaseOption = None,
    carry: CarryOption = None,
    keep_float: Annotated[
        list[str] | None,
        typer.Option(metavar="PATTERN", help="Layers by name or type, such as 'head*' or Gemm."),
    ] = None,
    keep_blob: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="An inner blob that your app extracts: it stays float."),
    ] = None,
    all_int8: Annotated[
        bool, typer.Option("--all-int8", help="Leave no layer float for the sake of accuracy.")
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
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write a report, layer by layer.")
    ] = None,
    scheduler: SchedulerOption = None,
) -> None:
    """Make an int8 model for stock ncnn from a float model and sample inputs, and check it."""
    from ...quant import pipeline
    from ...quant.llm.pipeline import quantize_weights
    from ...quant.quantized import Quantized, check_output

    reports = [check_report_name(html)] if html else []
    check_output(output, model_path(model), model_files(model), reports)
    if blocks.is_wanted:
        ncnn = ncnn or str(BLOCKS_RELEASE)
    source = inputs.import_model(model, ncnn=ncnn, carry=carry)
    samples = inputs.open_samples(source.graph, data, most=MOST_SAMPLES, carry=carry)
    check_output(output, source.graph.path, [*samples.files, *data], reports)
    with progress_bars() as progress:
        result: Quantized
        if blocks.is_wanted:
            if all_int8 or int8_share is not None or scheduler:
                raise DataError("weights in blocks take no --all-int8, --int8-share or --scheduler")
            result = quantize_weights(
                source.graph,
                samples,
                bits=blocks.weight_bits,
                block=blocks.block,
                max_size=blocks.max_bytes,
                method=method,
                keep_float=keep_float or (),
                ncnn=ncnn,
                threads=inputs.threads,
                progress=progress,
            )
            summary = block_summary(result)
        else:
            result = pipeline.quantize(
                # The importer's notes have been shown already.
                replace(source, notes=[]),
                samples,
                method=method,
                target=target,
                ncnn=ncnn,
                keep_float=keep_float or (),
                keep_blobs=keep_blob or (),
                all_int8=all_int8,
                int8_share=int8_share,
                scheduler=scheduler,
                threads=inputs.threads,
                progress=progress,
            )
            summary = _summary(result.record)
        report = {}
        if html:
            from ...quant.comparison import compare

            comparison = compare(
                source.graph,
                result.graph,
                result.held_back,
                layers=True,
                threads=inputs.threads,
                progress=progress,
                titles=(str(model), str(output)),
            )
            report[html] = comparison.to_html().encode()
    files = result.save(output, report)
    typer.echo("\n".join(summary))
    typer.echo(f"wrote {', '.join(map(str, files))}")


def _summary(record: "Record") -> list[str]:
    lines = []
    if record.float_layers:
        lines += ["left float:", *(f"  {name}: {why}" for name, why in record.float_layers.items())]
    lines.append(f"signal to noise in {record.checked_in}, on {record.checked_samples} samples:")
    lines += [f"  output {blob}: {db:.1f} dB" for blob, db in record.output_sqnr_db.items()]
    scores = ", ".join(f"{name} {db:.1f} dB" for name, db in record.score_db.items())
    loss = record.fp16_check_db["fp16"] - record.fp16_check_db["fp32"]
    layer_count = record.int8_layers + len(record.float_layers)
    added = f"; {len(record.added_layers)} Scale layers added" if record.added_layers else ""
    return [
        *lines,
        f"  score: {scores}; kept {record.chosen}",
        f"  with blobs in fp16, as on phones, that changes by {loss:+.1f} dB",
        f"int8: {record.int8_layers} of {layer_count} layers, "
        f"{record.int8_share:.1%} of the multiply-adds{added}",
        f"size: {record.bin_bytes / 1e6:.2f} MB, from {(record.source_bytes or 0) / 1e6:.2f} MB",
        needs_line(record.oldest_release or 0),
        *(f"note: {note}" for note in record.notes),
    ]
