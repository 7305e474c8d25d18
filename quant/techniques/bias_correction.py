"""Taking the mean error that rounding and clipping leave at each output out of its bias."""

import numpy as np

from ..fitting.layer_fit import LayerFit
from ..fitting.technique import Technique


class BiasCorrection(Technique):
    name = "bias-correction"

    def fit(self, fit: LayerFit) -> None:
        fit.exact_mean = fit.seen.mean_row(fit.layer.groups)
        fit.rounded_mean = fit.input_levels.mean(axis=1, dtype=np.float64) / fit.input_scale
