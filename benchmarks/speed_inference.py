"""`Net.run` against the ncnn wheel, on the same model."""

import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
from speed_models import Settings, load_model, print_head, print_row, print_summary, versus

from ncnnq.quant.analysis.timing import interleaved_medians
from ncnnq.runtime import Graph, ModelError, Net
from ncnnq.runtime.execution.ncnn_wheel import StockNet

THREADS = (1, 2)
OTHER_SIZES = ((160, 96), (640, 384), (301, 213))
# ncnn is timed at whichever of these is quickest for the case.
NCNN_SETTINGS = ({}, {"use_winograd_convolution": False}, {"use_sgemm_convolution": False})


def race(
    graph: Graph, inputs: Mapping[str, np.ndarray], threads: int, settings: Settings
) -> tuple[float, float]:
    """The median seconds of ncnn at its best, and of ncnnq."""
    seconds, python = settings.seconds, settings.python
    stock = [StockNet(graph, threads, options, python=python) for options in NCNN_SETTINGS]
    runs = {net: functools.partial(net.time, inputs) for net in stock}
    trial = interleaved_medians(runs, seconds / 5, turns=1)
    ours = functools.partial(Net(graph, threads).run, inputs)
    times = interleaved_medians({"ncnn": runs[min(trial, key=trial.get)], "ours": ours}, seconds)
    return times["ncnn"], times["ours"]


def _table(settings: Settings, precision: str, sizes: Sequence[Sequence[int] | None]) -> None:
    cases = [(size, threads) for size in sizes for threads in THREADS]
    titles = [(f"{s[0]}x{s[1]}, " if s else "") + f"{n} thread{'s' * (n > 1)}" for s, n in cases]
    print_head("ms: ncnn / ncnnq", *titles)
    ratios = defaultdict(list)
    for name in settings.models:
        model, cells = load_model(settings, name), []
        graph = getattr(model, precision)
        for size, threads in cases:
            inputs = model.inputs(size)
            try:
                Net(graph).shapes({blob: array.shape for blob, array in inputs.items()})
            except ModelError:
                cells.append("the graph refuses it")
                continue
            theirs, ours = race(graph, inputs, threads, settings)
            ratios[size, threads].append(theirs / ours)
            cells.append(versus(theirs, ours))
        print_row(name, *cells)
    print_summary(ratios[case] or [float("nan")] for case in cases)


def int8(settings: Settings) -> None:
    _table(settings, "int8", [None])


def other_sizes(settings: Settings) -> None:
    _table(settings, "int8", OTHER_SIZES)


def floats(settings: Settings) -> None:
    _table(settings, "float", [None])


def batches(settings: Settings) -> None:
    print_head("ms for 16 images, 2 threads", "one by one / as a batch")
    for name in settings.models[:3]:
        model = load_model(settings, name)
        net, batch = Net(model.int8, threads=2), [model.inputs()] * 16
        contenders = {
            "singly": lambda net=net, batch=batch: [net.run(inputs) for inputs in batch],
            "batch": functools.partial(net.run, batch),
        }
        print_row(name, versus(*interleaved_medians(contenders, settings.seconds).values()))
