"""From floats to int8, as `primitives.quantize` states it, in as few instructions as each CPU can.

Quantizing keeps the order of values. So a ReLU or a clip just before it need not be computed: its
bounds are quantized once, and take the place of ±127.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from ..layers.primitives import ALMOST_HALF, INT8_MAX
from .ir import BYTES, FLOAT, I8, I16, I32, Value, join, split


class Clamp(NamedTuple):
    function: Literal["maximum", "minimum"]
    bound: Value


class Quantizer:
    """Applies `clamps` in turn, then quantizes. What a NaN becomes depends on the CPU."""

    def __init__(
        self, scale: Value, clamps: Sequence[Clamp], nonnegative: bool, offset: Value | None
    ) -> None:
        """An `offset` is added to make the result unsigned. Only x86 asks for one."""
        self.scale, self.nonnegative, self.offset = scale, nonnegative, offset
        self.functions = {clamp.function for clamp in clamps}
        limits = [scale.like(-INT8_MAX), scale.like(INT8_MAX)]
        for function, bound in clamps:
            scaled = (bound * scale).max(-INT8_MAX).min(INT8_MAX)
            limits = [x.max(scaled) if function == "maximum" else x.min(scaled) for x in limits]
        if offset:
            limits = [limit.max(-offset.to(FLOAT)) for limit in limits]
        if scale.code.family == "arm":
            limits = [_rounded(limit).to(I8).splat(16).opaque() for limit in limits]
        self.low, self.high = limits

    def __call__(self, x: Value, kind: str) -> Value:
        x = x * self.scale.splat(x.width)
        has_floor = "maximum" in self.functions or not self.nonnegative
        if x.code.family == "arm":
            # The narrowing saturates, and then one instruction clamps sixteen values.
            whole = _narrowed(_narrowed(_rounded_on_arm(x), I16), I8)
            low, high = (n.shuffle(i % 16 for i in range(x.width)) for n in (self.low, self.high))
            whole = whole.intrinsic("smax", low) if has_floor else whole
            whole = whole.intrinsic("smin", high) if "minimum" in self.functions else whole
            return whole.to(kind)
        high = self.high.splat(x.width)
        x = (x < high).select(x, high)
        x = x.max(self.low.splat(x.width)) if has_floor else x
        whole = _rounded_on_x86(x) if x.code.family == "x86" else _rounded(x)
        # This clamp changes nothing, but it lets LLVM narrow with the CPU's saturating packs.
        limit = 2 ** (8 * BYTES[kind] - 1)
        whole = whole.min(limit - 1).max(-limit).to(kind)
        return whole + self.offset.to(I8).splat(x.width) if self.offset else whole


def _rounded(x: Value) -> Value:
    return (x + x.like(ALMOST_HALF).intrinsic("copysign", x)).to(I32)


def _rounded_on_x86(x: Value) -> Value:
    """It rounds ties to even. Setting the last bit moves a tie outwards, and no other past one."""
    odd = (x.view(I32) | 1).view(FLOAT)
    return x.code.call(f"llvm.lrint.v{x.width}i32.v{x.width}f32", [odd], I32, x.width)


def _rounded_on_arm(x: Value) -> Value:
    name = "llvm.aarch64.neon.fcvtas.v4i32.v4f32"
    return join([x.code.call(name, [part], I32, 4) for part in split(x, 4)]).head(x.width)


def _narrowed(x: Value, kind: str) -> Value:
    lanes = 8 // BYTES[kind]
    name = f"llvm.aarch64.neon.sqxtn.v{lanes}{kind}"
    return join([x.code.call(name, [part], kind, lanes) for part in split(x, lanes)]).head(x.width)
