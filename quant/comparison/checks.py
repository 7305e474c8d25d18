"""Signs that a model was calibrated on other inputs than it is given, or cannot run on a phone."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from ...runtime.compatibility.rule import Avoid, Context, Needs
from ...runtime.compatibility.rules import INPUT_SCALE_OVERFLOWS, broken_rules
from ...runtime.graph import Graph
from ...runtime.kernels.counting import peak
from ...runtime.layer import FP16_MAX, Array, Layer
from ...runtime.layers.primitives import INT8_MAX
from ...runtime.layers.weighted import Quantizable
from ...runtime.net import Net
from ..analysis.shapes import stated_shapes
from ..data.labels import some
from ..data.subset import spread
from ..reports.findings import LayerAnalysis
from ..tasks.metrics import Counts, Notice

_OBSERVED_SAMPLES = 16
# Calibration clips a few percent of a first layer's input at most.
_MOST_CLIPPED = 0.1
# A peak at this level leaves more than three of the eight bits unused.
_FEWEST_LEVELS = 12
_MOST_SATURATED = 0.25
_SAME_PREPROCESSING = (
    "Calibration and this test probably differ in mean or norm: use the app's own in both."
)


def clipped_count(levels: Array) -> int:
    return int(np.count_nonzero(np.abs(levels) >= INT8_MAX + 0.5))


class InputObserver:
    """Looks, on a few samples, at what reaches the int8 layers that have none before them."""

    def __init__(self, graph: Graph, order: Sequence[int]) -> None:
        self.positions = {order[index] for index in spread(len(order), _OBSERVED_SAMPLES)}
        self.layers = list(_first_layers(graph))
        self.blobs = [graph.origin(layer.inputs[0]) for layer in self.layers]
        self.net = Net(Graph(layer.copy() for layer in graph.needed_for(self.blobs)), threads=1)

    def observe(self, position: int, inputs: Mapping[str, Array]) -> Counts:
        if position not in self.positions or not self.layers:
            return {}
        used = {name: inputs[name] for name in self.net.input_names}
        values = self.net.peek(used, dict.fromkeys(self.blobs))
        rows = []
        for layer, blob in zip(self.layers, self.blobs, strict=True):
            with np.errstate(all="ignore"):
                levels = values[blob] * layer.weights["input_scale"][0]
            rows.append((clipped_count(levels) / levels.size, peak(levels)))
        return {"levels": [rows]}

    def notices(self, counts: Counts) -> Iterator[Notice]:
        for index, layer in enumerate(self.layers):
            clipped, peaks = np.array(counts["levels"])[:, index].T
            scale = float(layer.weights["input_scale"][0]) or np.inf
            ranges = (
                f"it was calibrated for values up to {INT8_MAX / scale:.4g}, and these samples "
                f"reach {peaks.max() / scale:.4g}. {_SAME_PREPROCESSING}"
            )
            if clipped.mean() > _MOST_CLIPPED:
                yield Notice(
                    "input-saturated",
                    f"the first int8 layer, {layer.name}, clips {clipped.mean():.0%} of its "
                    f"input: {ranges}",
                )
            elif 0 < peaks.max() < _FEWEST_LEVELS:
                yield Notice(
                    "input-underused",
                    f"the first int8 layer, {layer.name}, sees only {peaks.max():.0f} of its "
                    f"{INT8_MAX} levels: {ranges}",
                )


def _first_layers(graph: Graph) -> Iterator[Layer]:
    quantized: set[str] = set()
    for layer in graph:
        follows = bool(quantized.intersection(layer.inputs))
        if layer.is_int8 and isinstance(layer, Quantizable) and not follows:
            yield layer
        if layer.is_int8 or follows:
            quantized.update(layer.outputs)


def _odd_scales(graph: Graph, analysis: LayerAnalysis) -> Iterator[str]:
    """Scales that no calibration would choose, whether or not they harm these samples."""
    for layer in graph:
        if isinstance(layer, Quantizable) and layer.is_int8 and layer.has_stored_weight:
            # Upstream gives an all-zero filter an infinite scale, and weights that mean nothing.
            weight = layer.weights["weight"].reshape(layer.num_output, -1)
            levels = np.abs(weight[np.isfinite(layer.filter_scales())])
            if weight.dtype != np.int8 or not levels.any():
                continue
            if levels.max() < _FEWEST_LEVELS:
                yield f"the weights of {layer.name} reach only level {levels.max()}"
            elif levels.shape[1] >= 8 and (full := np.mean(levels == INT8_MAX)) > _MOST_SATURATED:
                yield f"{full:.0%} of the weights of {layer.name} are clipped"
    for found in analysis.layers:
        if found.clipped > _MOST_SATURATED:
            yield f"{found.clipped:.0%} of the input of {found.name} is clipped"
        elif found.threshold and 0 < found.peak / found.threshold < _FEWEST_LEVELS / INT8_MAX:
            level = INT8_MAX * found.peak / found.threshold
            yield f"the input of {found.name} reaches only level {level:.0f}"


def model_notices(graph: Graph, analysis: LayerAnalysis | None) -> Iterator[Notice]:
    if analysis and (odd := list(_odd_scales(graph, analysis))):
        yield Notice("odd-scale", f"{some(odd, '; ')}. Check those scales.")
    if analysis and (strange := [x.name for x in analysis.layers if x.own_sqnr_db is None]):
        yield Notice(
            "unmatched-layers",
            f"the float model has no blob like the output of {some(strange)}. The ranking "
            "and its gain leave such layers out. Are the two models the same network?",
        )
    if analysis and analysis.other_weights:
        yield Notice(
            "other-weights",
            "most int8 layers differ from the float model's by more than rounding. Was it made "
            "from another checkpoint, or trained on? Each layer's figures include that difference.",
        )
    if not any(x.is_quantized for x in graph):
        yield Notice("not-quantized", "the second model has no int8 layer.")
    context, faults = Context(graph, stated_shapes(graph)), defaultdict(list)
    for layer in graph:
        for rule in broken_rules(layer, context):
            faults[rule].append(layer.name)
    names = faults.pop(INPUT_SCALE_OVERFLOWS, [])
    for rule, layers in faults.items():
        if not isinstance(rule.remedy, Avoid | Needs):
            yield Notice(
                "ncnn-fault", f"stock ncnn gets {some(layers)} wrong. It is {rule.reason}."
            )
    if analysis:
        names += [layer.name for layer in analysis.layers if layer.peak > FP16_MAX]
    if names:
        yield Notice(
            "fp16-overflow",
            f"the input or the input scale of {some(names)} is beyond "
            f"{FP16_MAX:.0f}. Phones hold both in fp16, where they will be infinite: keep that "
            "layer float, or turn ncnn's fp16 options off.",
        )
