"""Linking and running what `compile_model` writes."""

import ctypes
import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

# For each platform, the C compiler and what starts its programs.
TOOLCHAINS = {
    None: (["cc"], []),
    "linux-arm64": (["aarch64-linux-gnu-gcc", "-static"], ["qemu-aarch64"]),
    "windows-x86_64": (["x86_64-w64-mingw32-gcc"], ["wine"]),
}


def require(*programs):
    for program in programs:
        if not shutil.which(program):
            pytest.skip(f"{program} is not installed")


def save(compiled, folder, prefix="net"):
    (folder / f"{prefix}.o").write_bytes(compiled.object_file)
    (folder / f"{prefix}.h").write_text(compiled.header)


def link_program(compiled, folder, platform=None):
    compiler, starter = TOOLCHAINS[platform]
    require(compiler[0], *starter)
    save(compiled, folder)
    source = Path(__file__).with_name("run_net.c")
    options = ["-std=c99", "-Wall", "-Wextra", "-pedantic", "-Werror", "-I.", "-o", "net.exe"]
    libraries = [] if starter == ["wine"] else ["-pthread", "-lm"]
    subprocess.run([*compiler, *options, source, "net.o", *libraries], cwd=folder, check=True)


def run_program(folder, inputs, starter=(), threads=2):
    """The instruction set, and all outputs end to end. `inputs` has a dict for each shape."""
    arrays = [np.float32(array).ravel() for each in inputs for array in each.values()]
    np.concatenate(arrays).tofile(folder / "in.bin")
    command, quiet = [*starter, "./net.exe", str(threads)], os.environ | {"WINEDEBUG": "-all"}
    printed = subprocess.check_output(command, cwd=folder, env=quiet, text=True)
    return printed.strip(), np.fromfile(folder / "out.bin", np.float32)


def end_to_end(net, inputs):
    return np.concatenate([y.ravel() for each in inputs for y in net.run(each).values()])


def load_library(folder, **models):
    """The models, by prefix, as one shared library in this process."""
    require("cc")
    for prefix, compiled in models.items():
        save(compiled, folder, prefix)
    objects = [f"{prefix}.o" for prefix in models]
    subprocess.run(["cc", "-shared", "-pthread", "-o", "net.so", *objects], cwd=folder, check=True)
    library = ctypes.CDLL(str(folder / "net.so"))
    for prefix in models:
        getattr(library, f"{prefix}_create").restype = Handle
    return library


class Handle(ctypes.c_void_p):
    """ctypes turns a plain pointer into an int, and would cut that to 32 bits as an argument."""


def pointer(array):
    return ctypes.c_void_p(array.ctypes.data)


def pointers(*arrays):
    return (ctypes.c_void_p * len(arrays))(*map(pointer, arrays))
