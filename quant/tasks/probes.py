"""The few samples from whose outputs a task learns how to read a model.

They are chosen by their content, so no guess depends on the order of the samples, and a black
picture is the last to be asked.
"""

import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from ...runtime.images import IMAGE_SUFFIXES
from ...runtime.layer import Array
from ..data.samples import Samples
from ..parallel.mapping import map_samples

Outputs = dict[str, Array]
# The width and the height of a network's input.
Size = tuple[int, int]

_MOST_PROBES = 4
# No further sample is probed once the outputs hold this many values.
_ENOUGH_VALUES = 2**22


class Probe(NamedTuple):
    position: int
    inputs: Mapping[str, Array]
    outputs: Outputs

    @property
    def size(self) -> Size:
        return input_size(self.inputs)


def input_size(inputs: Mapping[str, Array]) -> Size:
    shape = next((array.shape for array in inputs.values() if array.ndim == 3), (1, 1, 1))
    return shape[2], shape[1]


def by_detail(samples: Samples) -> list[int]:
    """The positions, from the sample with the most detail on. A file's size tells it unread."""

    def detail(position: int) -> tuple[float, int]:
        path = samples.path(position)
        if path and path.suffix.lower() in IMAGE_SUFFIXES and path.is_file():
            return path.stat().st_size, zlib.crc32(bytes(path))
        (inputs,) = map_samples(lambda x: x.inputs, samples.subset([position]), 1)
        arrays = [array for array in inputs.values() if array.size]
        checksum = sum(zlib.crc32(array.tobytes()) for array in arrays)
        return sum(float(array.std()) for array in arrays), checksum

    positions = range(len(samples))
    return sorted(positions, key=detail, reverse=True) if len(samples) > 1 else [0]


def run_probes(
    samples: Samples, order: Sequence[int], run: Callable[[Mapping[str, Array]], Outputs]
) -> list[Probe]:
    """The first samples of `order`, with their outputs."""
    probes: list[Probe] = []
    for position in order[:_MOST_PROBES]:
        chosen = samples.subset([position])
        ((inputs, outputs),) = map_samples(lambda x: (x.inputs, run(x.inputs)), chosen, 1)
        probes.append(Probe(position, inputs, outputs))
        if sum(array.size for x in probes for array in x.outputs.values()) >= _ENOUGH_VALUES:
            break
    return probes
