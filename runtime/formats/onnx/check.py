"""Comparing a converted graph with the ONNX model on seeded inputs."""

from collections.abc import Iterator, Sequence

import numpy as np

from ...errors import ModelError
from ...execution.reference import evaluate
from ...graph import Graph
from ...layer import Array, Shape
from ..builder import ncnn_name
from .convert import Unconvertible
from .evaluator import run_source
from .feeds import Feed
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
_SIZES = ((64, 96), (75, 53), (128, 64), (224, 224), (256, 256), (640, 640))


def check_conversion(source: Source, feeds: Sequence[Feed], graph: Graph, batch: int) -> float:
    """The largest difference, as a share of its output's largest value. Too large a one raises.

    `batch` is the count of samples that the ONNX model takes for each run of the graph.
    """
    varies = any(feed.varies for feed in feeds)
    exempt = _FLIPPED_SHARE * any(node.op_type in _STEPPED for node in source.nodes)
    errors: list[float] = []
    failures: list[str] = []
    rng = np.random.default_rng(0)
    for shapes in _trial_shapes(feeds):
        samples = [_noise(rng, feed, shape) for feed, shape in zip(feeds, shapes, strict=True)]
        # The other samples differ, so that a model that mixes them is found out.
        batches = {
            feed.name: np.concatenate([x, *(_noise(rng, feed, x.shape) for _ in range(batch - 1))])
            if batch > 1
            else x
            for feed, x in zip(feeds, samples, strict=True)
        }
        try:
            expected = run_source(source, batches)
        except ModelError as error:
            failures.append(str(error))
            continue
        if batch > 1:
            expected = [y[: len(y) // batch] if y.ndim else y for y in expected]
        blobs = {ncnn_name(f.name): f.to_blob(x) for f, x in zip(feeds, samples, strict=True)}
        try:
            errors.append(
                _compare(graph, blobs, dict(zip(source.outputs, expected, strict=True)), exempt)
            )
        except ModelError as error:
            advice = ". Fix the input size with --shape W,H,C." if varies else ""
            raise Unconvertible(
                f"the conversion failed its check: {error}{advice}", varies
            ) from None
        if len(errors) == 2:
            break
    if not errors:
        advice = "Give an input size with --shape W,H,C" if varies else "onnx2ncnn has --no-check"
        raise Unconvertible(f"the ONNX model does not run: {failures[0]}. {advice}.", varies)
    return max(errors)


def _trial_shapes(feeds: Sequence[Feed]) -> Iterator[list[Shape]]:
    given = [feed.at_given_shape() for feed in feeds]
    if not any(feed.varies for feed in given):
        yield [_filled(feed, 0, 0) for feed in given]
    if any(feed.varies for feed in feeds):
        for height, width in _SIZES:
            yield [_filled(feed, height, width) for feed in feeds]


def _filled(feed: Feed, height: int, width: int) -> Shape:
    sizes = dict(zip(feed.axes[::-1], (width, height), strict=False))
    return tuple(dim or sizes.get(axis, 8) for axis, dim in enumerate(feed.shape))


def _noise(rng: np.random.Generator, feed: Feed, shape: Shape) -> Array:
    if feed.dtype == np.float32:
        return np.asarray(rng.uniform(-1, 1, shape), np.float32)
    return np.asarray(rng.integers(0, 2 if feed.dtype.kind == "b" else 128, shape), feed.dtype)


def _compare(
    graph: Graph, inputs: dict[str, Array], expected: dict[str, Array], exempt: float
) -> float:
    worst = 0.0
    results = evaluate(graph, inputs, map(ncnn_name, expected))
    for name, wanted in expected.items():
        actual, wanted = np.squeeze(results[ncnn_name(name)]), np.squeeze(wanted).astype(np.float32)
        if actual.shape != wanted.shape:
            raise ModelError(f"the output {name} has the shape {actual.shape}, not {wanted.shape}")
        # Noise can be outside a function's domain, such as the logarithm's.
        finite = np.isfinite(wanted)
        peak = float(np.abs(wanted[finite]).max(initial=_NEGLIGIBLE / TOLERANCE))
        gaps = np.abs(actual[finite] - wanted[finite])
        error = float(np.quantile(gaps, 1 - exempt, method="higher")) / peak if gaps.size else 0.0
        if not error <= TOLERANCE:
            raise ModelError(f"the output {name} differs by {error:.2g} of its largest value")
        worst = max(worst, error)
    return worst
