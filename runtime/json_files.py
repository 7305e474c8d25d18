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


def read_yaml(path: StrPath, kind: type[Content], what: str) -> Content:
    """Like `read_json`, for the YAML files of Ultralytics."""
    import yaml

    text = read_text(path, what)
    try:
        # This loader leaves every value a text, so that a class named "no" or "007" keeps its name.
        content = yaml.load(text, yaml.BaseLoader)
        if isinstance(content, dict):
            content = {key: x for key, x in content.items() if x not in ("", "~", "null")}
        return msgspec.convert(content, kind, strict=False, str_keys=True)
    except (yaml.YAMLError, RecursionError, msgspec.ValidationError) as error:
        reason = " ".join(str(error).replace('in "<unicode string>",', "at").split())
        raise DataError(f"{path}: cannot use this {what}: {reason}") from None
