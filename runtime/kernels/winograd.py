"""3x3 convolution by Winograd's method, in float and exactly in integers."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from .dots import Dot, sum_kind
from .ir import BYTES, CACHE_LINE, FLOAT, I8, I16, Code, Value
from .program import Epilogue, Program, Tile
from .sums import Lookahead, Sums, Unrolling
from .target import Target
from .winograd_transforms import VARIANTS, Line, Tiling

# More values than this would spill into a frame of over a page, which Windows wants probed.
_MOST_SPILLED_POINTS = 36


def _stepping(start: Value, step: Value, count: int) -> Iterator[Value]:
    return itertools.accumulate([step] * (count - 1), initial=start)


def product_bytes(tiling: Tiling, vectors: int, target: Target) -> int:
    """Of one tile. The odd line keeps the tiles out of each other's cache sets."""
    return tiling.points * vectors * target.lanes * 4 + CACHE_LINE


class _Arguments:
    """The three phases and `Winograd` share them. The epilogue's follow."""

    def __init__(self, code: Code) -> None:
        self.phases = [code.address() for _ in range(3)]
        self.source, self.weights, self.firsts = (code.address() for _ in range(3))
        self.row_stride, self.pixel_stride, self.channels = code.integers(3)
        self.run, self.tile_bytes, self.panel_bytes = code.integers(3)
        self.height, self.width, self.tiles_across, self.tile_count = code.integers(4)
        self.span, self.block_count, self.pace = code.integers(3)
        self.products = code.scratch + self.span * self.tile_bytes

    def unit(self, number: Value) -> tuple[Value, Value, Value]:
        """Its block, its first tile and the number of its tiles."""
        span_index, block = divmod(number, self.block_count)
        first = span_index * self.span
        return block, first, (self.tile_count - first).min(self.span)

    def corner(self, tile: Value, size: int) -> list[tuple[Value, Value]]:
        """For each axis: where the tile's new outputs begin, and where it is computed from."""
        wanted = [index * size for index in divmod(tile, self.tiles_across)]
        limits = zip(wanted, (self.height, self.width), strict=True)
        return [(at, at.min(limit - size)) for at, limit in limits]


class Winograd(NamedTuple):
    """One unit of work is a span of tiles for one block of channels; blocks run fastest.

    Scratch holds the span's transformed inputs, then its products for one block. Both are laid
    out (tile, point, channels). Weights are `Gemm`'s panels, for each block and then each point.

    Each phase is a kernel that does the unit `begin`. So it has all the registers to itself, and
    is compiled once for the layers that differ in another phase.
    """

    def emit(self, code: Code, target: Target) -> None:
        given = _Arguments(code)
        inputs, multiply, outputs = given.phases
        with code.loop(code.begin, code.end) as unit:
            operands = code.args, code.bases, unit, unit, code.scratch
            with code.when(unit.equals(code.begin) | given.unit(unit)[0].equals(0)):
                code.call_void(inputs, *operands)
            code.call_void(multiply, *operands)
            code.call_void(outputs, *operands)


class InputTransform(NamedTuple):
    tiling: Tiling
    dot: Dot
    width: int

    def emit(self, code: Code, target: Target) -> None:
        given = _Arguments(code)
        _, first, count = given.unit(code.begin)
        stride, side = self.tiling.stride, self.tiling.side
        stored, widened = (FLOAT, FLOAT) if self.dot == "float" else (I8, I16)
        transform = VARIANTS[self.tiling].transform_input
        is_parked = self.tiling.points > _MOST_SPILLED_POINTS

        def parking(y: int, x: int) -> Value:
            """The place of the products is still free."""
            return given.products + (y * side + x) * target.lanes * 4

        def transform_columns(top: Value) -> Iterator[Line]:
            # Stepping needs two registers, where all the offsets would spill.
            for x, start in enumerate(_stepping(top, given.pixel_stride, side)):
                places = _stepping(start, given.row_stride, side)
                column = transform([at.load(stored, self.width).to(widened) for at in places])
                if is_parked:
                    for y, value in enumerate(column):
                        parking(y, x).store(value)
                yield column

        with code.loop(0, count) as tile:
            (_, top), (_, left) = given.corner(first + tile, self.tiling.size)
            patch = given.source + (top * given.row_stride + left * given.pixel_stride) * stride
            with code.vectors(0, given.channels, given.channels, self.width) as channel:
                columns = list(transform_columns(patch + channel * BYTES[stored]))
                result = code.scratch + (tile * given.tile_bytes + channel * BYTES[widened])
                for y, row in enumerate(zip(*columns, strict=True)):
                    if is_parked:
                        row = tuple(parking(y, x).load(widened, self.width) for x in range(side))
                    for value in transform(row):
                        result.store(value)
                        result += given.run


