"""`Preprocessing.apply` as generated code, bit for bit, for pixels as an app holds them."""

import math
import struct
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..kernels.ir import CACHE_LINE, FLOAT, I8, I32, I64, PTR, Value, Variable
from ..kernels.resize import Resize
from ..kernels.runner import own_floating_point
from ..layer import Array, Shape
from ..preprocess import PIXEL_FORMS, Preprocessing
from ..preprocess.resize import WEIGHT_ONE
from ..preprocess.settings import GREY_WEIGHTS
from .instance import Field, Instance, Interface, Status
from .module import Function, Module

# Each format's bytes in a pixel, then where its red, green, blue and alpha are. -1: opaque.
FORMATS = {
    "RGB": (3, 0, 1, 2, -1),
    "BGR": (3, 2, 1, 0, -1),
    "GRAY": (1, 0, 0, 0, -1),
    "RGBA": (4, 0, 1, 2, 3),
    "BGRA": (4, 2, 1, 0, 3),
}
LONGEST_SIDE = 32768
# The pixels, their format, width, height and row stride.
_PICTURE = (PTR, I32, I32, I32, I32)
# `Resize` has this much for each position: two offsets and two weights.
_TAP_BYTES = 32
_LARGEST_PIXEL = 4


def scratch_bytes(shapes: Sequence[Shape]) -> int:
    """For `Resize`'s table of columns, a resized row, and the input that `run_pixels` makes."""
    return _row_bytes(shapes) + 4 * max(map(math.prod, shapes))


def _row_bytes(shapes: Sequence[Shape]) -> int:
    widest = max(shape[-1] for shape in shapes)
    return CACHE_LINE * math.ceil(widest * (_TAP_BYTES + _LARGEST_PIXEL) / CACHE_LINE)


class _Double:
    """Python's float: sizes must be rounded exactly as `Preprocessing.placement` rounds them."""

    def __init__(self, code: Function, value: Value | float) -> None:
        if not isinstance(value, Value):
            value = Value(code, "0x" + struct.pack(">d", value).hex(), "double")
        elif value.kind != "double":
            value = code.value(f"sitofp {value} to double", "double")
        self.code, self.value = code, value

    def _apply(self, operation: str, other: "_Double | Value | float") -> "_Double":
        right = other if isinstance(other, _Double) else _Double(self.code, other)
        text = f"{operation} {self.value}, {right.value.name}"
        return _Double(self.code, self.code.value(text, "double"))

    def __add__(self, other: float) -> "_Double":
        return self._apply("fadd", other)

    def __mul__(self, other: "_Double | Value") -> "_Double":
        return self._apply("fmul", other)

    def __truediv__(self, other: Value | float) -> "_Double":
        return self._apply("fdiv", other)

    def bits(self) -> Value:
        """Positive numbers have the order of their bits."""
        return self.code.value(f"bitcast {self.value} to i64", I64)

    def rounded(self) -> Value:
        """Half to even. The sum has no bits left for a fraction."""
        return (self + 2.0**52).bits() & 2**52 - 1

    def single(self) -> Value:
        return self.code.value(f"fptrunc {self.value} to float", FLOAT)


class _Axis(NamedTuple):
    """One side of a `Placement`."""

    source: Value
    resized: Value
    network: Value
    offset: Value

    @property
    def first(self) -> Value:
        """Where the picture starts in the network's input."""
        return self.offset.max(0)

    @property
    def shown(self) -> Value:
        return self.resized.min(self.network)

    def write_taps(self, code: Function, entry: Value, index: Value, stride: Value) -> None:
        """`Resize`'s entry for position `index` of the part that shows."""
        centre = _Double(code, index + self.first - self.offset) + 0.5
        position = (centre * (_Double(code, self.source) / self.resized) + -0.5).single()
        position = position.max(0.0).min((self.source - 1).to(FLOAT))
        before = position.to(I64)
        fraction = position - before.to(FLOAT)
        offsets = [n * stride for n in (before, (before + 1).min(self.source - 1))]
        weights = [(x * WEIGHT_ONE + 0.5).to(I64) for x in (fraction.like(1) - fraction, fraction)]
        for n, word in enumerate([*offsets, *weights]):
            (entry + 8 * n).store(word)


