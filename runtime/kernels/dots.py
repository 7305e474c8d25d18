"""The multiply-accumulate step, for each operand type and instruction set.

A step takes one cell per lane from each side: one float, two int16 or four int8. So the loops
around it, and the layout of packed weights, are the same for all. Only the cells of ARM's matrix
instruction are longer: eight int8.
"""

from collections.abc import Sequence
from typing import Literal

from .ir import FLOAT, I8, I16, I32, Value
from .target import Target

# "paired" is bytes for x86 without VNNI, two steps at a time wherever int16 holds their sum.
# "levels" is float and "narrow" is words, each with weights that are stored as int8.
Dot = Literal["float", "levels", "words", "narrow", "bytes", "paired", "octets"]

# How many products one step adds to a lane.
DEPTH: dict[Dot, int] = {
    "float": 1,
    "levels": 1,
    "words": 2,
    "narrow": 2,
    "bytes": 4,
    "paired": 4,
    "octets": 8,
}
# Of the input.
CELL_BYTES: dict[Dot, int] = {dot: max(depth, 4) for dot, depth in DEPTH.items()}


def sum_kind(dot: Dot) -> str:
    return FLOAT if DEPTH[dot] == 1 else I32


def spare_registers(dot: Dot, target: Target) -> int:
    """The vector registers that a step needs besides its sums and its operands."""
    is_one_instruction = target.byte_dot == "vnni" or (has_sdot(target) and dot != "words")
    return 0 if sum_kind(dot) == FLOAT or is_one_instruction else 2


def has_sdot(target: Target) -> bool:
    return target.byte_dot in ("sdot", "smmla")


def steps_per_load(dot: Dot, target: Target) -> int:
    """ARM multiplies by one lane of a register, so one load of the input serves several steps."""
    by_lane = target.family == "arm" and not spare_registers(dot, target)
    return 16 // CELL_BYTES[dot] if by_lane else 1


def step_cost(dot: Dot, target: Target) -> float:
    """Against a single multiply-add. The extra instructions partly run on other ports."""
    if not spare_registers(dot, target):
        return 1
    return {"words": 1.2, "paired": 1.5}.get(dot, 2)


def needs_unsigned_input(target: Target) -> bool:
    """x86's byte products take the activations as unsigned."""
    return target.byte_dot in ("vnni", "maddubs")


def accumulate(dot: Dot, target: Target, sums: Value, x: Value, weights: Value) -> Value:
    if sums.kind == FLOAT:
        return x.multiply_add(weights, sums)
    if DEPTH[dot] == 2:
        return _add_word_products(target, sums, x.view(I16), weights.view(I16))
    if dot == "octets":
        # Two rows by two channels.
        operands = [sums, x.view(I8), weights.view(I8)]
        return sums.code.call("llvm.aarch64.neon.smmla.v4i32.v16i8", operands, I32, 4)
    return _add_byte_products(target, sums, x.view(I8), weights.view(I8))


def accumulate_singly(target: Target, sums: Value, x: Value, weights: Value) -> Value:
    """One product per lane. Integer `x` is int32; `weights` hold an int16 in their low half."""
    if sums.kind == FLOAT:
        return x.multiply_add(weights, sums)
    if target.family == "x86" and sums.width in (4, 8, 16):
        return _add_word_products(target, sums, x.view(I16), weights.view(I16))
    return sums + x * weights.to(I16).to(I32)


def _add_word_products(target: Target, sums: Value, x: Value, weights: Value) -> Value:
    if target.byte_dot == "vnni":
        return sums.code.call(
            f"llvm.x86.avx512.vpdpwssd.{sums.width * 32}", [sums, x, weights], I32, sums.width
        )
    if target.family == "x86":
        return sums + _pmaddwd(x, weights)
    return sums + _add_pairs(x.to(I32) * weights.to(I32))


def _add_byte_products(target: Target, sums: Value, x: Value, weights: Value) -> Value:
    code, lanes = sums.code, sums.width
    if target.byte_dot == "vnni":
        return code.call(f"llvm.x86.avx512.vpdpbusd.{lanes * 32}", [sums, x, weights], I32, lanes)
    if has_sdot(target):
        return code.call("llvm.aarch64.neon.sdot.v4i32.v16i8", [sums, weights, x], I32, lanes)
    if target.byte_dot == "maddubs":
        # The pair sums saturate at int16; the compiler halves each step in which they could.
        pairs = pair_sums(x, weights)
        return sums + _pmaddwd(pairs, pairs.like(1))
    # Two products of values within ±127 fit an int16.
    first, second = (_half_of_each_lane(x, n) * _half_of_each_lane(weights, n) for n in (0, 1))
    if target.family == "arm":
        return sums + code.call("llvm.aarch64.neon.saddlp.v4i32.v8i16", [first + second], I32, 4)
    return sums + _add_pairs((first + second).to(I32))


def pair_sums(x: Value, weights: Value) -> Value:
    """x86's `pmaddubsw`: unsigned bytes times signed ones, with neighbours added in int16."""
    name = "avx512.pmaddubs.w.512" if x.width == 64 else "avx2.pmadd.ub.sw"
    return x.code.call(f"llvm.x86.{name}", [x, weights], I16, x.width // 2)


def accumulate_twice(sums: Value, xs: Sequence[Value], weights: Sequence[Value]) -> Value:
    """Two steps of bytes in three multiplies rather than four, if int16 holds their sum."""
    first, second = (pair_sums(x.view(I8), w.view(I8)) for x, w in zip(xs, weights, strict=True))
    return sums + _pmaddwd(first + second, first.like(1))


def _pmaddwd(a: Value, b: Value) -> Value:
    name = {8: "sse2.pmadd.wd", 16: "avx2.pmadd.wd", 32: "avx512.pmaddw.d.512"}[a.width]
    return a.code.call(f"llvm.x86.{name}", [a, b], I32, a.width // 2)


def _half_of_each_lane(quads: Value, half: int) -> Value:
    return quads.view(I16).shuffle(range(half, quads.width // 2, 2)).view(I8).to(I16)


def _add_pairs(vector: Value) -> Value:
    return vector.shuffle(range(0, vector.width, 2)) + vector.shuffle(range(1, vector.width, 2))
