"""`ncnnq bench`."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer

from ...quant.analysis.timing import LayerTime, interleaved_medians, layer_times, noise_inputs
from ...quant.record import saved_preprocessing
from ...runtime import ModelError, Net
from ...runtime.execution.ncnn_wheel import StockNet
from ...runtime.threads import MAX_THREADS
from ..app import note
from ..options.inputs import InputOptions, ModelPart


def bench(
    models: Annotated[list[Path], typer.Argument(metavar="MODEL...", show_default=False)],
    part: ModelPart,
    shape: Annotated[
        list[str] | None,
        typer.Option(metavar="[INPUT=]W,H,C", help="By default the size that a model states."),
    ] = None,
    threads: Annotated[int | None, typer.Option(min=1, max=MAX_THREADS, metavar="N")] = None,
    seconds: Annotated[float, typer.Option(min=0, max=3600, help="For each timing.")] = 1.0,
    layers: Annotated[int, typer.Option(min=0, help="How many of the slowest to list.")] = 10,
) -> None:
    """Time models side by side, in ncnnq and, if it is installed, in stock ncnn."""
    options = InputOptions(shape=shape, **vars(part))
    # A float model rarely states its size, but the record of its int8 twin does.
    saved = {name: item for path in models for name, item in saved_preprocessing(path).items()}
    runs: dict[tuple[Path, str], Callable[[], object]] = {}
    profiles = {}
    for path in dict.fromkeys(models):
        graph = options.import_model(path).graph
        settings = options.preprocessing(graph, saved)
        inputs = noise_inputs(graph, {name: item.shape for name, item in settings.items()})
        net = Net(graph, threads)
        profiles[path] = layer_times(net, inputs)
        runs[path, "ncnnq"] = functools.partial(net.run, inputs)
        try:
            runs[path, "ncnn"] = functools.partial(StockNet(graph, net.threads, {}).time, inputs)
        except ModelError as error:
            note(f"{path}: {error}")

    for path, profile in profiles.items():
        _print_profile(path, profile, layers)
    times = interleaved_medians(runs, seconds)
    width = max(len(str(path)) for path in profiles)
    typer.echo(f"Median ms per run on {net.threads} thread(s)")
    for path in profiles:
        cells = [
            f"{engine} {time * 1e3:8.2f}" + _against(times.get((models[0], engine)), time)
            for (model, engine), time in times.items()
            if model == path
        ]
        typer.echo("   ".join([f"  {path!s:<{width}}", *cells]))


def _against(first: float | None, time: float) -> str:
    """The speed relative to the first model in the same engine."""
    return f" ({first / time:.2f}x)" if first else ""


def _print_profile(path: Path, profile: list[LayerTime], count: int) -> None:
    if not count or not profile:
        return
    total, width = sum(row.seconds for row in profile), max(len(r.name) for r in profile[:count])
    typer.echo(f"{path}: the slowest layers in ncnnq, each with what is fused onto it")
    for name, kind, precision, seconds in profile[:count]:
        cells = f"{name:<{width}}  {kind:<20} {precision:<5} {seconds * 1e3:8.3f} ms"
        typer.echo(f"  {cells} {seconds / total:6.1%}")
    typer.echo()
