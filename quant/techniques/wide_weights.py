"""Using all 8 bits of the 3x3 weights that upstream holds to ±31, as far as that is safe."""

from ...runtime.compatibility.limits import upstream_weight_limit
from ...runtime.layers.primitives import INT8_MAX
from ..fitting.layer_fit import LayerFit
from ..fitting.technique import Technique


class WideWeights(Technique):
    name = "wide-weights"
    fits_table = True

    def fit(self, fit: LayerFit) -> None:
        fit.scales *= INT8_MAX / upstream_weight_limit(fit.layer)
