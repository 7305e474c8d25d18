"""The targets: each is a way to count a layer's work, and a cost for each count."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from ...runtime.compatibility.rule import Off
from ...runtime.graph import Graph
from ...runtime.json_files import read_json
from ...runtime.layer import Layer, Shape
from ...runtime.layers.convolution import Convolution
from ...runtime.shapes import int8_blobs
from . import compiled, cpu, vulkan
from .work import ARM, X86, Work

COSTS_FOLDER = Path(__file__).with_name("costs")
# A Raspberry Pi 5 at one thread, by ncnn's published times for models whose instructions we count.
SECONDS_PER_INSTRUCTION = 0.25e-9
# Costs are rough, so a kernel must take at most this share of the time of ncnn's own choice.
_WORTH_A_MASK = 0.8


@dataclass(frozen=True)
class Target:
    """`costs` are in seconds. No layer is quicker than its weights arrive from memory."""

    name: str
    count_work: Callable[[Layer, Sequence[Shape], Shape, bool], Work]
    costs: Mapping[str, float]
    bytes_per_second: float = float("inf")
    # The kernels that key 31 may turn off for speed. On ARM, none pays.
    masks: Sequence[Off] = ()

    def layer_seconds(
        self, layer: Layer, inputs: Sequence[Shape], output: Shape, takes_int8: bool = False
    ) -> float:
        """It reads the layer's parameters, never its weights. `output` is its first output."""
        work = self.count_work(layer, inputs, output, takes_int8)
        busy = sum(self.costs[name] * count for name, count in work.counts.items())
        return max(busy, work.weight_bytes / self.bytes_per_second)

    def quickest_mask(self, layer: Layer, inputs: Sequence[Shape], output: Shape) -> int:
        """The bits of key 31 that send a convolution to a clearly quicker kernel, if any."""
        if not self.masks or not isinstance(layer, Convolution):
            return 0
        seconds = {0: _WORTH_A_MASK * self.layer_seconds(layer, inputs, output)}
        for mask in self.masks:
            masked = layer.copy()
            masked.feature_mask |= mask
            seconds[int(mask)] = self.layer_seconds(masked, inputs, output)
        return min(seconds, key=seconds.__getitem__)

    def model_seconds(self, graph: Graph, shapes: Mapping[str, Shape]) -> float:
        """Layers with a blob that `shapes` lacks count as nothing."""
        int8 = int8_blobs(graph)
        return sum(
            self.layer_seconds(
                layer,
                [shapes[blob] for blob in layer.inputs],
                shapes[layer.outputs[0]],
                takes_int8=not int8.isdisjoint(layer.inputs),
            )
            for layer in graph
            if layer.outputs and all(blob in shapes for blob in (*layer.inputs, layer.outputs[0]))
        )


def _fitted_costs(name: str, unit_seconds: float) -> dict[str, float]:
    costs = read_json(COSTS_FOLDER / f"{name}.json", dict[str, float], "table of costs")
    return {count: cost * unit_seconds for count, cost in costs.items()}


# benchmarks/fit_latency.py writes ARM's costs in instructions, and x86's in nanoseconds.
TARGETS = {
    "arm": Target(
        "arm", partial(cpu.count_work, ARM), _fitted_costs("arm", SECONDS_PER_INSTRUCTION), 10e9
    ),
    "x86": Target(
        "x86",
        partial(cpu.count_work, X86),
        _fitted_costs("x86", 1e-9),
        20e9,
        (Off.WINOGRAD, Off.SGEMM),
    ),
    "vulkan": Target("vulkan", vulkan.count_work, vulkan.COSTS),
    "compiled": Target("compiled", compiled.count_work, compiled.COSTS),
}
DEFAULT_TARGET = "arm"
