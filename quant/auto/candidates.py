"""The int8 forms that each layer could take, and the rewrites of the float model behind them."""

from collections.abc import Collection, Container, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ...runtime.graph import Graph
from ...runtime.layer import Array, Layer, Shape
from ...runtime.layers.arithmetic import Scale
from ...runtime.layers.convolution import Convolution
from ...runtime.layers.primitives import INT8_MAX
from ...runtime.layers.weighted import Quantizable
from ...runtime.layers.wiring import Input
from ...runtime.net import Net
from ..calibration.observer import Observation
from ..convert import int8_layer
from ..plan.decisions import Int8Layer
from ..techniques.equalization import equalize, private_gains
from ..techniques.zero_shift import Region, find_regions, map_region
from .affine import is_padded, map_input, reads_channels
from .fit import fit_layer
from .noise_model import MAX_SCALE, Coding, NoiseModel, best_coding
from .techniques import Technique

# The levels that zero may go to. The middle comes first, so that it wins a tie.
_ZEROS = (0, -INT8_MAX, -120, -112, -96, -80, -64, -40, -20, 20, 40, 64, 96, INT8_MAX)
# A rewrite must divide a layer's expected noise by this much to be considered.
_WORTH_A_SHIFT, _WORTH_A_SCALE_LAYER = 1.2, 2.0
# A shifted blob's gain also goes into weights, which must stay well within fp16.
_SHIFT_GAINS = (2.0**-6, 2.0**11)
# The expected ratio of noise to signal at which a layer is of no use.
_RUINED = 0.01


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

    def run(self, inputs: Sequence[Mapping[str, Array]]) -> list[dict[str, Array]]:
        """The int8 layer's outputs for each of these inputs."""
        layers: list[Layer] = [Input(blob, [], [blob]) for blob in inputs[0]]
        layers += [self.scale_layer] if self.scale_layer else []
        net = Net(Graph([*layers, int8_layer(self.layer, self.decision)]), threads=1)
        return [net.run(blobs) for blobs in inputs]


class Site:
    """A layer that needs calibration, with the coding of its input as it is decided so far.

    For the input x that was recorded, the layer now reads `x * gain * stretch + zero`.
    """

    def __init__(self, layer: Quantizable, seen: Observation) -> None:
        self.layer, self.seen = layer, seen
        self.model = NoiseModel(layer, seen)
        self.gain = np.ones(seen.channels, np.float32)
        self.stretch, self.zero = 1.0, 0
        self.scale, self.noise = 1.0, np.inf

    def adopt(self, coding: Coding) -> None:
        self.scale, self.noise = coding.scale, self.model.noise_of(self.gain, coding)

    @property
    def is_too_faint(self) -> bool:
        """Whether the largest scale that phones can hold still rounds the input away."""
        return self.scale >= MAX_SCALE and self.noise > _RUINED and self.model.peak(self.gain) > 0

    def plain_form(self, techniques: Container[Technique]) -> Form:
        seen = self.seen.mapped(self.gain * self.stretch, self.zero)
        scale = 1.0 if self.zero else float(np.float32(self.scale))
        return Form(self.layer, fit_layer(self.layer, seen, scale, techniques))

    def scaled_form(self, name: str, shape: Shape, techniques: Container[Technique]) -> Form | None:
        """The form behind a Scale layer of this name, if that promises much less noise."""
        if not reads_channels(self.layer, shape):
            return None
        above, below = self.model.reaches()
        extents = {
            zero: np.maximum(above / (INT8_MAX - zero + 0.5), below / (INT8_MAX + zero + 0.5))
            for zero in _ZEROS
        }
        zero = min(extents, key=lambda zero: self.model.rounding_weights @ extents[zero] ** 2)
        gain = private_gains(self.model, extents[zero])
        coding = best_coding([(self.model, gain)], (zero,))
        # The border must not be negative: see `Region.orientation`.
        sign = -1 if zero < 0 and is_padded(self.layer) else 1
        gain, zero = gain * (sign * coding.scale), sign * zero
        factors = (gain / (self.gain * self.stretch)).astype(np.float32)
        if coding.noise * _WORTH_A_SCALE_LAYER > self.noise or np.abs(factors).max() > MAX_SCALE:
            return None
        weights = {"scale": factors, "bias": zero - factors * np.float32(self.zero)}
        scale_layer = Scale(
            name, self.layer.inputs, [name], weights, scale_data_size=len(gain), bias_term=1
        )
        layer = self.layer.copy()
        layer.inputs = [name]
        map_input(layer, 1, -self.zero)
        map_input(layer, factors, zero)
        decision = fit_layer(layer, self.seen.mapped(gain, zero), 1.0, techniques)
        return Form(layer, decision, scale_layer)


def code_inputs(
    graph: Graph,
    shapes: Mapping[str, Shape],
    sites: Mapping[Layer, Site],
    kept: Collection[str],
    frozen: Container[Layer],
    techniques: Container[Technique],
    unshifted: Iterable[str] = (),
) -> list[Region]:
    """Rewrite the float `graph` exactly so that its inner blobs suit int8, and code each site.

    It returns the regions that it shifted.
    """
    if Technique.EQUALIZATION in techniques:
        models = {layer: site.model for layer, site in sites.items()}
        for layer, gain in equalize(graph, shapes, models, kept, frozen).items():
            sites[layer].gain = gain
    for group in _sibling_groups(graph, sites):
        coding = best_coding([(site.model, site.gain) for site in group])
        for site in group:
            site.adopt(coding)
    if Technique.ZERO_SHIFT not in techniques:
        return []
    return [
        region
        for region in find_regions(graph, shapes, {*kept, *unshifted}, frozen)
        # A reader without a site is float.
        if region.readers
        and all(layer in sites for layer in region.readers)
        and _shift(graph, region, [sites[layer] for layer in region.readers])
    ]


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


def _shift(graph: Graph, region: Region, sites: Sequence[Site]) -> bool:
    signs = {zero: sign for zero in _ZEROS if (sign := region.orientation(zero))}
    coding = best_coding([(site.model, site.gain) for site in sites], list(signs))
    pays = coding.noise * _WORTH_A_SHIFT < sum(site.noise for site in sites)
    if not (coding.zero and pays and _SHIFT_GAINS[0] <= coding.scale <= _SHIFT_GAINS[1]):
        return False
    # The blobs become levels. The border is then right whether or not ncnn scales it.
    stretch, zero = signs[coding.zero] * coding.scale, signs[coding.zero] * coding.zero
    map_region(graph, region, stretch, zero)
    for site in sites:
        site.stretch, site.zero = stretch, zero
        site.adopt(coding)
    return True
