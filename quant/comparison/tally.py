"""Running both models over the samples, and adding up how they differ."""

import math
import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ...runtime.errors import ModelError
from ...runtime.execution.ncnn_wheel import StockNet
from ...runtime.graph import Graph
from ...runtime.layer import Array
from ...runtime.net import Net
from ..analysis.metrics import cosine, decibels, energy
from ..calibration.histogram import non_finite_error
from ..parallel.mapping import Sample
from ..reports.findings import Example, OutputError
from ..tasks.base import Counts, Outputs, Task, input_size
from .checks import InputWatch
from .pair import Pair

ENGINES = ("ncnnq", "ncnn")
WORST_SAMPLES = 6


@dataclass
class Runner:
    """Both models, ready to run. Threads share one; other machines get a copy."""

    pair: Pair
    engine: str
    # For one sample.
    threads: int = 1

    def __post_init__(self) -> None:
        self.nets = self._open(self.pair.float_graph), self._open(self.pair.int8_graph)

    def __reduce__(self) -> tuple[Any, ...]:
        return Runner, (self.pair, self.engine, self.threads)

    def _open(self, graph: Graph) -> Net | StockNet:
        return StockNet(graph, self.threads) if self.engine == "ncnn" else Net(graph, self.threads)

    def run_float(self, inputs: Mapping[str, Array]) -> Outputs:
        return _run(self.nets[0], inputs, self.pair.fetched)

    def run_int8(self, inputs: Mapping[str, Array]) -> Outputs:
        """The results under the float model's names."""
        names = {name: self.pair.int8_names[name] for name in self.pair.fetched}
        try:
            results = _run(self.nets[1], self.pair.int8_inputs(inputs), names.values())
        except ModelError as error:
            raise ModelError(f"in the int8 model, {error}") from None
        return {name: results[theirs] for name, theirs in names.items()}


def _run(net: Net | StockNet, inputs: Mapping[str, Array], outputs: Iterable[str]) -> Outputs:
    if isinstance(net, StockNet):
        return net.run(inputs, outputs)
    # Channels stay last in memory, which spares a transpose and suits the decoders.
    return {name: blob.copy(order="K") for name, blob in net.peek(inputs, outputs).items()}


@dataclass
class Tally:
    """What some samples showed. It holds no blob, so it stays small."""

    # For each measured blob: the energies of the float result, the int8 result and their
    # difference; and the largest difference.
    energies: Array
    peaks: Array
    counts: Counts
    # For each sample: how long each model took.
    seconds: list[tuple[float, float]]
    # Each with the harm done to its task's result.
    worst: list[tuple[float, Example]]
    # Samples for which the int8 model gave NaN or infinity.
    non_finite: int = 0
    watched: Counts = field(default_factory=dict)

    def merge(self, other: "Tally") -> "Tally":
        self.energies += other.energies
        self.peaks = np.maximum(self.peaks, other.peaks)
        for mine, theirs in ((self.counts, other.counts), (self.watched, other.watched)):
            for key, value in theirs.items():
                if key in mine:
                    mine[key] += value
                else:
                    mine[key] = value
        self.seconds += other.seconds
        ranked = sorted(self.worst + other.worst, key=lambda item: (-item[0], item[1].sqnr_db))
        self.worst = ranked[:WORST_SAMPLES]
        self.non_finite += other.non_finite
        return self

    def outputs(self, names: list[str]) -> list[OutputError]:
        return [
            OutputError(name, cosine(*energy), decibels(energy[0], energy[2]), peak)
            for name, energy, peak in zip(
                names, self.energies.tolist(), self.peaks.tolist(), strict=True
            )
        ]


@dataclass
class ScoringJob:
    runner: Runner
    task: Task
    watch: InputWatch

    def score_chunk(self, chunk: Iterator[Sample]) -> Tally:
        tally = self.score(next(chunk))
        for sample in chunk:
            tally.merge(self.score(sample))
        return tally

    def score(self, sample: Sample) -> Tally:
        pair = self.runner.pair
        start = time.perf_counter()
        expected = self.runner.run_float(sample.inputs)
        middle = time.perf_counter()
        actual = self.runner.run_int8(sample.inputs)
        seconds = (middle - start, time.perf_counter() - middle)
        energies, peaks, non_finite = [], [], False
        for name in pair.measured:
            if not math.isfinite(signal := energy(expected[name])):
                raise non_finite_error(pair.float_graph, sample.inputs, name)
            actual[name] = _shaped_like(name, expected[name], actual[name])
            if not math.isfinite(found := energy(actual[name])):
                actual[name] = np.nan_to_num(actual[name], posinf=0, neginf=0)
                found, non_finite = energy(actual[name]), True
            difference = actual[name] - expected[name]
            energies.append((signal, found, energy(difference)))
            peaks.append(max(float(difference.max()), -float(difference.min())))
        finding = self.task.observe(sample.position, input_size(sample.inputs), expected, actual)
        sqnr = min(decibels(signal, noise) for signal, _, noise in energies)
        example = Example(sample.position, sample.name, sqnr, finding.note)
        return Tally(
            np.array(energies),
            np.array(peaks),
            finding.counts,
            [seconds],
            [(finding.harm, example)],
            non_finite,
            self.watch.observe(sample.position, pair.int8_inputs(sample.inputs)),
        )


def _shaped_like(name: str, expected: Array, actual: Array) -> Array:
    """An optimizer may drop axes of size 1. Any other difference means another network."""
    if actual.squeeze().shape != expected.squeeze().shape:
        raise ModelError(
            f"the output {name} has the shape {expected.shape} in the float model, but "
            f"{actual.shape} in the int8 model. Are they the same network?"
        )
    return actual.reshape(expected.shape)
