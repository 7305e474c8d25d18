"""What every command shares: option groups, plugins, progress bars and clean failures."""

import dataclasses
import functools
import importlib.util
import inspect
import io
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from traceback import extract_tb
from typing import TYPE_CHECKING, Annotated, Any, NoReturn

import typer

from ..runtime.errors import DataError, NcnnqError

if TYPE_CHECKING:
    from ..quant.parallel.mapping import Progress

Command = Callable[..., None]

_INTERRUPTED = 130
_Plugins = Annotated[
    list[Path] | None,
    typer.Option(metavar="FILE.py", help="Run this Python file first, to register custom layers."),
]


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
    parameters = _parameters(function)
    groups: dict[str, Any] = {
        p.name: p.annotation for p in parameters if dataclasses.is_dataclass(p.annotation)
    }

    @functools.wraps(function)
    def command(plugin: list[Path] | None = None, **values: Any) -> None:
        if isinstance(sys.stdout, io.TextIOWrapper):
            # A Windows pipe cannot encode every name of a file, a layer or a class.
            sys.stdout.reconfigure(errors="backslashreplace")
        with _reported_failures():
            for path in plugin or ():
                load_plugin(path)
            filled = {
                name: group(**{field.name: values.pop(field.name) for field in _parameters(group)})
                for name, group in groups.items()
            }
            function(**values, **filled)

    flat = [
        *(p for p in parameters if p.name not in groups),
        *(p for group in groups.values() for p in _parameters(group)),
        inspect.Parameter(
            "plugin", inspect.Parameter.KEYWORD_ONLY, default=None, annotation=_Plugins
        ),
    ]
    # typer reads these two to learn the options.
    vars(command)["__signature__"] = inspect.Signature(flat)
    command.__annotations__ = {p.name: p.annotation for p in flat}
    app.command(no_args_is_help=True)(command)


def _parameters(function: Any) -> list[inspect.Parameter]:
    parameters = inspect.signature(function, eval_str=True).parameters.values()
    return [p.replace(kind=inspect.Parameter.KEYWORD_ONLY) for p in parameters]


@contextmanager
def _reported_failures() -> Iterator[None]:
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
        _fail("interrupted", _INTERRUPTED)


def _fail(message: str, status: int = 1) -> NoReturn:
    note(message)
    raise typer.Exit(status)


def note(message: str) -> None:
    """Tell the user something on stderr, which keeps stdout for results."""
    typer.echo(message, err=True)


def load_plugin(path: Path) -> None:
    """Import a user's file, which registers what it defines."""
    spec = importlib.util.spec_from_file_location(f"ncnnq_plugin_{path.stem}", path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise DataError(f"{path}: a plugin must be an existing .py file")
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        lines = [
            f":{f.lineno}" for f in extract_tb(error.__traceback__) if f.filename == spec.origin
        ]
        place = f"{path}{lines[-1] if lines else ''}"
        raise DataError(f"{place}: the plugin failed: {type(error).__name__}: {error}") from None


@contextmanager
def progress_bars() -> Iterator["Progress"]:
    """A `progress(stage, done, total)` callback that draws a bar for each stage on stderr."""
    from tqdm import tqdm

    bars: dict[str, tqdm[NoReturn]] = {}
    # A log file gets a line now and then rather than ten a second.
    interval = 0.1 if sys.stderr.isatty() else 10

    def close() -> None:
        while bars:
            bars.popitem()[1].close()

    def progress(stage: str, done: int, total: int) -> None:
        if stage not in bars or done < bars[stage].n:
            close()
            bars[stage] = tqdm(desc=stage, total=total, unit="", mininterval=interval)
        bars[stage].total = total
        bars[stage].update(done - bars[stage].n)

    try:
        yield progress
    finally:
        close()
