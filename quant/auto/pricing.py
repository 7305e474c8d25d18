"""What a choice of candidates costs on the target, in time and in bytes."""

from collections import ChainMap
from collections.abc import Mapping, Sequence

from ...runtime.compatibility.rule import Context, Mask, Rewrite
from ...runtime.compatibility.rules import broken_rules
from ...runtime.graph import Graph
from ...runtime.layer import Layer, Shape
from ...runtime.layers.convolution import Convolution
from ...runtime.net import Net
from ..analysis.costs import stored_bytes
from ..fitting.draft import Candidate, Problem
from ..plan.decisions import Int8Layer, plannable_layers
from ..plan.plan import sketch

Choice = Mapping[str, Candidate]


class Pricer:
    """A layer's time depends on its neighbours, since convolutions can hand int8 to each other.

    A `Choice` holds a candidate by layer name. A layer that it lacks is float.
    """

    def __init__(self, problem: Problem) -> None:
        graph = problem.graph
        self._target, self._shapes = problem.target, problem.shapes
        self._context = Context(graph, problem.fixed_shapes, problem.release)
        self._layers = {layer.name: layer for layer in plannable_layers(graph)}
        self._known: dict[tuple[Candidate, bool, bool], float] = {}
        self._bytes: dict[Candidate, int] = {}
        kept = {graph.origin(blob) for blob in (*problem.keep_blobs, *graph.output_names)}
        # By convolution, its readers if all of them are convolutions; and the other way round.
        self._readers: dict[str, list[str]] = {}
        for layer in self._layers.values():
            family = [layer, *graph.readers(layer.outputs[0])]
            if layer.outputs[0] not in kept and all(isinstance(x, Convolution) for x in family):
                self._readers[layer.name] = [reader.name for reader in family[1:]]
        self._sources = {x: name for name, readers in self._readers.items() for x in readers}
        self._floats = {name: Candidate.in_float(x) for name, x in self._layers.items()}
        others = [layer for layer in graph if not layer.has_int8_form]
        self._other_seconds = sum(self._layer_seconds(x, self._shapes) for x in others)
        self._other_bytes = sum(map(stored_bytes, others))
        self.float_seconds = self.seconds({}) or 1
        self.int8_bytes = (
            self.bytes({name: Candidate.unfitted(x) for name, x in self._layers.items()}) or 1
        )

    def seconds(self, choice: Choice) -> float:
        return self._other_seconds + sum(self._seconds(name, choice) for name in self._layers)

    def bytes(self, choice: Choice) -> int:
        chosen = (choice.get(name, as_float) for name, as_float in self._floats.items())
        return self._other_bytes + sum(map(self.candidate_bytes, chosen))

    def candidate_bytes(self, candidate: Candidate) -> int:
        if candidate not in self._bytes:
            self._bytes[candidate] = sum(map(stored_bytes, self._sketched(candidate, False)))
        return self._bytes[candidate]

    def alternatives(
        self, name: str, candidates: Sequence[Candidate], choice: dict[str, Candidate]
    ) -> list[float]:
        """The time of a layer and of its neighbours, with each candidate in its place."""
        source = self._sources.get(name)
        before = [source, *self._readers[source]] if source else []
        near = dict.fromkeys([name, *before, *self._readers.get(name, ())])
        trials = (ChainMap({name: candidate}, choice) for candidate in candidates)
        return [sum(self._seconds(x, trial) for x in near) for trial in trials]

    def mask(self, name: str, choice: Choice) -> int:
        """The bits of key 31 that a layer's price counts on."""
        if not self._target.masks or name not in self._layers:
            return 0
        candidate = choice.get(name, self._floats[name])
        (layer,) = (x for x in self._sketched(candidate, False) if x.name == name)
        return self._quickest_mask(layer, self._shapes_within(candidate, self._layers[name]))

    def _quickest_mask(self, layer: Layer, shapes: Mapping[str, Shape]) -> int:
        known = _shapes_of(layer, shapes)
        return self._target.quickest_mask(layer, *known) if known else 0

    def _hands_on_int8(self, name: str | None, choice: Choice) -> bool:
        if name not in self._readers or name is None:
            return False
        maker, *readers = (choice.get(x, self._floats[x]) for x in (name, *self._readers[name]))
        return (
            maker.is_int8 and not maker.after and all(x.is_int8 and not x.before for x in readers)
        )

    def _seconds(self, name: str, choice: Choice) -> float:
        candidate = choice.get(name, self._floats[name])
        takes, gives = (self._hands_on_int8(x, choice) for x in (self._sources.get(name), name))
        if (key := (candidate, takes, gives)) not in self._known:
            layers, original = self._sketched(candidate, gives), self._layers[name]
            shapes = self._shapes_within(candidate, original)
            for layer in (x for x in layers if x.name == name):
                layer.feature_mask |= self._quickest_mask(layer, shapes)
            self._known[key] = sum(self._layer_seconds(x, shapes, takes) for x in layers)
        return self._known[key]

    def _sketched(self, candidate: Candidate, requantizes: bool) -> list[Layer]:
        layer = candidate.layer.copy()
        # The rules ask for the shapes of the problem's own blobs.
        layer.inputs = self._layers[layer.name].inputs
        layer.outputs = self._layers[layer.name].outputs
        if isinstance(candidate.decision, Int8Layer):
            layer = sketch(layer, candidate.decision, requantizes)
        for rule in broken_rules(layer, self._context, Rewrite | Mask):
            if isinstance(rule.remedy, Mask):
                layer.feature_mask |= rule.remedy.bits
            elif isinstance(rule.remedy, Rewrite):
                rewritten = rule.remedy.layers(layer, self._context)
                layer = next(x for x in rewritten if x.name == layer.name)
                break
        layer.inputs, layer.outputs = candidate.layer.inputs, candidate.layer.outputs
        int8 = {name: x for name, x in candidate.others.items() if isinstance(x, Int8Layer)}
        before = (sketch(x, int8[x.name]) if x.name in int8 else x for x in candidate.before)
        return [*before, layer, *candidate.after]

    def _shapes_within(self, candidate: Candidate, original: Layer) -> Mapping[str, Shape]:
        """With those of the blobs between the candidate's layers."""
        if not (candidate.before or candidate.after):
            return self._shapes
        given = {blob: self._shapes[blob] for blob in original.inputs}
        graph = Graph.fed_by(given, [*candidate.before, candidate.layer, *candidate.after])
        return Net(graph, threads=1).shapes(given)

    def _layer_seconds(
        self, layer: Layer, shapes: Mapping[str, Shape], takes_int8: bool = False
    ) -> float:
        known = _shapes_of(layer, shapes)
        return self._target.layer_seconds(layer, *known, takes_int8) if known else 0


def _shapes_of(layer: Layer, shapes: Mapping[str, Shape]) -> tuple[list[Shape], Shape] | None:
    """Those of its inputs and of its first output, if all are known."""
    if not layer.inputs or not shapes.keys() >= {*layer.inputs, layer.outputs[0]}:
        return None
    return [shapes[blob] for blob in layer.inputs], shapes[layer.outputs[0]]