def _place(
    code: Function, settings: Preprocessing, source: Sequence[Value], network: Sequence[Value]
) -> list[_Axis]:
    resized = network
    if settings.resize != "stretch":
        across, down = (_Double(code, n) / s for n, s in zip(network, source, strict=True))
        is_across = (across.bits() < down.bits()).equals(settings.resize == "letterbox")
        ratio = _Double(code, is_across.select(across.value, down.value))
        if settings.resize == "crop":
            ratio /= settings.crop_fraction
        resized = [(ratio * side).rounded().max(1) for side in source]
    axes = []
    for sides in zip(source, resized, network, strict=True):
        half = code.value(f"sdiv {sides[2] - sides[1]}, 2", I64)
        axes.append(_Axis(*sides, half if settings.align == "center" else half.like(0)))
    return axes


def _value_table(settings: Preprocessing) -> Array:
    """For each channel, the input for each of the 256 pixel values, and then for the border."""
    levels = np.append(np.arange(256), settings.pad_value).astype(np.float32)
    return settings.normalise(np.tile(levels, (settings.channels, 1, 1)))


def _add_input(module: Module, name: str, settings: Preprocessing, shapes: Sequence[Shape]) -> None:
    """A function of the instance, a picture, the array to fill and the placement to report."""
    module.add_words(f"{name}.sizes", [(width, height) for _, height, width in shapes])
    module.add_bytes(f"{name}.values", _value_table(settings).tobytes())
    with (
        module.function(name, "void", PTR, *_PICTURE, PTR, PTR) as code,
        own_floating_point(code, module.platform.baseline),
    ):
        address, pixels, *numbers, array, placement = code.parameters
        form, *source, row_stride = (number.to(I64) for number in numbers)
        net = Instance(module, code, address)
        size = code.symbol(f"{name}.sizes") + net[Field.SHAPE] * 16
        x_axis, y_axis = _place(code, settings, source, [size.word(0), size.word(1)])
        with code.when(placement.to(I64).differs(0)):
            box = x_axis.offset, y_axis.offset, x_axis.resized, y_axis.resized
            placement.store(code.vector(box).to(I32))

        layout = code.symbol("ncnnq.formats") + form * (8 * len(FORMATS["RGB"]))
        pixel_bytes, *channel_offsets = (layout.word(n) for n in range(len(FORMATS["RGB"])))
        plane_size = x_axis.network * y_axis.network

        def write(position: Value, levels: Sequence[Value]) -> None:
            for channel, level in enumerate(levels):
                value = (code.symbol(f"{name}.values") + (level + 257 * channel) * 4).load(I32)
                (array + (plane_size * channel + position) * 4).store(value)

        if settings.resize == "letterbox":
            with code.loop(0, plane_size) as position:
                write(position, [code.constant(256)] * settings.channels)

        columns, row_taps = net.pointer(Field.PIXEL_SCRATCH), code.stack_bytes(_TAP_BYTES)
        row = columns + x_axis.network * _TAP_BYTES
        with code.loop(0, x_axis.shown) as x:
            x_axis.write_taps(code, columns + x * _TAP_BYTES, x, pixel_bytes)
        with code.loop(0, y_axis.shown) as y:
            y_axis.write_taps(code, row_taps, y, row_stride)
            _resize_row(code, form, [pixels, row, row_taps, columns], x_axis.shown)
            start = (y_axis.first + y) * x_axis.network + x_axis.first
            with code.loop(0, x_axis.shown) as x:
                write(start + x, _levels(settings, row + x * pixel_bytes, channel_offsets))


