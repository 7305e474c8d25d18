"""Each int8 layer's input as it would be without any error before it, in the int8 model's values.

A quantizer may scale, negate or shift each channel of an inner blob. That is no error, so the
map between the two models' values is learned on the way.
"""

from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple, Self

import numpy as np

from ....runtime.graph import Graph
from ....runtime.layer import Array, Layer
from ....runtime.layers.convolution import Convolution
from ...analysis.metrics import energy
from ..pair import Pair
from .matching import is_rescaled, thinned
from .stepping import Blobs, Stepper

# Rounded weights alone miss less than the first share of a blob's energy, and never the second.
_SOUND_MISS, _FAULTY_MISS = 0.01, 0.03
# A map is believed if it leaves less than this share of the miss.
_EXPLAINED = 0.1
_LEAST_RESCALING = 0.05
_MOST_TRIED_SAMPLES = 4


class ChannelMap(NamedTuple):
    """`int8 model's value = gain * float model's value + offset`, for each channel."""

    gain: Array
    offset: Array
    # Bounds on the way back, for the nearly dead channels, whose gain is a guess.
    low: Array
    high: Array

    @classmethod
    def fit(cls, layer: Layer, expected: Sequence[Array], found: Sequence[Array]) -> Self:
        """It matches each channel's mean and spread. Least squares would shrink a noisy one."""
        rank = found[0].ndim
        axis = 1 if rank == 2 and not isinstance(layer, Convolution) else 0
        truths, results = (
            [blob.swapaxes(0, axis).reshape(blob.shape[axis], -1) for blob in blobs]
            for blobs in (expected, found)
        )
        x, y = (np.hstack([thinned(item) for item in rows]) for rows in (truths, results))
        x_mean, y_mean = x.mean(axis=1), y.mean(axis=1)
        x, y = x - x_mean[:, None], y - y_mean[:, None]
        xx, yy, xy = (np.einsum("ij,ij->i", a, b) for a, b in ((x, x), (y, y), (x, y)))
        alive = (xx > 1e-12 * np.square(x_mean)) & (yy > 1e-12 * np.square(y_mean)) & (xy != 0)
        gain = np.ones(len(x))
        if alive.any():
            gain[alive] = np.sqrt(yy[alive] / xx[alive]) * np.sign(xy[alive])
            gain[~alive] = np.median(gain[alive]) or 1
        low = np.min([item.min(axis=1) for item in truths], axis=0)
        high = np.max([item.max(axis=1) for item in truths], axis=0)
        shape = (-1, *[1] * (rank - 1 - axis))
        rows = (gain, y_mean - gain * x_mean, 2 * low - high, 2 * high - low)
        return cls(*(row.astype(np.float32).reshape(shape) for row in rows))

    def forth(self, truth: Array) -> Array:
        return truth * self.gain + self.offset

    def back(self, found: Array) -> Array:
        return ((found - self.offset) / self.gain).clip(self.low, self.high)


class AlignedLayer(NamedTuple):
    """One layer in each sample: its inputs, and the float model's values of its output, if any."""

    layer: Layer
    inputs: list[Blobs]
    truths: list[Array]
    channel_map: ChannelMap | None = None
    # The share of the float model's blob that the layer misses by its weights alone.
    miss: float = 0

    def back(self, found: Array) -> Array:
        """The layer's output in the float model's values."""
        return self.channel_map.back(found) if self.channel_map else found


def noise_ratio(truths: Sequence[Array], found: Iterable[Array]) -> float:
    noise = sum(energy(y - x.reshape(y.shape)) for x, y in zip(truths, found, strict=True))
    return noise / max(sum(map(energy, truths)), 1e-200)


@dataclass
class Aligner:
    """Runs the dequantized model, and puts the float model's values back after each int8 layer."""

    pair: Pair
    dequantized: Graph
    layers: Sequence[Layer]
    # By a layer's output, the float model's blob.
    matches: Mapping[str, str]
    threads: int

    def align(self, inputs: Sequence[Blobs], rescaled: Container[str]) -> Iterator[AlignedLayer]:
        """Layer by layer, with a map for each of the `rescaled` blobs."""
        blobs = [[*layer.inputs, layer.outputs[0]] for layer in self.layers]
        their_inputs = [self.pair.int8_inputs(x) for x in inputs]
        ideal = Stepper(self.dequantized, their_inputs, chain(*blobs), self.threads)
        exact = Stepper(self.pair.float_graph, inputs, self.matches.values(), self.threads)
        for layer, names in zip(self.layers, blobs, strict=True):
            results, blob = ideal.take(names), layer.outputs[0]
            found = [result.pop(blob) for result in results]
            if (theirs := self.matches.get(blob)) is None:
                yield AlignedLayer(layer, results, [])
                continue
            truths = [x[theirs] for x in exact.take([theirs])]
            wanted = [x.reshape(y.shape) for x, y in zip(truths, found, strict=True)]
            fitted = ChannelMap.fit(layer, wanted, found) if blob in rescaled else None
            ideal.replace(blob, map(fitted.forth, wanted) if fitted else wanted)
            miss = noise_ratio(truths, map(fitted.back, found) if fitted else found)
            yield AlignedLayer(layer, results, truths, fitted, miss)

    def rescaled_blobs(self, inputs: Sequence[Blobs]) -> set[str]:
        """Those whose names say so. Release 0.1.0 did not rename them, so there it is measured.

        A map would hide a fault in one layer's weights. But a rescaling always shows in two
        layers: the one that makes it, and the one that undoes it.
        """
        if named := {blob for blob in self.matches if is_rescaled(blob, self.pair.float_graph)}:
            return named
        inputs = inputs[:_MOST_TRIED_SAMPLES]
        plain = [aligned.miss for aligned in self.align(inputs, ())]
        if sum(miss > _SOUND_MISS for miss in plain) < 2:
            return set()
        outputs = {self.dequantized.origin(self.pair.int8_names[x]) for x in self.pair.measured}
        inner = self.matches.keys() - outputs
        misses, explained = [], 0
        for plain_miss, mapped in zip(plain, self.align(inputs, inner), strict=True):
            misses.append(mapped.miss)
            explained += _shows_rescaling(plain_miss, mapped)
        return inner if explained >= 2 and not weights_differ(misses) else set()


def weights_differ(misses: Sequence[float]) -> bool:
    """Whether most layers miss more than rounding explains, as after further training."""
    return sum(miss > _FAULTY_MISS for miss in misses) > max(len(misses) / 2, 1)


def _shows_rescaling(plain_miss: float, mapped: AlignedLayer) -> bool:
    """Whether gains other than 1 explain what a layer seems to miss."""
    if not mapped.channel_map or plain_miss < _SOUND_MISS:
        return False
    has_gains = np.abs(mapped.channel_map.gain - 1).mean() > _LEAST_RESCALING
    return bool(has_gains and mapped.miss < _EXPLAINED * plain_miss)
