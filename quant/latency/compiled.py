"""What a layer costs in ncnnq's own kernels: those of `ncnnq compile` and of `Net`.

There every layer is quicker in int8, and whatever makes a blob stores it as its reader wants it.
"""

import math
from collections.abc import Sequence

from ...runtime.layer import Layer, Shape
from .cpu import FREE_LAYERS
from .work import Work, precision

# Round figures for a desktop core, in seconds.
COSTS = {
    "float.products": 1 / 75e9,
    "int8.products": 1 / 250e9,
    "blob.bytes": 1 / 50e9,
}


def count_work(layer: Layer, inputs: Sequence[Shape], output: Shape, takes_int8: bool) -> Work:
    work = Work()
    if layer.type_name not in FREE_LAYERS:
        products = layer.multiply_adds(inputs, output)
        # A layer without products is mostly fused into a neighbour.
        size = 4 if products and not layer.is_int8 else 1
        # Quantizing takes about as long as one more byte.
        size += layer.is_int8 and not takes_int8
        work.add(precision(layer), products=products)
        work.add("blob", bytes=size * sum(map(math.prod, inputs)))
    return work
