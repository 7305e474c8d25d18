"""The data in an object: one copy of the weights, and for each instruction set its jobs.

A job's words lack their addresses. So each is stored with the `Base` that `create` adds to it.
"""

import hashlib
from collections.abc import Hashable, Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from ..compiler.arena import plan_arena
from ..compiler.job import Job
from ..compiler.packing import Packing
from ..compiler.schedule import schedule
from ..compiler.steps import Loadable, Step, parts
from ..errors import ModelError
from ..kernels.ir import CACHE_LINE
from ..kernels.jit import Kernel
from ..kernels.target import Target
from ..layer import Array
from .tracing import Trace

# Code reaches its data with 32-bit offsets.
MOST_DATA_BYTES = 2**31 - 2**26
# A smaller constant is not worth a step in `create`.
_SMALLEST_NARROWED = 4096
_NARROWED_ROW = 256


class Base(IntEnum):
    NONE = 0
    DATA = 1
    PACKED = 2
    WORDS = 3
    # The word is an index into the object's table of kernels.
    KERNEL = 4


class Variant(NamedTuple):
    """What `create` needs for one instruction set. `name` and `encoded` are offsets in the data.

    The first word points to the job that packs the weights, and the next ones to each shape's.
    """

    name: int
    encoded: int
    word_count: int
    packed_bytes: int
    arena_bytes: int
    most_steps: int
    scratch_bytes: int


class Image:
    def __init__(self) -> None:
        self.data = bytearray()
        self._offsets: dict[bytes, int] = {}
        # The type is part of the key, as records of two types may be equal tuples.
        self.kernels: dict[tuple[type, Kernel, Target], int] = {}

    def store(self, array: Array) -> int:
        """The offset of the array in the data. Equal arrays are stored once."""
        content = array.tobytes()
        digest = hashlib.sha256(content).digest()
        if digest not in self._offsets:
            self.data += bytes(-len(self.data) % (CACHE_LINE if array.dtype == np.float32 else 8))
            self._offsets[digest] = len(self.data)
            self.data += content
        if len(self.data) > MOST_DATA_BYTES:
            raise ModelError(f"an object holds at most {MOST_DATA_BYTES:,} bytes of weights")
        return self._offsets[digest]

    def add_variant(self, traces: Sequence[Trace], target: Target) -> Variant:
        jobs, arena_bytes = [], 0
        for trace in traces:
            steps, _ = schedule(trace.sources, trace.outputs, target)
            offsets, size = plan_arena(steps, ())
            jobs.append(Job(steps, offsets))
            arena_bytes = max(arena_bytes, size)
        table = _WordTable(self, target, 1 + len(jobs))
        for index, job in enumerate(jobs, 1):
            table.words[index] = table.append(job)
        packer = Job(table.packing_steps, {})
        table.words[0] = table.append(packer)
        return Variant(
            self.store(np.frombuffer(target.name.encode() + b"\0", np.uint8)),
            self.store(table.encode()),
            len(table.words),
            table.packed_bytes,
            arena_bytes,
            max(job.step_count for job in (packer, *jobs)),
            max(job.scratch_bytes for job in jobs),
        )


class _Word(NamedTuple):
    base: Base
    value: int


class _WordTable:
    """The jobs of one instruction set, end to end."""

    def __init__(self, image: Image, target: Target, reserved: int) -> None:
        self._image, self._target = image, target
        self.words = [_Word(Base.NONE, 0)] * reserved
        self.packing_steps: list[Step] = []
        self.packed_bytes = 0
        self._packed: dict[Hashable, _Word] = {}

    def append(self, job: Job) -> _Word:
        words = [_Word(Base.NONE, value) for value in job.words]
        for index, pointee in job.links:
            base, start = self._place(pointee)
            words[index] = _Word(base, start + job.words[index])
        self.words += words
        return _Word(Base.WORDS, 8 * (len(self.words) - len(words)))

    def _place(self, pointee: Kernel | Array | Loadable) -> _Word:
        if isinstance(pointee, Job):
            return self.append(pointee)
        if isinstance(pointee, Packing):
            return self._pack(pointee)
        if isinstance(pointee, np.ndarray):
            is_large = pointee.dtype == np.float32 and pointee.size >= _SMALLEST_NARROWED
            if is_large and _narrowest(pointee).itemsize < pointee.itemsize:
                return self._pack(_unchanged(pointee))
            return _Word(Base.DATA, self._image.store(pointee))
        assert not isinstance(pointee, Loadable)
        kernels = self._image.kernels
        index = kernels.setdefault((type(pointee), pointee, self._target), len(kernels))
        return _Word(Base.KERNEL, index)

    def _pack(self, packing: Packing) -> _Word:
        stored = _narrowest(packing.weight)
        key = self._image.store(stored), stored.shape, stored.dtype, packing.layout
        if key not in self._packed:
            self._packed[key] = _Word(Base.PACKED, self.packed_bytes)
            self.packed_bytes += CACHE_LINE * parts(packing.nbytes, CACHE_LINE)
            self.packing_steps.append(
                Step(
                    packing.kernel(stored),
                    [stored, packing, *packing.arguments(stored)],
                    units=len(packing.channels),
                    cost=packing.nbytes,
                    overlaps_next=True,
                )
            )
        return self._packed[key]

    def encode(self) -> Array:
        """Each word is a byte of `16 x base + length`, then that many bytes of a signed number."""
        encoded = bytearray()
        for base, value in self.words:
            length = min(value.bit_length() // 8 + 1, 8)
            encoded += bytes([16 * base + length]) + value.to_bytes(length, "little", signed=True)
        # The reader loads eight bytes at a time.
        return np.frombuffer(encoded + bytes(8), np.uint8)


def _narrowest(weight: Array) -> Array:
    """The same numbers in the fewest bytes. A .bin often holds as fp16 what is loaded as fp32."""
    if weight.dtype == np.int8:
        return weight
    sample = weight.flat[:64]
    with np.errstate(all="ignore"):
        for kind in (np.int8, np.float16):
            if all(np.array_equal(x.astype(kind), x) for x in (sample, weight)):
                return weight.astype(kind)
    return weight.astype(np.float32, copy=False)


def _unchanged(array: Array) -> Packing:
    """The packing that only widens an array to float32."""
    rows = np.pad(array.ravel(), (0, -array.size % _NARROWED_ROW)).reshape(-1, _NARROWED_ROW)
    channels, depth = (np.arange(size)[:, None] for size in rows.shape)
    return Packing(rows, np.float32, channels, depth)
