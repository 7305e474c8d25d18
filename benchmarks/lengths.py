"""Time a model on inputs whose lengths all differ, in stock ncnn and in a `Net`.

    python benchmarks/lengths.py ocr.param --shape 3,48,N --lengths 64 864
    python benchmarks/lengths.py minilm.param --shape N --lengths 5 205

Every input gets that shape, in NumPy's order, and holds zeros, which suit pixels and token ids.
Each round starts with a new Net that has seen one other length, so the time includes its traces.
"""

import argparse
import statistics
import time
from pathlib import Path

import numpy as np
from speed_models import print_head, print_row, versus

from ncnnq.runtime import Net, load_graph
from ncnnq.runtime.execution.ncnn_wheel import StockNet


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", type=Path)
    parser.add_argument("--shape", required=True, help="with N for the length")
    parser.add_argument("--lengths", type=int, nargs=2, required=True, metavar=("FROM", "BELOW"))
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=1)
    args = parser.parse_args()
    graph = load_graph(args.model)
    lengths = np.random.default_rng(0).permutation(range(*args.lengths))[: args.count].tolist()

    def inputs(length: int) -> dict[str, np.ndarray]:
        shape = [length if size == "N" else int(size) for size in args.shape.split(",")]
        return dict.fromkeys(graph.input_names, np.zeros(shape, np.float32))

    def seconds(net: Net | StockNet) -> float:
        net.run(inputs(args.lengths[1]))
        if isinstance(net, StockNet):
            return sum(net.time(inputs(length)) for length in lengths)
        started = time.perf_counter()
        for length in lengths:
            net.run(inputs(length))
        return time.perf_counter() - started

    rounds = [
        (seconds(StockNet(graph, args.threads, {})), seconds(Net(graph, args.threads)))
        for _ in range(args.rounds)
    ]
    print_head(f"ms for {len(lengths)} lengths", "ncnn / ncnnq")
    print_row(args.model.stem, versus(*map(statistics.median, zip(*rounds, strict=True))))


if __name__ == "__main__":
    main()
