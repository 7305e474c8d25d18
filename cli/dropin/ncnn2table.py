"""The drop-in `ncnn2table`."""

from typing import Annotated

import typer

from ...quant.calibration.methods import METHODS
from ...quant.data.labels import some
from ...quant.pipeline import calibrate
from ...quant.plan.decisions import float_lines
from ...quant.plan.plan import Plan
from ...quant.plan.table import table_layers, write_table
from ...quant.reports.columns import format_table
from ...runtime.errors import DataError, choose
from ...runtime.formats import read_ncnn
from ...runtime.layers.primitives import INT8_MAX
from ...runtime.threads import thread_count
from ..app import make_app, progress_bars
from ..options.inputs import PARSERS, InputOptions, parse_number
from ..options.scheduling import SchedulerOption
from .arguments import InBin, InParam, split_arguments, split_values, table_arguments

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
    paths, settings = split_arguments(arguments, _KEYS)
    sources, table = table_arguments(paths, [in_param, in_bin])
    method = choose("method", settings.get("method", "auto"), METHODS)
    wants_arrays = choose("type", settings.get("type", "0"), ("0", "1")) == "1"
    threads = thread_count(parse_number("thread", settings.get("thread", "0"), int))
    graph = read_ncnn(in_param, in_bin)
    graph.path = in_param
    table_layers(graph)
    samples = None
    if sources:
        per_input = {
            key: split_values(key, settings[key]) for key in _PER_INPUT_KEYS if key in settings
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


def summary(plan: Plan) -> list[str]:
    """Each measured layer's input range, and then why the others have no input scale."""
    rows, self_scaling = [], []
    for name, decision in plan.int8_layers.items():
        if decision.input_scale is None:
            self_scaling.append(name)
        else:
            threshold, histogram = INT8_MAX / decision.input_scale, plan.histograms[name]
            numbers = (f"{x:.5g}" for x in (histogram.peak, threshold, decision.input_scale))
            rows.append([name, *numbers, f"{histogram.share_above(threshold):.3%}"])
    others = float_lines(plan.float_reasons)
    if self_scaling:
        others.append(f"int8: {some(self_scaling)}: the input is scaled at run time")
    header = ("layer", "max", "threshold", "scale", "clipped")
    return [format_table(header, rows, "<>>>>"), *others] if rows else others


app = make_app(ncnn2table)
