"""Choosing one option for each layer, for every balance of noise against time."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...runtime.layer import Array

# The time, in float models, that a unit of noise at the outputs is worth: from none to any.
_NOISE_PRICES = (0, *np.geomspace(0.01, 1e7, 46))
_BISECTIONS = 24


class Option(NamedTuple):
    """One way to run a layer. All three add up over the layers."""

    noise: float
    cost: float
    # Of whatever is limited: bytes, or multiply-adds in float.
    usage: float


def trade_offs(options: Sequence[Sequence[Option]], limit: float) -> list[list[int]]:
    """From the cheapest to the least noisy: each layer's option, with a total usage in `limit`.

    With a price on noise and one on usage, each layer chooses by itself.
    """
    table = np.full((len(options), max(map(len, options), default=1), 3), (0, np.inf, 0))
    for row, items in zip(table, options, strict=True):
        row[: len(items)] = items
    noise, cost, usage = np.moveaxis(table, 2, 0)
    found = (_within(price * noise + cost, usage, limit).tolist() for price in _NOISE_PRICES)
    return [list(picks) for picks in dict.fromkeys(map(tuple, found))]


def _within(loss: Array, usage: Array, limit: float) -> Array:
    rows = np.arange(len(loss))

    def picks(price: float) -> Array:
        return np.argmin(loss + price * usage, axis=1)

    if usage[rows, picks(0)].sum() <= limit:
        return picks(0)
    low, high = 1e-9, 1e12
    for _ in range(_BISECTIONS):
        middle = (low * high) ** 0.5
        low, high = (low, middle) if usage[rows, picks(middle)].sum() <= limit else (middle, high)
    # One large layer can leave much of the limit over, which smaller ones can still use.
    chosen, free = picks(high), picks(0)
    gain, extra = loss[rows, chosen] - loss[rows, free], usage[rows, free] - usage[rows, chosen]
    left = limit - usage[rows, chosen].sum()
    for row in np.argsort(-gain / np.maximum(extra, 1e-12), kind="stable"):
        if 0 < extra[row] <= left:
            chosen[row], left = free[row], left - extra[row]
    return chosen
