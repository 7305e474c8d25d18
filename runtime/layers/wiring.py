"""Layers that only give blobs their names."""

from collections.abc import Sequence

from ..errors import DataError
from ..layer import Array, Int, Layer, Passes, Shape, register


@register
class Input(Layer):
    input_count = (0, 0)
    # One Input often names all the caches of a decoder.
    output_count = (1, None)

    w = Int(0)
    h = Int(1)
    d = Int(11)
    c = Int(2)

    @property
    def shape(self) -> Shape | None:
        """The size that the file states, if it does. It is a hint: ncnn takes any size."""
        sizes = [size for size in (self.c, self.d, self.h, self.w) if size]
        return tuple(sizes) if self.w and min(sizes) > 0 else None

    def forward(self, *inputs: Array) -> Array:
        raise DataError(f"no data was given for the input {' or '.join(self.outputs)}")


@register
class Split(Layer):
    output_count = (1, None)
    traced = True
    passes = Passes.VALUES | Passes.GAIN
    keeps_shape = True

    def forward(self, *inputs: Array) -> Sequence[Array]:
        return [inputs[0]] * len(self.outputs)
