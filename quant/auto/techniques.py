"""The steps of `auto` that can be switched off, so that each one's gain can be measured."""

from enum import StrEnum


class Technique(StrEnum):
    EQUALIZATION = "equalization"
    ZERO_SHIFT = "zero-shift"
    SCALE_LAYERS = "scale-layers"
    WIDE_WEIGHTS = "wide-weights"
    ROUNDING = "rounding"
    BIAS_CORRECTION = "bias-correction"
    MIXED_PRECISION = "mixed-precision"


ALL = frozenset(Technique)
# A table holds only scales, and the choice of the layers that stay float.
FOR_TABLES = frozenset({Technique.WIDE_WEIGHTS, Technique.MIXED_PRECISION})
