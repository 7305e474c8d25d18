"""The techniques of `auto`, in the order in which they work. docs/method.md explains them."""

from ..fitting.technique import Technique
from .bias_correction import BiasCorrection
from .equalization import Equalization
from .gptq import Gptq
from .mixed_precision import MixedPrecision
from .scale_layers import ScaleLayers
from .wide_weights import WideWeights
from .zero_shift import ZeroShift

TECHNIQUES: list[Technique] = [
    Equalization(),
    ZeroShift(),
    ScaleLayers(),
    WideWeights(),
    Gptq(),
    BiasCorrection(),
    MixedPrecision(),
]
