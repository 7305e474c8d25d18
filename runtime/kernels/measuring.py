"""Calibration's loops over every value of a blob."""

from typing import NamedTuple

from .ir import FLOAT, I32, I64, Code, Value, Variable
from .target import Target

_MAGNITUDE_BITS = 0x7FFFFFFF
_BLOCK = 1024


class Peak(NamedTuple):
    """The bits of the largest magnitude. As integers they order alike, with NaN on top."""

    width: int

    def emit(self, code: Code, target: Target) -> None:
        values, result, size = code.address(), code.address(), code.integer()
        largest = Variable(code.constant(0, I32, self.width))
        with code.vectors(0, size, size, self.width) as index:
            bits = (values + index * 4).load(I32, self.width) & _MAGNITUDE_BITS
            largest.set(largest.get().max(bits))
        result.store(
            code.call(f"llvm.vector.reduce.smax.v{self.width}i32", [largest.get()], I32, 0)
        )


class CountMagnitudes(NamedTuple):
    """Add each value that is not zero to its bin. `size` is a multiple of `width`."""

    width: int

    def emit(self, code: Code, target: Target) -> None:
        values, counts, size = code.address(), code.address(), code.integer()
        scale = code.real().splat(self.width)
        bins = code.stack_bytes(4 * _BLOCK)
        # Half of a blob may be zeros. Counted in one bin, each would wait for the one before;
        # so each lane counts its own in a different bin, and takes them out again at the end.
        lanes = code.vector([code.constant(lane, I32) for lane in range(self.width)])
        zeros = Variable(code.constant(0, I32, self.width))

        def add(bin_index: Value, amount: Value | int) -> None:
            address = counts + bin_index.to(I64) * 8
            address.store(address.load(I64) + amount)

        with code.loop(0, size, _BLOCK) as start:
            length = (size - start).min(_BLOCK)
            with code.loop(0, length, self.width) as index:
                x = (values + (start + index) * 4).load(FLOAT, self.width)
                is_zero = x.equals(0.0)
                zeros.set(zeros.get() + is_zero.to(I32))
                (bins + index * 4).store(
                    is_zero.select(lanes, (x.intrinsic("fabs") * scale).to(I32))
                )
            with code.loop(0, length, self.width) as index:
                for lane in range(self.width):
                    add((bins + index * 4 + lane * 4).load(I32), 1)
        for lane in range(self.width):
            add(code.constant(lane), zeros.get().lane(lane).to(I64) * -1)
