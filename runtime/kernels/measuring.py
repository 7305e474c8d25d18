"""Calibration's loop over every value of many blobs."""

from typing import NamedTuple

from .ir import FLOAT, I8, I32, I64, PTR, Code, Value, Variable
from .target import Target

# The words of a blob's row in the table. The kernel moves COUNTED on, and reads the others.
VALUES, SIZE, COUNTED, BIN_COUNT, COUNTS, LOW_BYTES = range(6)
ROW_WORDS = 6

_MAGNITUDE_BITS = 0x7FFFFFFF
# Its bins wait on the stack, and a frame should stay within a page.
_BLOCK = 512


class Measure(NamedTuple):
    """Find each blob's largest magnitude, and count its values for as long as they fit its bins.

    A bin is an int64 count plus a byte. Only a byte that wraps around touches the count, so that
    a blob's bins fit in the first cache.
    """

    def emit(self, code: Code, target: Target) -> None:
        table, scales, peaks, blob_count = *(code.address() for _ in range(3)), code.integer()
        bins = code.stack_bytes(4 * _BLOCK)
        with code.loop(0, blob_count) as blob:
            row, scale = table + blob * (8 * ROW_WORDS), (scales + blob * 4).load(FLOAT)
            first, size = row.word(COUNTED), row.word(SIZE)
            whole = size - ((size - first) & (target.lanes - 1))
            peak = Variable(code.constant(0, I32))
            for start, stop, width in ((first, whole, target.lanes), (whole, size, 1)):
                with code.when(start < stop):
                    _measure(row, start, stop, width, scale, peak, bins)
            (peaks + blob * 4).store(peak.get())


def _measure(
    row: Value, start: Value, stop: Value, width: int, scale: Value, peak: Variable, bins: Value
) -> None:
    code = row.code
    values, counts, low = (row.word(word).to(PTR) for word in (VALUES, COUNTS, LOW_BYTES))
    # Half of a blob may be zeros. Counted in one bin, each would wait for the one before;
    # so each lane counts its own in a different bin, and takes them out again.
    lanes = code.vector([code.constant(lane, I32) for lane in range(width)])

    def add(bin_index: Value, amount: Value | int) -> None:
        address = counts + bin_index * 8
        address.store(address.load(I64) + amount)

    with code.loop(start, stop, _BLOCK) as block:
        length = (stop - block).min(_BLOCK)
        zeros, largest = (Variable(code.constant(0, I32, width)) for _ in range(2))
        with code.loop(0, length, width) as index:
            # As integers, the bits of magnitudes order as they do, with NaN on top.
            bits = (values + (block + index) * 4).load(I32, width) & _MAGNITUDE_BITS
            largest.set(largest.get().max(bits))
            zeros.set(zeros.get() + bits.equals(0).to(I32))
            position = (bits.view(FLOAT) * scale.splat(width)).to(I32)
            (bins + index * 4).store(bits.equals(0).select(lanes, position))
        found = code.call(f"llvm.vector.reduce.smax.v{width}i32", [largest.get()], I32, 0)
        peak.set(peak.get().max(found))

        with code.when(peak.get().view(FLOAT) * scale < row.word(BIN_COUNT).to(FLOAT)):
            with code.loop(0, length, width) as index:
                (values + (block + index + 4 * _BLOCK) * 4).prefetch()
                for lane in range(width):
                    bin_index = (bins + index * 4 + lane * 4).load(I32).to(I64)
                    byte = (low + bin_index).load(I8) + 1
                    (low + bin_index).store(byte)
                    with code.when(byte.equals(0), rarely=True):
                        add(bin_index, 256)
            for lane in range(width):
                add(code.constant(lane), zeros.get().lane(lane).to(I64) * -1)
            (row + 8 * COUNTED).store(block + length)
