"""Quantizing a model one layer at a time, while all samples move through it side by side."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

import numpy as np

from ...runtime.errors import DataError
from ...runtime.execution.reference import run_layer
from ...runtime.graph import Graph
from ...runtime.layer import Array, Layer
from ...runtime.layers.attention import Attention, MultiHeadAttention
from ...runtime.layers.blocks import BlockFormat, BlockMatrix, BlockQuantizable
from ...runtime.layers.wiring import Input
from ..parallel.mapping import Progress
from .layers import Fitted, check_any, check_finite, with_blocks
from .methods import InputMoments, Method, quantize_matrix

Blobs = dict[str, Array]

# The samples' blobs may take this share of the float weights' memory, or else the least.
_MEMORY_SHARE = 0.75
_LEAST_MEMORY = 256e6


class Wavefront:
    """The blobs that later layers will read, for each sample, in the float and quantized models.

    Samples are dropped from the end once they would take too much memory.
    """

    def __init__(
        self, graph: Graph, layers: Sequence[Layer], samples: Iterable[Mapping[str, Array]]
    ) -> None:
        self._last_reader = {blob: layer for layer in layers for blob in layer.inputs}
        weight_bytes = sum(x.nbytes for layer in graph for x in layer.weights.values())
        self._memory = max(_MEMORY_SHARE * weight_bytes, _LEAST_MEMORY)
        blobs = (graph.empty_caches() | dict(sample) for sample in samples)
        self.pairs = self._as_fit((x, dict(x)) for x in blobs)

    def _as_fit(self, pairs: Iterable[tuple[Blobs, Blobs]]) -> list[tuple[Blobs, Blobs]]:
        kept: list[tuple[Blobs, Blobs]] = []
        held = 0
        for pair in pairs:
            held += sum({id(x): x.nbytes for blobs in pair for x in blobs.values()}.values())
            if kept and held > self._memory:
                break
            kept.append(pair)
        return kept

    def advance(self, layer: Layer, quantized: Layer | None = None, both: bool = True) -> None:
        """Run `layer`, and `quantized` in its place. Unless `both`, the float side follows it."""

        def step(seen: Blobs, exact: Blobs) -> tuple[Blobs, Blobs]:
            is_alike = not quantized and all(seen[x] is exact[x] for x in layer.inputs)
            results = outputs_of(quantized or layer, seen)
            exact |= outputs_of(layer, exact) if both and not is_alike else results
            seen |= results
            for blob in set(layer.inputs):
                if self._last_reader[blob] is layer:
                    del seen[blob], exact[blob]
            return seen, exact

        self.pairs = self._as_fit(step(*pair) for pair in self.pairs)


def outputs_of(layer: Layer, blobs: Blobs) -> Blobs:
    results = run_layer(layer, [blobs[name] for name in layer.inputs])
    return dict(zip(layer.outputs, results, strict=True))


def run_layers(layers: Sequence[Layer], blobs: Blobs, wanted: Collection[str]) -> Blobs:
    blobs, last_reader = dict(blobs), {blob: x for x in layers for blob in x.inputs}
    for layer in layers:
        # A copy, so that weights that it unpacks are freed at once.
        blobs |= outputs_of(layer.copy(), blobs)
        for blob in set(layer.inputs).difference(wanted):
            if last_reader[blob] is layer:
                del blobs[blob]
    return {name: blob for name, blob in blobs.items() if name in wanted}


def run_graph(graph: Graph, sample: Mapping[str, Array], outputs: Collection[str]) -> Blobs:
    return run_layers(layers_for(graph, outputs), graph.empty_caches() | dict(sample), outputs)


def main_outputs(graph: Graph) -> list[str]:
    """The outputs, but for attention's caches."""
    return [
        blob
        for blob in graph.output_names
        if not isinstance(layer := graph.producer(blob), Attention) or blob == layer.outputs[0]
    ]


