"""Winograd's F(4, 3) and F(2, 3) along one axis, in float and exactly in integers.

`size` outputs cost size + 2 products, not 3 size. With a stride of 2 the even inputs meet two taps,
by F(size, 2), and the odd ones meet one: that is 2 size + 1 products.

In integers the filter transform is scaled to whole numbers, so the result is a multiple of the
true sum. It may wrap around in int32, but dividing in the same modular arithmetic undoes that.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from .ir import FLOAT, Value

Line = Sequence[Value]


def _plus(a: Value, factor: int, b: Value) -> Value:
    return b.multiply_add(factor, a) if a.kind == FLOAT else a + b * factor


def _input_4(d: Line) -> Line:
    even, odd = _plus(d[4], -4, d[2]), _plus(d[3], -4, d[1])
    near, far = d[4] - d[2], d[3] - d[1]
    first, last = _plus(near, 4, d[0] - d[2]), _plus(d[5] - d[3], -4, far)
    return [first, even + odd, even - odd, _plus(near, 2, far), _plus(near, -2, far), last]


def _output_4(m: Line) -> Line:
    sums, differences = (m[1] + m[2], m[3] + m[4]), (m[1] - m[2], m[3] - m[4])
    return [
        m[0] + sums[0] + sums[1],
        _plus(differences[0], 2, differences[1]),
        _plus(sums[0], 4, sums[1]),
        _plus(_plus(differences[0], 8, differences[1]), 4, m[5]),
    ]


def _strided_input_4(d: Line) -> Line:
    e = d[::2]
    rise, fall = e[3] - e[1], e[1] - e[2]
    first, last = _plus(rise, 2, e[0] - e[2]), _plus(e[4] - e[2], -2, rise)
    return [first, rise - e[1] - e[2], _plus(rise, 3, fall), rise, last, *d[1::2]]


def _strided_output_4(m: Line) -> Line:
    even, odd = m[1] + m[2], m[1] - m[2]
    return [
        m[0] + even + m[3] + m[5],
        _plus(odd, 2, m[3]) + m[6],
        _plus(even, 4, m[3]) + m[7],
        _plus(odd, 8, m[3]) + m[4] + m[8],
    ]


class Tiling(NamedTuple):
    """A tile has `size` outputs along each axis."""

    size: int
    stride: int

    @property
    def side(self) -> int:
        """Its inputs along each axis, and so its products."""
        return (self.size - 1) * self.stride + 3

    @property
    def points(self) -> int:
        return self.side**2


class Variant(NamedTuple):
    transform_input: Callable[[Line], Line]
    transform_output: Callable[[Line], Line]
    # Applied along each axis of a filter. It is `gain` times the textbook's matrix.
    filter_matrix: tuple[tuple[int, int, int], ...]
    gain: int

    @property
    def lost_bits(self) -> int:
        """The factors of two in the 2-D gain. An integer sum must fit in the bits that remain."""
        return 2 * ((self.gain & -self.gain).bit_length() - 1)

    def without_gain(self, value: Value) -> Value:
        """Float filters were divided by the gain beforehand."""
        if value.kind == FLOAT or self.gain == 1:
            return value
        return value * pow(self.gain**2 >> self.lost_bits, -1, 2**32) >> self.lost_bits


VARIANTS = {
    # The last row is a quarter of its value, to fit int16. `_output_4` makes up for that.
    Tiling(4, 1): Variant(
        _input_4,
        _output_4,
        ((6, 0, 0), (-4, -4, -4), (-4, 4, -4), (1, 2, 4), (1, -2, 4), (0, 0, 6)),
        24,
    ),
    Tiling(2, 1): Variant(
        lambda d: [d[0] - d[2], d[1] + d[2], d[2] - d[1], d[3] - d[1]],
        lambda m: [m[0] + m[1] + m[2], m[1] - m[2] + m[3]],
        ((2, 0, 0), (1, 1, 1), (1, -1, 1), (0, 0, 2)),
        2,
    ),
    Tiling(4, 2): Variant(
        _strided_input_4,
        _strided_output_4,
        ((3, 0, 0), (-3, 0, -3), (-1, 0, 1), (1, 0, 2), (0, 0, 6), *[(0, 6, 0)] * 4),
        6,
    ),
    Tiling(2, 2): Variant(
        lambda d: [d[0] - d[2], d[2], d[4] - d[2], d[1], d[3]],
        lambda m: [m[0] + m[1] + m[3], m[1] + m[2] + m[4]],
        ((1, 0, 0), (1, 0, 1), (0, 0, 1), (0, 1, 0), (0, 1, 0)),
        1,
    ),
}
