"""The drop-in `ncnn2table`."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from ...quant.calibration.methods import METHODS
from ...quant.pipeline import calibrate
from ...quant.plan.decisions import FloatLayer
from ...quant.plan.plan import Plan
from ...quant.plan.table import holds_table, table_layers, write_table
from ...quant.reports.columns import format_table
from ...runtime.errors import DataError, choose
from ...runtime.files import check_outputs
from ...runtime.formats import read_ncnn
from ...runtime.layers.primitives import INT8_MAX
from ...runtime.threads import thread_count
from ..app import make_app, progress_bars
from ..options.inputs import PARSERS, InputOptions, parse_number
from ..options.scheduling import SchedulerOption
from .arguments import InBin, InParam, check_suffixes

_PER_INPUT_KEYS = ("preset", *PARSERS)
_KEYS = (*_PER_INPUT_KEYS, "thread", "method", "type", "scheduler")


def ncnn2table(
    in_param: InParam,
    in_bin: InBin,
    arguments: Annotated[list[str], typer.Argument(metavar="[LIST,...] OUT_TABLE [KEY=VALUE]...")],
    skip_bad: Annotated[
        bool, typer.Option("--skip-bad", help="Go on without the files that cannot be read.")
    ] = False,
    scheduler: SchedulerOption = None,
) -> None:
    """Measure a model on sample inputs, and write the table of scales for ncnn2int8.

    LIST is a list file, a folder, a .npy, a .npz or `zeros`, one for each input. Without it, only
    the layers that need no data get scales. With several inputs, give each its value: [..],[..].

    \b
    shape=[224,224,3]   w,h,c; by default the model's own. 0 keeps the aspect ratio
    mean=[104,117,123]  subtracted from pixels of 0 to 255
    norm=[1,1,1]        multiplied in after the mean
    pixel=RGB           or BGR, GRAY, RGBA, BGRA, RAW
    resize=stretch      or letterbox (pad_value=, align=, stride=), crop (crop_fraction=)
    preset=imagenet     or caffe, yolo, ppocr, ppocr-det: usual values for the keys above
    method=auto         or kl, aciq, eq, minmax, percentile, mse
    thread=8            by default one per core
    type=0              0 for images and 1 for .npy, which their suffix already tells
    """
    paths, settings = _split_arguments(arguments)
    if len(paths) not in (1, 2):
        raise DataError(
            f"expected [LIST,...] OUT_TABLE before the KEY=VALUE arguments, not: {' '.join(paths)}"
        )
    table = Path(paths.pop())
    sources = _split_lists(paths[0]) if paths else []
    method = choose("method", settings.get("method", "auto"), METHODS)
    wants_arrays = choose("type", settings.get("type", "0"), ("0", "1")) == "1"
    threads = thread_count(parse_number("thread", settings.get("thread", "0"), int))
    check_suffixes({"OUT_TABLE": table})
    check_outputs([table], [in_param, in_bin, *sources])
    if table.suffix != ".table" and table.is_file() and not holds_table(table):
        raise DataError(
            f"{table} is in the place of OUT_TABLE, but it exists and is not a table. "
            "Are the arguments in order? See --help."
        )
    graph = read_ncnn(in_param, in_bin)
    table_layers(graph)
    samples = None
    if sources:
        per_input = {
            key: _split_values(key, settings[key]) for key in _PER_INPUT_KEYS if key in settings
        }
        options = InputOptions(**per_input, threads=threads, skip_bad=skip_bad)
        samples = options.open_samples(graph, sources)
        if wants_arrays and len(samples.preprocessing) == len(graph.input_names):
            raise DataError(f"type=1 stands for .npy files, but {paths[0]} holds images")
    with progress_bars() as progress:
        plan = calibrate(
            graph,
            samples,
            method=method,
            threads=threads,
            progress=progress,
            scheduler=settings.get("scheduler", scheduler),
        )
    if not sources and not plan.int8_layers:
        raise DataError("no layer of this model gets scales without data: give a LIST of images")
    write_table(graph, plan, table)
    typer.echo("\n".join(summary(plan)))
    typer.echo(f"wrote {table}: {len(plan.int8_layers)} of {len(plan.layers)} layers, by {method}")


def _split_arguments(arguments: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """The paths, and the values by key."""
    paths: list[str] = []
    settings: dict[str, str] = {}
    key = None
    for word in arguments:
        name, equals, value = word.partition("=")
        # The shell splits mean=[1, 2, 3] at its spaces.
        if key and not equals and (_is_unfinished(settings[key]) or word.startswith(",")):
            settings[key] += f" {word}"
        elif equals and name.isidentifier() and (key or name in _KEYS or not Path(word).exists()):
            key = choose("a key", name.replace("threads", "thread"), _KEYS)
            if key in settings:
                raise DataError(f"{key}= is given twice")
            settings[key] = value
        elif key:
            raise DataError(f"expected KEY=VALUE, not {word!r}")
        else:
            paths.append(word)
    return paths, settings


def _is_unfinished(value: str) -> bool:
    return value.count("[") > value.count("]") or value.endswith(",") or not value


def _split_lists(text: str) -> list[str]:
    """Paths between commas, of which each may hold commas itself."""
    parts, paths = text.split(","), []
    while parts:
        existing = (n for n in range(len(parts), 1, -1) if Path(",".join(parts[:n])).exists())
        count = next(existing, 1)
        paths.append(",".join(parts[:count]))
        del parts[:count]
    return [path for path in paths if path]


def _split_values(key: str, text: str) -> list[str]:
    """A key's value for each input."""
    if key in ("shape", "mean", "norm"):
        return re.split(r"(?<=\])\s*,?\s*(?=\[)", text.strip(", "))
    return text.strip(", ").split(",")


def summary(plan: Plan) -> list[str]:
    """Each measured layer's input range, and then why the others have no input scale."""
    rows, others = [], []
    for name, decision in plan.layers.items():
        if isinstance(decision, FloatLayer):
            others.append(f"float: {name}: {decision.reason}")
        elif decision.input_scale is None:
            others.append(f"int8: {name}: it scales its input at run time")
        else:
            threshold, histogram = INT8_MAX / decision.input_scale, plan.histograms[name]
            numbers = (f"{x:.5g}" for x in (histogram.peak, threshold, decision.input_scale))
            rows.append([name, *numbers, f"{histogram.share_above(threshold):.3%}"])
    header = ("layer", "max", "threshold", "scale", "clipped")
    return [format_table(header, rows, "<>>>>"), *others] if rows else others


app = make_app(ncnn2table)
