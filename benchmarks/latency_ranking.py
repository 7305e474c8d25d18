"""Whether x86's cost model orders float/int8 plans as the clock does. See fit_latency.py."""

import itertools
import statistics
import time
from collections.abc import Sequence
from pathlib import Path
from random import Random

from scipy.stats import spearmanr
from speed_models import print_head, print_row, read_about

from ncnnq.quant.analysis.timing import noise_inputs
from ncnnq.quant.latency import TARGETS
from ncnnq.runtime import Graph, Net, load_graph
from ncnnq.runtime.execution.ncnn_wheel import StockNet
from ncnnq.runtime.layers.convolution import Convolution, InnerProduct
from ncnnq.runtime.layers.weighted import REQUANTIZE, Quantizable

RANKED = [
    *("resnet18", "mobilenetv2", "mobilenetv3_small", "efficientnet_b0", "squeezenet"),
    *("fastestdet", "nanotrack_backbone", "ultraface_rfb", "yolov5n"),
]
PLANS = 16
# Two plans closer than this by the clock are a tie, which noise orders.
TIE = 0.02


def family(layer: Quantizable) -> str:
    return f"{layer.type_name} {layer.kernel}"


def random_plan(graph: Graph, int8: dict[str, Quantizable], rng: Random) -> Graph:
    """Each family of layers has its own chance of int8, so that plans differ by more than noise."""
    chances = {name: rng.betavariate(0.5, 0.5) for name in sorted(set(map(family, int8.values())))}
    plan = graph.copy()
    for layer in plan:
        if layer.name in int8 and rng.random() < chances[family(int8[layer.name])]:
            plan.replace(layer, int8[layer.name].copy())
    for layer in plan:
        if isinstance(layer, Convolution) and layer.is_int8:
            readers = plan.consumers(layer.outputs[0])
            if len(readers) == 1 and isinstance(readers[0], Convolution) and readers[0].is_int8:
                layer.int8_scale_term += REQUANTIZE
                layer.weights["output_scale"] = layer.weights["input_scale"]
    return plan


def least_times(plans: Sequence[Graph], size: Sequence[int], seconds: float) -> list[float]:
    """The plans take turns. Each turn has a second run, which finds the caches filled."""
    inputs = noise_inputs(plans[0], dict.fromkeys(plans[0].input_names, tuple(size)))
    nets = [StockNet(plan) for plan in plans]
    least, deadline = [float("inf")] * len(nets), time.monotonic() + seconds
    while True:
        for (index, net), _ in itertools.product(enumerate(nets), range(2)):
            least[index] = min(least[index], net.time(inputs))
        if time.monotonic() > deadline:
            return least


def share_ordered(estimates: Sequence[float], times: Sequence[float], tie: float) -> float:
    pairs = itertools.combinations(sorted(zip(times, estimates, strict=True)), 2)
    right = [low < high for (quick, low), (slow, high) in pairs if slow > quick * (1 + tie)]
    return statistics.fmean(right) if right else float("nan")


def rank_plans(corpus: Path, models: Sequence[str], seconds: float) -> None:
    print_head("model", "Spearman", "pairs right", f"pairs over {TIE:.0%} apart", "estimate / time")
    rows = []
    for name in models:
        graph = load_graph(corpus / "models" / name / "model.param")
        size = read_about(corpus, name)["shape"]
        shapes = Net(graph).shapes(dict.fromkeys(graph.input_names, tuple(size[::-1])))
        int8 = {
            layer.name: layer.to_int8(layer.weight_scales(), 1.0)
            for layer in graph
            if isinstance(layer, InnerProduct)
            or (isinstance(layer, Convolution) and len(shapes[layer.inputs[0]]) == 3)
        }
        rng = Random(0)
        plans = [random_plan(graph, int8, rng) for _ in range(PLANS)]
        estimates = [TARGETS["x86"].model_seconds(plan, shapes) for plan in plans]
        times = least_times(plans, size, seconds / len(models))
        row = [
            spearmanr(estimates, times).statistic,
            share_ordered(estimates, times, 0),
            share_ordered(estimates, times, TIE),
            sum(estimates) / sum(times),
        ]
        print_row(name, *(f"{figure:.2f}" for figure in row))
        rows.append(row)
    print_row("mean", *(f"{statistics.fmean(column):.2f}" for column in zip(*rows, strict=True)))
