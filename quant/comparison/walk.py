"""Each int8 layer's input as it would be without any error before it, in the int8 model's values.

A quantizer may scale, negate or shift each channel of an inner blob. That is no error, so the
map between the two models' values is learned on the way.
"""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Self

import numpy as np

from ...runtime.graph import Graph
from ...runtime.layer import Array, Layer
from ...runtime.layers.convolution import Convolution
from ...runtime.layers.weighted import Quantizable
from ...runtime.layers.wiring import Input
from ...runtime.net import Net
from ..parallel import ordered_map
from .matching import thinned
from .scoring import energy

Blobs = dict[str, Array]

# Rounded weights alone miss less than this share of a blob's energy.
_SOUND_MISS = 0.01
# A map or a repair is believed if it leaves less than this share of the miss.
_EXPLAINED = 0.1
_MOST_REPAIRS = 3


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


class Step(NamedTuple):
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
class Walk:
    """Runs the int8 model's float twin, and puts the truth back after each int8 layer."""

    twin: Net
    layers: Sequence[Layer]
    inputs: Sequence[Blobs]
    # By a layer's output, the float model's values in each sample. `pinned` blobs must keep them.
    truths: Mapping[str, Sequence[Array]]
    pinned: Container[str]
    threads: int

    def steps(self) -> tuple[bool, list[Step]]:
        """Whether the model is rescaled, and a step for each layer.

        A map would hide a fault in one layer's weights. But a rescaling always shows in two
        layers: the one that makes it, and the one that undoes it.
        """
        plain = self._run(rescaled=False)
        if sum(step.miss > _SOUND_MISS for step in plain) < 2:
            return False, plain
        mapped = self._run(rescaled=True)
        explained = [
            before.miss > _SOUND_MISS and after.miss < _EXPLAINED * before.miss
            for before, after in zip(plain, mapped, strict=True)
        ]
        worsened = [
            after.miss > _SOUND_MISS and before.miss < _EXPLAINED * after.miss
            for before, after in zip(plain, mapped, strict=True)
        ]
        if sum(explained) >= 2 + sum(worsened):
            return True, mapped
        return False, plain

    def _run(self, rescaled: bool) -> list[Step]:
        known, steps, repairs = [dict(blobs) for blobs in self.inputs], [], 0
        for layer in self.layers:
            blob = layer.outputs[0]
            between = self.twin.graph.needed_for(layer.outputs, known[0])
            entries = sorted({name for x in between for name in x.inputs if name in known[0]})
            run = partial(self.twin.run, outputs=list(dict.fromkeys(layer.inputs + layer.outputs)))
            given = [{name: blobs[name] for name in entries} for blobs in known]
            results = list(ordered_map(run, given, self.threads))
            step = Step([{name: result[name] for name in layer.inputs} for result in results])
            ideal = found = [result[blob] for result in results]
            if blob in self.truths:
                ideal = [x.reshape(y.shape) for x, y in zip(self.truths[blob], found, strict=True)]
                if rescaled and blob not in self.pinned:
                    step = _fitted(layer, step.inputs, ideal, found)
                    if step.miss > _SOUND_MISS and repairs < _MOST_REPAIRS:
                        repaired = _repaired(self.twin.graph.producer(blob), step, ideal)
                        step, repairs = repaired or step, repairs + 1
                    assert step.channel_map
                    ideal = [x * step.channel_map.gain + step.channel_map.offset for x in ideal]
                else:
                    step = step._replace(miss=noise_ratio(ideal, found))
            for blobs, result, value in zip(known, results, ideal, strict=True):
                blobs.update(result | {blob: value})
            steps.append(step)
        return steps


def _fitted(layer: Layer, inputs: list[Blobs], truths: list[Array], found: list[Array]) -> Step:
    channel_map = ChannelMap.fit(layer, truths, found)
    return Step(inputs, channel_map, noise_ratio(truths, [channel_map.back(x) for x in found]))


def _repaired(twin: Layer, step: Step, truths: list[Array]) -> Step | None:
    """The step with the map that the layer would have if one factor mended its weights.

    A map of its faulty output would pass the fault on, and the blame with it.
    """
    from scipy.optimize import minimize_scalar

    if not isinstance(twin, Quantizable):
        return None

    def attempt(octaves: float, count: int | None = 2) -> Step:
        layer = twin.copy()
        layer.weights["weight"] = twin.weights["weight"] * np.float32(2.0**octaves)
        net = Net(Graph([Input("input", [], layer.inputs), layer]), 1)
        found = [net.run(blobs)[layer.outputs[0]] for blobs in step.inputs[:count]]
        return _fitted(layer, step.inputs, truths[:count], found)

    start = min(range(-7, 8), key=lambda octaves: attempt(octaves).miss)
    bounds, options = (start - 1, start + 1), {"xatol": 0.005}
    best = attempt(
        minimize_scalar(lambda x: attempt(x).miss, None, bounds, options=options).x, None
    )
    return best._replace(miss=step.miss) if best.miss < _EXPLAINED * step.miss else None
