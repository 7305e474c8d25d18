"""Time ncnnq beside its peers, and print the tables of docs/speed.md.

    python benchmarks/speed.py CORPUS INT8_FOLDER --ncnn2table PATH [--only int8 ...]

It needs the `bench` extra. The sections that time calibration need upstream's ncnn2table binary.
"""

import argparse
import platform
from pathlib import Path

import speed_calibration
import speed_inference
import speed_peers
import speed_startup
from llvmlite.binding import get_host_cpu_name
from speed_models import MODELS, TRANSFORMERS, Settings

from ncnnq.runtime.execution.ncnn_wheel import Python
from ncnnq.runtime.kernels.target import current_target

SECTIONS = {
    "int8": speed_inference.int8,
    "sizes": speed_inference.other_sizes,
    "float": speed_inference.floats,
    "batch": speed_inference.batches,
    "peers": speed_peers.other_runtimes,
    "calibration": speed_calibration.against_upstream,
    "scaling": speed_calibration.scaling,
    "startup": speed_startup.first_inference,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("corpus", type=Path)
    parser.add_argument("int8", type=Path, help="keeps the int8 models")
    parser.add_argument("--ncnn-module", help="the folder of another build of the ncnn module")
    parser.add_argument("--ncnn2table", type=Path, help="upstream's binary")
    parser.add_argument("--target", default="arm", help="for the int8 models that are made")
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=list(SECTIONS))
    parser.add_argument("--models", nargs="+")
    parser.add_argument("--transformers", type=Path, help="the MODELS of sequence_models.py")
    parser.add_argument("--seconds", type=float, default=0.5, help="per contender and case")
    args = parser.parse_args()
    if "calibration" in args.only and not args.ncnn2table:
        parser.error("the calibration section needs --ncnn2table")
    print(f"{platform.machine()} {get_host_cpu_name()}, target {current_target().name}")
    python = Python(environment={"PYTHONPATH": args.ncnn_module}) if args.ncnn_module else None
    models = args.models or [*MODELS, *(TRANSFORMERS if args.transformers else [])]
    settings = Settings(
        *(args.corpus, args.int8, models, args.seconds, args.ncnn2table),
        *(python, args.target, args.transformers),
    )
    for name in args.only:
        print(f"\n## {name}\n", flush=True)
        SECTIONS[name](settings)


if __name__ == "__main__":
    main()
