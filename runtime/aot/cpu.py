"""Code that asks the CPU or the system which instruction sets can be used."""

import functools
from collections.abc import Iterable
from typing import NamedTuple

from ..kernels.ir import BOOL, I32, I64, Value, Variable
from .module import Function, Module

_EAX, _EBX, _ECX = range(3)
# The bits of XCR0 that say that the system saves these registers.
_YMM, _ZMM = 0x06, 0xE6
_OSXSAVE_BIT = 27
_AT_HWCAP, _AT_HWCAP2 = 16, 26


class _X86(NamedTuple):
    leaf: int
    subleaf: int
    register: int
    bit: int
    saved_registers: int


class _Arm(NamedTuple):
    # For Linux's getauxval.
    entry: int
    bit: int
    # For Apple's sysctlbyname.
    apple_name: str


# By LLVM's names. Every AArch64 CPU has neon.
X86_PROBES = {
    "fma": _X86(1, 0, _ECX, 12, _YMM),
    "f16c": _X86(1, 0, _ECX, 29, _YMM),
    "avx2": _X86(7, 0, _EBX, 5, _YMM),
    "bmi2": _X86(7, 0, _EBX, 8, 0),
    "avx512f": _X86(7, 0, _EBX, 16, _ZMM),
    "avx512dq": _X86(7, 0, _EBX, 17, _ZMM),
    "avx512bw": _X86(7, 0, _EBX, 30, _ZMM),
    "avx512vl": _X86(7, 0, _EBX, 31, _ZMM),
    "avx512vnni": _X86(7, 0, _ECX, 11, _ZMM),
    "avxvnni": _X86(7, 1, _EAX, 4, _YMM),
}
ARM_PROBES = {
    "fullfp16": _Arm(_AT_HWCAP, 10, "hw.optional.arm.FEAT_FP16"),
    "dotprod": _Arm(_AT_HWCAP, 20, "hw.optional.arm.FEAT_DotProd"),
    "i8mm": _Arm(_AT_HWCAP2, 13, "hw.optional.arm.FEAT_I8MM"),
}

# LLVM has no intrinsic for `cpuid`, and llvmlite assembles inline code for the host only.
# This function passes eax, ebx, ecx and edx through the four int32 at rdi.
_CPUID = {
    "push rbx": "53",
    "mov eax, [rdi]": "8b07",
    "mov ecx, [rdi + 8]": "8b4f08",
    "cpuid": "0fa2",
    "mov [rdi], eax": "8907",
    "mov [rdi + 4], ebx": "895f04",
    "mov [rdi + 8], ecx": "894f08",
    "mov [rdi + 12], edx": "89570c",
    "pop rbx": "5b",
    "ret": "c3",
}


def find_features(module: Module, code: Function, features: Iterable[str]) -> dict[str, Value]:
    """Whether each can be used."""
    found = dict.fromkeys(module.platform.baseline.features, code.constant(1, BOOL))
    unknown = [name for name in features if name not in found]
    if module.platform.family == "x86":
        return found | _ask_x86(module, code, unknown)
    for name in unknown:
        entry, bit, apple_name = ARM_PROBES[name]
        if module.platform.system == "apple":
            found[name] = _ask_apple(module, code, apple_name)
        else:
            bits = code.call("getauxval", [code.constant(entry)], I64, 0)
            found[name] = (bits & 1 << bit).differs(0)
    return found


def _ask_x86(module: Module, code: Function, features: Iterable[str]) -> dict[str, Value]:
    machine_code = bytes.fromhex("".join(_CPUID.values()))
    items = ", ".join(f"i8 {byte}" for byte in machine_code)
    module.add_text(
        "define internal x86_64_sysvcc void @ncnnq.cpuid(ptr) naked noinline nounwind "
        f"prologue [{len(machine_code)} x i8] [{items}] {{ unreachable }}"
    )

    # Each leaf is read once, as the instruction is slow in a virtual machine.
    @functools.cache
    def cpuid(leaf: int, subleaf: int) -> Value:
        registers = code.stack_bytes(16)
        registers.store(code.vector([code.constant(n, I32) for n in (leaf, 0, subleaf, 0)]))
        code.emit(f"call x86_64_sysvcc void @ncnnq.cpuid({registers})")
        return registers.load(I32, 4)

    saved = Variable(code.constant(0))
    with code.when((cpuid(1, 0).lane(_ECX) & 1 << _OSXSAVE_BIT).differs(0)):
        saved.set(code.call("llvm.x86.xgetbv", [code.constant(0, I32)], I64, 0))
    found = {}
    for name in features:
        leaf, subleaf, register, bit, needed = X86_PROBES[name]
        is_usable = (cpuid(0, 0).lane(_EAX) >= leaf) & (saved.get() & needed).equals(needed)
        found[name] = is_usable & (cpuid(leaf, subleaf).lane(register) >> bit & 1).differs(0)
    return found


def _ask_apple(module: Module, code: Function, name: str) -> Value:
    module.add_bytes(f"ncnnq.{name}", name.encode() + b"\0")
    answer, size = Variable(code.constant(0, I32)), Variable(code.constant(4))
    operands = [code.symbol(f"ncnnq.{name}"), answer.slot, size.slot, code.null(), code.constant(0)]
    # A system that does not know the name leaves the answer at 0.
    code.call("sysctlbyname", operands, I32, 0)
    return answer.get().differs(0)
