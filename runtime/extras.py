"""Importing the libraries that come only with an extra."""

from importlib import import_module
from typing import Any

from .errors import NcnnqError


def import_extra(module: str, extra: str, purpose: str) -> Any:
    try:
        return import_module(module)
    except ImportError as error:
        raise NcnnqError(
            f'{purpose} needs {module} ({error}). Install it with: pip install "ncnnq[{extra}]"'
        ) from None
