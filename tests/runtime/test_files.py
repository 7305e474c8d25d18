import errno
import itertools
import os
import signal
from pathlib import Path

import pytest

from ncnnq.runtime import DataError
from ncnnq.runtime.files import check_outputs, write_atomically


@pytest.fixture
def pair(tmp_path):
    paths = [tmp_path / "m.param", tmp_path / "m.bin"]
    for path in paths:
        path.write_bytes(b"old")
    return paths


def contents(pair):
    return [path.read_bytes() for path in pair[0].parent.iterdir()]


def test_a_full_disk_leaves_both_old_files(pair, monkeypatch):
    def fill_up(descriptor):
        if os.fstat(descriptor).st_size > 3:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", fill_up)
    with pytest.raises(DataError, match=r"m\.bin: cannot write it: No space"):
        write_atomically({pair[0]: b"new", pair[1]: b"new weights"})
    assert contents(pair) == [b"old", b"old"]


def test_ctrl_c_between_the_renames_leaves_both_new_files(pair, monkeypatch):
    replace = Path.replace

    def interrupted(path, target):
        signal.raise_signal(signal.SIGINT)
        return replace(path, target)

    monkeypatch.setattr(Path, "replace", interrupted)
    with pytest.raises(KeyboardInterrupt):
        write_atomically(dict.fromkeys(pair, b"new"))
    assert contents(pair) == [b"new", b"new"]


@pytest.mark.parametrize("failing", range(4))
def test_a_rename_that_fails_brings_the_old_files_back(pair, monkeypatch, failing):
    replace, calls = Path.replace, itertools.count()

    def locked(path, target):
        if next(calls) == failing:
            raise PermissionError(errno.EACCES, "in use")
        return replace(path, target)

    monkeypatch.setattr(Path, "replace", locked)
    with pytest.raises(DataError, match="in use"):
        write_atomically(dict.fromkeys([pair[0].with_name("new.json"), *pair], b"new"))
    assert contents(pair) == [b"old", b"old"]


def test_bad_outputs_are_found_early(pair):
    folder = pair[0].parent
    for outputs, message in [
        ([folder / "sub" / ".." / "m.bin"], "also an input"),
        ([folder / "a", folder / "a"], "also another output"),
        ([folder], "it is a folder"),
        ([folder / "missing" / "a"], "cannot write it"),
    ]:
        with pytest.raises(DataError, match=message):
            check_outputs(outputs, pair)
    assert contents(pair) == [b"old", b"old"]
