"""Estimate the AArch64 kernels without an ARM machine, and print the tables of docs/compile.md.

    python benchmarks/arm.py loops [--mca llvm-mca-19]
    python benchmarks/arm.py instructions FOLDER [--python .builds/bin/a76-20261020] [--models ...]

FOLDER holds NAME.param as `ncnnq quantize` wrote it. `--python` is an AArch64 build from
.ci/install_builds.py.
It needs qemu-aarch64, cc and aarch64-linux-gnu-gcc.
"""

import argparse
import json
import math
import os
import re
import statistics
import subprocess
import tempfile
from pathlib import Path

from speed_models import TRAINED, print_head, print_row

from ncnnq.quant.record import saved_preprocessing
from ncnnq.runtime import Net
from ncnnq.runtime.aot import compile_model
from ncnnq.runtime.compiler.tiling import choose_columns, choose_rows
from ncnnq.runtime.kernels.gemm import Gemm
from ncnnq.runtime.kernels.jit import assembly
from ncnnq.runtime.kernels.program import Access, Program, Store
from ncnnq.runtime.kernels.target import TARGETS

PICTURE = Path(__file__).parents[1] / "calibration_data" / "astronaut.jpg"
# LLVM models the A76 by an older core, so its twin the N1 stands in. The X3's twin is the V2.
CORES = [
    ("Cortex-A55", "cortex-a55", "sdot", 1),
    ("Cortex-A76", "neoverse-n1", "sdot", 2),
    ("Cortex-A710", "neoverse-n2", "i8mm", 2),
    ("Cortex-X3", "neoverse-v2", "i8mm", 4),
]
TURNS = 200

# It runs in the emulator, without NumPy. The counter prints at each getppid().
CHILD = """
import ctypes, json, os, sys, ncnn
param, library, pixels, name, shape, output_sizes = json.loads(sys.argv[1])
image = bytearray(open(pixels, "rb").read())

ours = ctypes.CDLL(library)
ours.net_create.restype = ctypes.c_void_p
instance = ctypes.c_void_p(ours.net_create(1))
arrays = [(ctypes.c_char * len(image)).from_buffer(image)], [
    (ctypes.c_float * size)() for size in output_sizes.values()
]
tables = [(ctypes.c_void_p * len(x))(*map(ctypes.addressof, x)) for x in arrays]
os.getppid()
assert ours.net_run(instance, *tables) == 0
os.getppid()

net = ncnn.Net()
net.opt.num_threads, net.opt.use_vulkan_compute = 1, False
assert net.load_param(param) == net.load_model(param.removesuffix("param") + "bin") == 0
extractor = net.create_extractor()
extractor.input(name, ncnn.Mat(memoryview(image).cast("f", shape)).clone())
os.getppid()
assert not any(extractor.extract(output)[0] for output in output_sizes)
os.getppid()
os._exit(0)
"""


def loops(args: argparse.Namespace) -> None:
    print_head("core", "instructions", "products", "cycles", "of the peak")
    program = Program((("root",),), (Store(0, Access("i32", ("stride", "stride"), "dense")),))
    for core, model, name, products_per_cycle in CORES:
        target = TARGETS[name]
        dot, product = ("octets", "smmla") if name == "i8mm" else ("bytes", "sdot")
        columns = choose_columns(256, dot, target, joined=True)
        rows = choose_rows(56 * 56, columns, dot, target)
        text = assembly(Gemm(dot, rows, columns.vectors, columns.width, True, program), target)
        # A block of code that ends by branching to its own label.
        bodies = re.findall(r"(?m)^(\.LBB\w+):.*\n((?:\t.*\n)*?\tb\.\w+\t\1\n)", text)
        body = next(body for _, body in bodies if product in body)
        command = [args.mca, "-mtriple=aarch64", f"-mcpu={model}", f"-iterations={TURNS}"]
        report = subprocess.check_output(command, input=body, text=True)
        cycles = int(re.search(r"Total Cycles: +(\d+)", report)[1]) / TURNS
        count = body.count(product)
        share = count / products_per_cycle / cycles
        print_row(core, body.count("\n"), f"{count} `{product}`", f"{cycles:.0f}", f"{share:.0%}")


def count_both(param: Path, python: Path, folder: Path) -> tuple[int, int]:
    """The instructions of one run in ncnn, and in the compiled object."""
    net = Net.load(param)
    ((name, settings),) = saved_preprocessing(param).items()
    image = settings.load(PICTURE)
    image.tofile(folder / "pixels")
    shapes = {name: image.shape}
    model = compile_model(net.graph, [shapes], platform="linux-arm64", instruction_sets=["sdot"])
    (folder / "net.o").write_bytes(model.object_file)
    link = ["aarch64-linux-gnu-gcc", "-shared", "-o", "net.so", "net.o"]
    subprocess.run(link, cwd=folder, check=True)

    blobs = net.shapes(shapes)
    sizes = {output: math.prod(blobs[output]) for output in net.output_names}
    job = json.dumps([str(param.resolve()), "./net.so", "pixels", name, image.shape, sizes])
    printed = subprocess.check_output(
        [python, "-B", "-c", CHILD, job],
        cwd=folder,
        env=os.environ | {"QEMU": "qemu-aarch64 -plugin ./counter.so"},
    )
    our_start, our_end, their_start, their_end = map(int, printed.split())
    return their_end - their_start, our_end - our_start


def instructions(args: argparse.Namespace) -> None:
    print_head("millions of instructions", "ncnn", "the object", "ratio")
    ratios = []
    with tempfile.TemporaryDirectory() as folder:
        source = Path(__file__).resolve().with_name("arm_counter.c")
        subprocess.run(
            ["cc", "-shared", "-fPIC", "-o", "counter.so", source], cwd=folder, check=True
        )
        for name in args.models:
            theirs, ours = count_both(
                args.folder / f"{name}.param", args.python.resolve(), Path(folder)
            )
            ratios.append(ours / theirs)
            print_row(name, f"{theirs / 1e6:.1f}", f"{ours / 1e6:.1f}", f"{ratios[-1]:.2f}")
    print_row("geometric mean", "", "", f"**{statistics.geometric_mean(ratios):.2f}**")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    sections = parser.add_subparsers(required=True)
    by_mca = sections.add_parser("loops")
    by_mca.add_argument("--mca", default="llvm-mca", help="from LLVM 17 or later")
    by_mca.set_defaults(run=loops)
    by_qemu = sections.add_parser("instructions")
    by_qemu.add_argument("folder", type=Path)
    by_qemu.add_argument("--python", type=Path, default=Path(".builds/bin/a76-20261020"))
    by_qemu.add_argument("--models", nargs="+", default=TRAINED)
    by_qemu.set_defaults(run=instructions)
    args = parser.parse_args()
    args.run(args)


if __name__ == "__main__":
    main()
