"""Spending a budget of float arithmetic, bytes and time where it removes the most noise."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..fitting import settings
from ..fitting.draft import Cost


class Option(NamedTuple):
    """One way to run a layer, and the noise that it gives the model's outputs."""

    noise: float
    cost: Cost


class Budget(NamedTuple):
    limit: Cost
    # How many dB it must bring to spend a whole model's worth.
    price_db: float
    # Below this ratio of noise to signal, there is little left to gain.
    enough: float


# For a model that is poor within the usual limits: ever more accuracy, at any cost.
RESCUES = [
    Budget(Cost(math.inf, math.inf, math.inf), price, enough)
    for price, enough in ((settings.PRICE_DB, settings.RESCUED), (7, 1e-4), (3, 1e-6))
]


def allocate(options: Sequence[Sequence[Option]], float_work: float | None) -> list[int]:
    """With a share of `float_work`, it spends all of that. Without, a sound model comes first."""
    if float_work is not None:
        limit = Cost(float_work, math.inf, math.inf)
        return choose_options(options, Budget(limit, price_db=2, enough=1e-6))
    limit = Cost(settings.MOST_FLOAT_WORK, settings.MOST_GROWTH, settings.MOST_DELAY)
    picks = choose_options(options, Budget(limit, settings.PRICE_DB, settings.ENOUGH))
    is_poor = total_noise(options, picks) >= settings.POOR
    return choose_options(options, RESCUES[0]) if is_poor else picks


def total_noise(options: Sequence[Sequence[Option]], picks: Sequence[int]) -> float:
    return sum(items[pick].noise for items, pick in zip(options, picks, strict=True))


def choose_options(options: Sequence[Sequence[Option]], budget: Budget) -> list[int]:
    """For each layer, the index of its option. Index 0 is the cheapest, where all start.

    Noise from different layers adds up. So it takes the change that removes the most noise for
    its cost, again and again, and keeps the point on that path with the best net gain in dB. The
    first steps can seem not to pay, while other layers still drown them out.
    """
    owner = np.array([row for row, items in enumerate(options) for _ in items], int)
    noise = np.array([option.noise for items in options for option in items])
    cost = np.array([option.cost for items in options for option in items]).reshape(-1, 3)
    weights = np.array(settings.COST_WEIGHTS)
    first = np.searchsorted(owner, np.arange(len(options)))
    current, best, best_loss = first.copy(), first, math.inf
    while True:
        spent = (cost[current] - cost[first]).sum(axis=0)
        loss = 10 * math.log10(noise[current].sum() + budget.enough)
        loss += budget.price_db * spent @ weights
        if loss < best_loss:
            best, best_loss = current.copy(), loss
        extra = cost - cost[current[owner]]
        gain = noise[current[owner]] - noise
        possible = (gain > 0) & (spent + extra <= budget.limit).all(axis=1)
        if not possible.any():
            return (best - first).tolist()
        pick = np.argmax(np.where(possible, gain / np.maximum(extra @ weights, 1e-9), 0))
        current[owner[pick]] = pick
