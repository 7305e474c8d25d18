"""Reading users' files, and writing ours so that a failure loses nothing."""

import json
import os
import secrets
import shutil
import signal
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from .errors import DataError

StrPath = str | os.PathLike[str]
Readable = StrPath | bytes | bytearray | memoryview | IO[Any]

# What `kill` and a closed terminal send. Windows has only the first.
KILL_SIGNALS = [number for number in signal.Signals if number.name in ("SIGTERM", "SIGHUP")]


def source_name(source: Readable, unnamed: str) -> str:
    """What to call `source` in a message."""
    if isinstance(source, str | os.PathLike):
        return os.fspath(source)
    return str(getattr(source, "name", unnamed))


def read_bytes(source: Readable) -> bytes:
    if isinstance(source, bytes | bytearray | memoryview):
        return bytes(source)
    if isinstance(source, str | os.PathLike):
        try:
            return Path(source).read_bytes()
        except OSError as error:
            raise DataError(f"{source}: cannot read it: {error.strerror}") from None
    content = source.read()
    return content.encode() if isinstance(content, str) else content


def read_text(source: Readable, kind: str) -> str:
    """A text in UTF-8, or in UTF-16 as PowerShell writes it. `kind` is a word such as "table"."""
    content = read_bytes(source)
    try:
        text = content.decode(json.detect_encoding(content))
        if "\0" not in text:
            return text
        position = content.index(b"\0")
    except UnicodeDecodeError as error:
        position = error.start
    line = content.count(b"\n", 0, position) + 1
    raise DataError(
        f"{source_name(source, kind)}:{line}: not UTF-8 text. Is this the {kind}? "
        "If so, save it as UTF-8."
    )


def read_lines(source: Readable, kind: str) -> list[tuple[int, str]]:
    """The stripped, non-blank lines of a text with their numbers."""
    numbered = enumerate(map(str.strip, read_text(source, kind).splitlines()), start=1)
    return [(number, line) for number, line in numbered if line]


def check_outputs(outputs: Iterable[StrPath], inputs: Iterable[StrPath] = ()) -> None:
    """Refuse, before the long work, outputs that cannot be written or would replace an input."""
    taken = {_identity(path): "an input" for path in inputs}
    for output in outputs:
        path = Path(output)
        with _writing(output):
            if is_stream(path):
                continue
            if role := taken.get(_identity(path)):
                raise DataError(f"{output}: this output is also {role}; choose another name")
            taken[_identity(path)] = "another output"
            if path.is_dir():
                raise DataError(f"{output}: cannot write it: it is a folder")
            if path.exists() and not path.is_file():
                raise DataError(f"{output}: cannot write it: it is not a regular file")
            # A rename would replace such a file without asking.
            if path.exists() and not (path.stat().st_mode & 0o222 and os.access(path, os.W_OK)):
                raise DataError(f"{output}: cannot write it: it is read-only")
            probe = _temporary_beside(_target(path))
            probe.touch()
            probe.unlink()


def is_stream(path: Path) -> bool:
    """Whether this is a pipe or a device such as /dev/null: written into, and never replaced."""
    return path.is_fifo() or path.is_char_device()


def write_atomically(
    files: Mapping[StrPath, bytes] | Mapping[Path, bytes], *, durable: bool = True
) -> None:
    """Write all of `files` or none, so that a new .param never sits beside an old .bin.

    With `durable`, the bytes are on the disk before any old file goes. A cache can do without.
    """
    check_outputs(files)
    contents = {Path(name): content for name, content in files.items()}
    streams = list(filter(is_stream, contents))
    staged = {path: _temporary_beside(_target(path)) for path in contents if path not in streams}
    try:
        for path, temporary in staged.items():
            with _writing(path), temporary.open("xb") as file:
                with suppress(OSError):
                    shutil.copymode(path, temporary)
                file.write(contents[path])
                file.flush()
                if durable:
                    os.fsync(file.fileno())
        for path in streams:
            with _writing(path):
                path.write_bytes(contents[path])
        with _signals_deferred():
            _swap_in({_target(path): temporary for path, temporary in staged.items()})
    finally:
        for temporary in staged.values():
            temporary.unlink(missing_ok=True)


@contextmanager
def creating_folder(folder: Path) -> Iterator[None]:
    """Make the folder if it is missing, and take it away again if the block leaves it empty."""
    with ExitStack() as stack:
        if not folder.is_dir():
            with _writing(folder):
                folder.mkdir()
            stack.callback(_remove_if_empty, folder)
        yield


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def _swap_in(staged: Mapping[Path, Path]) -> None:
    """Rename each temporary file to its path. If one rename fails, the earlier ones are undone."""
    backups = []
    with ExitStack() as undo:
        for number, (path, temporary) in enumerate(staged.items(), start=1):
            with _writing(path):
                # Nothing can fail after the last rename, so that file needs no backup.
                if path.exists() and number < len(staged):
                    backups.append(path.replace(_temporary_beside(path)))
                    undo.callback(backups[-1].replace, path)
                temporary.replace(path)
                undo.callback(path.unlink)
        undo.pop_all()
    for backup in backups:
        backup.unlink()


def _target(path: StrPath) -> Path:
    """Where a link leads. Unlike Path.resolve, it does not raise for a loop of links."""
    return Path(os.path.realpath(path))


def _identity(path: StrPath) -> object:
    """Equal for two names of one file, as on a disk that ignores case."""
    with suppress(OSError, ValueError):
        status = _target(path).stat()
        if status.st_ino:
            return status.st_dev, status.st_ino
    return _target(path)


def _temporary_beside(path: Path) -> Path:
    return path.parent / f".ncnnq-{secrets.token_hex(6)}.tmp"


@contextmanager
def _writing(name: StrPath) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DataError(f"{name}: cannot write it: {error.strerror}") from None


@contextmanager
def _signals_deferred() -> Iterator[None]:
    """Hold Ctrl-C and `kill` back until the block ends."""
    caught: list[int] = []
    try:
        with handling_signals([signal.SIGINT, *KILL_SIGNALS], caught.append):
            yield
    finally:
        if caught:
            signal.raise_signal(caught[0])


@contextmanager
def handling_signals(numbers: Iterable[int], handler: Callable[[int], None]) -> Iterator[None]:
    """Call `handler` for these signals during the block. Only the main thread receives any."""
    with ExitStack() as restore:
        if threading.current_thread() is threading.main_thread():
            for number in numbers:
                # None is a handler that Python did not set, and nohup asks to ignore a signal.
                if signal.getsignal(number) not in (None, signal.SIG_IGN):
                    previous = signal.signal(number, lambda caught, _: handler(caught))
                    restore.callback(signal.signal, number, previous)
        yield
