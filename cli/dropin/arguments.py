"""The arguments that the drop-in commands share."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated

import typer

from ...quant.data.file_lists import SAMPLE_SUFFIXES
from ...quant.plan.table import holds_table
from ...runtime.errors import DataError, choose
from ...runtime.files import check_outputs

InParam = Annotated[Path, typer.Argument(help="The float model's .param.")]
InBin = Annotated[Path, typer.Argument(help="The float model's .bin.")]

_SUFFIX_BY_ROLE = {"OUT_PARAM": ".param", "OUT_BIN": ".bin", "OUT_TABLE": ".table"}
_INPUT_SUFFIXES = {".onnx", ".py", ".json", ".yaml", *SAMPLE_SUFFIXES}


def check_suffixes(outputs: Mapping[str, Path]) -> None:
    """Refuse an output that is named like another kind of file: arguments have slipped."""
    for role, path in outputs.items():
        others = {*_SUFFIX_BY_ROLE.values(), *_INPUT_SUFFIXES} - {_SUFFIX_BY_ROLE[role]}
        if path.suffix.lower() in others:
            raise DataError(
                f"{path} is in the place of {role}. Are the arguments in order? See --help."
            )


def table_arguments(paths: list[str], model: Sequence[Path]) -> tuple[list[str], Path]:
    """The lists of samples, and the table to write."""
    if len(paths) not in (1, 2):
        raise DataError(
            f"expected [LIST,...] OUT_TABLE before the KEY=VALUE arguments, not: {' '.join(paths)}"
        )
    table = Path(paths.pop())
    sources = _split_lists(paths[0]) if paths else []
    check_suffixes({"OUT_TABLE": table})
    check_outputs([table], [*model, *sources])
    if table.suffix != ".table" and table.is_file() and not holds_table(table):
        raise DataError(
            f"{table} is in the place of OUT_TABLE, but it exists and is not a table. "
            "Are the arguments in order? See --help."
        )
    return sources, table


def split_arguments(
    arguments: Sequence[str], keys: Sequence[str]
) -> tuple[list[str], dict[str, str]]:
    """The paths, and the values by key."""
    paths: list[str] = []
    settings: dict[str, str] = {}
    key = None
    for word in arguments:
        name, equals, value = word.partition("=")
        # The shell splits mean=[1, 2, 3] at its spaces.
        if key and not equals and (_is_unfinished(settings[key]) or word.startswith(",")):
            settings[key] += f" {word}"
        elif equals and name.isidentifier() and (key or name in keys or not Path(word).exists()):
            key = choose("a key", name.replace("threads", "thread"), keys)
            if key in settings:
                raise DataError(f"{key}= is given twice")
            settings[key] = value
        elif key:
            raise DataError(f"expected KEY=VALUE, not {word!r}")
        else:
            paths.append(word)
    return paths, settings


def _is_unfinished(value: str) -> bool:
    return value.count("[") > value.count("]") or value.endswith(",") or not value


def _split_lists(text: str) -> list[str]:
    """Paths between commas, of which each may hold commas itself."""
    parts, paths = text.split(","), []
    while parts:
        existing = (n for n in range(len(parts), 1, -1) if Path(",".join(parts[:n])).exists())
        count = next(existing, 1)
        paths.append(",".join(parts[:count]))
        del parts[:count]
    return [path for path in paths if path]


def split_values(key: str, text: str) -> list[str]:
    """A key's value for each input."""
    if key in ("shape", "mean", "norm"):
        return re.split(r"(?<=\])\s*,?\s*(?=\[)", text.strip(", "))
    return text.strip(", ").split(",")
