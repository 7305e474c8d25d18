"""Cutting a large picture down to what the per-layer analysis can hold."""

import math
from collections.abc import Mapping

from ....runtime.errors import ModelError
from ....runtime.layer import Array
from ....runtime.net import Net
from ...tasks.probes import Size
from ..pair import Pair

# Networks halve their input up to six times, and join what they have halved.
_MULTIPLE = 64
# This many pictures are cropped, and share the values that may be held.
CROPS = 2


def crop_size(pair: Pair, inputs: Mapping[str, Array], most_values: int) -> Size | None:
    """None if one picture's blobs hold at most `most_values`, or if no other size runs."""
    sides = {array.shape[1:] for array in inputs.values()}
    if len(sides) > 1 or len(whole := sides.pop()) != 2:
        return None
    net = Net(pair.float_graph, 1)
    shapes = net.shapes({name: array.shape for name, array in inputs.items()})
    values = sum(map(math.prod, shapes.values()))
    ratio = math.sqrt(most_values / (CROPS * values))
    height, width = (min(max(int(x * ratio) // _MULTIPLE, 1) * _MULTIPLE, x) for x in whole)
    if values <= most_values or (height, width) == whole:
        return None
    smaller = {name: (len(array), height, width) for name, array in inputs.items()}
    theirs = {pair.int8_names[name]: shape for name, shape in smaller.items()}
    try:
        found = net.shapes(smaller), Net(pair.int8_graph, 1).shapes(theirs)
    except ModelError:
        return None
    runs = all(name in found[0] and pair.int8_names[name] in found[1] for name in pair.measured)
    return (width, height) if runs else None


def cropped(inputs: Mapping[str, Array], size: Size) -> dict[str, Array]:
    """The middle of each input."""
    width, height = size
    middles = {}
    for name, array in inputs.items():
        top, left = max(array.shape[1] - height, 0) // 2, max(array.shape[2] - width, 0) // 2
        middles[name] = array[:, top : top + height, left : left + width].copy()
    return middles
