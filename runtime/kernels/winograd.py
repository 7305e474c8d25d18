"""3x3 convolution by Winograd's F(4, 3) or F(2, 3), in float and exactly in integers.

A tile of `size` x `size` outputs costs (size + 2)^2 products per pair of channels, not 9 size^2.
In integers the filter transform is scaled to whole numbers, so the result is a multiple of the
true sum. It may wrap around in int32, but dividing in the same modular arithmetic undoes that.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from .dots import Dot, sum_kind
from .gemm import Lookahead, Sums, Unrolling
from .ir import BYTES, CACHE_LINE, FLOAT, I8, I16, Code, Value, Variable
from .program import Epilogue, Program, Tile
from .target import Target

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


VARIANTS = {
    # The last row is a quarter of its value, to fit int16. `_output_4` makes up for that.
    4: Variant(
        _input_4,
        _output_4,
        ((6, 0, 0), (-4, -4, -4), (-4, 4, -4), (1, 2, 4), (1, -2, 4), (0, 0, 6)),
        24,
    ),
    2: Variant(
        lambda d: [d[0] - d[2], d[1] + d[2], d[2] - d[1], d[3] - d[1]],
        lambda m: [m[0] + m[1] + m[2], m[1] - m[2] + m[3]],
        ((2, 0, 0), (1, 1, 1), (1, -1, 1), (0, 0, 2)),
        2,
    ),
}


def _both_ways(
    transform: Callable[[Line], Line], side: int, load: Callable[[int, int], Value]
) -> list[Line]:
    columns = [transform([load(y, x) for y in range(side)]) for x in range(side)]
    return [transform(row) for row in zip(*columns, strict=True)]


class Winograd(NamedTuple):
    """One unit of work is a span of tiles for one block of channels; blocks run fastest.

    Scratch holds the span's transformed inputs, then its products for one block. Both are laid
    out (tile, point, channels). Weights are `Gemm`'s panels, for each block and then each point.
    """

    size: int
    dot: Dot
    rows: int
    vectors: int
    width: int
    input_width: int
    program: Program
    unrolling: Unrolling

    def product_bytes(self, target: Target) -> int:
        """Of one tile. The odd line keeps the tiles out of each other's cache sets."""
        return (self.size + 2) ** 2 * self.vectors * target.lanes * 4 + CACHE_LINE

    def emit(self, code: Code, target: Target) -> None:
        source, weights, firsts = code.address(), code.address(), code.address()
        row_stride, pixel_stride, channels, run, tile_bytes, panel_bytes = code.integers(6)
        height, width, tiles_across, tile_count, span, block_count, pace = code.integers(7)
        epilogue = Epilogue(code, self.program, self.width)
        variant, side = VARIANTS[self.size], self.size + 2
        stored, widened = (FLOAT, FLOAT) if self.dot == "float" else (I8, I16)
        kind, vector_bytes = sum_kind(self.dot), target.lanes * 4
        point_bytes, product_bytes = self.vectors * vector_bytes, self.product_bytes(target)
        products = code.scratch + span * tile_bytes

        def corner(tile: Value) -> list[tuple[Value, Value]]:
            """For each axis: where the tile's new outputs begin, and where it is computed from."""
            wanted = [index * self.size for index in divmod(tile, tiles_across)]
            limits = zip(wanted, (height, width), strict=True)
            return [(at, at.min(limit - self.size)) for at, limit in limits]

        def transform_inputs(first: Value, count: Value) -> None:
            with code.loop(0, count) as tile:
                (_, y), (_, x) = corner(first + tile)
                patch = source + (y * row_stride + x * pixel_stride)
                with code.vectors(0, channels, channels, self.input_width) as channel:
                    column = [patch + channel * BYTES[stored]]
                    result = code.scratch + (tile * tile_bytes + channel * BYTES[widened])

                    def load(y: int, x: int) -> Value:
                        # Stepping needs two registers, where 36 offsets would spill.
                        if x and not y:
                            column[:] = [column[0] + pixel_stride]
                        elif y:
                            column.append(column[-1] + row_stride)
                        return column[-1].load(stored, self.input_width).to(widened)

                    for line in _both_ways(variant.transform_input, side, load):
                        for value in line:
                            result.store(value)
                            result += run

        def multiply(block: Value, count: Value) -> None:
            zeros = [code.constant(0, kind, target.lanes)] * self.vectors
            with code.loop(0, side * side) as point:
                panel = weights + (block * (side * side) + point) * panel_bytes
                ahead = Lookahead(panel + panel_bytes, pace)
                with code.loop(0, count, self.rows) as tile:
                    start = code.scratch + (tile * tile_bytes + point * run)
                    inputs = [start + tile_bytes * row for row in range(self.rows)]
                    sums = Sums(self.dot, target, self.rows, zeros, panel + point_bytes)
                    sums.add_run(inputs, run.like(0), run, self.unrolling, ahead)
                    result = products + (tile * product_bytes + point * point_bytes)
                    for row, values in enumerate(sums.values()):
                        for n, value in enumerate(values):
                            (result + (row * product_bytes + n * vector_bytes)).store(value)

        def transform_outputs(block: Value, first: Value, count: Value) -> None:
            with code.loop(0, count) as tile, code.loop(0, self.vectors) as vector:
                (new_y, y), (new_x, x) = corner(first + tile)
                points = products + (tile * product_bytes + vector * vector_bytes)
                lines = _both_ways(
                    variant.transform_output,
                    side,
                    lambda y, x: (points + (y * side + x) * point_bytes).load(kind, target.lanes),
                )
                results = Tile.holding([value for line in lines for value in line])
                channel = firsts.word(block * self.vectors + vector)
                loaded = epilogue.per_channel(channel).loaded
                # An edge tile overlaps its neighbour, whose floats it would round differently.
                with code.loop(new_y - y, self.size) as dy, code.loop(new_x - x, self.size) as dx:
                    value = results.get(dy * self.size + dx, self.width)
                    epilogue.at([y + dy, x + dx])(channel, _without_gain(value, variant), loaded)

        transformed = Variable(code.constant(-1))
        with code.loop(code.begin, code.end) as unit:
            span_index, block = divmod(unit, block_count)
            first = span_index * span
            count = (tile_count - first).min(span)
            with code.when(span_index.differs(transformed.get())):
                transform_inputs(first, count)
                transformed.set(span_index)
            multiply(block, count)
            transform_outputs(block, first, count)


def _without_gain(value: Value, variant: Variant) -> Value:
    """Float filters were divided by the gain beforehand."""
    if value.kind == FLOAT:
        return value
    inverse = pow(variant.gain**2 >> variant.lost_bits, -1, 2**32)
    return value * inverse >> variant.lost_bits
