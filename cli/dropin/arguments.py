"""The positional arguments that the drop-in commands share."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

import typer

from ...quant.data.file_lists import SAMPLE_SUFFIXES
from ...runtime.errors import DataError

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
