"""The drop-in `ncnnllm2table`."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated

import typer
from threadpoolctl import threadpool_limits

from ...quant.llm.layerwise import fit_blocks
from ...quant.llm.methods import METHODS, Method, block_format
from ...quant.llm.table import table_files, table_layers
from ...runtime.errors import DataError, choose
from ...runtime.files import check_outputs, write_atomically
from ...runtime.formats import read_ncnn
from ...runtime.threads import thread_count
from ..app import make_app, progress_bars
from ..options.inputs import InputOptions, parse_number
from .arguments import InBin, InParam, split_arguments, split_values, table_arguments

_KEYS = (
    *("method", "bits", "block", "thread", "type", "shape"),
    *("awq_steps", "awq_samples", "awq_max_scale", "awq_inner", "gptq_samples", "gptq_damp"),
)
_MOST_AWQ_STEPS = 1000


def ncnnllm2table(
    in_param: InParam,
    in_bin: InBin,
    arguments: Annotated[list[str], typer.Argument(metavar="[LIST,...] OUT_TABLE [KEY=VALUE]...")],
) -> None:
    """Write the table of block scales for ncnnllm2int.

    awq and gptq need a LIST for each input: a list file, a folder, a .npy or a .npz. One LIST of
    .npz files may also hold all inputs by name.

    \b
    method=minmax       or mseclip, awq, gptq
    bits=6              or 4, 8
    block=64            or 32, 128: the weights that share a scale
    shape=[576,256]     w,h,c of each input, which the arrays are checked against
    thread=8            by default one per core
    type=1              stands for .npy, the only type
    awq_steps=20        how many strengths of input scales are tried
    awq_max_scale=16    the largest input scale, and 1 / the smallest
    awq_inner=mseclip   or minmax
    gptq_damp=0.01      by default it goes by the number of tokens
    awq_samples=128     the most tokens to use; by default all. Also gptq_samples
    """
    paths, settings = split_arguments(arguments, _KEYS)
    sources, table = table_arguments(paths, [in_param, in_bin])
    name = choose("method", settings.get("method", "minmax"), ("minmax", "mseclip", "awq", "gptq"))
    form = block_format(settings.get("bits", 6), settings.get("block", 64))
    method = _method(name, settings)
    choose("type", settings.get("type", "1"), ["1"])
    threads = thread_count(parse_number("thread", settings.get("thread", "0"), int))
    if METHODS[name].needs_data != bool(sources):
        raise DataError(f"method={name} {'takes no' if sources else 'needs a'} LIST of samples")
    graph = read_ncnn(in_param, in_bin)
    layers = table_layers(graph)
    shapes = split_values("shape", settings["shape"]) if "shape" in settings else None
    options = InputOptions(shape=shapes, threads=threads)
    samples = options.open_samples(graph, sources) if sources else None
    with progress_bars() as progress, threadpool_limits(threads, "blas"):
        fitted = fit_blocks(graph, dict.fromkeys(layers, form), method, samples or (), progress)
    files = table_files(fitted, name, table)
    check_outputs(files, [in_param, in_bin, *(samples.files if samples else ())])
    write_atomically(files)
    beside = f" and {len(files) - 1} .qweight files" if method.compensates else ""
    typer.echo(f"wrote {table}{beside}: {len(layers)} layers in {form}, by {name}")


def _method(name: str, settings: Mapping[str, str]) -> Method:
    def number(key: str, least: float, most: float = 1e9) -> float:
        value = parse_number(key, settings[key], float)
        if not least <= value <= most:
            raise DataError(f"{key} must be {least} to {most:,.0f}, not {settings[key]}")
        return value

    method = METHODS[name]
    if f"{name}_samples" in settings:
        method = replace(method, most_tokens=int(number(f"{name}_samples", 1)))
    if name == "gptq" and "gptq_damp" in settings:
        method = replace(method, damping=number("gptq_damp", 0))
    if name == "awq":
        inner = choose("awq_inner", settings.get("awq_inner", "mseclip"), ("minmax", "mseclip"))
        method = replace(method, clips=METHODS[inner].clips)
        if "awq_steps" in settings:
            method = replace(method, factor_steps=int(number("awq_steps", 0, _MOST_AWQ_STEPS)))
        if "awq_max_scale" in settings:
            method = replace(method, largest_factor=number("awq_max_scale", 1))
    return method


app = make_app(ncnnllm2table)
