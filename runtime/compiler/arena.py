"""One block of memory for all of a run's buffers."""

import bisect
import threading
from collections.abc import Iterable, Sequence

import numpy as np

from ..kernels.calling import address_of
from ..kernels.ir import CACHE_LINE
from ..layer import Array
from .constants import aligned_empty
from .steps import Buffer, Place, Step, parts

# A kernel may load, though never use, up to a vector past a buffer's end.
_SLACK = CACHE_LINE


def plan_arena(steps: Sequence[Step], kept: Iterable[Buffer]) -> tuple[dict[Buffer, int], int]:
    """Each buffer's offset, and the arena's size. The `kept` buffers outlive the last step.

    A buffer takes the lowest gap that it fits, which is the memory most likely to be in cache.
    """
    used = [
        [x.buffer for x in step.arguments if isinstance(x, Place) and x.buffer.in_arena]
        for step in steps
    ]
    last_use = {buffer: index for index, buffers in enumerate(used) for buffer in buffers}
    last_use |= dict.fromkeys(kept, len(steps))
    offsets: dict[Buffer, int] = {}
    live: list[tuple[int, int, int]] = []
    total = 0
    for index, buffers in enumerate(used):
        if not (index and steps[index - 1].overlaps_next):
            live = [block for block in live if block[2] >= index]
        for buffer in buffers:
            if buffer in offsets:
                continue
            size, start = CACHE_LINE * parts(buffer.bytes, CACHE_LINE), 0
            for taken, taken_end, _ in live:
                if start + size <= taken:
                    break
                start = taken_end
            bisect.insort(live, (start, start + size, last_use[buffer]))
            offsets[buffer], total = start, max(total, start + size)
    return offsets, total + _SLACK


class _Arena(threading.local):
    """Each thread has one, shared by all Nets, which grows to the largest need."""

    memory: Array = np.empty(0, np.uint8)
    address = 0
    # The places last lent and their views, which serve again while the same places are lent.
    lent: tuple[object, list[Array]] = None, []

    def reserve(self, size: int) -> int:
        if size > len(self.memory):
            # The old block goes first, so that both are never held at once.
            self.memory, self.lent = np.empty(0, np.uint8), (None, [])
            self.memory = aligned_empty((size,), np.uint8)
            self.address = address_of(self.memory)
        return self.address


ARENA = _Arena()
