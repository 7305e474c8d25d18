"""`ncnnq bench`."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer

from ...quant.analysis.timing import LayerTime, interleaved_medians, layer_times, noise_inputs
from ...quant.record import saved_preprocessing
from ...runtime import ModelError, Net
from ...runtime.errors import counted
from ...runtime.execution.ncnn_wheel import StockNet
from ...runtime.threads import MAX_THREADS
from ..app import note
from ..options.inputs import InputOptions, ModelPart

_STOCK, _OWN = "stock ncnn", "ncnnq's own runtime"


def bench(
    models: Annotated[list[Path], typer.Argument(metavar="MODEL...", show_default=False)],
    part: ModelPart,
    shape: Annotated[
        list[str] | None,
        typer.Option(metavar="[INPUT=]W,H,C", help="By default the size that a model states."),
    ] = None,
    threads: Annotated[int, typer.Option(min=1, max=MAX_THREADS, metavar="N")] = 1,
    seconds: Annotated[float, typer.Option(min=0, max=3600, help="For each timing.")] = 1.0,
    layers: Annotated[int, typer.Option(min=0, help="How many of the slowest to list.")] = 10,
) -> None:
    """Time models side by side, in stock ncnn and in ncnnq's own runtime."""
    from ...quant.comparison.speed import as_shipped
    from ...quant.reports.summary import describe_speedup

    options = InputOptions(shape=shape, **vars(part))
    # A float model rarely states its size, but the record of its int8 twin does.
    saved = {name: item for path in models for name, item in saved_preprocessing(path).items()}
    runs: dict[tuple[Path, str], Callable[[], object]] = {}
    profiles, int8 = {}, []
    for path in dict.fromkeys(models):
        graph = options.import_model(path).graph
        if any(layer.is_quantized for layer in graph):
            int8.append(path)
        settings = options.preprocessing(graph, saved)
        inputs = noise_inputs(graph, {name: item.shape for name, item in settings.items()})
        net = Net(graph, threads)
        profiles[path] = layer_times(net, inputs)
        try:
            stock = StockNet(as_shipped(graph) if path not in int8 else graph, threads, {})
            runs[path, _STOCK] = functools.partial(stock.time, inputs)
        except ModelError as error:
            note(f"{path}: {error}")
        runs[path, _OWN] = functools.partial(net.run, inputs)

    times = interleaved_medians(runs, seconds)
    width = max(len(str(path)) for path in profiles)
    typer.echo(f"Median ms per run on {counted(threads, 'thread')}")
    for path in profiles:
        cells = [
            f"{engine} {time * 1e3:8.2f}" + _against(times.get((models[0], engine)), time)
            for (model, engine), time in times.items()
            if model == path
        ]
        typer.echo("   ".join([f"  {path!s:<{width}}", *cells]))
    if (before := times.get((models[0], _STOCK))) and models[0] not in int8:
        for path in int8:
            if after := times.get((path, _STOCK)):
                typer.echo(
                    f"{path}: in stock ncnn on this CPU, {describe_speedup(before / after)}."
                )
    for path, profile in profiles.items():
        _print_profile(path, profile, layers)


def _against(first: float | None, time: float) -> str:
    """The speed relative to the first model in the same engine."""
    return f" ({first / time:.2f}x)" if first else ""


def _print_profile(path: Path, profile: list[LayerTime], count: int) -> None:
    if not count or not profile:
        return
    total, width = sum(row.seconds for row in profile), max(len(r.name) for r in profile[:count])
    typer.echo(f"\n{path}: the slowest layers in {_OWN}, each with what is fused onto it")
    for name, kind, precision, seconds in profile[:count]:
        cells = f"{name:<{width}}  {kind:<20} {precision:<5} {seconds * 1e3:8.3f} ms"
        typer.echo(f"  {cells} {seconds / total:6.1%}")
