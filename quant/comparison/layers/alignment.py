"""Each int8 layer's input as it would be without any error before it, in the int8 model's values.

A quantizer may scale, negate or shift each channel of an inner blob. That is no error, so the
map between the two models' values is learned on the way.
"""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Self

import numpy as np

from ....runtime.layer import Array, Layer
from ....runtime.layers.convolution import Convolution
from ....runtime.net import Net
from ....runtime.threads import ordered_map
from ...analysis.metrics import energy
from .matching import thinned

Blobs = dict[str, Array]

# Rounded weights alone miss less than the first share of a blob's energy, and never the second.
_SOUND_MISS, _FAULTY_MISS = 0.01, 0.03
# A map is believed if it leaves less than this share of the miss.
_EXPLAINED = 0.1
_LEAST_RESCALING = 0.05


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

    def back(self, found: Array) -> Array:
        return ((found - self.offset) / self.gain).clip(self.low, self.high)


class AlignedLayer(NamedTuple):
    """One layer's inputs in each sample, and the map of its output."""

    inputs: list[Blobs]
    channel_map: ChannelMap | None = None
    # The share of the float model's blob that the layer misses by its weights alone.
    miss: float = 0

    def back(self, found: Array) -> Array:
        """The layer's output in the float model's values."""
        return self.channel_map.back(found) if self.channel_map else found


def noise_ratio(truths: Sequence[Array], found: Sequence[Array]) -> float:
    noise = sum(energy(y - x.reshape(y.shape)) for x, y in zip(truths, found, strict=True))
    return noise / max(sum(map(energy, truths)), 1e-200)


@dataclass
class Aligner:
    """Runs the dequantized model, and puts the float model's values back after each int8 layer."""

    net: Net
    layers: Sequence[Layer]
    inputs: Sequence[Blobs]
    # By a layer's output, the float model's values in each sample. `pinned` blobs must keep them.
    truths: Mapping[str, Sequence[Array]]
    pinned: Container[str]
    threads: int

    def align(self) -> tuple[bool, list[AlignedLayer]]:
        """Whether the model is rescaled, and each layer's inputs and map.

        A map would hide a fault in one layer's weights. But a rescaling always shows in two
        layers: the one that makes it, and the one that undoes it.
        """
        plain = self._run(rescaled=False)
        if sum(aligned.miss > _SOUND_MISS for aligned in plain) < 2:
            return False, plain
        mapped = self._run(rescaled=True)
        if sum(map(_shows_rescaling, plain, mapped)) < 2 or weights_differ(mapped):
            return False, plain
        return True, mapped

    def _run(self, rescaled: bool) -> list[AlignedLayer]:
        known, layers = [dict(blobs) for blobs in self.inputs], []
        for layer in self.layers:
            results = self._results(layer, known)
            aligned, ideal = self._fit(layer, results, rescaled)
            for blobs, result, value in zip(known, results, ideal, strict=True):
                blobs.update(result | {layer.outputs[0]: value})
            layers.append(aligned)
        return layers

    def _results(self, layer: Layer, known: Sequence[Blobs]) -> list[Blobs]:
        """The layer's inputs and outputs in each sample."""
        between = self.net.graph.needed_for(layer.outputs, known[0])
        entries = sorted({name for x in between for name in x.inputs if name in known[0]})
        run = partial(self.net.run, outputs=list(dict.fromkeys(layer.inputs + layer.outputs)))
        given = [{name: blobs[name] for name in entries} for blobs in known]
        return list(ordered_map(run, given, self.threads))

    def _fit(
        self, layer: Layer, results: list[Blobs], rescaled: bool
    ) -> tuple[AlignedLayer, list[Array]]:
        """The layer's map, and its output as it should be."""
        blob = layer.outputs[0]
        inputs = [{name: result[name] for name in layer.inputs} for result in results]
        found = [result[blob] for result in results]
        if blob not in self.truths:
            return AlignedLayer(inputs), found
        truths = [x.reshape(y.shape) for x, y in zip(self.truths[blob], found, strict=False)]
        if not rescaled or blob in self.pinned:
            return AlignedLayer(inputs, None, noise_ratio(truths, found)), truths
        fitted = ChannelMap.fit(layer, truths, found)
        miss = noise_ratio(truths, [fitted.back(x) for x in found])
        return AlignedLayer(inputs, fitted, miss), [x * fitted.gain + fitted.offset for x in truths]


def weights_differ(layers: Sequence[AlignedLayer]) -> bool:
    """Whether most layers miss more than rounding explains, as after further training."""
    misses = [aligned.miss > _FAULTY_MISS for aligned in layers]
    return sum(misses) > max(len(layers) / 2, 1)


def _shows_rescaling(plain: AlignedLayer, mapped: AlignedLayer) -> bool:
    """Whether gains other than 1 explain what a layer seems to miss."""
    if not mapped.channel_map or plain.miss < _SOUND_MISS:
        return False
    has_gains = np.abs(mapped.channel_map.gain - 1).mean() > _LEAST_RESCALING
    return bool(has_gains and mapped.miss < _EXPLAINED * plain.miss)
