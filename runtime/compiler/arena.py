"""One block of memory for all of a run's buffers."""

import bisect
import threading
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from ..kernels.calling import address_of
from ..kernels.ir import CACHE_LINE
from ..layer import Array
from .constants import aligned_empty
from .sizes import example, larger
from .steps import Buffer, Place, Step, parts

# A kernel may load, though never use, up to a vector past a buffer's end.
_SLACK = CACHE_LINE


class _Block(NamedTuple):
    buffer: Buffer
    start: int
    end: int
    # The buffers that are in use at the same time, at lower addresses.
    below: list[Buffer]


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
    sizes = {buffer: CACHE_LINE * parts(buffer.bytes, CACHE_LINE) for buffer in last_use}
    live: list[_Block] = []
    blocks: dict[Buffer, _Block] = {}
    for index, buffers in enumerate(used):
        if not (index and steps[index - 1].overlaps_next):
            live = [block for block in live if last_use[block.buffer] >= index]
        for buffer in buffers:
            if buffer in blocks:
                continue
            size, start = example(sizes[buffer]), 0
            for block in live:
                if start + size <= block.start:
                    break
                start = block.end
            at = bisect.bisect(live, start, key=lambda block: block.start)
            blocks[buffer] = _Block(buffer, start, start + size, [x.buffer for x in live[:at]])
            for block in live[at:]:
                block.below.append(buffer)
            live.insert(at, blocks[buffer])

    # Sizes may be free. Each buffer then stays above the same others, wherever those end.
    offsets: dict[Buffer, int] = {}
    ends: dict[Buffer, int] = {}
    for buffer, _, _, below in sorted(blocks.values(), key=lambda block: block.start):
        offsets[buffer] = larger(0, 0, *(ends[other] for other in below))
        ends[buffer] = offsets[buffer] + sizes[buffer]
    return offsets, larger(0, 0, *ends.values()) + _SLACK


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
