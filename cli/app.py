"""What every command shares: option groups, plugins, progress bars and clean failures."""

import importlib.util
import inspect
import io
import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import fields, is_dataclass
from pathlib import Path
from traceback import extract_tb
from typing import TYPE_CHECKING, Annotated, Any, NoReturn

import typer

from ..runtime.errors import DataError, NcnnqError
from ..runtime.files import KILL_SIGNALS, handling_signals

if TYPE_CHECKING:
    from ..quant.parallel.mapping import Progress

Command = Callable[..., None]

# A shell reports a program that a signal ended by this plus the signal's number.
_SIGNAL_STATUS = 128
# Apart from 1 for an error and 2 for a mistyped command, so that a CI job can tell.
LIMIT_MISSED = 3
_is_quiet = ContextVar("is_quiet", default=False)
_PLUGIN = inspect.Parameter(
    "plugin",
    inspect.Parameter.KEYWORD_ONLY,
    default=None,
    annotation=Annotated[
        list[Path] | None,
        typer.Option(
            metavar="FILE.py", help="Run this Python file first, to register custom layers."
        ),
    ],
)


def new_app(**settings: Any) -> typer.Typer:
    # Without markup, the brackets of mean=[...] survive in the help.
    return typer.Typer(
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
        **settings,
    )


def make_app(function: Command) -> typer.Typer:
    """A program that is this one function."""
    app = new_app()
    add_command(app, function)
    return app


def add_command(app: typer.Typer, function: Command) -> None:
    """Register `function`, with `--plugin` and with failures as one message.

    A parameter whose type is a dataclass stands for that class's fields, so that several commands
    can share a group of options. The function is given the filled dataclass.
    """
    own = _parameters(function)
    groups: dict[str, Any] = {p.name: p.annotation for p in own if is_dataclass(p.annotation)}
    options = [p for p in own if p.name not in groups]
    for group in groups.values():
        options += _parameters(group)

    def command(plugin: list[Path] | None, **values: Any) -> None:
        _prepare_streams()
        for name, group in groups.items():
            values[name] = group(**{field.name: values.pop(field.name) for field in fields(group)})
        # As an exception, `kill` lets temporary files be removed.
        with handling_signals(KILL_SIGNALS, _exit_on_signal), reported_failures():
            for path in plugin or ():
                load_plugin(path)
            function(**values)

    # typer has no groups of options: it reads one flat signature, which PEP 362 lets us state.
    command.__signature__ = inspect.Signature([*options, _PLUGIN])  # type: ignore[attr-defined]
    app.command(function.__name__, help=function.__doc__, no_args_is_help=True)(command)


def _parameters(function: Any) -> list[inspect.Parameter]:
    parameters = inspect.signature(function, eval_str=True).parameters.values()
    return [p.replace(kind=inspect.Parameter.KEYWORD_ONLY) for p in parameters]


def _prepare_streams() -> None:
    # A service or pythonw starts a program without them.
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:
            setattr(sys, name, Path(os.devnull).open("w", encoding="utf-8"))  # noqa: SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A Windows pipe cannot encode every name of a file, a layer or a class.
        sys.stdout.reconfigure(errors="backslashreplace")


@contextmanager
def reported_failures() -> Iterator[None]:
    try:
        yield
    except NcnnqError as error:
        _fail(f"error: {error}")
    except BrokenPipeError:
        # typer ends quietly when the reader of a pipe has left.
        raise
    except OSError as error:
        place = f"{error.filename}: " if error.filename else ""
        _fail(f"error: {place}{error.strerror or error}")
    except MemoryError:
        _fail("error: out of memory. Try fewer threads or a smaller shape.")
    except KeyboardInterrupt:
        _fail("interrupted", _SIGNAL_STATUS + signal.SIGINT)


def _exit_on_signal(number: int) -> NoReturn:
    sys.exit(_SIGNAL_STATUS + number)


def _fail(message: str, status: int = 1) -> NoReturn:
    note(message)
    raise typer.Exit(status)


def note(message: str) -> None:
    """Tell the user something on stderr, which keeps stdout for results."""
    if not _is_quiet.get():
        typer.echo(message, err=True)


@contextmanager
def quietly(is_quiet: bool) -> Iterator[None]:
    """Without notes and progress bars."""
    token = _is_quiet.set(is_quiet)
    try:
        yield
    finally:
        _is_quiet.reset(token)


def load_plugin(path: Path) -> None:
    """Import a user's file, which registers what it defines."""
    spec = importlib.util.spec_from_file_location(f"ncnnq_plugin_{path.stem}", path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise DataError(f"{path}: a plugin must be an existing .py file")
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        lines = [f.lineno for f in extract_tb(error.__traceback__) if f.filename == spec.origin]
        place = f"{path}:{lines[-1]}" if lines else path
        raise DataError(f"{place}: the plugin failed: {type(error).__name__}: {error}") from None


@contextmanager
def progress_bars() -> Iterator["Progress"]:
    """A `progress(stage, done, total)` callback that draws a bar for each stage, on a terminal."""
    if _is_quiet.get() or not sys.stderr.isatty():
        yield lambda stage, done, total: None
        return
    from tqdm import tqdm

    bars: dict[str, tqdm[NoReturn]] = {}

    def close() -> None:
        while bars:
            bars.popitem()[1].close()

    def progress(stage: str, done: int, total: int) -> None:
        if stage not in bars or done < bars[stage].n:
            close()
            bars[stage] = tqdm(desc=stage, total=total, unit="", leave=False)
        bars[stage].total = total
        bars[stage].update(done - bars[stage].n)

    try:
        yield progress
    finally:
        close()
