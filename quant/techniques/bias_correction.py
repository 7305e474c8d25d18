"""Taking the mean error that rounding and clipping leave at each output out of its bias."""

from ..fitting.layer_fit import LayerFit
from ..fitting.technique import Technique


class BiasCorrection(Technique):
    name = "bias-correction"

    def fit(self, fit: LayerFit) -> None:
        fit.exact_mean = fit.seen.mean_row(fit.layer.groups)
        fit.rounded_mean = fit.mean_as_int8()
