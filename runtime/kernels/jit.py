"""Turning kernels into machine code, with a cache in memory and one on disk."""

import contextlib
import functools
import hashlib
import itertools
import os
from collections.abc import Hashable
from pathlib import Path
from typing import Any, Protocol

from ..errors import NcnnqError
from ..files import write_atomically
from ..threads import COMPILER_LOCK
from .ir import Code
from .target import Target

_TRIPLES = {"x86": "x86_64-unknown-linux-gnu", "arm": "aarch64-unknown-linux-gnu"}
_DIGEST_BYTES = 16
MOST_CACHE_BYTES = 64 * 2**20
# Listing the folder takes about as long as compiling a kernel.
_WRITES_PER_TRIM = 64
_writes = itertools.count()


class Kernel(Hashable, Protocol):
    """A hashable record whose repr says all that `emit` depends on, besides the target."""

    def emit(self, code: Code, target: Target) -> None: ...


_addresses: dict[tuple[type, Kernel, str], int] = {}


def function_address(kernel: Kernel, target: Target) -> int:
    """Where the kernel's code is. It stays there until the process ends."""
    key = (type(kernel), kernel, target.name)
    if key not in _addresses:
        with COMPILER_LOCK:
            if key not in _addresses:
                _addresses[key] = _load(kernel, target)
    return _addresses[key]


def cache_folder() -> Path:
    import platformdirs

    return Path(os.environ.get("NCNNQ_CACHE") or platformdirs.user_cache_path("ncnnq"))


def assembly(kernel: Kernel, target: Target) -> str:
    """The kernel's instructions, for any target whatever this CPU is."""
    _load_all_targets()
    machine = _machine(target, _TRIPLES.get(target.family))
    return machine.emit_assembly(_module(kernel, target, "kernel", machine))


def foreign_object(text: str, triple: str, features: tuple[str, ...]) -> bytes:
    """A module as a position-independent object, for a linker of any machine."""
    _load_all_targets()
    machine = _new_machine(features, triple, reloc="pic", codemodel="small", jit=False)
    return machine.emit_object(_parsed(text, machine))


def _load_all_targets() -> None:
    _llvm().initialize_all_targets()
    _llvm().initialize_all_asmprinters()


def _load(kernel: Kernel, target: Target) -> int:
    name = "k" + _digest(f"{_fingerprint()} {target} {kernel}".encode()).hex()
    path = cache_folder() / f"{name}.o"
    machine_code = _read_cached(path)
    if machine_code is None:
        machine = _machine(target)
        machine_code = machine.emit_object(_module(kernel, target, name, machine))
        # The cache only saves time, so a folder that cannot be written is no error.
        with contextlib.suppress(OSError, NcnnqError):
            path.parent.mkdir(parents=True, exist_ok=True)
            content = _digest(name.encode() + machine_code) + machine_code
            write_atomically({path: content}, durable=False)
            if next(_writes) % _WRITES_PER_TRIM == 0:
                _trim_cache(path.parent)
    engine = _engine()
    engine.add_object_file(_llvm().ObjectFileRef.from_data(machine_code))
    engine.finalize_object()
    return engine.get_function_address(name)


def _read_cached(path: Path) -> bytes | None:
    try:
        content = path.read_bytes()
    except OSError:
        return None
    with contextlib.suppress(OSError):
        os.utime(path)
    digest, machine_code = content[:_DIGEST_BYTES], content[_DIGEST_BYTES:]
    return machine_code if digest == _digest(path.stem.encode() + machine_code) else None


def _trim_cache(folder: Path) -> None:
    """Delete the entries that were used longest ago. Other files may share the folder."""
    entries = {}
    for path in folder.glob(f"k{'[0-9a-f]' * 2 * _DIGEST_BYTES}.o"):
        with contextlib.suppress(FileNotFoundError):
            entries[path] = path.stat()
    total = 0
    for path in sorted(entries, key=lambda path: -entries[path].st_mtime):
        total += entries[path].st_size
        if total > MOST_CACHE_BYTES:
            path.unlink(missing_ok=True)


def _digest(content: bytes) -> bytes:
    return hashlib.blake2b(content, digest_size=_DIGEST_BYTES).digest()


@functools.cache
def _fingerprint() -> str:
    """It changes with anything that could change the code of an equal kernel record."""
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    return f"{_digest(sources).hex()} {_llvm().llvm_version_info} {_llvm().get_process_triple()}"


def _module(kernel: Kernel, target: Target, name: str, machine: Any) -> Any:
    code = Code(target.family)
    kernel.emit(code, target)
    # Windows wants large frames probed by a library call, which generated code cannot link to.
    return _parsed(code.module(name, '"no-stack-arg-probe" "no-builtins"'), machine)


def _parsed(text: str, machine: Any) -> Any:
    llvm = _llvm()
    module = llvm.parse_assembly(text)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    # Kernels are already unrolled and vectorised: only their variables need registers.
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return module


@functools.cache
def _llvm() -> Any:
    import llvmlite.binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm


def _new_machine(
    features: tuple[str, ...], triple: str | None, jit: bool = True, **options: str
) -> Any:
    llvm = _llvm()
    return llvm.Target.from_triple(triple or llvm.get_process_triple()).create_target_machine(
        features=",".join(f"+{name}" for name in features), opt=2, jit=jit, **options
    )


@functools.cache
def _machine(target: Target, triple: str | None = None) -> Any:
    return _new_machine(target.features, triple)


@functools.cache
def _engine() -> Any:
    llvm = _llvm()
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _new_machine((), None))
    # Other threads may be inside a kernel while the interpreter shuts down.
    engine.close = lambda: None
    return engine
