"""The functions that an app calls: create, run and destroy, and the workers behind them."""

from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

from ..compiler.job import ARENA_SLOT, FIRST_SLOT
from ..kernels import runner
from ..kernels.ir import CACHE_LINE, I8, I32, I64, PTR, Value, Variable
from ..kernels.target import Target
from .cpu import find_features
from .image import Base, Variant
from .module import Function, Module
from .system import OPAQUE_BYTES, Posix, threads_of

MOST_THREADS = 64


class Status(IntEnum):
    OK = 0
    BAD_ARGUMENT = 1
    BUSY = 2


class Field(IntEnum):
    """The int64 words of an instance, which the runner's board precedes."""

    # The two blocks as `calloc` gave them. The first holds the instance, its jobs and its weights.
    OWN_BLOCK = 0
    WORK_BLOCK = 1
    VARIANT = 2
    WORDS = 3
    ARENA = 4
    CONTROL = 5
    PIXEL_SCRATCH = 6
    SHAPE = 7
    THREADS = 8
    # The threads that exist, with the caller's. It is 0 until the lock does.
    STARTED = 9
    IN_USE = 10
    # Under the lock: how often the workers were called, and whether they are to end.
    CALLS = 11
    STOP = 12


_FIELDS = 8 * runner.BOARD_WORDS
_LOCK = _FIELDS + 2 * CACHE_LINE
_ALARM = _LOCK + OPAQUE_BYTES
# For each thread: its handle, the instance, and its number.
_WORKERS, _WORKER_BYTES = _ALARM + OPAQUE_BYTES, 24
_INSTANCE_BYTES = _WORKERS + MOST_THREADS * _WORKER_BYTES


class Instance:
    """The address of an instance, within one generated function."""

    def __init__(self, module: Module, code: Function, address: Value) -> None:
        self.code, self.address = code, address
        self.system: Posix = threads_of(module.platform)(code, address + _LOCK, address + _ALARM)

    def slot(self, field: Field) -> Value:
        return self.address + (_FIELDS + 8 * field)

    def __getitem__(self, field: Field) -> Value:
        return self.slot(field).load(I64)

    def __setitem__(self, field: Field, value: Value | int) -> None:
        self.slot(field).store(self.code.begin.like(value))

    def pointer(self, field: Field) -> Value:
        return self.slot(field).load(PTR)

    def worker(self, number: Value) -> Value:
        return self.address + _WORKERS + number * _WORKER_BYTES

    def claim(self, *pointers: Value) -> None:
        """Return an error if a pointer is null, or if another call is using the instance."""
        for pointer in (self.address, *pointers):
            self.refuse_if(pointer.to(I64).equals(0))
        was_in_use = self.slot(Field.IN_USE).atomic("xchg", 1).differs(0)
        self.code.give_if(was_in_use, self.code.constant(Status.BUSY, I32))

    def finish(self, status: Value | Status) -> None:
        self.slot(Field.IN_USE).atomic("xchg", 0)
        self.code.give(self.code.constant(0, I32).like(status))

    def refuse_if(self, condition: Value) -> None:
        self.code.give_if(condition, self.code.constant(Status.BAD_ARGUMENT, I32))

    def run_job(self, index: Value, bases: Value) -> None:
        code, threads = self.code, self[Field.THREADS]
        self.system.reserve_stack()
        with code.when(threads > 1), self.system.locked():
            self[Field.CALLS] = self[Field.CALLS] + 1
            self.system.wake_all()
        job, board = self.pointer(Field.WORDS).word(index).to(PTR), self.address.to(I64)
        control = self.pointer(Field.CONTROL)
        code.call_void(code.symbol("ncnnq.lead"), job, bases, board, threads, control)


class Interface(NamedTuple):
    prefix: str
    input_count: int
    output_count: int
    shape_count: int
    pixel_scratch_bytes: int


