"""Leaving a layer float."""

from ...runtime.layer import Layer
from ..fitting.draft import Candidate, Draft
from ..fitting.technique import Technique


class MixedPrecision(Technique):
    name = "mixed-precision"
    fits_table = True

    def candidate(self, draft: Draft, layer: Layer) -> Candidate:
        return Candidate.in_float(layer)
