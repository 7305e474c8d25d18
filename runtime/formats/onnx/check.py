"""Comparing a converted graph with the ONNX model on seeded inputs."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ...errors import ModelError
from ...execution.reference import evaluate
from ...graph import Graph
from ...layer import Array, Shape
from ..builder import ncnn_name
from ..imported import Trial
from .convert import Unconvertible
from .evaluator import run_source
from .feeds import Feed, shape_advice
from .source import Source

TOLERANCE = 1e-3
# Differences below this are rounding, even in an output that is nearly zero.
_NEGLIGIBLE = 1e-6
# These turn a rounding error into a whole step, so a few values may be far off after them.
_STEPPED = {
    *("ArgMax", "ArgMin", "Ceil", "Floor", "Round", "Sign", "Shrink", "ThresholdedRelu"),
    *("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"),
}
_FLIPPED_SHARE = 1e-3
# (height, width) for a model that takes many sizes. Most take only some, such as multiples of 32.
_SIZES = ((64, 96), (75, 53), (128, 64), (224, 224), (256, 256), (640, 640), (8, 12), (5, 7))
# Where noise is drawn from. The later ranges are for models that give NaN on the earlier ones.
_RANGES = ((-1, 1), (0, 1), (1, 2))
_PIXELS = (0, 255)
# An int8 graph may be this many times as far from the model as dropping all rounding puts it.
_ROUNDING_ALLOWANCE = 3


class Mismatch(Unconvertible):
    """The graph does not give what the model does."""


class _Run(NamedTuple):
    """A run of the ONNX model, with the part of it that the graph stands for."""

    tensors: dict[str, Array]
    blobs: dict[str, Array]
    expected: dict[str, Array]


def check_conversion(source: Source, feeds: Sequence[Feed], graph: Graph, batch: int) -> float:
    """The largest difference, as a share of its output's largest value. Too large a one raises.

    `batch` is the count of samples that the ONNX model takes for each run of the graph.
    """
    advice = shape_advice(feeds)
    exempt = _FLIPPED_SHARE * any(node.op_type in _STEPPED for node in source.nodes)
    errors: list[float] = []
    failures: list[str] = []
    for shapes in _trial_shapes(feeds):
        try:
            run = _telling_run(source, feeds, shapes, batch)
        except ModelError as error:
            failures.append(str(error))
            continue
        try:
            actual = _outputs(graph, run.blobs, run.expected)
            errors += [
                max(_error(name, actual[name], y, exempt) for name, y in run.expected.items())
            ]
        except ModelError as error:
            raise Mismatch(f"the conversion failed its check: {error}. {advice}".strip()) from None
        if len(errors) == 2:
            break
    if not errors:
        advice = advice or "onnx2ncnn has --no-check."
        raise Unconvertible(f"the conversion cannot be checked: {failures[0]}. {advice}")
    return max(errors)


def rounding_trials(
    stored: Source, plain: Source, feeds: Sequence[Feed], batch: int
) -> list[Trial]:
    """What a quantized model gives, with how far from that the `plain` float model is."""
    for shapes in _trial_shapes(feeds):
        try:
            runs = [_run(stored, feeds, shapes, batch, span) for span in (_RANGES[0], _PIXELS)]
        except ModelError:
            continue
        trials = []
        for run in runs:
            floats = _first_sample(plain, run.tensors, batch)
            noise = {name: _rms(y - floats[name]) for name, y in run.expected.items()}
            if np.isfinite(list(noise.values())).all():
                trials.append(Trial(run.blobs, run.expected, noise))
        return trials
    return []


def check_rounding(graph: Graph, trials: Sequence[Trial]) -> float:
    """Compare a graph that has a model's stored scales with that model, rounding and all.

    Gives the largest difference as a share of its output's largest value.
    """
    worst = 0.0
    for trial in trials:
        actual = _outputs(graph, trial.inputs, trial.outputs)
        for name, wanted in trial.outputs.items():
            gaps = actual[name] - wanted
            if not _rms(gaps) <= _ROUNDING_ALLOWANCE * trial.noise[name] + TOLERANCE * _rms(wanted):
                raise ModelError(
                    f"with the stored int8 scales, the output {name} differs from the ONNX "
                    f"model's by {_rms(gaps):.2g}, where rounding explains {trial.noise[name]:.2g}"
                )
            worst = max(worst, float(np.abs(gaps).max()) / _peak(wanted))
    return worst


def _telling_run(source: Source, feeds: Sequence[Feed], shapes: list[Shape], batch: int) -> _Run:
    """A run in which every output has numbers: noise can be outside a logarithm's domain."""
    runs = []
    for span in _RANGES:
        runs.append(_run(source, feeds, shapes, batch, span))
        if not any(np.isnan(y).any() for y in runs[-1].expected.values()):
            return runs[-1]
    for run in runs:
        empty = [name for name, y in run.expected.items() if not np.isfinite(y).any()]
        if not empty:
            return run
    raise ModelError(f"on noise, the ONNX model's output {empty[0]} has no finite value")