def add_instance_functions(
    module: Module, interface: Interface, targets: Sequence[Target], variants: Sequence[Variant]
) -> None:
    """The module needs `ncnnq.data` and `ncnnq.kernels` too."""
    module.add_kernel("ncnnq.lead", runner.Lead())
    module.add_kernel("ncnnq.serve", runner.Serve())
    module.add_words("ncnnq.variants", variants)
    _add_worker(module)
    _add_create(module, interface, targets)
    _add_run(module, interface)
    _add_destroy(module, interface.prefix)

    with module.function(f"{interface.prefix}_select_shape", I32, PTR, I32) as code:
        net, index = Instance(module, code, code.parameters[0]), code.parameters[1].to(I64)
        net.refuse_if((index < 0) | (index >= interface.shape_count))
        net.claim()
        net[Field.SHAPE] = index
        net.finish(Status.OK)

    with module.function(f"{interface.prefix}_instruction_set", PTR, PTR) as code:
        net = Instance(module, code, code.parameters[0])
        code.give_if(net.address.to(I64).equals(0), code.null())
        name = net.pointer(Field.VARIANT).word(Variant._fields.index("name"))
        code.give(code.symbol("ncnnq.data") + name)


def _add_worker(module: Module) -> None:
    with module.function("ncnnq.worker", PTR, PTR) as code:
        (record,) = code.parameters
        net = Instance(module, code, record.word(1).to(PTR))
        net.system.reserve_stack()
        with code.forever() as stopped:
            # It returns once no job has come for a moment.
            operands = net.address, code.null(), record.word(2), code.constant(0), code.null()
            code.call_void(code.symbol("ncnnq.serve"), *operands)
            with net.system.locked():
                calls = net[Field.CALLS]
                with code.forever() as called:
                    code.leave_if(net[Field.CALLS].differs(calls) | (net[Field.STOP] > 0), called)
                    net.system.sleep()
                stop = net[Field.STOP]
            code.leave_if(stop > 0, stopped)
        code.give(code.null())


def _round_up(size: Value) -> Value:
    return size + (CACHE_LINE - 1) & -CACHE_LINE


def _allocate(code: Function, size: Value) -> tuple[Value, Value]:
    """A zeroed block's address, and that of its first whole cache line."""
    block = code.call("calloc", [size + CACHE_LINE, code.constant(1)], PTR, 0).to(I64)
    return block, _round_up(block).to(PTR)


def _add_create(module: Module, interface: Interface, targets: Sequence[Target]) -> None:
    with module.function(f"{interface.prefix}_create", PTR, I32) as code:
        threads = code.parameters[0].to(I64).max(1).min(MOST_THREADS)
        features = sorted({name for target in targets for name in target.features})
        found, best = find_features(module, code, features), code.constant(-1)
        for index, target in reversed(list(enumerate(targets))):
            choice = best.like(index)
            for name in target.features:
                choice = found[name].select(choice, best)
            best = choice
        code.give_if(best < 0, code.null())
        variant = code.symbol("ncnnq.variants") + best * (8 * len(Variant._fields))
        sizes = {name: variant.word(n) for n, name in enumerate(Variant._fields)}

        table_bytes = _round_up(sizes["word_count"] * 8)
        block, address = _allocate(code, table_bytes + sizes["packed_bytes"] + _INSTANCE_BYTES)
        code.give_if(block.equals(0), code.null())
        net = Instance(module, code, address)
        net[Field.OWN_BLOCK], net[Field.VARIANT], net[Field.THREADS] = block, variant, threads

        def fail_if(condition: Value) -> None:
            with code.when(condition):
                code.call_void(code.symbol(f"{interface.prefix}_destroy"), address)
                code.give(code.null())

        arena_bytes = _round_up(sizes["arena_bytes"])
        counter_bytes = (sizes["most_steps"] * threads + 1) * CACHE_LINE
        run_bytes = arena_bytes + counter_bytes + sizes["scratch_bytes"] * threads
        block, arena = _allocate(code, run_bytes + interface.pixel_scratch_bytes)
        fail_if(block.equals(0))
        net[Field.WORK_BLOCK], net[Field.ARENA] = block, arena
        net[Field.CONTROL], net[Field.PIXEL_SCRATCH] = arena + arena_bytes, arena + run_bytes

        net[Field.WORDS] = words = address + _INSTANCE_BYTES
        encoded = code.symbol("ncnnq.data") + sizes["encoded"]
        _decode_words(code, encoded, sizes["word_count"], words, packed=words + table_bytes)

        (address + 8 * runner.YIELD_FUNCTION).store(net.system.yield_function())
        fail_if(net.system.prepare().equals(0))
        net[Field.STARTED] = 1
        with code.when(threads > 1), code.loop(1, threads) as number:
            record = net.worker(number)
            (record + 8).store(address)
            (record + 16).store(number)
            fail_if(net.system.start(record, code.symbol("ncnnq.worker"), record).equals(0))
            net[Field.STARTED] = number + 1

        with code.when(sizes["packed_bytes"] > 0):
            net.run_job(code.constant(0), Variable(code.constant(0)).slot)
        code.give(address)


