"""Calibration's loops over every value of many blobs."""

import functools
from collections.abc import Callable
from typing import NamedTuple

from .ir import FLOAT, I8, I32, I64, PTR, Code, Value, Variable
from .target import Target

_MAGNITUDE_BITS = 0x7FFFFFFF
_BLOCK = 1024


class Measure(NamedTuple):
    """Find each blob's largest magnitude and, if its bins reach that far, count its values.

    A blob's row of the table has its values' address and count, the number of its bins, and the
    addresses of their int64 counts and of their low bytes. Only a byte that wraps around touches
    the count, so that a blob's bins fit in the first cache.
    """

    def emit(self, code: Code, target: Target) -> None:
        table, scales, peaks, blob_count = *(code.address() for _ in range(3)), code.integer()
        with code.loop(0, blob_count) as blob:
            values, size, bins, counts, low = (table.word(blob * 5 + n) for n in range(5))
            values, scale = values.to(PTR), (scales + blob * 4).load(FLOAT)
            whole = size & -target.lanes

            def in_two_parts(part: Callable[[Value, Value, int], None]) -> None:
                for start, stop, width in ((size.like(0), whole, target.lanes), (whole, size, 1)):
                    with code.when(start < stop):
                        part(values + start * 4, stop - start, width)

            peak = Variable(code.constant(0, I32))
            in_two_parts(lambda *part: peak.set(peak.get().max(_peak_bits(*part))))
            (peaks + blob * 4).store(peak.get())
            with code.when((peaks + blob * 4).load(FLOAT) * scale < bins.to(FLOAT)):
                in_two_parts(functools.partial(_count, scale, counts.to(PTR), low.to(PTR)))


def _peak_bits(values: Value, size: Value, width: int) -> Value:
    """As integers, the bits of magnitudes order as they do, with NaN on top."""
    code = values.code
    largest = Variable(code.constant(0, I32, width))
    with code.loop(0, size, width) as index:
        largest.set(largest.get().max((values + index * 4).load(I32, width) & _MAGNITUDE_BITS))
    return code.call(f"llvm.vector.reduce.smax.v{width}i32", [largest.get()], I32, 0)


def _count(scale: Value, counts: Value, low: Value, values: Value, size: Value, width: int) -> None:
    code = values.code
    bins = code.stack_bytes(4 * _BLOCK)
    # Half of a blob may be zeros. Counted in one bin, each would wait for the one before;
    # so each lane counts its own in a different bin, and takes them out again at the end.
    lanes = code.vector([code.constant(lane, I32) for lane in range(width)])
    zeros, scale = Variable(code.constant(0, I32, width)), scale.splat(width)

    def add(bin_index: Value, amount: Value | int) -> None:
        address = counts + bin_index * 8
        address.store(address.load(I64) + amount)

    with code.loop(0, size, _BLOCK) as start:
        length = (size - start).min(_BLOCK)
        with code.loop(0, length, width) as index:
            x = (values + (start + index) * 4).load(FLOAT, width)
            is_zero = x.equals(0.0)
            zeros.set(zeros.get() + is_zero.to(I32))
            (bins + index * 4).store(is_zero.select(lanes, (x.intrinsic("fabs") * scale).to(I32)))
        with code.loop(0, length, width) as index:
            for lane in range(width):
                bin_index = (bins + index * 4 + lane * 4).load(I32).to(I64)
                byte = (low + bin_index).load(I8) + 1
                (low + bin_index).store(byte)
                with code.when(byte.equals(0), rarely=True):
                    add(bin_index, 256)
    for lane in range(width):
        add(code.constant(lane), zeros.get().lane(lane).to(I64) * -1)
