"""Choosing some of the samples."""

import itertools
from dataclasses import dataclass

from ...runtime.images import UnreadableError
from ...runtime.layer import Array, Shape
from ...runtime.threads import ordered_map
from .jitter import narrowness, with_jitter
from .samples import Samples
from .streams import State
from .subset import MOST_SAMPLES, spread

_MOST_HELD_BACK = 64
_MOST_STEPS_HELD_BACK, _MOST_STRETCHES = 256, 4
_FEW = 12
_FEWEST_COPIES, _MOST_COPIES = 40, 100


def hold_back(samples: Samples, strict: bool = False) -> tuple[Samples, Samples]:
    """The samples to fit on, and those to check on. A single sample has to serve for both."""
    if samples.carry:
        return _hold_back_stretches(samples)
    fewest = 3 if len(samples) >= 8 else 1
    count = min(max(len(samples) // 6, fewest), _MOST_HELD_BACK)
    # A requirement is decided on them, which takes more evidence than a check does.
    held = spread(len(samples), min(2 * count, len(samples) // 2 or 1) if strict else count)
    fitted = sorted(set(range(len(samples))) - set(held)) or held
    return samples.subset(fitted), samples.subset(held)


def _hold_back_stretches(samples: Samples) -> tuple[Samples, Samples]:
    """Errors build up from step to step, so the check needs long runs of consecutive samples."""
    starts = [index for index in range(len(samples)) if not samples.follows(index)]
    streams = [range(*ends) for ends in itertools.pairwise([*starts, len(samples)])]
    budget = min(max(len(samples) // 5, 1), _MOST_STEPS_HELD_BACK)
    count = min(max(len(streams) // 5, 1), _MOST_STRETCHES)
    # Stock ncnn takes only a KV cache that it has filled itself.
    from_start = any(isinstance(x, State) and x.is_cache for x in samples.rows[0].values())
    held: list[int] = []
    long_enough = [x for x in streams if len(x) * len(streams) * 2 >= len(samples)]
    for stream in (long_enough[n] for n in spread(len(long_enough), count)):
        length = min(budget // count or 1, len(stream))
        start = 0 if from_start else (len(stream) - length) // 2
        held += stream[start : start + length]
    others = sorted(set(range(len(samples))) - set(held)) or held
    chosen = [others[n] for n in spread(len(others), MOST_SAMPLES)]
    # Work is counted on the first sample, and a prefill is unlike the steps that follow it.
    fitted = sorted(chosen, key=lambda index: not samples.follows(index))
    return samples.subset(fitted), samples.subset(held)


@dataclass(frozen=True)
class Split:
    """The samples, by their part in quantizing."""

    fitted: Samples
    # The user's own that are checked on, and the same with any varied copies.
    held_back: Samples
    checked: Samples
    # How many of the user's samples are fitted.
    fitted_count: int
    # Some inputs, already loaded.
    few: list[dict[str, Array]]
    has_varied_pictures: bool
    notes: list[str]

    @property
    def input_shapes(self) -> dict[str, Shape]:
        return {name: x.shape for name, x in self.few[0].items()}


def split_samples(
    samples: Samples, holds_back: bool, threads: int | None = None, strict: bool = False
) -> Split:
    """With `holds_back`, the check's samples are not fitted, and narrow sets get varied copies."""
    samples = samples.canonical()
    try:
        few = list(ordered_map(samples.__getitem__, spread(len(samples), _FEW), threads))
    except UnreadableError:
        samples.check_readable(threads)
        raise
    fitted, held_back = hold_back(samples, strict)
    fitted, checked, notes = fitted if holds_back else samples, held_back, []
    count, flaw = len(fitted), narrowness(few, samples.preprocessing)
    if len(samples) == 1:
        notes.append("The one sample served for fitting and for checking, so the check flatters.")
    if flaw and holds_back and not samples.carry:
        fitted = with_jitter(fitted, min(max(count, _FEWEST_COPIES), _MOST_COPIES), seed=0)
        checked = with_jitter(held_back, max(len(held_back), 4), seed=1)
        notes.append(
            f"The pictures are {flaw}, so varied copies of them were fitted and checked too. "
            "Pictures of all that the app will see would do better."
        )
    elif flaw:
        notes.append(f"The pictures are {flaw}: others may be clipped, and the check flatters.")
    return Split(
        fitted, held_back, checked, count, few, bool(samples.preprocessing) and not flaw, notes
    )
