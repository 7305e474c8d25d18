"""Running both models over the samples, and adding up how they differ."""

import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from ...runtime.errors import ModelError
from ...runtime.execution.ncnn_wheel import StockNet
from ...runtime.execution.remembering import RememberingNet
from ...runtime.layer import Array
from ...runtime.net import Net
from ..analysis.errors import finite, measure_errors
from ..analysis.metrics import cosine, decibels
from ..data.streams import StreamRunner
from ..parallel.mapping import Sample
from ..reports.findings import Example, OutputError
from ..tasks.metrics import Counts, Metric
from ..tasks.probes import Outputs
from ..tasks.task import Task
from .checks import InputObserver
from .pair import Pair

ENGINES = ("ncnnq", "ncnn")
WORST_SAMPLES = 6


@dataclass
class Runner:
    """Both models, ready to run. Threads share one; other machines get a copy."""

    pair: Pair
    engine: str
    # The float and the int8 model, if they are loaded already.
    nets: Sequence[Net | StockNet | RememberingNet] = ()

    def __post_init__(self) -> None:
        kind = StockNet if self.engine == "ncnn" else Net
        self.nets = self.nets or [kind(x, 1) for x in (self.pair.float_graph, self.pair.int8_graph)]
        carry, names = self.pair.carry, self.pair.int8_names
        theirs = {names[state]: names[blob] for state, blob in carry.items()}
        self.streams = list(map(StreamRunner, self.nets, (carry, theirs)))

    def __reduce__(self) -> tuple[Any, ...]:
        return Runner, (self.pair, self.engine)

    def run_float(self, inputs: Mapping[str, Array], follows: bool = False) -> Outputs:
        results = _run(self.streams[0], inputs, self.pair.fetched, follows)
        # Channels stay last in memory, which spares a transpose and suits the decoders.
        return {name: blob.copy(order="K") for name, blob in results.items()}

    def float_outputs(self, inputs: Mapping[str, Array]) -> Outputs:
        results = _run(self.streams[0], inputs, self.pair.fetched)
        return {name: finite(results[name]) for name in self.pair.outputs}

    def run_int8(self, inputs: Mapping[str, Array], follows: bool = False) -> Outputs:
        """The results under the float model's names, valid until this thread runs a model again."""
        names = {name: self.pair.int8_names[name] for name in self.pair.fetched}
        try:
            results = _run(self.streams[1], self.pair.int8_inputs(inputs), names.values(), follows)
        except ModelError as error:
            raise ModelError(f"in the int8 model, {error}") from None
        return {name: results[theirs] for name, theirs in names.items()}


def _run(
    runner: StreamRunner, inputs: Mapping[str, Array], outputs: Iterable[str], follows: bool = False
) -> Outputs:
    if isinstance(runner.net, Net) and not runner.carry:
        return runner.net.peek(inputs, outputs)
    return runner.run(inputs, outputs, follows)


@dataclass
class Totals:
    """What some samples showed. It holds no blob, so it stays small."""

    # For each measured blob: the energies of the float result, the int8 result and their
    # difference; and the largest difference.
    energies: Array
    peaks: Array
    # The task's, the input observer's, `seconds` of both models and `non_finite` samples.
    counts: Counts
    # Each with the harm done to its task's result.
    worst: list[tuple[float, Example]]

    def merge(self, other: "Totals") -> "Totals":
        self.energies += other.energies
        self.peaks = np.maximum(self.peaks, other.peaks)
        for key, value in other.counts.items():
            if key in self.counts:
                self.counts[key] += value
            else:
                self.counts[key] = value
        ranked = sorted(
            self.worst + other.worst, key=lambda item: (-item[0], item[1].sqnr_db, item[1].name)
        )
        self.worst = ranked[:WORST_SAMPLES]
        return self

    def outputs(self, names: list[str]) -> list[OutputError]:
        rows = zip(names, self.energies.tolist(), self.peaks.tolist(), strict=True)
        return [OutputError(name, cosine(*x), decibels(x[0], x[2]), peak) for name, x, peak in rows]


def figures_of(task: Task, totals: Totals, pair: Pair) -> list[Metric]:
    outputs = totals.outputs(pair.measured)
    which = " of the worst output" if len(outputs) > 1 else ""
    return [
        *task.metrics(totals.counts),
        Metric("sqnr_db", f"SQNR{which}", min(x.sqnr_db for x in outputs), "dB"),
        Metric("cosine", f"cosine{which}", min(x.cosine for x in outputs), "cosine"),
    ]


@dataclass
class ScoringJob:
    runner: Runner
    task: Task
    observer: InputObserver | None = None
    # The positions of the samples that go on from the one before.
    following: frozenset[int] = frozenset()

    def score_chunk(self, chunk: Iterator[Sample]) -> Totals:
        return reduce(Totals.merge, map(self.score, chunk))

    def score(self, sample: Sample) -> Totals:
        pair, follows = self.runner.pair, sample.position in self.following
        start = time.perf_counter()
        expected = self.runner.run_float(sample.inputs, follows)
        middle = time.perf_counter()
        actual = self.runner.run_int8(sample.inputs, follows)
        seconds = (middle - start, time.perf_counter() - middle)
        errors = measure_errors(pair.float_graph, sample.inputs, expected, actual, pair.measured)
        score = self.task.observe(sample, expected, actual)
        sqnr = min(decibels(signal, noise) for signal, _, noise in errors.energies)
        example = Example(sample.position, sample.name, sqnr, score.note)
        counts = score.counts | {"seconds": [seconds], "non_finite": int(bool(errors.non_finite))}
        if self.observer:
            counts |= self.observer.observe(sample.position, pair.int8_inputs(sample.inputs))
        return Totals(errors.energies, errors.peaks, counts, [(score.harm, example)])
