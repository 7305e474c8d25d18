"""What `quantize` tells a person when it is done."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from ..quant.llm.pipeline import BlockQuantized
from ..quant.plan.decisions import group_reasons
from ..quant.quantized import Quantized
from ..quant.record import Record
from ..quant.reports.findings import Speed
from ..quant.reports.summary import describe_estimate, describe_speed
from ..runtime.errors import counted
from .options.blocks import block_summary
from .options.release import needs_line

_MOST_REASONS = 3


def closing_lines(
    result: Quantized, speed: Speed | None, files: Sequence[Path], verbose: bool
) -> list[str]:
    record = result.record
    lines = _details(record) if verbose else []
    lines += block_summary(result) if isinstance(result, BlockQuantized) else _accuracy(record)
    if speed:
        lines += [f"speed: {describe_speed(speed)}", *(f"  {x}" for x in describe_estimate(speed))]
    return [
        *lines,
        _size(record),
        *([_layers(record)] if record.int8_layers else []),
        needs_line(record.oldest_release or 0),
        f"wrote {', '.join(map(str, files))}",
    ]


def _accuracy(record: Record) -> list[str]:
    lines = [f"verdict: {_verdict(record)}", f"  {_evidence(record)}"]
    if record.recipe and record.recipe.require:
        reached = (
            f"{name} is {record.metrics[name]:.4g} (at least {limit:g})"
            for name, limit in record.recipe.require.items()
        )
        lines.append(f"required: {', '.join(reached)}")
    return lines


def _verdict(record: Record) -> str:
    if record.verdict:
        return f"{record.grade}. {record.verdict}"
    error = 10 ** (-record.score_db[record.chosen] / 20)
    return f"the int8 model's outputs are off by about {error:.1%} of their size."


def _evidence(record: Record) -> str:
    engine = "stock ncnn" if record.checked_in == "ncnn" else "ncnnq's own runtime"
    if not record.held_back_samples:
        return f"Measured in {engine} on samples that calibration has seen, which flatters."
    samples = counted(record.held_back_samples, "sample")
    return f"Measured in {engine} on {samples} that calibration did not see."


def _size(record: Record) -> str:
    before, after = record.source_bytes or record.float_bytes, record.bin_bytes
    return f"size: {after / 1e6:.2f} MB, from {before / 1e6:.2f} MB ({after / before:.0%})"


def _layers(record: Record) -> str:
    total = counted(record.int8_layers + len(record.float_layers), "layer")
    line = f"int8: {record.int8_layers} of {total}, {record.int8_share:.0%} of the arithmetic"
    groups = list(group_reasons(record.float_layers).items())
    parts = [f"{len(names)} ({reason})" for reason, names in groups[:_MOST_REASONS]]
    if others := sum(len(names) for _, names in groups[_MOST_REASONS:]):
        parts.append(f"{others} more (see --verbose)")
    return f"{line}. Float: {', '.join(parts)}" if parts else line


def _details(record: Record) -> list[str]:
    """For `--verbose`."""
    lines = [f"float: {name}: {reason}" for name, reason in record.float_layers.items()]
    lines += [f"output {blob}: SQNR {db:.1f} dB" for blob, db in record.output_sqnr_db.items()]
    if record.score_db:
        scores = ", ".join(f"{name} {db:.1f} dB" for name, db in record.score_db.items())
        loss = record.fp16_check_db["fp16"] - record.fp16_check_db["fp32"]
        lines.append(f"score: {scores}; kept {record.chosen}")
        lines.append(f"with blobs in fp16, as on phones, the score changes by {loss:+.1f} dB")
    if record.added_layers:
        lines.append(f"added {counted(len(record.added_layers), 'layer')} to scale inputs")
    return lines


def next_step(record: Record, model: Path, output: Path, html: Path | None) -> str:
    if html:
        return f"next: open {html}"
    words = ["ncnnq", "compare", str(model), str(output)]
    if recipe := record.recipe:
        # The record tells `compare` the preprocessing, but not which part of the model was taken.
        for name in ("shape", "outputs", "inputs", "constant"):
            words += [f"--{name}={value}" for value in getattr(recipe, name)]
        words += [f"--carry={state}={blob}" for state, blob in recipe.carry.items()]
    advice = ", and try --require for more accuracy" if record.grade in ("fair", "poor") else ""
    return (
        f"next: check it on other samples{advice}\n"
        f"  {shlex.join(words)} --data OTHER_SAMPLES --html report.html"
    )
