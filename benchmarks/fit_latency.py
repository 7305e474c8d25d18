"""Fit the cost models of quant/latency to stock ncnn, and check them on real models.

    python benchmarks/fit_latency.py x86                     time random layers; write the costs
    python benchmarks/fit_latency.py arm --python "COMMAND"  the same from instruction counts
    python benchmarks/fit_latency.py rank CORPUS             order random plans against the clock
    python benchmarks/fit_latency.py check MODEL.param... --shape 224,224,3 --python "COMMAND"

`check` sets ARM's estimate beside the count. Timing needs a quiet machine.
ncnn_instructions.py says what COMMAND is.
"""

import argparse
import itertools
import shlex
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np
from latency_cases import Case, random_cases
from latency_ranking import RANKED, rank_plans
from ncnn_instructions import Job, count_instructions, model_job, parse_shape, time_nanoseconds
from scipy.optimize import nnls

from ncnnq.quant.latency import TARGETS
from ncnnq.quant.latency.targets import COSTS_FOLDER, SECONDS_PER_INSTRUCTION
from ncnnq.runtime import Graph, Net, load_graph
from ncnnq.runtime.formats.ncnn import encode_ncnn
from ncnnq.runtime.json_files import read_json, to_json
from ncnnq.runtime.layer import Shape, layer_type
from ncnnq.runtime.layers.joining import Noop
from ncnnq.runtime.layers.wiring import Input

Meter = Callable[[Sequence[Job]], list[int]]
BATCH = 250
TIMED_RUNS = 7
# Fewer leave some costs unmeasured.
FEWEST_CASES = 2000


def isolated(case: Case | None, param: Path) -> Job:
    """A model in which only the case's layer runs between two blobs of one value each.

    A Noop before the layer packs its inputs as a layer before it would, and one after it packs
    its output. Both also carry the one value, so nothing large is converted for the caller.
    """
    names = case.layer.inputs if case else []
    inputs = {f"{name}_raw": case.inputs[index] for index, name in enumerate(names)}
    fed, inputs = list(inputs), inputs | {"tick": (1,)}
    graph = Graph(Input(name, [], [name]) for name in inputs)
    if case and case.takes_int8:
        graph.append(layer_type("Quantize")("quantize", fed, ["int8"]))
        fed = ["int8"]
    graph.append(Noop("before", [*fed, "tick"], [*names, "start"]))
    results = case.layer.outputs if case else []
    if case:
        graph.append(case.layer)
    graph.append(Noop("after", [*results, "start"], [*(f"{x}_packed" for x in results), "stop"]))
    for layer in graph:
        # Zeros cost a CPU what any value does, and an emulator less.
        for item in layer.weight_layout():
            is_int8 = item.tagged and layer.is_int8
            values = np.zeros(item.shape, np.int8 if is_int8 else np.float32)
            layer.weights[item.name] = values if item.tagged else values + 1
    for path, content in zip((param, param.with_suffix(".bin")), encode_ncnn(graph), strict=True):
        path.write_bytes(content)
    return Job(str(param), inputs, ["start"], ["stop"])


def measure(cases: Sequence[Case], meter: Meter) -> list[float]:
    """Each case's own cost. The first two jobs are empty: one warms up, one is the overhead."""
    with tempfile.TemporaryDirectory() as folder:
        every = [None, None, *cases]
        _, overhead, *costs = meter(
            [isolated(case, Path(folder, f"{index}.param")) for index, case in enumerate(every)]
        )
    for case in cases:
        case.layer.weights.clear()
    return [max(cost - overhead, overhead / 10) for cost in costs]


def fit(target: str, cases: Sequence[Case], measured: Sequence[float]) -> dict[str, float]:
    """Non-negative least squares on the relative error. It prints the error that is left."""
    works = [TARGETS[target].count_work(*case).counts for case in cases]
    names = sorted({name for work in works for name in work})
    counts = np.array([[work.get(name, 0) for name in names] for work in works])
    shares = counts / np.array(measured)[:, None]
    norms = np.linalg.norm(shares, axis=0)
    weights = np.ones(len(cases))
    # Later rounds listen less to cases that are far off, such as those that were interrupted.
    for _ in range(3):
        costs = nnls(shares / norms * weights[:, None], weights, maxiter=10**5)[0] / norms
        errors = np.abs(shares @ costs - 1)
        weights = 1 / np.sqrt(np.maximum(errors / 0.15, 1))
    median, tail = np.percentile(errors, [50, 90])
    print(f"{len(cases)} layers, {len(names)} costs; error: median {median:.1%}, 90% {tail:.1%}")
    return {name: float(f"{cost:.4g}") for name, cost in zip(names, costs, strict=True)}


def write_costs(target: str, cases: Sequence[Case], measured: Sequence[float]) -> None:
    """A cost that no case showed keeps its value."""
    path = COSTS_FOLDER / f"{target}.json"
    costs = read_json(path, dict[str, float], "table of costs") | fit(target, cases, measured)
    if len(cases) < FEWEST_CASES:
        raise SystemExit(f"{path} is unchanged: a fit needs {FEWEST_CASES} layers")
    path.write_text(to_json(dict(sorted(costs.items()))) + "\n")


def fit_x86(seconds: float) -> None:
    meter = partial(time_nanoseconds, [sys.executable], runs=TIMED_RUNS)
    source = random_cases(most_products=1.2e8, most_values=8e5)
    cases, measured = [], []
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        batch = list(itertools.islice(source, BATCH))
        cases += batch
        measured += measure(batch, meter)
    write_costs("x86", cases, measured)


def fit_arm(python: Sequence[str], count: int) -> None:
    cases = list(itertools.islice(random_cases(most_products=2e7, most_values=2e5), count))
    meter = partial(count_instructions, python)
    batches = (cases[start : start + BATCH] for start in range(0, count, BATCH))
    write_costs("arm", cases, [cost for batch in batches for cost in measure(batch, meter)])


def check_arm(python: Sequence[str], params: Sequence[Path], shape: Shape) -> None:
    counts = count_instructions(python, [model_job(param, shape) for param in params])
    for param, count in zip(params, counts, strict=True):
        graph = load_graph(param)
        shapes = Net(graph).shapes(dict.fromkeys(graph.input_names, shape))
        estimate = TARGETS["arm"].model_seconds(graph, shapes) / SECONDS_PER_INSTRUCTION
        print(f"{param}: {count / 1e6:.1f}M instructions; the estimate is {estimate / count:.2f}x")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    modes = parser.add_subparsers(dest="mode", required=True)
    x86, arm, rank, check = map(modes.add_parser, ("x86", "arm", "rank", "check"))
    x86.add_argument("--seconds", type=float, default=70)
    arm.add_argument("--layers", type=int, default=6000)
    rank.add_argument("corpus", type=Path)
    rank.add_argument("--models", nargs="+", default=RANKED)
    rank.add_argument("--seconds", type=float, default=50)
    check.add_argument("params", type=Path, nargs="+")
    check.add_argument("--shape", required=True, type=parse_shape, help="w,h,c")
    for mode in (arm, check):
        mode.add_argument("--python", required=True, type=shlex.split)
    args = parser.parse_args()
    match args.mode:
        case "x86":
            fit_x86(args.seconds)
        case "arm":
            fit_arm(args.python, args.layers)
        case "rank":
            rank_plans(args.corpus, args.models, args.seconds)
        case "check":
            check_arm(args.python, args.params, args.shape)


if __name__ == "__main__":
    main()
