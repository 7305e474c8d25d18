"""The one way to read and write JSON: with msgspec, which checks each field's type."""

from typing import TypeVar

import msgspec

from .errors import DataError
from .files import StrPath, read_text

Content = TypeVar("Content")


def to_json(content: object) -> str:
    """Dataclasses become objects, and NaN and infinity become null."""
    return msgspec.json.format(msgspec.json.encode(content)).decode()


def read_json(path: StrPath, kind: type[Content], what: str, strict: bool = True) -> Content:
    """The file as a `kind`, such as a dataclass. Keys that it does not have are passed over."""
    text = read_text(path, what)
    try:
        return msgspec.json.decode(text, type=kind, strict=strict)
    except (DataError, ValueError, RecursionError, msgspec.DecodeError) as error:
        raise DataError(f"{path}: cannot use this {what}: {error}") from None
