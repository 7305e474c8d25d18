"""Choosing some of the samples."""

from .samples import Samples
from .subset import spread

__all__ = ["hold_back", "spread"]

_MOST_HELD_BACK = 64


def hold_back(samples: Samples) -> tuple[Samples, Samples]:
    """The samples to fit on, and those to check on. A single sample has to serve for both."""
    fewest = 3 if len(samples) >= 8 else 1
    held = spread(len(samples), min(max(len(samples) // 6, fewest), _MOST_HELD_BACK))
    fitted = sorted(set(range(len(samples))) - set(held)) or held
    return samples.subset(fitted), samples.subset(held)
