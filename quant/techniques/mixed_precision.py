"""Leaving a layer float."""

from ...runtime.layer import Layer
from ..analysis import costs
from ..fitting.draft import Candidate, Draft
from ..fitting.technique import Technique
from ..plan.decisions import FloatLayer


class MixedPrecision(Technique):
    name = "mixed-precision"
    fits_table = True

    def candidate(self, draft: Draft, layer: Layer) -> Candidate:
        cost = draft.cost(
            costs.multiply_adds(layer, draft.shapes),
            costs.float_growth(layer),
            costs.float_delay(layer, draft.shapes),
        )
        return Candidate(layer, FloatLayer("int8 costs it too much accuracy"), cost)
