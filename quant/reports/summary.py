"""A comparison as text for a terminal."""

from ...runtime.errors import counted
from ..tasks.metrics import Metric
from .columns import format_table
from .findings import Findings, LayerAnalysis, ModelFacts, Speed

_MOST_LAYERS = 10
# A brief timing cannot tell speeds apart that are nearer than this.
_SAME_SPEED = 1.03


def summarize(result: Findings) -> str:
    details = f" ({result.task_details})" if result.task_details else ""
    models = [("float", *_model(result.float_model)), ("int8", *_model(result.int8_model))]
    outputs = [
        (x.name, f"{x.cosine:.5f}", f"{x.sqnr_db:.2f} dB", f"{x.max_error:.4g}")
        for x in result.outputs
    ]
    blocks = [
        f"{counted(result.samples, 'sample')}, task {result.task}{details}, engine {result.engine}",
        *([describe_speed(result.speed)] if result.speed else []),
        format_table(("model", "", "size", time_title(result.engine), "int8"), models, "<<>><"),
        format_table(("output", "cosine", "SQNR", "max error"), outputs, "<>>>"),
        _metrics(result.figures),
        *(_layers(result.analysis) if result.analysis and result.analysis.layers else []),
        *(f"warning [{notice.name}]: {notice.message}" for notice in result.warnings),
        f"verdict: {result.verdict.grade}. {result.verdict.reason}",
    ]
    return "\n\n".join(blocks)


def time_title(engine: str) -> str:
    return "time while scoring" if engine == "ncnn" else "time in ncnnq's own runtime"


def describe_speedup(speedup: float) -> str:
    if speedup >= _SAME_SPEED:
        return f"int8 is {speedup:.2f}x as fast as float"
    if speedup > 1 / _SAME_SPEED:
        return "int8 is no faster than float"
    return f"int8 is SLOWER than float ({speedup:.2f}x)"


def describe_speed(speed: Speed) -> str:
    return (
        f"In stock ncnn on this CPU, {describe_speedup(speed.speedup)}: "
        f"{speed.int8_milliseconds:.2f} ms against {speed.float_milliseconds:.2f} ms, "
        f"on {counted(speed.threads, 'thread')}."
    )


def describe_estimate(speed: Speed) -> list[str]:
    """What a model for another processor is expected to do there."""
    if not (speed.target and speed.estimated_speedup):
        return []
    place = {"arm": "On an ARM phone", "vulkan": "On a phone's GPU", "compiled": "Compiled"}
    lines = [f"{place[speed.target]}, by an estimate, {describe_speedup(speed.estimated_speedup)}."]
    if speed.speedup < 1 and speed.target != "compiled":
        lines.append("If the model is meant for a PC, add --target x86.")
    return lines


def _model(facts: ModelFacts) -> list[str]:
    int8 = (
        f"{counted(facts.int8_layers, 'layer')}, {facts.int8_share:.1%} of the multiply-adds"
        if facts.int8_layers
        else ""
    )
    return [facts.name, f"{facts.bytes / 1e6:.2f} MB", f"{facts.milliseconds:.2f} ms", int8]


def _metrics(figures: list[Metric]) -> str:
    intervals = "95% interval" if any(figure.interval for figure in figures) else ""
    rows = [(x.name, x.text, x.interval_text, x.title) for x in figures]
    return format_table(("metric", "value", intervals, ""), rows, "<>><")


def spell_db(value: float | None) -> str:
    return "n/a" if value is None else f"{value:.1f}"


def crop_note(size: list[int]) -> str:
    return f"To save memory, layers were measured on the middle {size[0]}x{size[1]} pixels."


def keep_float_advice(analysis: LayerAnalysis) -> str:
    return (
        f"Keeping {counted(len(analysis.keep_float), 'layer')} float should gain about "
        f"{analysis.expected_gain_db:.1f} dB, and moves {analysis.keep_float_share:.1%} of the "
        "multiply-adds out of int8."
    )


def _layers(analysis: LayerAnalysis) -> list[str]:
    rows = [
        (
            layer.name,
            layer.type,
            f"{layer.blame:.1%}",
            *map(spell_db, (layer.effect_sqnr_db, layer.own_sqnr_db, layer.accumulated_sqnr_db)),
            f"{layer.clipped:.2%}",
        )
        for layer in analysis.ranked[:_MOST_LAYERS]
    ]
    title = f"int8 layer (worst {len(rows)} of {len(analysis.layers)})"
    header = (title, "type", "blame", "effect dB", "own dB", "accumulated dB", "clipped")
    blocks = [format_table(header, rows, "<<>>>>>")]
    if analysis.crop:
        blocks.append(crop_note(analysis.crop))
    if analysis.keep_float:
        blocks.append(
            f"{keep_float_advice(analysis)} Add to `ncnnq quantize`:\n"
            f"  {analysis.keep_float_arguments}"
        )
    return blocks
