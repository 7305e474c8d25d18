"""Using the sign bit after a ReLU.

ncnn's int8 has no zero point, so a blob that is never negative uses half of the levels. But a
ReLU followed by a shift is a Clip, and the shift fits into the biases on both sides. That gives all
255 levels at no cost at run time. A padded layer cannot take it, as its border has to stay 0.
"""

from collections import defaultdict
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np

from ...runtime.graph import Graph
from ...runtime.layer import FLOAT_MAX, Layer, Passes, Shape
from ...runtime.layers.activations import Activation, shifted_bounds
from ...runtime.layers.affine import fold_after, fold_before
from ...runtime.layers.weighted import Quantizable, Weighted
from ..fitting import settings
from ..fitting.channels import connected_labels
from ..fitting.draft import Candidate, Draft
from ..fitting.noise_model import best_qparams
from ..fitting.technique import Technique


@dataclass
class Region:
    """Connected blobs that can all be replaced by the same `x * gain + offset`."""

    sources: list[Layer] = field(default_factory=list)
    inner: list[Layer] = field(default_factory=list)
    readers: list[Quantizable] = field(default_factory=list)


class ZeroShift(Technique):
    name = "zero-shift"

    def rewrite(self, draft: Draft) -> None:
        kept = {*draft.problem.keep_blobs, *draft.vetoed}
        for region in find_regions(draft.graph, draft.shapes, kept, draft.frozen):
            # A reader that is not open is float.
            if region.readers and draft.inputs.keys() >= set(region.readers):
                _shift(draft, region)

    def vetoes(self, draft: Draft, chosen: Mapping[str, Candidate]) -> set[str]:
        """The shifted blobs beside which a phone's fp16 sums would cancel against a large bias."""
        blobs = set()
        for reader, item in draft.inputs.items():
            if item.zero and (reader.name not in chosen or _magnifies(chosen[reader.name].before)):
                blobs.add(reader.inputs[0])
            for source in item.shifted_by:
                is_float = isinstance(source, Weighted) and source.name not in chosen
                if is_float and source.weights["weight"][0].size > settings.MOST_FP16_TERMS:
                    blobs.update(source.outputs)
        return blobs


def _magnifies(scale_layers: Iterable[Layer]) -> bool:
    return any(np.abs(x.weights["scale"]).max() > settings.MOST_MAGNIFIED for x in scale_layers)


def find_regions(
    graph: Graph, shapes: Mapping[str, Shape], kept: Container[str], frozen: Container[Layer]
) -> list[Region]:
    """The regions that hold no output, no blob in `kept` and no `frozen` layer."""
    index = {blob: number for number, blob in enumerate(graph.blob_names, start=1)}
    # Number 0 stands for all that must stay as it is.
    ties: list[tuple[int, int]] = []
    inner, sources, readers = [], [], []
    for layer in graph:
        pinned = [blob for blob in layer.outputs if blob in kept or not graph.consumers(blob)]
        blobs = layer.inputs + layer.outputs
        if layer in frozen or not all(blob in shapes for blob in blobs):
            pinned += blobs
        elif _passes_shift(graph, layer):
            ties += [(index[layer.outputs[0]], index[blob]) for blob in blobs]
            inner.append(layer)
        else:
            if isinstance(layer, Quantizable) and layer.has_stored_weight and not layer.is_padded:
                readers.append(layer)
            else:
                pinned += layer.inputs
            if _emits(layer):
                sources.append(layer)
            else:
                pinned += layer.outputs
        ties += [(index[blob], 0) for blob in pinned]
    left, right = np.array(ties).T
    labels = connected_labels(len(index) + 1, [(left, right)])
    regions: dict[int, Region] = defaultdict(Region)
    for layer in sources:
        regions[labels[index[layer.outputs[0]]]].sources.append(layer)
    for layer in inner:
        regions[labels[index[layer.outputs[0]]]].inner.append(layer)
    for reader in readers:
        regions[labels[index[reader.inputs[0]]]].readers.append(reader)
    return [region for label, region in regions.items() if label]


def _shift(draft: Draft, region: Region) -> None:
    inputs = [draft.inputs[layer] for layer in region.readers]
    best = best_qparams([(item.model, item.gain) for item in inputs], settings.ZEROS)
    pays = best.noise < sum(draft.qparams[x].noise for x in region.readers)
    least, most = settings.SHIFT_GAINS
    if not (best.zero and pays and least <= best.scale <= most):
        return
    gain, zero = float(np.float32(best.scale)), best.zero
    draft.rescaled.update(blob for x in (*region.sources, *region.inner) for blob in x.outputs)
    # A sum takes the offset from one of its terms only.
    unshifted = [_spare_term(draft.graph, x) for x in region.inner if Passes.SUM in x.passes]
    for layer in region.sources:
        fold_after(layer, gain, 0 if layer in unshifted else zero)
        if isinstance(layer, Weighted) and layer.activation:
            is_relu = layer.activation == Activation.RELU
            bounds = (0.0, FLOAT_MAX) if is_relu else layer.activation_params
            layer.activation_type = Activation.CLIP
            layer.activation_params = shifted_bounds(bounds, gain, zero)
    for layer in region.inner:
        draft.graph.replace(layer, layer.shifted(gain, zero))
    for item in inputs:
        fold_before(item.layer, 1 / gain, -zero / gain)
        item.stretch, item.zero, item.shifted_by = gain, zero, region.sources
        draft.qparams[item.layer] = item.model.with_noise(item.gain, best)


def _emits(layer: Layer) -> bool:
    clipping = (Activation.NONE, Activation.RELU, Activation.CLIP)
    return layer.output_terms is not None and layer.activation in clipping


def _passes_shift(graph: Graph, layer: Layer) -> bool:
    if Passes.SUM in layer.passes:
        return len(layer.inputs) == 2 and _spare_term(graph, layer) is not None
    return Passes.SHIFT in layer.passes


def _spare_term(graph: Graph, total: Layer) -> Layer | None:
    """The layer that makes one term of a sum and nothing else, so that it can skip the offset."""
    for blob in total.inputs:
        layer = graph.producer(blob)
        if _emits(layer) and not layer.activation and len(graph.consumers(blob)) == 1:
            return layer
    return None
