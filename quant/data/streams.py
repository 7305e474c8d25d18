"""Streaming models, whose outputs are fed back as states from one sample to the next."""

import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ...runtime.errors import DataError, ModelError, suggestion
from ...runtime.execution.ncnn_wheel import StockNet
from ...runtime.execution.remembering import RememberingNet
from ...runtime.graph import Graph
from ...runtime.layer import Array
from ...runtime.net import Net
from .input_settings import check_input_names
from .sources import Row
from .spool import Spool, SpooledArray

# For each input that is a state, the blob that it takes after a step.
Carry = Mapping[str, str]

# The end of the name of one row of a stack, or one frame of a clip.
_ROW_NUMBER = re.compile(r"\[\d+\]$")


@dataclass(frozen=True)
class State:
    """What the model itself had as a state at this `step` of this `stream`."""

    array: Array | SpooledArray
    stream: int
    step: int
    is_cache: bool
    name: str = "state"
    path: None = None

    def load(self) -> Array:
        return np.asarray(self.array)


def state_of(row: Row) -> State | None:
    return next((source for source in row.values() if isinstance(source, State)), None)


def complete_carry(graph: Graph, carry: Carry) -> dict[str, str]:
    """Checked. A KV cache that it leaves out takes the output of the same attention layer."""
    check_input_names(carry, graph.input_names)
    for blob in carry.values():
        if not graph.has_blob(blob) or blob in graph.input_names:
            raise DataError(
                f"the model has no output {blob} to carry{suggestion(blob, graph.output_names)}; "
                f"it has {', '.join(graph.output_names)}"
            )
    caches = {}
    for name in graph.cache_names if carry else ():
        (layer, *_) = graph.readers(name)
        caches[name] = layer.outputs[layer.inputs.index(name) - len(layer.inputs)]
    if not set(graph.input_names) - {*carry, *caches}:
        raise DataError("every input is carried, so none is left for the data")
    return caches | dict(carry)


def without_states(outputs: Iterable[str], carry: Carry) -> list[str]:
    """The outputs that an app wants for themselves. A model may have none but its states."""
    names = list(outputs)
    return [name for name in names if name not in carry.values()] or names


def with_states(rows: Sequence[Row], graph: Graph, carry: Carry) -> list[Row]:
    """Stream the model over `rows`, and give each its states. It can then be run on its own."""
    net, spool = Net(graph, threads=1), Spool()
    streams = [list(group) for _, group in itertools.groupby(rows, lambda x: _origin(x, carry))]
    if len(streams) == len(rows) > 1:
        raise DataError(
            "nothing can be carried, as each stream has only one sample. "
            "A stream is a stack of arrays, a clip, or the files of one folder."
        )
    return [
        row
        for number, stream in enumerate(streams)
        for row in _streamed(stream, number, net, carry, spool)
    ]


def _origin(row: Row, carry: Carry) -> object:
    """What the samples of one stream share: their stack or clip, or else their folder."""
    sources = [source for name, source in row.items() if name not in carry]
    source = next((x for x in sources if x.path), sources[0])
    if source.name != (whole := _ROW_NUMBER.sub("", source.name)):
        return whole
    return source.path and source.path.parent


def _streamed(rows: list[Row], number: int, net: Net, carry: Carry, spool: Spool) -> Iterator[Row]:
    empty, caches = np.zeros(0, np.float32), net.graph.cache_names
    states = {name: rows[0][name].load() if name in rows[0] else empty for name in carry}
    kept = {name: spool.keep(array) for name, array in states.items()}
    for step, row in enumerate(rows):
        given = {name: source for name, source in row.items() if name not in carry}
        yield given | {name: State(x, number, step, name in caches) for name, x in kept.items()}
        inputs = {name: source.load() for name, source in given.items()}
        try:
            outputs = net.run(inputs | states, dict.fromkeys(carry.values()))
        except ModelError as error:
            shapes = ", ".join(f"{name} {x.shape}" for name, x in (inputs | states).items())
            first = next(iter(given.values())).name
            raise ModelError(f"{first}: {error}. Step {step} of its stream had {shapes}") from None
        for name, blob in carry.items():
            # Cross-attention's caches are large, and never change.
            if not np.array_equal(outputs[blob], states[name]):
                states[name], kept[name] = outputs[blob], spool.keep(outputs[blob])


class StreamRunner:
    """Runs consecutive samples with the model's own states, so that its errors build up."""

    def __init__(self, net: Net | StockNet | RememberingNet, carry: Carry) -> None:
        # A step's result depends on the steps before it, so it cannot be remembered.
        self.net = net.net if carry and isinstance(net, RememberingNet) else net
        self.carry = carry
        self._states: dict[str, Array] = {}

    def run(
        self, inputs: Mapping[str, Array], outputs: Iterable[str], follows: bool
    ) -> dict[str, Array]:
        """Unless the sample `follows` the last one, it starts from the states that it brings."""
        if follows:
            inputs = {name: x for name, x in inputs.items() if name not in self.carry}
        if isinstance(self.net, StockNet):
            return self.net.run(inputs, outputs, self.carry)
        names = list(outputs)
        results = self.net.run(
            {**self._states, **inputs}, dict.fromkeys([*names, *self.carry.values()])
        )
        self._states = {name: results[blob] for name, blob in self.carry.items()}
        return {name: results[name] for name in names}
