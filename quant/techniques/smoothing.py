"""Smoothing: moving the outliers of a token's features into the weights that read them.

This is SmoothQuant (Xiao et al., 2022), with each feature's mean taken out too. Its exponent gives
way to the gains that minimise the expected noise.
"""

from collections.abc import Sequence

import numpy as np

from ...runtime.layer import Array, Layer
from ...runtime.layers.arithmetic import Binary
from ...runtime.layers.attention import MultiHeadAttention
from ...runtime.layers.normalization import LayerNorm, RMSNorm
from ..fitting import settings
from ..fitting.draft import Draft
from ..fitting.technique import Technique
from ..fitting.token_layer import TokenLayer

# A norm of this order stands in for a row's peak.
_ORDER = 8
_ROUNDS = 24
_FEWEST_ROWS, _MOST_ROWS = 64, 1024
_TINY = 1e-30


class Smoothing(Technique):
    name = "smoothing"

    def rewrite(self, draft: Draft) -> None:
        """Where it is free: in the norm before the layers, and inside attention."""
        norms = [x for x in draft.graph if isinstance(x, LayerNorm | RMSNorm) and x.affine]
        if draft.tokens:
            draft.problem.map("smoothing", _smooth_attention, draft.tokens.values())
        for norm in norms:
            _fold_into_norm(draft, norm)

    def adapt_inputs(self, item: TokenLayer) -> None:
        """Elsewhere it takes a layer for the means and one for the gains, so each has to pay."""
        for index, matrices in item.sources.items():
            product = _Product([(item, matrix) for matrix in matrices])
            gain, mean = product.best(shifts=True, worth=settings.WORTH_A_PRODUCT)
            product.apply(gain, mean)
            if mean.any():
                item.prepend(index, Binary.SUB, mean)
            if (gain != 1).any():
                item.prepend(index, Binary.MUL, gain)


class _Product:
    """Some tokens, and the matrices that all read them."""

    def __init__(self, readers: Sequence[tuple[TokenLayer, str]]) -> None:
        self.readers = readers
        rows = readers[0][0].seen[readers[0][1]]
        self.mean = rows.mean(axis=0, dtype=np.float64)
        self.rows = _some(rows)
        # Each matrix counts relative to its own outputs.
        weights = [item.weight(x) / (item.outputs(x).std() + _TINY) for item, x in readers]
        self.weight = _some(np.concatenate(weights))
        # Attention's first three projections give all tokens one scale.
        self.share_scale = any(x in ("q_weight", "k_weight", "v_weight") for _, x in readers)

    def best(self, shifts: bool, worth: float = 1) -> tuple[Array, Array]:
        """The gains and the means. Each is left out unless it divides the noise by `worth`."""
        ones, zeros = np.ones_like(self.mean), np.zeros_like(self.mean)
        if len(self.rows) < _FEWEST_ROWS or not (self.rows.std(axis=0).any() and self.weight.any()):
            return ones, zeros
        options = []
        for mean in (zeros, _in_fp16(self.mean)) if shifts else (zeros,):
            gain = _in_fp16(smoothing_gains(self.rows - mean, self.weight, self.share_scale))
            options += [(ones, mean), (gain, mean)]

        def loss(option: tuple[Array, Array]) -> float:
            gain, mean = option
            layers = int(mean is not zeros) + int(gain is not ones)
            noise = _noise((self.rows - mean) * gain, self.weight / gain, self.share_scale)
            return noise * worth**layers

        return min(options, key=loss)

    def apply(self, gain: Array, mean: Array) -> None:
        for item, matrix in self.readers if mean.any() or (gain != 1).any() else ():
            item.map_input(matrix, gain, mean)


