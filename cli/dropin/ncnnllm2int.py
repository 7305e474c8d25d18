"""The drop-in `ncnnllm2int`."""

from pathlib import Path
from typing import Annotated

import typer

from ...quant.llm.layers import block_layers, converted, describe_blocks
from ...quant.llm.layerwise import fit_blocks
from ...quant.llm.methods import METHODS, block_format
from ...quant.llm.table import read_table
from ...runtime.compatibility.releases import BLOCKS_RELEASE, tags_blocks
from ...runtime.compatibility.remedies import mend
from ...runtime.errors import DataError, choose
from ...runtime.files import check_outputs
from ...runtime.formats import read_ncnn, write_ncnn
from ..app import make_app, note, progress_bars
from .arguments import InBin, InParam, check_suffixes, split_arguments


def ncnnllm2int(
    in_param: InParam,
    in_bin: InBin,
    out_param: Annotated[Path, typer.Argument(help="Where to write the quantized .param.")],
    out_bin: Annotated[Path, typer.Argument(help="Where to write the quantized .bin.")],
    arguments: Annotated[list[str] | None, typer.Argument(metavar="[TABLE | KEY=VALUE...]")] = None,
    ncnn: Annotated[
        str | None,
        typer.Option(metavar="RELEASE", help="The date of your app's ncnn. Default: the latest."),
    ] = None,
) -> None:
    """Store the weights of Gemm and MultiHeadAttention in blocks of 4, 6 or 8 bits.

    With a TABLE from ncnnllm2table, a layer without its rows stays float. Without one:

    \b
    method=minmax       or mseclip
    bits=6              or 4, 8
    block=64            or 32, 128: the weights that share a scale
    """
    tables, settings = split_arguments(arguments or [], ("method", "bits", "block"))
    if len(tables) > 1:
        raise DataError(f"expected one TABLE or KEY=VALUE arguments, not: {' '.join(tables)}")
    name = choose("method", settings.get("method", "minmax"), ("minmax", "mseclip", "awq", "gptq"))
    if METHODS[name].needs_data and not tables:
        raise DataError(f"method={name} needs samples: make a TABLE with ncnnllm2table first")
    form, tagged = (
        block_format(settings.get("bits", 6), settings.get("block", 64)),
        tags_blocks(ncnn),
    )
    check_suffixes({"OUT_PARAM": out_param, "OUT_BIN": out_bin})
    check_outputs([out_param, out_bin], [in_param, in_bin, *tables])
    graph = read_ncnn(in_param, in_bin)
    if tables:
        if settings:
            note(f"the table decides, so {', '.join(settings)} has no effect")
        fitted = read_table(graph, Path(tables[0]))
    else:
        formats = dict.fromkeys(block_layers(graph), form)
        with progress_bars() as progress:
            fitted = fit_blocks(graph, formats, METHODS[name], progress=progress)
    result = mend(converted(graph, fitted, tagged), release=BLOCKS_RELEASE)
    # As upstream does, store the weights that stay float as fp16.
    write_ncnn(result, out_param, out_bin, fp16=True)
    typer.echo("\n".join(describe_blocks(result)))
    sizes = (f"{path.stat().st_size / 1e6:.2f} MB" for path in (out_bin, in_bin))
    typer.echo(f"wrote {out_param} and {out_bin}: {', from '.join(sizes)}")


app = make_app(ncnnllm2int)