def _decode_words(
    code: Function, encoded: Value, count: Value, words: Value, packed: Value
) -> None:
    """The inverse of the image's `encode`, with each word's base added."""
    bases = code.stack_bytes(8 * len(Base))
    starts = {Base.DATA: code.symbol("ncnnq.data"), Base.PACKED: packed, Base.WORDS: words}
    for base in Base:
        (bases + 8 * base).store(starts.get(base, code.null()))
    cursor = Variable(encoded)
    with code.loop(0, count) as index:
        tag = cursor.get().load(I8).to(I64)
        base_index, length = tag >> 4, tag & 15
        unused_bits = length * -8 + 64
        value = (cursor.get() + 1).load(I64) << unused_bits >> unused_bits
        (words + index * 8).store(bases.word(base_index) + value)
        with code.when(base_index.equals(int(Base.KERNEL))):
            (words + index * 8).store(code.symbol("ncnnq.kernels").word(value))
        cursor.set(cursor.get() + (length + 1))


def _add_run(module: Module, interface: Interface) -> None:
    # The caller has claimed the instance.
    with module.function("ncnnq.run", I32, PTR, PTR, PTR) as code:
        address, inputs, outputs = code.parameters
        net = Instance(module, code, address)
        arrays = [inputs.word(n) for n in range(interface.input_count)]
        arrays += [outputs.word(n) for n in range(interface.output_count)]
        bases = code.stack_bytes(8 * (FIRST_SLOT + len(arrays)))
        bases.store(code.constant(0))
        (bases + 8 * ARENA_SLOT).store(net[Field.ARENA])
        for slot, array in enumerate(arrays, FIRST_SLOT):
            net.refuse_if(array.equals(0))
            (bases + 8 * slot).store(array)
        net.run_job(net[Field.SHAPE] + 1, bases)
        code.give(code.constant(Status.OK, I32))

    with module.function(f"{interface.prefix}_run", I32, PTR, PTR, PTR) as code:
        net = Instance(module, code, code.parameters[0])
        net.claim(*code.parameters[1:])
        net.finish(code.call(code.symbol("ncnnq.run"), code.parameters, I32, 0))


def _add_destroy(module: Module, prefix: str) -> None:
    with module.function(f"{prefix}_destroy", "void", PTR) as code:
        net = Instance(module, code, code.parameters[0])
        code.give_if(net.address.to(I64).equals(0))
        started = net[Field.STARTED]
        with code.when(started > 1):
            with net.system.locked():
                net[Field.STOP] = 1
                net.system.wake_all()
            with code.loop(1, started) as number:
                net.system.join(net.worker(number))
        with code.when(started > 0):
            net.system.release()
        for block in (Field.WORK_BLOCK, Field.OWN_BLOCK):
            code.call_void("free", net.pointer(block))