def smoothing_gains(rows: Array, weight: Array, share_scale: bool = False) -> Array:
    """The gain of each column of `rows` that gives `rows @ weight.T` the least rounding noise.

    The noise of either side is the square of its rows' peaks times the other side's energy. That
    is convex in the logarithms of the gains.
    """
    x, w = np.abs(rows) / np.abs(rows).max(), np.abs(weight) / np.abs(weight).max()
    # A feature that was nearly silent may wake up.
    quiet = np.median(x.max(axis=0)) * settings.QUIET_FEATURE
    x_powers, w_powers = _power(x) + quiet**_ORDER + _TINY, _power(w) + _TINY
    if share_scale:
        x_powers = x_powers.max(axis=0, keepdims=True)
    x_energy, w_energy = rows.var(axis=0) / np.abs(rows).max() ** 2, np.square(w).mean(axis=0)
    logs, limit = np.zeros(len(x_energy)), np.log(settings.MOST_SMOOTHED)
    for _ in range(_ROUNDS):
        gain = np.exp(logs)
        x_peak, x_slope = _squared_peak(x_powers, gain)
        w_peak, w_slope = _squared_peak(w_powers, 1 / gain)
        x_part, w_part = x_energy * gain**2, w_energy / gain**2
        # The two halves of the gradient, which are equal at the minimum.
        up = x_peak * w_part + w_slope * x_part.sum()
        down = w_peak * x_part + x_slope * w_part.sum()
        logs += np.log(up / down) / (1.5 * _ORDER)
        logs = (logs - np.median(logs)).clip(-limit, limit)
    return np.exp(logs)


def _power(x: Array) -> Array:
    """To `_ORDER`, several times as quick as NumPy's power."""
    return np.square(np.square(np.square(x)))


def _squared_peak(powers: Array, gain: Array) -> tuple[float, Array]:
    """The mean over the rows, and each column's part in it."""
    sums = powers @ gain**_ORDER
    parts = sums ** (2 / _ORDER - 1) @ powers * gain**_ORDER / len(powers)
    return float(parts.sum()), parts


def _noise(rows: Array, weight: Array, share_scale: bool) -> float:
    x_peak = np.mean(np.abs(rows).max(axis=None if share_scale else 1) ** 2)
    w_peak = np.mean(np.abs(weight).max(axis=1) ** 2)
    return float(x_peak * np.square(weight).mean() + w_peak * rows.var(axis=0).mean())


def _some(rows: Array) -> Array:
    return rows[:: len(rows) // _MOST_ROWS + 1].astype(np.float64)


def _in_fp16(values: Array) -> Array:
    """So that a phone undoes exactly what the weights expect."""
    return values.clip(-settings.MAX_SCALE, settings.MAX_SCALE).astype(np.float16).astype(float)


def _fold_into_norm(draft: Draft, norm: Layer) -> None:
    graph, blob = draft.graph, norm.outputs[0]
    if blob in map(graph.origin, (*draft.problem.keep_blobs, *graph.output_names)):
        return
    layers = graph.readers(blob)
    items = [draft.tokens[layer] for layer in dict.fromkeys(layers) if layer in draft.tokens]
    uses = [
        (item, matrices)
        for item in items
        for index, matrices in item.sources.items()
        if graph.origin(item.layer.inputs[index]) == blob
    ]
    if not uses or len(uses) < len(layers) or norm.weights["gamma"].size != draft.shapes[blob][-1]:
        return
    product = _Product([(item, matrix) for item, matrices in uses for matrix in matrices])
    gain, mean = product.best(shifts="beta" in norm.weights)
    product.apply(gain, mean)
    norm.weights["gamma"] = (norm.weights["gamma"] * gain).astype(np.float32)
    if "beta" in norm.weights:
        norm.weights["beta"] = ((norm.weights["beta"] - mean) * gain).astype(np.float32)
    draft.rescaled.add(blob)


def _smooth_attention(item: TokenLayer) -> None:
    """The softmax ignores what all keys share, and hands on what all values share."""
    if not isinstance(item.layer, MultiHeadAttention) or item.layer.kv_cache:
        return
    # Small shares round to zero. Their values then count as this mean, rather than as nothing.
    mean = item.outputs("v_weight").mean(axis=0)
    item.map_input("out_weight", np.ones_like(mean), mean)
    gain, zeros = _Product([(item, "out_weight")]).best(shifts=False)
    item.map_input("out_weight", gain, zeros)
    item.map_output("v_weight", gain, mean)

    queries, keys = item.outputs("q_weight"), item.outputs("k_weight")
    mean = keys.mean(axis=0)
    q_peaks, k_peaks = (np.abs(x).max(axis=0) + _TINY for x in (queries, keys - mean))
    gain = np.sqrt(k_peaks.astype(float) / q_peaks)
    gain = gain.clip(1 / settings.MOST_SMOOTHED, settings.MOST_SMOOTHED)
    if len(keys) >= _FEWEST_ROWS:
        item.map_output("q_weight", gain)
        item.map_output("k_weight", 1 / gain, mean)
