"""The int8 forms that each layer could take, and the rewrites of the float model behind them."""

import math
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ...runtime.graph import Graph
from ...runtime.layer import Array, Layer, Shape
from ...runtime.layers.arithmetic import Scale
from ...runtime.layers.convolution import Convolution
from ...runtime.layers.weighted import Quantizable
from ...runtime.primitives import INT8_MAX
from ..plan import Int8Layer
from ..scales import input_scale
from ..thresholds import kl
from .affine import is_padded, map_input, reads_channels
from .equalize import equalize, private_gains
from .fit import fit_layer
from .noise import MAX_SCALE, Coding, NoiseModel, best_coding
from .observe import Observation
from .shift import Region, find_regions, map_region
from .survey import Survey
from .techniques import Technique

# The levels that zero may go to. The middle comes first, so that it wins a tie.
_ZEROS = (0, -INT8_MAX, -120, -112, -96, -80, -64, -40, -20, 20, 40, 64, 96, INT8_MAX)
# A rewrite must divide a layer's expected noise by this much to be considered.
_WORTH_A_SHIFT, _WORTH_A_SCALE_LAYER = 1.2, 2.0
# A shifted blob's gain also goes into weights, which must stay well within fp16.
_SHIFT_GAINS = (2.0**-6, 2.0**11)


class Form(NamedTuple):
    """A layer in int8: its float form, maybe behind a Scale layer that it undoes, and its plan."""

    layer: Layer
    decision: Int8Layer
    scale_layer: Scale | None = None

    def install(self, graph: Graph) -> Layer:
        """Put the float form in the place of its twin in `graph`."""
        old, layer = graph.producer(self.layer.outputs[0]), self.layer.copy()
        if self.scale_layer:
            graph.insert_before(old, self.scale_layer.copy())
        graph.replace(old, layer)
        return layer


@dataclass
class Site:
    """A layer that needs calibration, with the coding of its input as it is decided so far.

    The layer reads `(x * gain) * shift[0] + shift[1]` for the recorded input x.
    """

    layer: Quantizable
    seen: Observation
    model: NoiseModel
    gain: Array
    shift: tuple[float, int] = (1.0, 0)
    coding: Coding = Coding(1, 0, math.inf)

    def plain_form(self, techniques: Container[Technique]) -> Form:
        seen = self.seen.mapped(self.gain).mapped(*self.shift)
        scale = 1.0 if self.shift[1] else float(np.float32(self.coding.scale))
        return Form(self.layer, fit_layer(self.layer, seen, scale, techniques))

    def private_coding(self) -> tuple[Array, Coding]:
        """The best gains and coding, if a Scale layer gave this layer an input of its own."""
        above, below = self.model.reaches()
        weights = self.model.importance * self.model.busy

        def extents(zero: int) -> Array:
            return np.maximum(above / (INT8_MAX - zero + 0.5), below / (INT8_MAX + zero + 0.5))

        zero = min(_ZEROS, key=lambda zero: weights @ extents(zero) ** 2)
        gain = private_gains(self.model, extents(zero))
        return gain, best_coding([(self.model, gain)], (zero,))

    def scaled_form(
        self, name: str, gain: Array, coding: Coding, techniques: Container[Technique]
    ) -> Form:
        sign = -1 if coding.zero < 0 and is_padded(self.layer) else 1
        gain, zero = gain * (sign * coding.scale), sign * coding.zero
        factors = (gain / (self.gain * self.shift[0])).astype(np.float32)
        weights = {"scale": factors, "bias": zero - factors * np.float32(self.shift[1])}
        scale_layer = Scale(
            name, self.layer.inputs, [name], weights, scale_data_size=len(gain), bias_term=1
        )
        layer = self.layer.copy()
        layer.inputs = [name]
        map_input(layer, 1, -self.shift[1])
        map_input(layer, factors, zero)
        return Form(
            layer, fit_layer(layer, self.seen.mapped(gain, zero), 1.0, techniques), scale_layer
        )

    def could_use_scale_layer(self, shapes: Mapping[str, Shape]) -> tuple[Array, Coding] | None:
        if not reads_channels(self.layer, shapes[self.layer.inputs[0]]):
            return None
        gain, coding = self.private_coding()
        fits_fp16 = (gain * coding.scale / np.abs(self.gain * self.shift[0])).max() <= MAX_SCALE
        pays = coding.noise * _WORTH_A_SCALE_LAYER < self.coding.noise
        return (gain, coding) if fits_fp16 and pays else None


def code_inputs(
    graph: Graph,
    shapes: Mapping[str, Shape],
    sites: Sequence[Site],
    found: Survey,
    kept: Container[str],
    frozen: Container[Layer],
    techniques: Container[Technique],
) -> None:
    """Rewrite the float `graph` exactly so that its inner blobs suit int8, and code each site."""
    by_layer: dict[Layer, Site] = {site.layer: site for site in sites}
    if Technique.EQUALIZATION in techniques:
        models = {layer: site.model for layer, site in by_layer.items()}
        for layer, gain in equalize(graph, shapes, models, kept, frozen).items():
            by_layer[layer].gain = gain
    for group in _sibling_groups(graph, by_layer):
        coding = best_coding([(site.model, site.gain) for site in group])
        if Technique.CLIPPING not in techniques:
            scale = input_scale(kl(found.histograms[group[0].layer.name]))
            coding = coding._replace(scale=min(scale, MAX_SCALE))
        for site in group:
            site.coding = coding._replace(noise=site.model.noise_of(site.gain, coding))
    if Technique.ZERO_SHIFT in techniques:
        for region in find_regions(graph, shapes, kept, frozen):
            _shift(graph, region, [by_layer[x] for x in region.readers if x in by_layer])


def _sibling_groups(graph: Graph, sites: Mapping[Layer, Site]) -> list[list[Site]]:
    """Convolutions that read one convolution share a scale, so that it can hand them int8.

    Upstream's ncnn2int8 gives them all the first one's scale in any case.
    """
    groups: dict[object, list[Site]] = {}
    for layer, site in sites.items():
        origin = graph.origin(layer.inputs[0])
        family = [graph.producer(origin), *graph.readers(origin)]
        fusable = all(isinstance(member, Convolution) for member in family)
        groups.setdefault(origin if fusable else layer, []).append(site)
    return list(groups.values())


def _shift(graph: Graph, region: Region, sites: Sequence[Site]) -> None:
    if not sites:
        return
    zeros = [zero for zero in _ZEROS if region.orientation(zero)]
    coding = best_coding([(site.model, site.gain) for site in sites], zeros)
    pays = coding.noise * _WORTH_A_SHIFT < sum(site.coding.noise for site in sites)
    sign = region.orientation(coding.zero)
    if sign and coding.zero and pays and _SHIFT_GAINS[0] <= coding.scale <= _SHIFT_GAINS[1]:
        # The blobs become levels. The border is then right whether or not ncnn scales it.
        map_region(graph, region, sign * coding.scale, sign * coding.zero)
        for site in sites:
            site.shift = (sign * coding.scale, sign * coding.zero)
            site.coding = coding._replace(noise=site.model.noise_of(site.gain, coding))
