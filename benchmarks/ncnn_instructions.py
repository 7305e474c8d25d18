"""Count the instructions that stock ncnn runs for a model, with its default options.

    python benchmarks/ncnn_instructions.py MODEL.param --shape 224,224,3 --python "COMMAND"

COMMAND starts an AArch64 Python that has ncnn, under qemu with the plugin arm_counter.c.
docs/targets.md shows one for a Cortex-A76.
"""

import argparse
import json
import os
import re
import shlex
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ncnnq.runtime.formats.param import read_param
from ncnnq.runtime.layer import Shape

# It runs where there may be no NumPy. An emulator counts one run; a clock takes the least of many.
RUNNER = """
import json, os, sys, time, ncnn
jobs, runs = json.load(sys.stdin)
for param, inputs, before, outputs in jobs:
    net = ncnn.Net()
    net.opt.num_threads, net.opt.use_vulkan_compute = 1, False
    assert net.load_param(param) == net.load_model(param[:-5] + "bin") == 0, param
    mats = {name: ncnn.Mat(*shape[::-1]) for name, shape in inputs.items()}
    for mat in mats.values():
        mat.fill(0.0)
    times = []
    for _ in range(runs):
        with net.create_extractor() as extractor:
            for name, mat in mats.items():
                extractor.input(name, mat)
            for name in before:
                extractor.extract(name)
            os.getppid()
            started = time.perf_counter_ns()
            failed = [name for name in outputs if extractor.extract(name)[0]]
            times.append(time.perf_counter_ns() - started)
            os.getppid()
            assert not failed, param
    print(min(times), "ns", flush=True)
os._exit(0)
"""


class Job(NamedTuple):
    """What is measured is the way from the blobs `before` to the `outputs`."""

    param: str
    inputs: dict[str, Shape]
    before: list[str]
    outputs: list[str]


def _run(python: Sequence[str], jobs: Sequence[Job], runs: int) -> str:
    request = json.dumps([jobs, runs])
    # ncnn loads some layers on every core, and idle threads then spin for millions of instructions.
    environment = os.environ | {"OMP_THREAD_LIMIT": "1"}
    done = subprocess.run(
        [*python, "-c", RUNNER], input=request, env=environment, capture_output=True, text=True
    )
    if done.returncode:
        raise SystemExit(f"ncnn failed after {done.stdout.count('ns')} jobs: {done.stderr[-300:]}")
    return done.stdout


def count_instructions(python: Sequence[str], jobs: Sequence[Job]) -> list[int]:
    totals = [int(line) for line in _run(python, jobs, 1).splitlines() if line.isdigit()]
    if len(totals) != 2 * len(jobs):
        raise SystemExit("--python must run under qemu with the plugin arm_counter.c")
    return [end - start for start, end in zip(totals[::2], totals[1::2], strict=True)]


def time_nanoseconds(python: Sequence[str], jobs: Sequence[Job], runs: int) -> list[int]:
    return [int(time) for time in re.findall(r"(\d+) ns", _run(python, jobs, runs))]


def model_job(param: Path, shape: Shape) -> Job:
    graph = read_param(param)
    return Job(str(param), dict.fromkeys(graph.input_names, shape), [], graph.output_names)


def parse_shape(text: str) -> Shape:
    return tuple(map(int, text.split(",")))[::-1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("params", type=Path, nargs="+")
    parser.add_argument("--shape", required=True, type=parse_shape, help="w,h,c")
    parser.add_argument("--python", required=True, type=shlex.split)
    args = parser.parse_args()
    jobs = [model_job(param, args.shape) for param in args.params]
    for job, count in zip(jobs, count_instructions(args.python, jobs), strict=True):
        print(job.param, count)


if __name__ == "__main__":
    main()
