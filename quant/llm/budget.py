"""Choosing each layer's bits and block size, so that a file of a given size loses least."""

import heapq
import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from ...runtime.graph import Graph
from ...runtime.layer import Array, Layer
from ...runtime.layers.blocks import BlockFormat, BlockQuantizable
from ...runtime.layers.wiring import Split
from ..parallel.mapping import Progress
from ..tasks.language import divergences, logits_name
from .layers import Fitted, with_blocks
from .layerwise import Blobs, layers_for, main_outputs, run_layers
from .methods import block_peaks

# Each stretch costs half a run of the model.
_MOST_STRETCHES = 32


def measure_harm(
    graph: Graph, fitted: Fitted, sample: Mapping[str, Array], progress: Progress | None = None
) -> dict[BlockQuantizable, float]:
    """How far each layer's blocks alone move the model's outputs.

    Running the rest of the model once for each layer would take too long. So it runs once for each
    stretch of layers, and these share the result by what each does to the stretch's last blob.
    """
    outputs = main_outputs(graph)
    layers = layers_for(graph, outputs)
    blobs = graph.empty_caches() | dict(sample)
    expected = run_layers(layers, blobs, outputs)
    logits = logits_name(graph, expected)
    harm = dict.fromkeys(fitted, 0.0)
    stretches = list(_stretches(layers, fitted))
    for number, (start, stop) in enumerate(stretches, start=1):
        stretch, rest = layers[start:stop], layers[stop:]
        needed = {*outputs, *(blob for layer in rest for blob in layer.inputs)}
        after = run_layers(stretch, blobs, needed)
        own = {x: with_blocks(x, fitted[x]) for x in fitted if x in stretch}
        shares = {
            layer: _distance(after, run_layers(_with(stretch, {layer: quantized}), blobs, needed))
            for layer, quantized in own.items()
        }
        actual = run_layers([*_with(stretch, own), *rest], blobs, outputs)
        if logits:
            total = float(divergences(expected[logits], actual[logits]).mean())
        else:
            total = _distance(expected, actual)
        for layer, share in shares.items():
            harm[layer] = total * share / (sum(shares.values()) or 1)
        blobs = after
        if progress:
            progress("measuring layers", number, len(stretches))
    return harm


def _with(layers: list[Layer], others: Mapping[BlockQuantizable, Layer]) -> list[Layer]:
    return [others.get(x, x) if isinstance(x, BlockQuantizable) else x for x in layers]


def _distance(expected: Blobs, actual: Blobs) -> float:
    """Each token's error on its own scale, as a few tokens are far larger than all others."""
    total = 0.0
    for name, blob in expected.items():
        if blob.size and blob is not actual[name]:
            signal = np.square(blob, dtype=np.float64).sum(axis=-1)
            noise = np.square(actual[name] - blob, dtype=np.float64).sum(axis=-1)
            total += float(np.mean(noise / np.maximum(signal, 1e-30)))
    return total


def _stretches(layers: list[Layer], fitted: Fitted) -> Iterator[tuple[int, int]]:
    """Ranges of `layers` that end where all errors so far are in one blob, such as a residual."""
    last_read = {blob: place for place, layer in enumerate(layers) for blob in layer.inputs}
    least = math.ceil(len(fitted) / _MOST_STRETCHES)
    affected: set[str] = set()
    start = count = 0
    for place, layer in enumerate(layers[:-1]):
        count += layer in fitted
        if layer in fitted or not affected.isdisjoint(layer.inputs):
            affected.update(layer.outputs)
        affected = {blob for blob in affected if last_read.get(blob, 0) > place}
        if count >= least and len(affected) == 1 and not isinstance(layer, Split):
            yield start, place + 1
            start, count = place + 1, 0
    yield start, len(layers)


def layer_size(layer: BlockQuantizable, form: BlockFormat) -> int:
    return sum(form.size(matrix.shape) for matrix in layer.matrices())


def _noise(layer: BlockQuantizable, form: BlockFormat) -> float:
    """The energy of the rounding errors, up to a factor that is the same for all formats."""
    peaks = (block_peaks(layer.weights[matrix.name], form.block) for matrix in layer.matrices())
    return sum(float(np.square(x, dtype=np.float64).mean()) for x in peaks) / 4**form.bits


def allocate(
    harm: Mapping[BlockQuantizable, float],
    measured_in: BlockFormat,
    formats: Sequence[BlockFormat],
    spare_bytes: int,
) -> dict[BlockQuantizable, BlockFormat]:
    """Start from the first of `formats`, and spend `spare_bytes` where a byte helps most."""
    layers = list(harm)
    losses = []
    for layer in layers:
        # A layer that seems harmless still gets what is left over.
        unit = (harm[layer] + 1e-30) / (_noise(layer, measured_in) or 1)
        losses.append({form: unit * _noise(layer, form) for form in formats})
    chosen = [formats[0]] * len(layers)
    offers: list[tuple[float, int, BlockFormat, BlockFormat]] = []

    def extra(index: int, form: BlockFormat) -> int:
        return layer_size(layers[index], form) - layer_size(layers[index], chosen[index])

    def offer(index: int) -> None:
        for form, loss in losses[index].items():
            if (gain := losses[index][chosen[index]] - loss) > 0:
                worth = gain / max(extra(index, form), 1)
                heapq.heappush(offers, (-worth, index, chosen[index], form))

    for index in range(len(layers)):
        offer(index)
    while offers:
        _, index, old, new = heapq.heappop(offers)
        if old == chosen[index] and extra(index, new) <= spare_bytes:
            spare_bytes -= extra(index, new)
            chosen[index] = new
            offer(index)
    return dict(zip(layers, chosen, strict=True))
