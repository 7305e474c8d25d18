"""A brief timing of the float and the int8 model in stock ncnn, and a cost model's estimate."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

from ...runtime.errors import ModelError
from ...runtime.execution.ncnn_wheel import StockNet
from ...runtime.graph import Graph
from ...runtime.layer import Array
from ...runtime.net import Net
from ..latency import TARGETS
from ..optimize import optimize
from ..reports.findings import Speed

_SECONDS, _FEWEST_RUNS, _MOST_RUNS = 0.02, 2, 20
# In a run this long, the first one's page faults do not show.
_LONG_SECONDS = 0.3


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
        with ThreadPoolExecutor(len(graphs)) as pool:
            # With ncnn's default options, as in an app. The estimate fills the wait for them.
            loading = [pool.submit(StockNet, graph, threads, {}) for graph in graphs]
            estimates = (
                [] if target == "x86" else list(map(_estimate, graphs, inputs, [target] * 2))
            )
        times = [_best_time(net.result(), x) for net, x in zip(loading, inputs, strict=True)]
    except ModelError:
        return None
    if not estimates:
        return Speed(1e3 * times[0], 1e3 * times[1], threads)
    before, after = estimates
    return Speed(1e3 * times[0], 1e3 * times[1], threads, target, before / after if after else None)


def _best_time(net: StockNet, inputs: Mapping[str, Array]) -> float:
    """Other work on the machine can only lengthen a run, so the shortest one tells most."""
    times = [net.time(inputs)]
    while times[0] < _LONG_SECONDS and len(times) < _MOST_RUNS:
        if len(times) >= _FEWEST_RUNS and sum(times) >= _SECONDS:
            break
        times.append(net.time(inputs))
    # Its threads would spin on into the next model's time.
    net.close()
    return min(times)


def _estimate(graph: Graph, inputs: Mapping[str, Array], target: str) -> float:
    shapes = Net(graph).shapes({name: array.shape for name, array in inputs.items()})
    return TARGETS[target].model_seconds(graph, shapes)
