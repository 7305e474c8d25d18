"""The options of `quantize` that ask for weights in blocks."""

import re
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

import typer

from ...runtime.errors import DataError, counted

if TYPE_CHECKING:
    from ...quant.llm.pipeline import BlockQuantized

_UNITS = {"": 1, "k": 1e3, "m": 1e6, "g": 1e9, "ki": 2**10, "mi": 2**20, "gi": 2**30}


@dataclass(frozen=True)
class BlockOptions:
    weight_bits: Annotated[
        int | None,
        typer.Option(
            metavar="4|6|8",
            help="Quantize only the weights, in blocks, as for a language model. "
            "--method is then auto, minmax, mseclip, awq or gptq.",
        ),
    ] = None
    block: Annotated[
        int | None,
        typer.Option(metavar="32|64|128", help="The weights that share a scale. Default: 64."),
    ] = None
    max_size: Annotated[
        str | None,
        typer.Option(
            metavar="SIZE",
            help="Weights in blocks, with each layer's bits chosen so that the .bin takes at most "
            "this, such as 60MB.",
        ),
    ] = None

    @property
    def is_wanted(self) -> bool:
        return self != BlockOptions()

    @property
    def max_bytes(self) -> float | None:
        if self.max_size is None:
            return None
        match = re.fullmatch(r"(\d{1,12}(?:\.\d*)?) ?([kmg]i?|)b?", self.max_size.strip().lower())
        if not match:
            raise DataError(f"--max-size is a size such as 60MB or 1.5GiB, not {self.max_size!r}")
        return float(match[1]) * _UNITS[match[2]]


def block_summary(result: "BlockQuantized") -> list[str]:
    from ...quant.llm.layers import describe_blocks

    record = result.record
    return [
        *describe_blocks(result.graph, record.float_layers),
        f"on {counted(record.checked_samples, 'held-back sample')}:",
        *(f"  {metric.title}: {metric.text}" for metric in result.metrics),
        *(f"  signal to noise of {x}: {db:.1f} dB" for x, db in record.output_sqnr_db.items()),
    ]
