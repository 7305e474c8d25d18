"""The terms in which work is counted, and the CPUs that it is counted for."""

import math
from typing import NamedTuple

from ...runtime.layer import Layer
from ...runtime.layers.activations import Activation


class Cpu(NamedTuple):
    """`lanes` is the most channels of a float blob that ncnn interleaves, which it calls a pack."""

    is_arm: bool
    lanes: int
    float_bytes: int

    def pack(self, channels: int) -> int:
        pack = math.gcd(channels, self.lanes)
        return pack if pack >= 4 else 1


ARM = Cpu(is_arm=True, lanes=8, float_bytes=2)
X86 = Cpu(is_arm=False, lanes=16, float_bytes=4)


def int8_pack(channels: int) -> int:
    return 1 if channels % 8 else 8


def precision(layer: Layer) -> str:
    return "int8" if layer.is_int8 else "float"


def weight_count(layer: Layer) -> int:
    """From the layer's parameters, since it may be a sketch that holds no weights."""
    return sum(math.prod(item.shape) for item in layer.weight_layout() if item.tagged)


# The layer that ncnn runs over a kernel's output for each fused activation.
_ACTIVATION_LAYERS: dict[int, str] = {
    Activation.RELU: "ReLU",
    Activation.LEAKY_RELU: "LeakyReLU",
    Activation.CLIP: "Clip",
    Activation.SIGMOID: "Sigmoid",
    Activation.MISH: "Mish",
    Activation.HARD_SWISH: "HardSwish",
}


class Work:
    """Counts under names such as `gemm_int8.products`. A target has a cost for each name."""

    def __init__(self) -> None:
        self.counts: dict[str, float] = {}
        self.weight_bytes = 0

    def add(self, kernel: str, **counts: float) -> None:
        for unit, count in counts.items():
            if count:
                name = f"{kernel}.{unit}"
                self.counts[name] = self.counts.get(name, 0) + count

    def add_repeated(self, other: "Work", times: int) -> None:
        for name, count in other.counts.items():
            self.counts[name] = self.counts.get(name, 0) + count * times
        self.weight_bytes += other.weight_bytes * times

    def add_activation_pass(self, activation: int, values: int) -> None:
        if activation:
            self.add(_ACTIVATION_LAYERS[activation], values=values)

    def add_inline_activation(self, activation: int, values: int, pack: int) -> None:
        """An activation that a kernel applies to each pack before it stores it."""
        if activation:
            is_smooth = activation in (Activation.SIGMOID, Activation.MISH)
            name = "smooth" if is_smooth else Activation(activation).name.lower()
            self.add(f"inline_{name}_{'packed' if pack > 1 else 'by1'}", values=values)

    def add_matrix_product(
        self, kernel: str, rows: int, columns: int, depth: int, lanes: int, times: int = 1
    ) -> None:
        """Rows and columns that fill no tile take narrower ones, one for each bit of the rest."""
        self.add(
            kernel,
            products=times * rows * columns * depth,
            spare_rows=times * (rows % lanes).bit_count() * columns * depth,
            spare_columns=times * (columns % 4).bit_count() * rows * depth,
            weights=times * rows * depth,
        )
