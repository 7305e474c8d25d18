"""Measure the objects of `ncnnq compile`, and print the tables of docs/compile.md.

    python benchmarks/compiled.py CORPUS FOLDER [--only size speed] [--models ...]

FOLDER holds NAME.param as `ncnnq quantize` wrote it for each model. It needs Linux and `cc`.
NCNNQ_TARGET=avx2 holds the object and `Net` to AVX2; --ncnn-module gives an ncnn to match.
"""

import argparse
import ctypes
import functools
import math
import multiprocessing
import re
import subprocess
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import ncnn
import numpy as np
from speed_models import TRAINED, model_file, print_head, print_row, print_summary, versus

from ncnnq.quant.analysis.timing import interleaved_medians
from ncnnq.quant.optimize import optimize
from ncnnq.quant.record import saved_preprocessing
from ncnnq.runtime import ModelError, Net, load_graph
from ncnnq.runtime.aot import compile_model
from ncnnq.runtime.execution.ncnn_wheel import Python, StockNet
from ncnnq.runtime.kernels.target import current_target

PICTURE = Path(__file__).parents[1] / "calibration_data" / "astronaut.jpg"


class Case(NamedTuple):
    param: Path
    library: Path
    inputs: dict[str, np.ndarray]
    output_shapes: dict[str, tuple[int, ...]]


def build(param: Path, folder: Path, instruction_sets: list[str]) -> Case:
    graph, settings = load_graph(param), saved_preprocessing(param)
    inputs = {name: item.load(PICTURE) for name, item in settings.items()}
    shapes = {name: array.shape for name, array in inputs.items()}
    model = compile_model(
        graph, [shapes], instruction_sets=instruction_sets, preprocessing=settings
    )
    library = folder / f"{param.stem}.so"
    library.with_suffix(".o").write_bytes(model.object_file)
    subprocess.run(["cc", "-shared", "-o", library, library.with_suffix(".o")], check=True)
    blobs = Net(graph).shapes(shapes)
    return Case(param, library, inputs, {name: blobs[name] for name in graph.output_names})


class Compiled:
    def __init__(self, case: Case, threads: int = 1) -> None:
        self.library = ctypes.CDLL(str(case.library))
        self.library.net_create.restype = ctypes.c_void_p
        self.instance = ctypes.c_void_p(self.library.net_create(threads))
        self.outputs = [np.empty(shape, np.float32) for shape in case.output_shapes.values()]
        self.tables = [
            (ctypes.c_void_p * len(arrays))(*(array.ctypes.data for array in arrays))
            for arrays in (case.inputs.values(), self.outputs)
        ]

    def run(self) -> None:
        assert self.library.net_run(self.instance, *self.tables) == 0

    def __del__(self) -> None:
        self.library.net_destroy(self.instance)


class Stock:
    """The int8 file as an app loads it."""

    def __init__(self, case: Case) -> None:
        self.case, self.net = case, ncnn.Net()
        self.net.opt.num_threads, self.net.opt.use_vulkan_compute = 1, False
        weights = case.param.with_suffix(".bin")
        if self.net.load_param(str(case.param)) or self.net.load_model(str(weights)):
            raise ModelError("it has a custom layer")

    def run(self) -> None:
        with self.net.create_extractor() as extractor:
            for name, array in self.case.inputs.items():
                extractor.input(name, ncnn.Mat(array).clone())
            for name in self.case.output_shapes:
                extractor.extract(name)


def peak_megabytes(engine: type[Compiled | Stock], case: Case) -> float:
    """What loading and one run add to the resident memory of a fresh process."""

    def status(name: str) -> int:
        return int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    Path("/proc/self/clear_refs").write_text("5")
    before = status("VmRSS")
    engine(case).run()
    return (status("VmHWM") - before) * 1024 / 1e6


def load_seconds(engine: type[Compiled | Stock], case: Case) -> float:
    # Like ncnn's library, an app's object is there before the model is loaded.
    ctypes.CDLL(str(case.library))
    started = time.perf_counter()
    loaded = engine(case)
    seconds = time.perf_counter() - started
    del loaded
    return seconds


def in_new_process(measure: Callable[..., float], *arguments: object) -> float:
    """As when an app starts: no memory is warm from an earlier load."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        try:
            return process.submit(measure, *arguments).result()
        except ModelError:
            return math.nan


def size(args: argparse.Namespace, folder: Path) -> None:
    print_head("MB", ".bin", "object", "peak in ncnn", "peak of the object")
    for name in args.models:
        case = build(args.folder / f"{name}.param", folder, [])
        files = case.param.with_suffix(".bin"), case.library.with_suffix(".o")
        cells = [f"{path.stat().st_size / 1e6:.2f}" for path in files]
        cells += [f"{in_new_process(peak_megabytes, x, case):.1f}" for x in (Stock, Compiled)]
        print_row(name, *cells)


def speed(args: argparse.Namespace, folder: Path) -> None:
    titles = "ncnn in float", "Net", "Net, 2 threads", "ncnn's load, against create"
    print_head("ms: each / the object", *titles)
    ratios, python = [], Python(environment={"PYTHONPATH": args.ncnn_module})
    for name in args.models:
        case = build(args.folder / f"{name}.param", folder, [current_target().name])
        stock = StockNet(optimize(load_graph(model_file(args.corpus, name))), 1, {}, None, python)
        rivals = stock.time, *(Net.load(case.param, n).run for n in (1, 2))
        pairs = [
            (functools.partial(rival, case.inputs), Compiled(case, threads).run)
            for rival, threads in zip(rivals, (1, 1, 2), strict=True)
        ]
        times = [
            [*interleaved_medians(dict(enumerate(pair)), args.seconds).values()] for pair in pairs
        ]
        loads = [
            [in_new_process(load_seconds, x, case) for x in (Stock, Compiled)] for _ in range(3)
        ]
        times.append(np.median(loads, axis=0))
        ratios.append([theirs / ours for theirs, ours in times])
        print_row(name, *(versus(*pair) for pair in times))
    print_summary(column[~np.isnan(column)] for column in np.transpose(ratios))


def main() -> None:
    sections = {"size": size, "speed": speed}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("corpus", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--ncnn-module", default="", help="the folder of another build of ncnn")
    parser.add_argument("--only", nargs="+", choices=sections, default=list(sections))
    parser.add_argument("--models", nargs="+", default=TRAINED)
    parser.add_argument("--seconds", type=float, default=0.5, help="per contender and case")
    args = parser.parse_args()
    for name in args.only:
        print(f"\n## {name}, {current_target().name}\n", flush=True)
        with tempfile.TemporaryDirectory() as folder:
            sections[name](args, Path(folder))


if __name__ == "__main__":
    main()
