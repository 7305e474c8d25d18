"""The time of `compare` against plain work: decoding each image and running both models on it.

    python benchmarks/comparing.py CORPUS

Both sides start from loaded graphs, so both compile them, and both run one sample per thread.
"""

import argparse
import json
from functools import partial
from pathlib import Path

from ncnnq.quant import Samples, compare, open_samples, read_table
from ncnnq.quant.analysis.timing import interleaved_medians
from ncnnq.quant.convert import convert
from ncnnq.quant.parallel.mapping import map_samples
from ncnnq.runtime import Graph, Net, load_graph
from ncnnq.runtime.preprocess import Preprocessing

MODELS = ("resnet18", "mobilenetv2", "mobilenetv3_small", "yolov5n", "waifu2x_upconv7")
SAMPLES = 400


def run_plainly(graphs: tuple[Graph, Graph], samples: Samples, threads: int) -> None:
    nets = [Net(graph, threads=1) for graph in graphs]
    for _ in map_samples(lambda x: [net.run(x.inputs) for net in nets], samples, threads):
        pass


def measure(corpus: Path, name: str, threads: int) -> str:
    folder, images = corpus / "models" / name, corpus / "images"
    about = json.loads((folder / "about.json").read_text(encoding="utf-8"))
    graph = load_graph(folder / "model.param")
    graphs = graph, convert(graph, read_table(graph, folder / "upstream-kl.table"))
    settings = Preprocessing(*(about[key] for key in ("shape", "mean", "norm", "pixel", "resize")))
    samples = open_samples(images / f"{about['images']}-eval", graph, settings)
    samples = samples.subset(index % len(samples) for index in range(SAMPLES))
    labels = {
        "ImageNet classification": images / "imagenet-eval.labels",
        "COCO detection": images / "coco-eval-labels",
    }.get(about["task"])
    contenders = {
        "plain": partial(run_plainly, graphs, samples, threads),
        "without labels": partial(compare, *graphs, samples, threads=threads),
    }
    if labels:
        contenders["with labels"] = partial(
            compare, *graphs, samples, labels=labels, threads=threads
        )
    plain, *others = interleaved_medians(contenders, seconds=0, turns=1).values()
    cells = [f"{seconds:.2f} s ({seconds / plain:.2f}x)" for seconds in others]
    return f"| {name} | {plain:.2f} s | {cells[0]} | {''.join(cells[1:])} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()
    print(f"| {SAMPLES} images | plain | compare | with labels |\n| --- | --- | --- | --- |")
    for name in args.models:
        print(measure(args.corpus, name, args.threads), flush=True)


if __name__ == "__main__":
    main()
