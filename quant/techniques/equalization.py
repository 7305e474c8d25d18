"""Evening out the ranges of the channels that share an input scale."""

from collections.abc import Container, Mapping

import numpy as np

from ...runtime.graph import Graph
from ...runtime.layer import Array, Layer, Shape
from ...runtime.layers.weighted import Weighted
from ..auto.affine import map_input, map_output
from ..auto.noise_model import NoiseModel
from .channels import FIXED, absorbs_gains, channel_classes, emits_gains

# The widest channel sets the step. A norm of this order stands in for that maximum: it is smooth,
# and it leaves more headroom, and larger weights, to the channels that matter less.
_ORDER = 6
_ROUNDS = 24
# Keeps blobs and weights far from the ends of fp16.
_MAX_LOG_GAIN = np.log(128)


def balance(classes: list[Array], extents: list[Array], weights: list[Array]) -> Array:
    """The gain of each class that gives several layers the least rounding noise in all.

    Per layer, the lists hold the class, the range and the importance of each input channel. A
    layer's noise is `norm(gain * extent)**2 * sum(weight / gain**2)`, which is convex in the
    logarithms of the gains.
    """
    owner = np.repeat(np.arange(len(classes)), [len(ids) for ids in classes])
    ids = np.concatenate(classes)
    extent = np.concatenate([values / values.max() for values in extents])
    weight = np.concatenate([w * e.max() ** 2 for w, e in zip(weights, extents, strict=True)])
    weight += 1e-6 * (np.bincount(owner, weight) / np.bincount(owner))[owner] + 1e-60
    count = ids.max() + 1
    logs = np.zeros(count)
    for _ in range(_ROUNDS):
        gain = np.exp(logs)[ids]
        crowding, noise = (gain * extent) ** _ORDER, weight / gain**2
        crowding_sums, noise_sums = np.bincount(owner, crowding), np.bincount(owner, noise)
        step_squared = crowding_sums ** (2 / _ORDER)
        # The two halves of the gradient, which are equal at the minimum.
        up = np.bincount(ids, noise * step_squared[owner], count)
        down = np.bincount(
            ids, crowding * (step_squared * noise_sums / crowding_sums)[owner], count
        )
        logs += np.log((up + 1e-300) / (down + 1e-300)) / (_ORDER + 2)
        logs = logs.clip(-_MAX_LOG_GAIN, _MAX_LOG_GAIN)
        logs[FIXED] = 0
    return np.exp(logs)


def private_gains(model: NoiseModel, extent: Array) -> Array:
    """The best gains for a layer that shares its input's channels with no other."""
    ids = np.arange(len(extent)) + FIXED + 1
    return balance([ids], [extent], [model.rounding_weights])[ids]


def equalize(
    graph: Graph,
    shapes: Mapping[str, Shape],
    models: Mapping[Layer, NoiseModel],
    kept: Container[str],
    frozen: Container[Layer],
) -> dict[Layer, Array]:
    """Rescale channels within `graph`, and give the gains on the inputs of the layers in `models`.

    Each gain goes into the layers that make the channel, and out of those that read it.
    """
    classes = channel_classes(graph, shapes, kept, frozen)
    readers = [layer for layer in models if absorbs_gains(layer, shapes)]
    if not readers:
        return {}
    gains = balance(
        [classes[layer.inputs[0]] for layer in readers],
        [np.maximum(*models[layer].reaches()) for layer in readers],
        [models[layer].rounding_weights for layer in readers],
    )
    count = max(int(ids.max()) for ids in classes.values()) + 1
    gains = np.pad(gains, (0, count - len(gains)), constant_values=1).astype(np.float32)
    moved = {blob: gains[ids] for blob, ids in classes.items() if (gains[ids] != 1).any()}
    for layer in graph:
        if isinstance(layer, Weighted) and layer.inputs[0] in moved:
            map_input(layer, moved[layer.inputs[0]])
        if layer.outputs[0] in moved and emits_gains(layer, shapes):
            map_output(layer, moved[layer.outputs[0]])
    return {layer: moved[layer.inputs[0]] for layer in readers if layer.inputs[0] in moved}
