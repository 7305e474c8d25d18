"""Each layer's sensitivity: the noise at the model's outputs when that layer alone is wrong."""

import bisect
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ...runtime.graph import Graph
from ...runtime.layer import Array, Layer, Shape
from ...runtime.net import Net
from ...runtime.threads import ordered_map
from ..data.samples import Samples
from ..data.subset import spread
from ..parallel.mapping import map_samples
from .metrics import energy
from .scoring import Scorer

_FEWEST_SAMPLES, _MOST_SAMPLES = 4, 32
_MOST_SHAPES = 3
_MOST_VALUES = 2**28
# In layers with weights: trials from this near the outputs reach them, and cuts lie this far apart.
_EXACT_DEPTH, _CUT_SPACING = 100, 16
_MOST_FULL_TRIALS = 16
# Trials join at points this far apart, and at least this far after their layers.
_JOIN_SPACING, _JOIN_DISTANCE = 5, 2
_LIKE_SIZE = 30


class Budget(NamedTuple):
    """What the samples may cost."""

    # All layers together take about half this many float passes for each sample of the whole set.
    trials_per_sample: float
    # In the float model's blobs: past the fewest samples, and at all.
    spare_values: int
    most_values: int = _MOST_VALUES


def sensitivity_samples(
    samples: Samples,
    shapes: Mapping[str, Shape],
    layer_count: int,
    budget: Budget,
    sample_shapes: Sequence[tuple[Shape, ...]] = (),
) -> Samples:
    """The samples to measure on. They have few `sample_shapes`, since each is compiled anew."""
    count = int(budget.trials_per_sample * len(samples) / max(layer_count, 1))
    values = sum(map(math.prod, shapes.values()))
    count = min(count, _MOST_SAMPLES, budget.spare_values // values + 1)
    count = min(max(count, _FEWEST_SAMPLES), budget.most_values // values + 1)
    positions = [] if sample_shapes else list(range(len(samples)))
    for shape, _ in Counter(sample_shapes).most_common(_MOST_SHAPES):
        if len(positions) < count:
            positions += [index for index, other in enumerate(sample_shapes) if other == shape]
    return samples.subset(positions[index] for index in spread(len(positions), count))


def kept_results(net: Net, inputs: Mapping[str, Array], blobs: Sequence[str]) -> dict[str, Array]:
    """As `Net.run`, but left channels last, which is how the next Net reads them."""
    return {blob: x.copy(order="K") for blob, x in net.peek(inputs, blobs).items()}


class _Tail(NamedTuple):
    """The layers that some changed blobs reach, up to a cut or to the outputs."""

    net: Net
    # The unchanged blobs that they read, the scored ones that they change, and those that go on.
    entries: list[str]
    parts: list[str]
    crossing: list[str]


class Sensitivity:
    """Holds the float model's blobs, so that a trial runs only the layers after its own.

    In a deep model a trial stops at a cut soon after its layer. A few trials that go on to the
    outputs show how an error at each cut arrives there. So the work is linear in the depth.

    Nearby layers share the compiled model from a join onwards. Only a layer's first trial runs
    that part, since the errors that its others leave at the join differ only in size.
    """

    def __init__(
        self,
        graph: Graph,
        layers: Sequence[Layer],
        scorer: Scorer,
        samples: Samples,
        threads: int | None,
    ) -> None:
        self.scorer, self._origin = scorer, graph.origin
        self._layers = graph.needed_for(scorer.blobs)
        self._places = {blob: n for n, x in enumerate(self._layers) for blob in x.outputs}
        self._last_read = {blob: n for n, x in enumerate(self._layers) for blob in x.inputs}
        weighted = [n for n, layer in enumerate(self._layers) if layer.has_int8_form]
        self._cuts = weighted[:-_EXACT_DEPTH:_CUT_SPACING]
        self._joins = dict(
            zip(weighted[::_JOIN_SPACING], weighted[_JOIN_DISTANCE::_JOIN_SPACING], strict=False)
        )
        self._shared: dict[tuple[object, ...], _Tail] = {}
        # Each layer that joins branches may meet a changed blob with an unchanged one.
        read = [blob for x in self._layers if len(x.inputs) > 1 for blob in x.inputs]
        read += [blob for layer in layers for blob in layer.inputs]
        stops = [*self._cuts, *self._joins.values()]
        read += [blob for cut in stops for blob in self._crossing(cut, self._places)]
        blobs = list(dict.fromkeys([*scorer.blobs, *map(graph.origin, read)]))
        net = Net(graph, threads=1)
        self._blobs = list(
            map_samples(lambda x: kept_results(net, x.inputs, blobs), samples, threads)
        )
        self._expected = [scorer.prepare(blobs) for blobs in self._blobs]
        self._signal = np.sum([scorer.signal(item) for item in self._expected], axis=0)
        self._gains = self._measure_gains(threads)

    def inputs(self, layer: Layer) -> list[dict[str, Array]]:
        """What the layer reads in each sample."""
        return [{x: blobs[self._origin(x)] for x in layer.inputs} for blobs in self._blobs]

    def noise(self, blobs: Sequence[str], values: Iterable[Mapping[str, Array]]) -> float:
        """The ratio of noise to signal at the outputs, if `blobs` had these values instead."""
        return self.noises(blobs, [values])[0]

    def noises(
        self, blobs: Sequence[str], trials: Iterable[Iterable[Mapping[str, Array]]]
    ) -> list[float]:
        """The same for several sets of values, which share one compiled model."""
        blobs = [blob for blob in blobs if blob in self._places]
        start = max(map(self._places.__getitem__, blobs), default=len(self._layers))
        # The nearest cut is passed over, so that the error has become like any other.
        cut = next(iter(self._cuts[bisect.bisect_right(self._cuts, start) + 1 :]), None)
        join = next((join for last, join in self._joins.items() if last >= start), None)
        join = cut if cut and (not join or join > cut) else join
        head, found = self._tail(blobs, start + 1, join), []
        measured = gain = 0.0
        for values in trials:
            noise, error, crossed = self._run(
                head, ({x: item[x] for x in blobs} for item in values)
            )
            # An error of quite another size may not pass through the layers alike.
            if join and error and not measured / _LIKE_SIZE < error < measured * _LIKE_SIZE:
                measured = error
                gain = self._noise_from(join, cut, head.crossing, crossed) / error
            found.append(float(noise + error * gain))
        return found

    def _noise_from(
        self, join: int, cut: int | None, blobs: list[str], values: list[dict[str, Array]]
    ) -> float:
        key = join, cut, *sorted(blobs)
        tail = self._shared.get(key) or self._shared.setdefault(key, self._tail(blobs, join, cut))
        # Those that are scored themselves have been counted.
        uncounted = [blob for blob in tail.parts if blob not in blobs]
        noise, error, _ = self._run(tail._replace(parts=uncounted), values)
        return noise + (error * self._gains[cut] if cut else 0)

    def _crossing(self, cut: int, blobs: Iterable[str]) -> list[str]:
        return [x for x in blobs if self._places[x] < cut <= self._last_read.get(x, -1)]

    def _tail(self, blobs: Sequence[str], start: int, cut: int | None) -> _Tail:
        changed, layers = dict.fromkeys(blobs), []
        entries: dict[str, None] = {}
        for layer in self._layers[start:cut]:
            if any(blob in changed for blob in layer.inputs):
                entries |= dict.fromkeys(blob for blob in layer.inputs if blob not in changed)
                changed |= dict.fromkeys(layer.outputs)
                layers.append(layer)
        net = Net(Graph.fed_by([*blobs, *entries], layers), threads=1)
        parts = [blob for blob in self.scorer.blobs if blob in changed]
        return _Tail(net, list(entries), parts, self._crossing(cut, changed) if cut else [])

    def _run(
        self, tail: _Tail, values: Iterable[Mapping[str, Array]]
    ) -> tuple[float, float, list[dict[str, Array]]]:
        """The noise at the outputs so far, the relative error at the cut, and the blobs there."""
        noise, error, crossed = np.zeros_like(self._signal), 0.0, []
        wanted = list(dict.fromkeys(tail.parts + tail.crossing))
        if not wanted:
            return 0, 0, []
        for exact, expected, changed in zip(self._blobs, self._expected, values, strict=True):
            entries = {blob: exact[self._origin(blob)] for blob in tail.entries}
            results = tail.net.peek({**entries, **changed}, wanted)
            noise += self.scorer.noise(expected, results)
            crossed.append({blob: results[blob].copy(order="K") for blob in tail.crossing})
            for blob, found in crossed[-1].items():
                truth = exact[self._origin(blob)]
                error += energy(found - truth) / max(energy(truth), 1e-30)
        return (
            self.scorer.ratio(noise, self._signal),
            min(np.nan_to_num(error, nan=1e6), 1e6),
            crossed,
        )

    def _measure_gains(self, threads: int | None) -> dict[int, float]:
        """By cut: the noise at the outputs for each unit of relative error there."""
        step = math.ceil(len(self._cuts) / _MOST_FULL_TRIALS) or 1

        def follow(first: int) -> dict[int, float]:
            blobs = self._crossing(self._cuts[first], self._places)
            rng, start, errors = np.random.default_rng(first), self._cuts[first], {}
            values = [
                {x: _noisy(item[self._origin(x)], rng) for x in blobs} for item in self._blobs
            ]
            for cut in self._cuts[first + 1 : first + 1 + step]:
                tail = self._tail(blobs, start, cut)
                _, errors[cut], values = self._run(tail, values)
                blobs, start = tail.crossing, cut
            noise = self._run(self._tail(blobs, start, None), values)[0]
            return {cut: noise / max(error, 1e-30) for cut, error in errors.items()}

        found = ordered_map(follow, range(0, len(self._cuts) - 1, step), threads)
        return {cut: gain for gains in found for cut, gain in gains.items()}


def _noisy(x: Array, rng: np.random.Generator) -> Array:
    """With about the error that int8 makes."""
    return x * (1 + 0.02 * rng.standard_normal(x.shape, np.float32))
