"""The drop-in `onnx2ncnn`."""

from pathlib import Path
from typing import Annotated

import typer

from ...quant.convert import convert, for_release
from ...quant.optimize import Options, optimize
from ...quant.plan.imported_scales import stored_decisions
from ...quant.plan.plan import make_plan
from ...runtime.compatibility.releases import asked_release, parse_release
from ...runtime.files import check_outputs
from ...runtime.formats import write_ncnn
from ...runtime.formats.ncnn import check_destination
from ..app import make_app, note
from ..options.inputs import ModelPart, parse_shapes
from ..options.release import ReleaseOption, needs_line
from .arguments import check_suffixes
from .ncnn2int8 import summary


def onnx2ncnn(
    model: Annotated[Path, typer.Argument(help="The .onnx file.")],
    part: ModelPart,
    out_param: Annotated[Path, typer.Argument(help="Where to write the .param.")] = Path(
        "ncnn.param"
    ),
    out_bin: Annotated[
        Path | None, typer.Argument(help="Where to write the .bin. Default: beside the .param.")
    ] = None,
    shape: Annotated[
        list[str] | None,
        typer.Option(
            metavar="[INPUT=]W,H,C", help="The input size, where ncnn cannot let it vary."
        ),
    ] = None,
    fp16: Annotated[bool, typer.Option("--fp16", help="Store the weights as fp16.")] = False,
    check: Annotated[
        bool, typer.Option(help="Compare the result with the ONNX model on seeded inputs.")
    ] = True,
    ncnn: ReleaseOption = None,
) -> None:
    """Convert an ONNX model to ncnn."""
    from ...runtime.formats.onnx import check_rounding, onnx_files, read_onnx

    check_destination(out_param, out_bin)
    out_bin = out_bin or out_param.with_suffix(".bin")
    check_suffixes({"OUT_PARAM": out_param, "OUT_BIN": out_bin})
    check_outputs([out_param, out_bin], onnx_files(model))
    shapes = parse_shapes(shape)
    imported = read_onnx(
        model,
        shapes=shapes.get("") or shapes,
        check=check,
        release=parse_release(ncnn),
        **part.part(),
    )
    for line in imported.notes:
        note(line)
    graph = optimize(
        imported.graph, options=Options(release=parse_release(ncnn), scaled=imported.scales)
    )
    if imported.scales:
        plan = make_plan(
            graph,
            stored_decisions(imported.graph, graph, imported.scales),
            release=asked_release(ncnn),
        )
        graph = convert(graph, plan)
        typer.echo("\n".join(summary(graph, plan)))
        if imported.trials:
            imported.difference = check_rounding(graph, imported.trials)
    graph, oldest = for_release(graph, asked_release(ncnn))
    write_ncnn(graph, out_param, out_bin, fp16=fp16)
    if imported.difference is not None:
        typer.echo(f"checked against ONNX: within {imported.difference:.1e} of each output's peak")
    typer.echo(f"inputs: {', '.join(graph.input_names)}\noutputs: {', '.join(graph.output_names)}")
    typer.echo(needs_line(oldest))
    typer.echo(f"wrote {out_param} and {out_bin}: {len(graph)} layers")


app = make_app(onnx2ncnn)
