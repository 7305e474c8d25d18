"""What a comparison found, as data."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from msgspec import Struct, to_builtins

from ...runtime.errors import DataError, suggestion
from ...runtime.json_files import to_json
from ...runtime.preprocess import Preprocessing
from ..record import CurvePoint
from ..tasks.metrics import Metric, Notice, Verdict
from ..tasks.task import Panel

# It goes up when a field of the JSON changes its meaning or goes away, not when one is added.
VERSION = 1


class ModelFacts(Struct, frozen=True):
    name: str
    # Of the model's files, or else of its weights in memory.
    bytes: int
    # The median time for one sample in the comparison's engine, while others run.
    milliseconds: float
    int8_layers: int
    # The share of the multiply-adds that run in int8, from 0 to 1.
    int8_share: float


class Speed(Struct, frozen=True):
    """The times for one sample in stock ncnn on this CPU, with its default options."""

    float_milliseconds: float
    int8_milliseconds: float
    threads: int
    # For a model that is meant for another processor: how many times as quick its cost model
    # expects int8 to be.
    target: str | None = None
    estimated_speedup: float | None = None

    @property
    def speedup(self) -> float:
        return self.float_milliseconds / self.int8_milliseconds


class OutputError(Struct, frozen=True):
    name: str
    cosine: float
    sqnr_db: float
    max_error: float


class Example(Struct, frozen=True):
    """One of the samples that the int8 model does worst on."""

    position: int
    name: str
    sqnr_db: float
    note: str


class LayerError(Struct, frozen=True):
    """One int8 layer. The ratios are None where the float model has no blob to hold it against."""

    name: str
    type: str
    # What `quantize --keep-float` calls it.
    float_name: str | None
    multiply_adds: int
    # At its output: given the float model's input, and within the whole int8 model.
    own_sqnr_db: float | None
    accumulated_sqnr_db: float | None
    # At the model's outputs, when this layer alone is int8; and its share of all layers' noise.
    effect_sqnr_db: float | None
    blame: float
    # Its input, as the int8 model has it. A layer that scales at run time has no threshold.
    threshold: float | None
    peak: float
    clipped: float
    # Counts of the non-zero |x| in equal bins from 0 to `peak`.
    histogram: list[int]


class LayerAnalysis(Struct, frozen=True):
    samples: int
    # Whether the int8 model's inner blobs are scaled or shifted against the float model's.
    rescaled: bool
    # Whether its weights are further from the float model's than rounding explains.
    other_weights: bool
    # In running order.
    layers: list[LayerError]
    # The worst first, with the gain that is expected and the share of multiply-adds that it costs.
    keep_float: list[str]
    keep_float_arguments: str
    expected_gain_db: float
    keep_float_share: float
    # The width and the height of the samples' middle, if only that was measured.
    crop: list[int] | None = None

    @property
    def ranked(self) -> list[LayerError]:
        return sorted(self.layers, key=lambda layer: -layer.blame)


@dataclass(frozen=True, repr=False)
class Findings:
    verdict: Verdict
    warnings: list[Notice]
    task: str
    # How the outputs were read, such as the layout of a detector's.
    task_details: str
    engine: str
    samples: int
    preprocessing: dict[str, Preprocessing]
    float_model: ModelFacts
    int8_model: ModelFacts
    figures: list[Metric]
    outputs: list[OutputError]
    worst: list[Example]
    analysis: LayerAnalysis | None
    # Runs both models on the sample at a position, and draws their results.
    draw: Callable[[int], list[Panel]] = field(compare=False)
    # The least value that each of some metrics must have.
    limits: Mapping[str, float] = field(default_factory=dict)
    speed: Speed | None = None
    # The trade-off that `quantize` chose from.
    curve: Sequence[CurvePoint] = ()

    @property
    def metrics(self) -> dict[str, float | None]:
        return {figure.name: figure.value for figure in self.figures}

    @property
    def failures(self) -> list[str]:
        return failures(self.limits, self.figures)

    def to_dict(self) -> dict[str, Any]:
        in_other_form = ("figures", "draw", "limits", "curve")
        content = {"version": VERSION, "failures": self.failures, "metrics": self.metrics}
        content |= {key: x for key, x in vars(self).items() if key not in in_other_form}
        content["intervals"] = {x.name: list(x.interval) for x in self.figures if x.interval}
        return to_builtins(content)

    def to_json(self) -> str:
        return to_json(self.to_dict())


def failures(limits: Mapping[str, float], figures: Iterable[Metric]) -> list[str]:
    """A line for each metric that is under its limit, or undefined."""
    return [
        f"{figure.name} is {figure.text}, but must be at least {figure.spell(limit)}"
        for figure in figures
        if (limit := limits.get(figure.name)) is not None
        and (figure.value is None or figure.value < limit)
    ]


def check_limits(limits: Mapping[str, float], figures: list[Metric]) -> None:
    """Refuse a limit that could never be tested. Only figures of which more is better have one."""
    names = [figure.name for figure in figures if figure.unit in ("%", "points", "dB", "cosine")]
    for name, limit in limits.items():
        if name not in names:
            raise DataError(
                f"there is no metric {name} to set a limit on{suggestion(name, names)}. "
                f"With this task and these labels there are: {', '.join(names)}"
            )
        if not math.isfinite(limit):
            raise DataError(f"the limit of {name} must be a finite number, not {limit}")
