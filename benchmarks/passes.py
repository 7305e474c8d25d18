"""Time each model in stock ncnn with and without each rewrite that fires on it.

    python benchmarks/passes.py CORPUS [--models NAME ...] [--seconds 0.4] [--threads 1]

A figure over 1 is what the rewrite gains. The int8 form has every dense layer but the first in
int8, with arbitrary scales, which take the same time as real ones.
"""

import argparse
import json
import statistics
from collections import defaultdict
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from speed_models import TRAINED, print_head, print_row

from ncnnq.quant.analysis.timing import interleaved_medians
from ncnnq.quant.convert import convert
from ncnnq.quant.optimize import KERNEL_REWRITES, Options, optimize, optimize_and_count
from ncnnq.quant.plan.decisions import Int8Layer, calibrated_layers, with_unique_names
from ncnnq.quant.plan.plan import make_plan
from ncnnq.runtime import Graph, load_graph
from ncnnq.runtime.compatibility.limits import WINOGRAD_WEIGHT_MAX
from ncnnq.runtime.execution.ncnn_wheel import StockNet

MODELS = [*TRAINED, "scrfd_500m", "yolo11n", "yolov8n_seg", "piper_decoder"]
PIPER_SHAPES = {"in0": (192, 40), "in1": (512, 1)}
TIMED = [*KERNEL_REWRITES, "Permutes merged", "Reshapes merged"]
ALL = "all"


def load(corpus: Path, name: str) -> tuple[Graph, dict[str, tuple[int, ...]]]:
    folder = next(corpus.glob(f"*/{name}"))
    param = folder / "model.param"
    graph = with_unique_names(load_graph(param if param.exists() else folder / "model.onnx"))
    shape = json.loads((folder / "about.json").read_text()).get("shape")
    return graph, {graph.input_names[0]: tuple(shape[::-1])} if shape else PIPER_SHAPES


def in_int8(graph: Graph) -> Graph:
    decisions = {
        layer.name: Int8Layer(tuple(layer.weight_scales(WINOGRAD_WEIGHT_MAX)), 20.0)
        for layer in calibrated_layers(graph)[1:]
        if layer.groups == 1
    }
    return convert(graph, make_plan(graph, decisions))


def variants(
    graph: Graph, shapes: dict[str, tuple[int, ...]], options: Options
) -> dict[str, Graph]:
    """The optimized graph, and what it would be without each rewrite."""
    best, counts = optimize_and_count(graph, (), shapes, options)
    graphs = {ALL: best}
    for name in TIMED:
        if name in counts:
            graphs[name] = optimize(graph, (), shapes, replace(options, without=[name]))
    return graphs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--seconds", type=float, default=0.4, help="for each variant")
    parser.add_argument("--threads", type=int, default=1)
    args = parser.parse_args()
    gains = defaultdict(list)
    print_head("model", "form", "ms", "gain of each rewrite")
    for model in args.models:
        graph, shapes = load(args.corpus, model)
        inputs = {blob: np.random.default_rng(0).random(shape) for blob, shape in shapes.items()}
        for form in ("float", "int8"):
            graphs = variants(graph, shapes, Options(for_int8=form == "int8"))
            if len(graphs) == 1:
                continue
            if form == "int8":
                graphs = {name: in_int8(x) for name, x in graphs.items()}
            nets = {name: StockNet(x, args.threads) for name, x in graphs.items()}
            runs = {name: partial(net.time, inputs) for name, net in nets.items()}
            times = interleaved_medians(runs, args.seconds, turns=3)
            best = times.pop(ALL)
            found = {name: x / best for name, x in times.items()}
            cells = "; ".join(f"{name} {gain:.3f}" for name, gain in found.items())
            print_row(model, form, f"{best * 1e3:.3g}", cells)
            for name, gain in found.items():
                gains[name, form].append(gain)
    print()
    print_head("rewrite", "form", "models", "geometric mean", "least")
    for (name, form), values in sorted(gains.items()):
        mean = statistics.geometric_mean(values)
        print_row(name, form, len(values), f"{mean:.3f}", f"{min(values):.3f}")


if __name__ == "__main__":
    main()
