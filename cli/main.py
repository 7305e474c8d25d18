"""The `ncnnq` command. Each module of `commands` holds a function of its own name."""

import pkgutil
from importlib import import_module
from typing import Annotated

import typer

from . import commands
from .app import add_command, new_app

app = new_app(no_args_is_help=True)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        typer.echo(f"ncnnq {version('ncnnq')}")
        raise typer.Exit


@app.callback()
def ncnnq(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Quantize ncnn models to int8, and see how good the result is."""


for _module in pkgutil.iter_modules(commands.__path__):
    add_command(app, getattr(import_module(f"{commands.__name__}.{_module.name}"), _module.name))
