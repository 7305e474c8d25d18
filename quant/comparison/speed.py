"""A brief timing of the float and the int8 model in stock ncnn, and a cost model's estimate."""

from collections.abc import Mapping
from functools import partial

from ...runtime.errors import ModelError
from ...runtime.execution.ncnn_wheel import StockNet
from ...runtime.graph import Graph
from ...runtime.layer import Array
from ...runtime.net import Net
from ...runtime.threads import ordered_map
from ..analysis.timing import interleaved_medians
from ..latency import TARGETS
from ..optimize import optimize
from ..reports.findings import Speed

_SECONDS = 0.3
_MOST_RUNS = 30
# What a turn of `interleaved_medians` takes at least.
_RUNS_PER_TURN = 3
# In a run this long, the first one's page faults do not show.
_LONG_SECONDS = 1


def as_shipped(graph: Graph) -> Graph:
    """The float model that an app would run: an ncnn file as it is, and an import optimized."""
    is_import = graph.path and graph.path.name.lower().endswith((".onnx", ".pnnx.param"))
    return optimize(graph) if is_import else graph


def measure_speed(
    graphs: tuple[Graph, Graph],
    inputs: tuple[Mapping[str, Array], Mapping[str, Array]],
    threads: int | None = None,
    target: str = "x86",
) -> Speed | None:
    """The float model comes first. None where the wheel cannot run both.

    With a target other than this kind of CPU, its cost model's figure is added.
    """
    graphs, threads = (as_shipped(graphs[0]), graphs[1]), threads or 1
    try:
        # With ncnn's default options, as in an app.
        nets = list(ordered_map(lambda graph: StockNet(graph, threads, {}), graphs, 2))
        runs = [partial(net.time, x) for net, x in zip(nets, inputs, strict=True)]
        times = [run() for run in runs]
        if turns := min(int(_SECONDS / (_RUNS_PER_TURN * sum(times))), 2):
            seconds = min(_SECONDS / 2, _MOST_RUNS * max(times))
            times = list(interleaved_medians(dict(enumerate(runs)), seconds, turns).values())
        elif min(times) < _LONG_SECONDS:
            for _ in range(2 if sum(times) < _SECONDS else 1):
                times = [min(best, run()) for best, run in zip(times, runs, strict=True)]
    except ModelError:
        return None
    for net in nets:
        net.close()
    if target == "x86":
        return Speed(1e3 * times[0], 1e3 * times[1], threads)
    before, after = (_estimate(x, y, target) for x, y in zip(graphs, inputs, strict=True))
    return Speed(1e3 * times[0], 1e3 * times[1], threads, target, before / after if after else None)


def _estimate(graph: Graph, inputs: Mapping[str, Array], target: str) -> float:
    shapes = Net(graph).shapes({name: array.shape for name, array in inputs.items()})
    return TARGETS[target].model_seconds(graph, shapes)
