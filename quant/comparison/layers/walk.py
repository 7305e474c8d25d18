"""Each int8 layer's input as it would be without any error before it, in the int8 model's values.

A quantizer may scale, negate or shift each channel of an inner blob. That is no error, so the
map between the two models' values is learned on the way.
"""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Self

import numpy as np

from ....runtime.graph import Graph
from ....runtime.layer import Array, Layer
from ....runtime.layers.convolution import Convolution
from ....runtime.layers.weighted import Quantizable
from ....runtime.net import Net
from ....runtime.threads import ordered_map
from ...analysis.metrics import energy
from .matching import thinned

Blobs = dict[str, Array]

# Rounded weights alone miss less than the first share of a blob's energy, and never the second.
_SOUND_MISS, _FAULTY_MISS = 0.01, 0.03
# A map or a repair is believed if it leaves less than this share of the miss.
_EXPLAINED = 0.1
_LEAST_RESCALING = 0.05
_MOST_SEARCHES, _SEARCH_SAMPLES = 3, 4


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
        plain, _ = self._run(self.twin, rescaled=False)
        if sum(step.miss > _SOUND_MISS for step in plain) < 2:
            return False, plain
        mapped, known = self._run(self.twin, rescaled=True)
        if not any(map(_shows_rescaling, plain, mapped)):
            return False, plain
        misses = zip(self.layers, mapped, strict=True)
        for layer in [layer for layer, step in misses if step.miss > _FAULTY_MISS][:_MOST_SEARCHES]:
            if mended := self._mended(layer, known[:_SEARCH_SAMPLES]):
                mapped, known = self._run(Net(mended, 1), rescaled=True)
                break
        if sum(map(_shows_rescaling, plain, mapped)) < 2 or weights_differ(mapped):
            return False, plain
        return True, mapped

    def _run(self, twin: Net, rescaled: bool) -> tuple[list[Step], list[Blobs]]:
        known, steps = [dict(blobs) for blobs in self.inputs], []
        for layer in self.layers:
            results = self._results(twin, layer, known)
            step, ideal = self._step(layer, results, rescaled)
            for blobs, result, value in zip(known, results, ideal, strict=True):
                blobs.update(result | {layer.outputs[0]: value})
            steps.append(step)
        return steps, known

    def _results(self, twin: Net, layer: Layer, known: Sequence[Blobs]) -> list[Blobs]:
        """The layer's inputs and outputs in each sample."""
        between = twin.graph.needed_for(layer.outputs, known[0])
        entries = sorted({name for x in between for name in x.inputs if name in known[0]})
        run = partial(twin.run, outputs=list(dict.fromkeys(layer.inputs + layer.outputs)))
        given = [{name: blobs[name] for name in entries} for blobs in known]
        return list(ordered_map(run, given, self.threads))

    def _step(self, layer: Layer, results: list[Blobs], rescaled: bool) -> tuple[Step, list[Array]]:
        """The step, and the layer's output as it should be."""
        blob = layer.outputs[0]
        inputs = [{name: result[name] for name in layer.inputs} for result in results]
        found = [result[blob] for result in results]
        if blob not in self.truths:
            return Step(inputs), found
        truths = [x.reshape(y.shape) for x, y in zip(self.truths[blob], found, strict=False)]
        if not rescaled or blob in self.pinned:
            return Step(inputs, None, noise_ratio(truths, found)), truths
        fitted = ChannelMap.fit(layer, truths, found)
        miss = noise_ratio(truths, [fitted.back(x) for x in found])
        return Step(inputs, fitted, miss), [x * fitted.gain + fitted.offset for x in truths]

    def _mended(self, layer: Layer, known: Sequence[Blobs]) -> Graph | None:
        """The twin with one factor on the weights of this layer or one before, if that mends it.

        A wrong weight scale looks like a rescaling that nothing undoes. Its map would pass the
        fault on to later layers, and the blame with it.
        """
        from scipy.optimize import minimize_scalar

        graph, anchors = self.twin.graph, {x.outputs[0] for x in self.layers}
        between = graph.needed_for(layer.outputs, anchors - {layer.outputs[0]})
        near = {blob for x in between for blob in x.inputs + x.outputs} & anchors
        before = [x for x in graph.needed_for(layer.outputs) if x.outputs[0] in anchors]
        # Those that feed it directly come last, and then the layer itself.
        before.sort(key=lambda x: x.outputs[0] in near)
        suspects = [x for x in before if isinstance(x, Quantizable)]

        def scaled(suspect: Layer, octaves: float) -> Graph:
            twin = graph.copy()
            weights = twin.producer(suspect.outputs[0]).weights
            weights["weight"] = weights["weight"] * np.float32(2.0**octaves)
            return twin

        def miss(suspect: Layer, octaves: float) -> float:
            stale = set(suspect.outputs)
            for other in graph:
                if stale.intersection(other.inputs):
                    stale.update(other.outputs)
            kept = [{k: v for k, v in blobs.items() if k not in stale} for blobs in known]
            results = self._results(Net(scaled(suspect, octaves), 1), layer, kept)
            return self._step(layer, results, rescaled=True)[0].miss

        trials = []
        for suspect in suspects[-_MOST_SEARCHES:]:
            start = min(range(-7, 8), key=partial(miss, suspect))
            best = minimize_scalar(
                partial(miss, suspect), bounds=(start - 1, start + 1), options={"xatol": 0.005}
            )
            trials.append((best.fun, best.x, suspect))
        if not trials:
            return None
        least, octaves, culprit = min(trials, key=lambda trial: trial[0])
        return scaled(culprit, octaves) if least < _EXPLAINED * miss(culprit, 0) else None


def weights_differ(steps: Sequence[Step]) -> bool:
    """Whether most layers miss more than rounding explains, as after further training."""
    misses = [step.miss > _FAULTY_MISS for step in steps]
    return sum(misses) > max(len(steps) / 2, 1)


def _shows_rescaling(plain: Step, mapped: Step) -> bool:
    """Whether gains other than 1 explain what a layer seems to miss."""
    if not mapped.channel_map or plain.miss < _SOUND_MISS:
        return False
    has_gains = np.abs(mapped.channel_map.gain - 1).mean() > _LEAST_RESCALING
    return bool(has_gains and mapped.miss < _EXPLAINED * plain.miss)
