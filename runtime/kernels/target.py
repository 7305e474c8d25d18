"""The instruction sets that kernels are generated for."""

import contextlib
import functools
import os
from typing import Literal, NamedTuple

from ..errors import DataError

# How four int8 products are added to an int32 lane.
ByteDot = Literal["vnni", "maddubs", "sdot", "smmla", "widen"]


class Target(NamedTuple):
    name: str
    family: Literal["x86", "arm", "any"]
    # What the CPU must have, by LLVM's names. Kernels use nothing beyond these.
    features: tuple[str, ...]
    lanes: int
    registers: int
    byte_dot: ByteDot


_AVX2 = ("avx2", "fma", "bmi2")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")

# The best comes first.
TARGETS = {
    target.name: target
    for target in (
        Target("avx512vnni", "x86", (*_AVX512, "avx512vnni"), 16, 32, "vnni"),
        Target("avx512", "x86", _AVX512, 16, 32, "maddubs"),
        Target("avxvnni", "x86", (*_AVX2, "avxvnni"), 8, 16, "vnni"),
        Target("avx2", "x86", _AVX2, 8, 16, "maddubs"),
        Target("i8mm", "arm", ("neon", "dotprod", "i8mm"), 4, 32, "smmla"),
        Target("sdot", "arm", ("neon", "dotprod"), 4, 32, "sdot"),
        Target("neon", "arm", ("neon",), 4, 32, "widen"),
        Target("portable", "any", (), 4, 16, "widen"),
    )
}


@functools.cache
def host_targets() -> tuple[Target, ...]:
    """The targets that this CPU runs, the best first."""
    import llvmlite.binding as llvm
    from numpy._core._multiarray_umath import __cpu_features__ as numpy_features

    if llvm.get_process_triple().startswith(("aarch64", "arm64")):
        # LLVM lists an ARM CPU's features on Linux only; NumPy knows `dotprod` everywhere.
        present = {"neon": True, "dotprod": numpy_features["ASIMDDP"]}
        with contextlib.suppress(RuntimeError):
            present["i8mm"] = llvm.get_host_cpu_features().get("i8mm", False)
    elif llvm.get_process_triple().startswith("x86_64"):
        present = llvm.get_host_cpu_features()
    else:
        present = {}
    return tuple(t for t in TARGETS.values() if all(present.get(name) for name in t.features))


def current_target() -> Target:
    """The best target for this CPU, unless NCNNQ_TARGET names a lower one."""
    name = os.environ.get("NCNNQ_TARGET")
    if not name:
        return host_targets()[0]
    available = {target.name: target for target in host_targets()}
    if name not in available:
        raise DataError(f"NCNNQ_TARGET is {name}, but this CPU runs {', '.join(available)}")
    return available[name]