class PointProducts(NamedTuple):
    tiling: Tiling
    dot: Dot
    rows: int
    vectors: int
    unrolling: Unrolling

    def emit(self, code: Code, target: Target) -> None:
        given = _Arguments(code)
        block, _, count = given.unit(code.begin)
        points, vector_bytes = self.tiling.points, target.lanes * 4
        point_bytes = self.vectors * vector_bytes
        row_bytes = product_bytes(self.tiling, self.vectors, target)
        zeros = [code.constant(0, sum_kind(self.dot), target.lanes)] * self.vectors
        with code.loop(0, points) as point:
            panel = given.weights + (block * points + point) * given.panel_bytes
            ahead = Lookahead(panel + given.panel_bytes, given.pace)
            with code.loop(0, count, self.rows) as tile:
                start = code.scratch + (tile * given.tile_bytes + point * given.run)
                inputs = [start + given.tile_bytes * row for row in range(self.rows)]
                sums = Sums(self.dot, target, self.rows, zeros, panel + point_bytes)
                sums.add_run(inputs, given.run.like(0), given.run, self.unrolling, ahead)
                result = given.products + (tile * row_bytes + point * point_bytes)
                for row, values in enumerate(sums.values()):
                    for n, value in enumerate(values):
                        (result + (row * row_bytes + n * vector_bytes)).store(value)


class OutputTransform(NamedTuple):
    tiling: Tiling
    dot: Dot
    vectors: int
    width: int
    program: Program

    def emit(self, code: Code, target: Target) -> None:
        given = _Arguments(code)
        epilogue = Epilogue(code, self.program, self.width)
        block, first, count = given.unit(code.begin)
        variant, side, kind = VARIANTS[self.tiling], self.tiling.side, sum_kind(self.dot)
        vector_bytes = target.lanes * 4
        row_bytes = product_bytes(self.tiling, self.vectors, target)
        halfway = Tile(code, kind, self.tiling.size, side, target.lanes)

        def transform_columns(points: Value) -> None:
            for x in range(side):
                places = [(y * side + x) * self.vectors * vector_bytes for y in range(side)]
                column = [(points + at).load(kind, target.lanes) for at in places]
                for y, value in enumerate(variant.transform_output(column)):
                    halfway.address(y, x).store(value)

        with code.loop(0, count) as tile:
            (new_y, y), (new_x, x) = given.corner(first + tile, self.tiling.size)
            with code.loop(0, self.vectors) as vector:
                transform_columns(given.products + (tile * row_bytes + vector * vector_bytes))
                channels = epilogue.per_channel(given.firsts.word(block * self.vectors + vector))
                # An edge tile overlaps its neighbour, whose floats it would round differently.
                with code.loop(new_y - y, self.tiling.size) as dy:
                    row = [halfway.address(dy, n).load(kind, self.width) for n in range(side)]
                    runs = epilogue.along([y + dy, x])
                    for dx, value in enumerate(variant.transform_output(row)):
                        run = next(runs)
                        with code.when(new_x - x <= dx):
                            run(channels.first, variant.without_gain(value), channels.loaded)
