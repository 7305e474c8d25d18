"""Equalization: evening out the ranges of the channels that share an input scale."""

import numpy as np

from ...runtime.layer import Array
from ...runtime.layers.affine import fold_after, fold_before
from ...runtime.layers.weighted import Weighted
from ..fitting import settings
from ..fitting.channels import FIXED, absorbs_gains, channel_classes, emits_gains
from ..fitting.draft import Draft
from ..fitting.technique import Technique

# The gains have settled to well under a dB by then.
_ROUNDS = 24


class Equalization(Technique):
    """Each gain goes into the layers that make the channel, and out of those that read it."""

    name = "equalization"

    def rewrite(self, draft: Draft) -> None:
        graph, shapes = draft.graph, draft.shapes
        readers = [item for layer, item in draft.inputs.items() if absorbs_gains(layer, shapes)]
        if not readers:
            return
        classes = channel_classes(graph, shapes, draft.problem.keep_blobs, draft.frozen)
        gains = balance(
            [classes[item.layer.inputs[0]] for item in readers],
            [np.maximum(*item.model.reaches()) for item in readers],
            [item.model.rounding_weights for item in readers],
        )
        count = max(int(ids.max()) for ids in classes.values()) + 1
        gains = np.pad(gains, (0, count - len(gains)), constant_values=1).astype(np.float32)
        moved = {blob: gains[ids] for blob, ids in classes.items() if (gains[ids] != 1).any()}
        draft.rescaled.update(moved)
        for layer in graph:
            if isinstance(layer, Weighted) and layer.inputs[0] in moved:
                fold_before(layer, 1 / moved[layer.inputs[0]].astype(np.float64))
            if layer.outputs[0] in moved and emits_gains(layer, shapes):
                fold_after(layer, moved[layer.outputs[0]])
        for item in readers:
            item.gain = moved.get(item.layer.inputs[0], item.gain)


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
        crowding, noise = (gain * extent) ** settings.NORM_ORDER, weight / gain**2
        crowding_sums, noise_sums = np.bincount(owner, crowding), np.bincount(owner, noise)
        step_squared = crowding_sums ** (2 / settings.NORM_ORDER)
        # The two halves of the gradient, which are equal at the minimum.
        up = np.bincount(ids, noise * step_squared[owner], count)
        down = np.bincount(
            ids, crowding * (step_squared * noise_sums / crowding_sums)[owner], count
        )
        logs += np.log((up + 1e-300) / (down + 1e-300)) / (settings.NORM_ORDER + 2)
        logs = logs.clip(-np.log(settings.MAX_GAIN), np.log(settings.MAX_GAIN))
        logs[FIXED] = 0
    return np.exp(logs)
