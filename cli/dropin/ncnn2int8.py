"""The drop-in `ncnn2int8`."""

from collections import Counter
from pathlib import Path
from typing import Annotated

import typer

from ...quant.convert import convert, for_release
from ...quant.plan.decisions import float_lines
from ...quant.plan.plan import Plan
from ...quant.plan.table import read_table
from ...runtime.compatibility.releases import asked_release
from ...runtime.errors import DataError
from ...runtime.files import check_outputs, read_lines
from ...runtime.formats import read_ncnn, write_ncnn
from ...runtime.graph import Graph
from ...runtime.layers.weighted import Quantizable
from ..app import make_app
from ..options.release import ReleaseOption, needs_line
from .arguments import InBin, InParam, check_suffixes


def ncnn2int8(
    in_param: InParam,
    in_bin: InBin,
    out_param: Annotated[Path, typer.Argument(help="Where to write the int8 .param.")],
    out_bin: Annotated[Path, typer.Argument(help="Where to write the int8 .bin.")],
    table: Annotated[
        Path | None, typer.Argument(help="From ncnn2table. A layer without its rows stays float.")
    ] = None,
    keep_float: Annotated[
        list[str] | None,
        typer.Option(metavar="PATTERN", help="Leave float the layers of this name or type."),
    ] = None,
    keep_blob: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="An inner blob that your app extracts: it stays float."),
    ] = None,
    ncnn: ReleaseOption = None,
) -> None:
    """Write the int8 model that a calibration table describes."""
    check_suffixes({"OUT_PARAM": out_param, "OUT_BIN": out_bin})
    check_outputs([out_param, out_bin], [in_param, in_bin, *filter(None, [table])])
    graph = read_ncnn(in_param, in_bin)
    plan = read_table(graph, table, keep_float or (), keep_blob or (), asked_release(ncnn))
    if not plan.int8_layers:
        cause = "; ".join(f"{name}: {why}" for name, why in list(plan.float_reasons.items())[:3])
        if table and not read_lines(table, "table"):
            cause = f"{table} is empty"
        elif not table and "--ncnn" not in cause:
            cause = "give a table from ncnn2table"
        raise DataError(f"nothing would be int8: {cause if plan.layers else 'no layer can be'}")
    int8, oldest = for_release(convert(graph, plan), asked_release(ncnn))
    # As upstream does, store the weights that stay float as fp16.
    write_ncnn(int8, out_param, out_bin, fp16=True)
    typer.echo("\n".join([*summary(int8, plan), needs_line(oldest)]))
    sizes = (f"{path.stat().st_size / 1e6:.2f} MB" for path in (out_bin, in_bin))
    typer.echo(f"wrote {out_param} and {out_bin}: {', from '.join(sizes)}")


def summary(int8: Graph, plan: Plan) -> list[str]:
    """What became int8, and why the rest did not."""
    chosen = plan.int8_layers
    layers = [x for x in int8 if x.name in chosen and x.has_int8_form]
    counts = Counter(layer.type_name for layer in layers)
    fused = sum(isinstance(layer, Quantizable) and layer.requantizes for layer in layers)
    kinds = ", ".join(f"{count} {kind}" for kind, count in counts.items())
    return [
        f"int8: {len(layers)} of {len(plan.layers)} layers ({kinds or 'none'}); "
        f"{fused} of them hand int8 straight to the next",
        *float_lines(plan.float_reasons),
    ]


app = make_app(ncnn2int8)
