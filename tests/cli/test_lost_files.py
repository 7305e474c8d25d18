"""No command loses a file that the user did not mean to replace, or leaves one behind."""

import errno
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import pytest

from ncnnq.cli import main
from ncnnq.cli.dropin import ncnn2int8, ncnn2table, ncnnoptimize, onnx2ncnn
from ncnnq.quant import open_samples
from ncnnq.runtime import DataError, load_graph, write_ncnn
from support.graphs import noise
from support.onnx_models import parse
from support.pipeline import arrays, invoke, small_model

pytestmark = pytest.mark.skipif(os.name != "posix", reason="it needs links, pipes and signals")

APPS = {
    "ncnnq": main,
    "ncnn2table": ncnn2table,
    "ncnn2int8": ncnn2int8,
    "ncnnoptimize": ncnnoptimize,
    "onnx2ncnn": onnx2ncnn,
}
QUANTIZE = "ncnnq quantize m.param --data x.npy --method minmax -o"
# Those that put out.bin beside out.param of their own accord, and then the others.
IMPLYING = [f"{QUANTIZE} out.param", "onnx2ncnn m.onnx out.param"]
MODEL_WRITERS = [
    *IMPLYING,
    "ncnnoptimize m.param m.bin out.param out.bin 0",
    "ncnn2int8 m.param m.bin out.param out.bin m.table",
]


def run(line):
    name, *arguments = line.split()
    return invoke(APPS[name].app, *arguments)


def snapshot():
    return {path: path.read_bytes() for path in Path().iterdir() if path.is_file()}


def assert_refused(line, message):
    before, result = snapshot(), run(line)
    assert (result.exit_code, snapshot()) == (1, before)
    assert message in result.stderr


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_ncnn(small_model(), "m.param")
    np.save("x.npy", arrays(4))
    np.save("one.npy", arrays(1))
    signature = "(float[1,3,4,4] x) => (float[1,2,4,4] y)"
    onnx.save(parse(signature, "y = Conv(x, w)", w=noise((2, 3, 1, 1))), "m.onnx")
    assert run("ncnn2table m.param m.bin x.npy m.table method=minmax").exit_code == 0


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (f"{QUANTIZE} out.param --html labels.txt", "must end in .html"),
        ("ncnnq compare m.param m.param --data x.npy --html labels.txt", "must end in .html"),
        (f"{QUANTIZE} m.param", "also an input"),
        (f"{QUANTIZE} same.param", "also an input"),
        ("ncnnq run m.param one.npy -o one.npy", "also an input"),
        ("ncnn2table m.param m.bin x.npy labels.txt", "is not a table"),
        ("ncnn2int8 m.param m.bin out.param mine.py m.table --plugin mine.py", "in the place of"),
        ("ncnn2int8 m.param m.bin m.param m.bin m.table", "also an input"),
        ("ncnnoptimize m.param m.bin out.param m.bin 0", "also an input"),
        ("ncnnoptimize m.param null m.param m.bin 0", "also an input"),
    ],
)
def test_an_output_that_is_an_input(line, message):
    Path("labels.txt").write_text("0\n1\n2\n3\n")
    Path("mine.py").touch()
    Path("same.param").hardlink_to("m.param")
    assert_refused(line, message)


@pytest.mark.parametrize("line", IMPLYING)
def test_a_bin_of_something_else_stays(line):
    Path("out.bin").write_bytes(b"firmware")
    assert_refused(line, "out.bin would be replaced")
    Path("out.param").write_bytes(Path("m.param").read_bytes())
    assert_refused(line, "out.bin would be replaced")


@pytest.mark.parametrize("line", MODEL_WRITERS)
def test_earlier_output_is_replaced_unless_it_is_read_only(line):
    assert run(line).exit_code == 0
    Path("out.bin").chmod(0o640)
    assert run(line).exit_code == 0
    assert Path("out.bin").stat().st_mode & 0o777 == 0o640
    Path("out.bin").chmod(0o444)
    assert_refused(line, "out.bin: cannot write it: it is read-only")


@pytest.mark.parametrize("line", MODEL_WRITERS)
def test_a_linked_pair_stays_a_pair(line):
    write_ncnn(small_model(), "v1.param", fp16=True)
    Path("out.param").symlink_to("v1.param")
    assert_refused(line, "out.param is a link to")
    Path("out.bin").symlink_to("v1.bin")
    old = Path("v1.bin").read_bytes()
    assert run(line).exit_code == 0
    assert Path("out.bin").is_symlink() and Path("v1.bin").read_bytes() != old
    assert load_graph("v1.param").output_names


@pytest.mark.parametrize(
    ("line", "name", "start"),
    [
        ("ncnn2table m.param m.bin x.npy pipe method=minmax", "pipe", b"first_param_0"),
        ("ncnnoptimize m.param m.bin pipe out.bin 0", "pipe", b"7767517"),
        ("ncnn2int8 m.param m.bin pipe out.bin m.table", "pipe", b"7767517"),
        ("onnx2ncnn m.onnx pipe out.bin", "pipe", b"7767517"),
        ("ncnnq run m.param one.npy -o pipe.npy", "pipe.npy", b"\x93NUMPY"),
    ],
)
def test_a_pipe_is_written_into(line, name, start):
    os.mkfifo(name)
    with os.fdopen(os.open(name, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        assert run(line).exit_code == 0
        assert reader.read().startswith(start)
    assert Path(name).is_fifo()


@pytest.mark.parametrize("line", IMPLYING)
def test_no_bin_goes_beside_a_pipe(line):
    os.mkfifo("out.param")
    assert_refused(line, "no .bin can go beside a pipe")


def test_ncnnoptimize_replaces_its_own_input():
    assert run("ncnnoptimize m.param m.bin out.param out.bin 65536").exit_code == 0
    assert run("ncnnoptimize m.param m.bin m.param ./m.bin 65536").exit_code == 0
    for suffix in ("param", "bin"):
        assert Path(f"m.{suffix}").read_bytes() == Path(f"out.{suffix}").read_bytes()


def test_a_full_temporary_folder_is_named(monkeypatch):
    def full(path, content):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", full)
    with pytest.raises(DataError, match=f"{tempfile.gettempdir()}: .*No space.*TMPDIR"):
        open_samples(iter(arrays(2)), small_model())


def start(arguments, redirection="", **options):
    program = f'exec "$0" -c "from ncnnq.cli.dropin.ncnn2table import app; app()" {arguments}'
    return subprocess.run(["sh", "-c", f"{program} {redirection}", sys.executable], **options)


def test_a_command_needs_no_stdout_or_stderr():
    assert start("m.param m.bin x.npy out.table method=minmax", ">&- 2>&-").returncode == 0
    assert Path("out.table").read_bytes() == Path("m.table").read_bytes()


def test_sigterm_leaves_no_temporary_folder(tmp_path):
    np.savez("x.npz", arrays(4))
    Path("temporary").mkdir()
    Path("stop.py").write_text(
        "import os, signal\n"
        "from ncnnq.cli.options import inputs\n"
        "def stop(samples):\n"
        "    assert os.listdir('temporary')\n"
        "    signal.raise_signal(signal.SIGTERM)\n"
        "inputs.echo_samples = stop\n"
    )
    environment = os.environ | {"TMPDIR": str(tmp_path / "temporary")}
    result = start("m.param m.bin x.npz out.table --plugin stop.py", env=environment)
    assert result.returncode == 128 + signal.SIGTERM
    assert not list(Path("temporary").iterdir())
