import os
import re
import subprocess
import sys

import pytest

from ncnnq.runtime import DataError
from ncnnq.runtime.kernels import jit
from ncnnq.runtime.kernels.gemm import Gemm
from ncnnq.runtime.kernels.jit import MOST_CACHE_BYTES, assembly
from ncnnq.runtime.kernels.measuring import Measure
from ncnnq.runtime.kernels.program import Access, Program, Store
from ncnnq.runtime.kernels.target import TARGETS, current_target
from ncnnq.runtime.kernels.winograd import InputTransform, OutputTransform
from ncnnq.runtime.kernels.winograd_transforms import VARIANTS

STORE_SUMS = Program((("root",),), (Store(0, Access("i32", ("stride", "stride"), "dense")),))
SCRIPT = """
import numpy as np
from ncnnq.runtime.kernels.counting import peak
assert peak(np.arange(-40.0, 9.0)) == 40
"""


def run_with_cache(folder, copies=1):
    environment = os.environ | {"NCNNQ_CACHE": str(folder)}
    command = [sys.executable, "-c", SCRIPT]
    processes = [subprocess.Popen(command, env=environment) for _ in range(copies)]
    assert [process.wait() for process in processes] == [0] * copies


def test_the_cache_is_shared_safely_and_mends_itself(tmp_path):
    run_with_cache(tmp_path, copies=3)
    (entry,) = (path for path in tmp_path.rglob("*") if path.is_file())
    whole = entry.read_bytes()
    entry.write_bytes(whole[:100] + bytes(len(whole) - 100))
    run_with_cache(tmp_path)
    assert entry.read_bytes() == whole


def test_a_cache_that_cannot_be_written_does_no_harm(tmp_path):
    (tmp_path / "file").touch()
    run_with_cache(tmp_path / "file" / "cache")


@pytest.mark.parametrize(
    ("name", "instruction"),
    [
        ("avx512vnni", "vpdpbusd"),
        ("avx512", "vpmaddubsw"),
        ("avxvnni", "vpdpbusd"),
        ("avx2", "vpmaddubsw"),
        ("sdot", "sdot"),
        ("i8mm", "smmla"),
        ("neon", "sadalp"),
    ],
)
def test_each_target_multiplies_in_integers(name, instruction):
    target = TARGETS[name]
    dot = "octets" if name == "i8mm" else "bytes"
    assert instruction in assembly(Gemm(dot, 4, 2, target.lanes, True, STORE_SUMS), target)


def test_the_largest_frames_do_not_skip_the_guard_page_of_windows(monkeypatch):
    monkeypatch.setitem(jit._TRIPLES, "x86", "x86_64-pc-windows-msvc")
    target, kernels = TARGETS["avx512vnni"], [Measure()]
    for tiling in VARIANTS:
        kernels += [
            InputTransform(tiling, "float", target.lanes),
            InputTransform(tiling, "words", 2 * target.lanes),
            OutputTransform(tiling, "words", 4, target.lanes, STORE_SUMS),
        ]
    for kernel in kernels:
        frames = re.findall(r"subq\s+\$(\d+), %rsp", assembly(kernel, target))
        assert sum(map(int, frames)) < 4096, kernel


def test_the_target_can_be_lowered(monkeypatch):
    monkeypatch.setenv("NCNNQ_TARGET", "portable")
    assert current_target().name == "portable"
    monkeypatch.setenv("NCNNQ_TARGET", "z80")
    with pytest.raises(DataError, match=r"this CPU runs .*portable"):
        current_target()


def test_the_cache_forgets_what_was_used_longest_ago(tmp_path):
    entries = [tmp_path / f"k{number:032x}.o" for number in range(3)]
    for age, path in enumerate([*entries, tmp_path / "kept.o"]):
        with path.open("wb") as file:
            file.truncate(int(0.4 * MOST_CACHE_BYTES))
        os.utime(path, (1e9 - age, 1e9 - age))
    run_with_cache(tmp_path)
    assert [path.exists() for path in entries] == [True, True, False]
    assert len(list(tmp_path.iterdir())) == 4


FORKING = """
import os, signal, threading, time
import llvmlite.binding as llvm
import numpy as np
from ncnnq.runtime.kernels.counting import peak

inside = threading.Event()

def dawdle():
    if threading.current_thread().name == "compiling" and not inside.is_set():
        inside.set()
        time.sleep(0.3)

llvm.ffi.register_lock_callback(dawdle, lambda: None)
threading.Thread(target=peak, args=[np.ones(40)], name="compiling").start()
inside.wait()
if (child := os.fork()) == 0:
    signal.alarm(20)
    os._exit(int(peak(np.arange(-40.0, 9.0))))
assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 40
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")
def test_a_fork_while_another_thread_is_inside_llvm_can_compile(tmp_path):
    environment = os.environ | {"NCNNQ_CACHE": str(tmp_path)}
    subprocess.run([sys.executable, "-c", FORKING], env=environment, check=True)
