"""The techniques of `auto`, in the order in which they work. docs/method.md explains them."""

from collections.abc import Iterable

from ...runtime.errors import choose
from ..fitting.technique import Technique
from .bias_correction import BiasCorrection
from .column_scales import ColumnScales
from .equalization import Equalization
from .gptq import Gptq
from .mixed_precision import MixedPrecision
from .scale_layers import ScaleLayers
from .smoothing import Smoothing
from .split_attention import SplitAttention
from .wide_weights import WideWeights

TECHNIQUES: list[Technique] = [
    Equalization(),
    ScaleLayers(),
    Smoothing(),
    ColumnScales(),
    SplitAttention(),
    WideWeights(),
    Gptq(),
    BiasCorrection(),
    MixedPrecision(),
]


def techniques_without(names: Iterable[str]) -> list[Technique]:
    known = [technique.name for technique in TECHNIQUES]
    off = {choose("a technique", name, known) for name in names}
    return [technique for technique in TECHNIQUES if technique.name not in off]
