"""The drop-in `ncnnoptimize`."""

from pathlib import Path
from typing import Annotated

import typer

from ...quant.convert import for_release
from ...quant.optimize import Options, optimize_and_count
from ...quant.optimize.sections import section
from ...runtime.compatibility.releases import asked_release, parse_release
from ...runtime.errors import DataError
from ...runtime.files import check_outputs
from ...runtime.formats import write_ncnn
from ...runtime.formats.param import read_param
from ...runtime.formats.weights import read_weights
from ...runtime.random_weights import fill_with_random_weights
from ..app import make_app
from ..options.release import ReleaseOption, needs_line
from .arguments import InParam, check_suffixes

_FP16_BY_FLAG = {0: False, 1: True, 65536: True}


def ncnnoptimize(
    in_param: InParam,
    in_bin: Annotated[Path, typer.Argument(help="Its .bin, or null for random weights.")],
    out_param: Annotated[Path, typer.Argument(help="Where to write the optimized .param.")],
    out_bin: Annotated[Path, typer.Argument(help="Where to write the optimized .bin.")],
    flag: Annotated[int, typer.Argument(help="0 stores weights as fp32; 1 or 65536 as fp16.")],
    cut_start: Annotated[str | None, typer.Argument(help="The first layer to keep.")] = None,
    cut_end: Annotated[str | None, typer.Argument(help="The last layer to keep.")] = None,
    keep_blob: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="An inner blob that your app extracts: it stays as is."),
    ] = None,
    for_int8: Annotated[
        bool, typer.Option("--for-int8", help="Also make the rewrites that pay only in int8.")
    ] = False,
    ncnn: ReleaseOption = None,
) -> None:
    """Fold, fuse and drop layers, without changing what the model computes."""
    if flag not in _FP16_BY_FLAG:
        raise DataError(f"FLAG must be 0 for fp32, or 1 or 65536 for fp16, not {flag}")
    check_suffixes({"OUT_PARAM": out_param, "OUT_BIN": out_bin})
    # The whole pair may be replaced, as upstream allows. Half of it may not.
    in_place = (out_param.resolve(), out_bin.resolve()) == (in_param.resolve(), in_bin.resolve())
    check_outputs([out_param, out_bin], [] if in_place else [in_param, in_bin])
    graph = read_param(in_param)
    if str(in_bin) == "null":
        fill_with_random_weights(graph)
    else:
        read_weights(graph, in_bin)
    if cut_start:
        graph = section(graph, cut_start, cut_end)
    optimized, counts = optimize_and_count(
        graph, keep_blob or (), None, Options(for_int8=for_int8, release=parse_release(ncnn))
    )
    optimized, oldest = for_release(optimized, asked_release(ncnn))
    write_ncnn(optimized, out_param, out_bin, fp16=_FP16_BY_FLAG[flag])
    for change, count in counts.items():
        typer.echo(f"{count:5} {change}")
    typer.echo(needs_line(oldest))
    typer.echo(f"wrote {out_param} and {out_bin}: {len(optimized)} layers, from {len(graph)}")


app = make_app(ncnnoptimize)