def _resize_row(code: Function, form: Value, addresses: Sequence[Value], width: Value) -> None:
    zero, one = code.constant(0), code.constant(1)
    words = [*(word for address in addresses for word in (zero, address)), one, width]
    arguments = code.stack_bytes(8 * len(words))
    for n, word in enumerate(words):
        (arguments + 8 * n).store(word)
    kernel = code.symbol("ncnnq.resizers").word(form).to(PTR)
    code.call_void(kernel, arguments, Variable(zero).slot, zero, one, code.null())


def _levels(settings: Preprocessing, pixel: Value, offsets: Sequence[Value]) -> list[Value]:
    """The pixel's value for each of the network's channels."""
    *colours, alpha = ((pixel + offset.max(0)).load(I8).to(I64) & 0xFF for offset in offsets)
    if settings.pixel_form == "GRAY":
        red, green, blue = (x * int(n) for x, n in zip(colours, GREY_WEIGHTS, strict=True))
        return [red + green + blue >> 8]
    rgba = [*colours, (offsets[3] >= 0).select(alpha, 255)]
    return [rgba[channel] for channel in PIXEL_FORMS[settings.pixel_form]]


def _check_picture(net: Instance, picture: Sequence[Value]) -> None:
    form, width, height, row_stride = (number.to(I64) for number in picture[1:])
    net.refuse_if((form < 0) | (form >= len(FORMATS)))
    net.refuse_if((width.min(height) < 1) | (width.max(height) > LONGEST_SIDE))
    pixel_bytes = net.code.symbol("ncnnq.formats").word(form * len(FORMATS["RGB"]))
    net.refuse_if(row_stride.max(row_stride * -1) < width * pixel_bytes)


def for_shape(settings: Preprocessing, shape: Shape) -> Preprocessing:
    """The settings that make an input of exactly this (c, h, w)."""
    return replace(settings, shape=shape[::-1], stride=0).for_images()


def add_pixel_functions(
    module: Module,
    interface: Interface,
    settings: Mapping[int, Preprocessing],
    shapes: Sequence[Sequence[Shape]],
) -> None:
    """`settings` are by the input's index, and `shapes` by that and then the shape's."""
    module.add_words("ncnnq.formats", list(FORMATS.values()))
    for channels in sorted({layout[0] for layout in FORMATS.values()}):
        module.add_kernel(f"ncnnq.resize.{channels}", Resize(channels))
    module.add_addresses("ncnnq.resizers", [f"ncnnq.resize.{x[0]}" for x in FORMATS.values()])
    for index, item in settings.items():
        _add_input(module, f"ncnnq.input.{index}", item, shapes[index])

    name = f"{interface.prefix}_preprocess"
    with module.function(name, I32, PTR, I32, *_PICTURE, PTR, PTR) as code:
        address, wanted, *picture, array, placement = code.parameters
        net = Instance(module, code, address)
        _check_picture(net, picture)
        net.claim(picture[0], array)
        for index in settings:
            with code.when(wanted.equals(index)):
                function = code.symbol(f"ncnnq.input.{index}")
                code.call_void(function, address, *picture, array, placement)
                net.finish(Status.OK)
        net.finish(Status.BAD_ARGUMENT)

    if interface.input_count > 1:
        return
    with module.function(f"{interface.prefix}_run_pixels", I32, PTR, *_PICTURE, PTR, PTR) as code:
        address, *picture, outputs, placement = code.parameters
        net = Instance(module, code, address)
        _check_picture(net, picture)
        net.claim(picture[0], outputs)
        array = net.pointer(Field.PIXEL_SCRATCH) + _row_bytes(shapes[0])
        code.call_void(code.symbol("ncnnq.input.0"), address, *picture, array, placement)
        operands = [address, Variable(array).slot, outputs]
        net.finish(code.call(code.symbol("ncnnq.run"), operands, I32, 0))
