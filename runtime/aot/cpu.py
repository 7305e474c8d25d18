"""Code that asks the CPU or the system which instruction sets can be used."""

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


# By LLVM's names.
PROBES: dict[str, _X86 | _Arm] = {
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


def has_features(module: Module, code: Function, features: tuple[str, ...]) -> Value:
    result = code.constant(1, BOOL)
    for feature in features:
        if feature in module.platform.baseline.features:
            continue
        probe = PROBES[feature]
        if isinstance(probe, _X86):
            result &= _ask_x86(module, code, probe)
        elif module.platform.system == "apple":
            result &= _ask_apple(module, code, probe.apple_name)
        else:
            bits = code.call("getauxval", [code.constant(probe.entry)], I64, 0)
            result &= (bits & 1 << probe.bit).differs(0)
    return result


def _cpuid(module: Module, code: Function, leaf: int, subleaf: int, register: int) -> Value:
    machine_code = bytes.fromhex("".join(_CPUID.values()))
    items = ", ".join(f"i8 {byte}" for byte in machine_code)
    module.add_text(
        "define internal x86_64_sysvcc void @ncnnq.cpuid(ptr) naked noinline nounwind "
        f"prologue [{len(machine_code)} x i8] [{items}] {{ unreachable }}"
    )
    registers = code.stack_bytes(16)
    registers.store(code.vector([code.constant(n, I32) for n in (leaf, 0, subleaf, 0)]))
    code.emit(f"call x86_64_sysvcc void @ncnnq.cpuid({registers})")
    return (registers + 4 * register).load(I32)


def _ask_x86(module: Module, code: Function, probe: _X86) -> Value:
    answer = Variable(code.constant(0))
    has_leaf = _cpuid(module, code, 0, 0, _EAX) >= probe.leaf
    has_xgetbv = (_cpuid(module, code, 1, 0, _ECX) & 1 << _OSXSAVE_BIT).differs(0)
    with code.when(has_leaf & has_xgetbv):
        saved = code.call("llvm.x86.xgetbv", [code.constant(0, I32)], I64, 0)
        bits = _cpuid(module, code, probe.leaf, probe.subleaf, probe.register)
        is_usable = (saved & probe.saved_registers).equals(probe.saved_registers)
        answer.set((is_usable & (bits >> probe.bit & 1).differs(0)).to(I64))
    return answer.get().differs(0)


def _ask_apple(module: Module, code: Function, name: str) -> Value:
    module.add_bytes(f"ncnnq.{name}", name.encode() + b"\0")
    answer, size = Variable(code.constant(0, I32)), Variable(code.constant(4))
    operands = [code.symbol(f"ncnnq.{name}"), answer.slot, size.slot, code.null(), code.constant(0)]
    # A system that does not know the name leaves the answer at 0.
    code.call("sysctlbyname", operands, I32, 0)
    return answer.get().differs(0)
