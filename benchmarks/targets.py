"""What `quantize --target x86` gains in stock ncnn on this CPU, for docs/speed.md.

    python benchmarks/targets.py CORPUS FOLDER UPSTREAM [--models ...]

FOLDER keeps the int8 models. UPSTREAM holds ncnn's own ncnnoptimize, ncnn2table and ncnn2int8: the
float model goes through the first, and the size is held against that of their int8 model.
"""

import argparse
import functools
import statistics
import subprocess
import tempfile
from pathlib import Path

from speed_models import (
    MODELS,
    model_file,
    preprocessing,
    print_head,
    print_row,
    quantized,
    read_about,
    versus,
)

from ncnnq.quant.analysis.timing import interleaved_medians
from ncnnq.quant.optimize import KERNEL_REWRITES, Options, optimize
from ncnnq.runtime import load_graph, write_ncnn
from ncnnq.runtime.execution.ncnn_wheel import StockNet


def upstream_models(
    source: Path, about: dict, picture: Path, tools: Path, work: Path
) -> list[Path]:
    """The float model after ncnnoptimize, and the int8 model."""

    def pair(stem: str) -> list[Path]:
        return [work / f"{stem}.param", work / f"{stem}.bin"]

    def run(tool: str, *arguments: object) -> None:
        subprocess.run([tools / tool, *map(str, arguments)], check=True, capture_output=True)

    graph = load_graph(source)
    if source.suffix == ".onnx":
        graph = optimize(graph, options=Options(without=KERNEL_REWRITES))
    write_ncnn(graph, *pair("given"))
    run("ncnnoptimize", *pair("given"), *pair("float"), 0)
    (work / "list").write_text(f"{picture.resolve()}\n")
    keys = [f"{key}=[{','.join(map(str, about[key]))}]" for key in ("mean", "norm", "shape")]
    keys += [f"pixel={about['pixel']}", "method=aciq"]
    run("ncnn2table", *pair("float"), work / "list", work / "table", *keys)
    run("ncnn2int8", *pair("float"), *pair("int8"), work / "table")
    return [pair("float")[0], pair("int8")[0]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name in ("corpus", "folder", "upstream"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--seconds", type=float, default=0.4)
    args = parser.parse_args()
    picture = next(args.corpus.glob("images/coco-eval/*.jpg"))
    print_head("ms: float / int8", "1 thread", "2 threads", "upstream's int8", "size against it")
    rows = []
    for name in args.models:
        about, ours = (
            read_about(args.corpus, name),
            quantized(args.corpus, name, args.folder, target="x86"),
        )
        with tempfile.TemporaryDirectory() as work:
            source = model_file(args.corpus, name)
            params = [*upstream_models(source, about, picture, args.upstream, Path(work)), ours]
            graphs = list(map(load_graph, params))
            sizes = [param.with_suffix(".bin").stat().st_size for param in params]
        inputs = {about["inputs"][0]: preprocessing(about).load(picture)}
        cases = [(0, 1), (2, 1), (0, 2), (2, 2), (1, 1)]
        nets = [StockNet(graphs[index], threads) for index, threads in cases]
        runs = {net: functools.partial(net.time, inputs) for net in nets}
        one, our_one, two, our_two, theirs = interleaved_medians(runs, args.seconds).values()
        rows.append((one / our_one, two / our_two, one / theirs, sizes[2] / sizes[1]))
        print_row(
            name, versus(one, our_one), versus(two, our_two), *(f"{x:.2f}x" for x in rows[-1][2:])
        )
    print_row(
        "geometric mean",
        *(f"**{statistics.geometric_mean(x):.2f}x**" for x in zip(*rows, strict=True)),
    )


if __name__ == "__main__":
    main()