def layers_for(graph: Graph, blobs: Iterable[str]) -> list[Layer]:
    return [layer for layer in graph.needed_for(blobs) if not isinstance(layer, Input)]


def fit_blocks(
    graph: Graph,
    formats: Mapping[BlockQuantizable, BlockFormat],
    method: Method,
    samples: Iterable[Mapping[str, Array]] = (),
    progress: Progress | None = None,
    stage: str = "quantizing",
) -> Fitted:
    """Each layer's matrices in its format, fitted to what the quantized layers before it give."""
    check_any(formats)
    for layer in formats:
        check_finite(layer)
    layers = layers_for(graph, [layer.outputs[0] for layer in formats])
    front = Wavefront(graph, layers, samples) if method.needs_data else None
    moments = _Moments(graph, front, method)
    fitted: Fitted = {}
    for step in layers:
        quantized = None
        if isinstance(step, BlockQuantizable) and step in formats:
            fitted[step] = []
            for matrix in step.matrices():
                inputs = moments.of_next(step, fitted[step])
                weights = step.weights[matrix.name]
                fitted[step].append(quantize_matrix(weights, formats[step], method, inputs))
            quantized = with_blocks(step, fitted[step])
            if progress:
                progress(stage, len(fitted), len(formats))
        # Nothing reads the last layer's output, which is often the largest by far.
        if front and step is not layers[-1]:
            front.advance(step, quantized, method.follows_float)
    return fitted


class _Moments:
    """The moments of each matrix's inputs. Matrices that read one blob in a row share them."""

    def __init__(self, graph: Graph, front: Wavefront | None, method: Method) -> None:
        self._graph, self._front, self._method = graph, front, method
        self._latest: dict[str, InputMoments] = {}

    def of_next(self, layer: BlockQuantizable, done: list[BlockMatrix]) -> InputMoments | None:
        """For the first of the layer's matrices that is not `done`."""
        if not self._front:
            return None
        pairs, width = self._front.pairs, layer.matrices()[len(done)].shape[1]
        blob = layer.inputs[0]
        if isinstance(layer, MultiHeadAttention):
            if len(done) == len(layer.matrices()) - 1:
                return self._checked(layer, self._mixed(layer, done, pairs), width)
            blob = layer.inputs[layer.source(len(done))]
        if (origin := self._graph.origin(blob)) not in self._latest:
            tokens = ((seen[blob], exact[blob]) for seen, exact in pairs)
            self._latest = {origin: self._checked(layer, tokens, width)}
        return self._latest[origin]

    def _checked(
        self, layer: Layer, pairs: Iterable[tuple[Array, Array]], width: int
    ) -> InputMoments:
        def checked() -> Iterator[tuple[Array, Array]]:
            for seen, exact in pairs:
                if seen.shape[-1] != width:
                    raise layer.error(f"it takes {width} features, but an input is {seen.shape}")
                yield seen, exact

        with np.errstate(all="ignore"):
            moments = InputMoments(checked(), width, self._method)
        if not np.isfinite(moments.products).all():
            raise DataError(f"the samples give layer {layer.name} NaN or infinity as its input")
        return moments

    def _mixed(
        self, layer: MultiHeadAttention, done: list[BlockMatrix], pairs: list[tuple[Blobs, Blobs]]
    ) -> Iterator[tuple[Array, Array]]:
        """What the last projection reads, given the three before it."""
        rounded = layer.copy()
        for matrix, blocks in zip(layer.matrices(), done, strict=False):
            rounded.weights[matrix.name] = blocks.effective()
        for seen, exact in pairs:
            # Running the whole layer turns NumPy's objections into an error that names it.
            if seen is pairs[0][0]:
                outputs_of(layer, seen)
            mixed = rounded.mix([seen[name] for name in layer.inputs])[0]
            if self._method.follows_float:
                yield mixed, layer.mix([exact[name] for name in layer.inputs])[0]
            else:
                yield mixed, mixed