def _run(
    source: Source, feeds: Sequence[Feed], shapes: list[Shape], batch: int, span: tuple[int, int]
) -> _Run:
    rng = np.random.default_rng(0)
    tensors, blobs = {}, {}
    divisors = {node.input[1] for node in source.nodes if node.op_type == "Div"}
    for feed, shape in zip(feeds, shapes, strict=True):
        # The other samples differ, so that a model that mixes them is found out.
        samples = [_noise(rng, feed, shape, span) for _ in range(batch)]
        if feed.name in divisors and feed.dtype.kind == "i":
            samples = [x + 1 for x in samples]
        tensors[feed.name] = np.concatenate(samples) if batch > 1 else samples[0]
        blobs[ncnn_name(feed.name)] = feed.to_blob(samples[0])
    return _Run(tensors, blobs, _first_sample(source, tensors, batch))


def _first_sample(source: Source, tensors: Mapping[str, Array], batch: int) -> dict[str, Array]:
    return {
        ncnn_name(name): np.squeeze(y[: len(y) // batch] if y.ndim else y).astype(np.float32)
        for name, y in zip(source.outputs, run_source(source, tensors), strict=True)
    }


def _trial_shapes(feeds: Sequence[Feed]) -> Iterator[list[Shape]]:
    given = [feed.at_given_shape() for feed in feeds]
    if not any(feed.varies for feed in given):
        yield [tuple(dim or 1 for dim in feed.shape) for feed in given]
    if any(feed.varies for feed in feeds):
        for height, width in _SIZES:
            named: dict[str, int] = {}
            yield [_filled(feed, height, width, named) for feed in feeds]


def _filled(feed: Feed, height: int, width: int, named: dict[str, int]) -> Shape:
    sizes = dict(zip(feed.axes[::-1], (width, height), strict=False))
    return tuple(
        dim or named.setdefault(feed.size_name(axis), sizes.get(axis, 8))
        for axis, dim in enumerate(feed.shape)
    )


def _noise(rng: np.random.Generator, feed: Feed, shape: Shape, span: tuple[int, int]) -> Array:
    if feed.lookups:
        return np.asarray(rng.integers(0, min(map(len, feed.lookups.values())), shape), feed.dtype)
    if "mask" in feed.name.lower() or (feed.dtype.kind in "iu" and feed.dtype.itemsize > 2):
        # As a tokenizer pads: ones, and then zeros.
        length = shape[-1] if shape else 1
        row = np.arange(length) < length - length // 4
        return np.broadcast_to(row if shape else row[0], shape).astype(feed.dtype)
    if feed.dtype == np.float32:
        return np.asarray(rng.uniform(*span, shape), np.float32)
    return np.asarray(rng.integers(0, 2 if feed.dtype.kind == "b" else 128, shape), feed.dtype)


def _outputs(
    graph: Graph, inputs: Mapping[str, Array], expected: Mapping[str, Array]
) -> dict[str, Array]:
    results = {name: np.squeeze(y) for name, y in evaluate(graph, inputs, expected).items()}
    for name, wanted in expected.items():
        if (shape := results[name].shape) != wanted.shape:
            raise ModelError(f"the output {name} has the shape {shape}, not {wanted.shape}")
    return results


def _error(name: str, actual: Array, wanted: Array, exempt: float) -> float:
    finite = np.isfinite(wanted)
    if not finite.any():
        raise ModelError(f"the output {name} has no finite value to compare")
    gaps = np.abs(actual[finite] - wanted[finite])
    error = float(np.quantile(gaps, 1 - exempt, method="higher")) / _peak(wanted[finite])
    if not error <= TOLERANCE:
        raise ModelError(f"the output {name} differs by {error:.2g} of its largest value")
    return error


def _peak(x: Array) -> float:
    return float(np.abs(x).max(initial=_NEGLIGIBLE / TOLERANCE))


def _rms(x: Array) -> float:
    return float(np.sqrt(np.mean(np.square(x, dtype=np.float64))))
