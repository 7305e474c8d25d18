"""Reading users' files, and writing ours so that a failure loses nothing."""

import os
import secrets
import signal
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from .errors import DataError

StrPath = str | os.PathLike[str]
Source = StrPath | bytes | bytearray | memoryview | IO[Any]


def source_name(source: Source, unnamed: str) -> str:
    """What to call `source` in a message."""
    if isinstance(source, str | os.PathLike):
        return os.fspath(source)
    return str(getattr(source, "name", unnamed))


def read_bytes(source: Source) -> bytes:
    if isinstance(source, bytes | bytearray | memoryview):
        return bytes(source)
    if isinstance(source, str | os.PathLike):
        try:
            return Path(source).read_bytes()
        except OSError as error:
            raise DataError(f"{source}: cannot read it: {error.strerror}") from None
    content = source.read()
    return content.encode() if isinstance(content, str) else content


def read_lines(source: Source, kind: str) -> list[tuple[int, str]]:
    """The stripped, non-blank lines of a UTF-8 text with their numbers.

    `kind` says what the file should be, such as "table".
    """
    try:
        text = read_bytes(source).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise DataError(
            f"{source_name(source, kind)}:{line}: not UTF-8 text. Is this the {kind}? "
            "If so, save it as UTF-8."
        ) from None
    numbered = enumerate(map(str.strip, text.splitlines()), start=1)
    return [(number, line) for number, line in numbered if line]


def check_outputs(outputs: Iterable[StrPath], inputs: Iterable[StrPath] = ()) -> None:
    """Refuse, before the long work, outputs that cannot be written or would replace an input."""
    taken = {Path(path).resolve(): "an input" for path in inputs}
    for output in outputs:
        path = Path(output).resolve()
        if path in taken:
            raise DataError(f"{output}: this output is also {taken[path]}; choose another name")
        taken[path] = "another output"
        if path.is_dir():
            raise DataError(f"{output}: cannot write it: it is a folder")
        with _writing(output):
            probe = _temporary_beside(path)
            probe.touch()
            probe.unlink()


def write_atomically(files: Mapping[StrPath, bytes] | Mapping[Path, bytes]) -> None:
    """Write all of `files` or none, so that a new .param never sits beside an old .bin."""
    check_outputs(files)
    staged: dict[Path, Path] = {}
    try:
        for name, content in files.items():
            path = Path(name).resolve()
            staged[path] = _temporary_beside(path)
            with _writing(name):
                staged[path].write_bytes(content)
        with _interrupt_deferred():
            for path, temporary in staged.items():
                with _writing(path):
                    temporary.replace(path)
    finally:
        for temporary in staged.values():
            temporary.unlink(missing_ok=True)


def _temporary_beside(path: Path) -> Path:
    return path.with_name(f".ncnnq-{secrets.token_hex(6)}.tmp")


@contextmanager
def _writing(name: StrPath) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DataError(f"{name}: cannot write it: {error.strerror}") from None


@contextmanager
def _interrupt_deferred() -> Iterator[None]:
    """Hold Ctrl-C back until the block ends. Only the main thread receives it."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    caught: list[int] = []
    previous = signal.signal(signal.SIGINT, lambda number, _: caught.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
    if caught:
        signal.raise_signal(signal.SIGINT)
