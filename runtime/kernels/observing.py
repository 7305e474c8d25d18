"""Calibration's loop that takes each channel's extremes, and some windows, from many images."""

import math
from typing import NamedTuple

from .ir import FLOAT, PTR, Code, Value, Variable
from .target import Target


class Windows(NamedTuple):
    """The geometry of a layer's windows on an image, in pixels, and how many to copy."""

    height: int
    width: int
    channels: int
    kernel_h: int
    kernel_w: int
    stride_h: int = 1
    stride_w: int = 1
    dilation_h: int = 1
    dilation_w: int = 1
    top: int = 0
    left: int = 0
    down: int = 1
    across: int = 1
    copies: int = 1


class Observe(NamedTuple):
    """One unit of work is a row of the table, and the call does all of them.

    A row has the addresses of an image and of its copies, its three strides, and its `Windows`.
    Rows use up, in turn, the numbers of the windows to copy, and the room for highs and lows.
    """

    def emit(self, code: Code, target: Target) -> None:
        table = code.address()
        numbers, highs, lows = (Variable(code.address()) for _ in range(3))
        with code.loop(code.begin, code.end) as unit:
            row = table + unit * (8 * (5 + len(Windows._fields)))
            image = _Image(row)
            is_dense = image.strides[2].equals(4) & (image.size["channels"] >= target.lanes)
            for width, fits in ((target.lanes, is_dense), (1, is_dense ^ 1)):
                with code.when(fits):
                    image.find_extremes(highs.get(), lows.get(), width)
                    image.copy_windows(numbers.get(), width)
            numbers.set(numbers.get() + image.size["copies"] * 8)
            for cursor in (highs, lows):
                cursor.set(cursor.get() + image.size["channels"] * 4)


class _Image:
    def __init__(self, row: Value) -> None:
        self.code, self.pixels, self.copies = row.code, row.word(0).to(PTR), row.word(1).to(PTR)
        self.strides = [row.word(n) for n in (2, 3, 4)]
        self.size = {name: row.word(n) for n, name in enumerate(Windows._fields, 5)}

    def _load(self, y: Value, x: Value, channel: Value, width: int) -> Value:
        row, pixel, step = self.strides
        return (self.pixels + (y * row + x * pixel + channel * step)).load(FLOAT, width)

    def find_extremes(self, highs: Value, lows: Value, width: int) -> None:
        code, size = self.code, self.size
        channels = size["channels"]
        with code.vectors(0, channels, channels, width) as channel:
            for results, start in ((highs, -math.inf), (lows, math.inf)):
                (results + channel * 4).store(code.constant(start, FLOAT, width))
        with code.loop(0, size["height"]) as y, code.vectors(0, channels, channels, width) as at:
            places = highs + at * 4, lows + at * 4
            high, low = (Variable(place.load(FLOAT, width)) for place in places)
            with code.loop(0, size["width"]) as x:
                values = self._load(y, x, at, width)
                high.set(high.get().max(values))
                low.set(low.get().min(values))
            for place, found in zip(places, (high, low), strict=True):
                place.store(found.get())

    def copy_windows(self, numbers: Value, width: int) -> None:
        """What lies outside the image is zero."""
        code, size, cursor = self.code, self.size, Variable(self.copies)
        channels = size["channels"]
        with code.loop(0, size["copies"]) as copy:
            down, across = divmod(numbers.word(copy), size["across"])
            with code.loop(0, size["kernel_h"]) as row, code.loop(0, size["kernel_w"]) as column:
                y = down * size["stride_h"] + row * size["dilation_h"] - size["top"]
                x = across * size["stride_w"] + column * size["dilation_w"] - size["left"]
                inside = (y >= 0) & (y < size["height"]) & (x >= 0) & (x < size["width"])
                with code.vectors(0, channels, channels, width) as channel:
                    values = self._load(inside.select(y, 0), inside.select(x, 0), channel, width)
                    (cursor.get() + channel * 4).store(inside.select(values, 0))
                cursor.set(cursor.get() + channels * 4)
