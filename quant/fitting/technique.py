"""The interface of a technique. Each overrides the steps in which it has a part."""

from typing import ClassVar

from ...runtime.layer import Layer
from .draft import Candidate, Draft
from .layer_fit import LayerFit
from .token_layer import Adapter


class Technique(Adapter):
    # For `quantize(without=...)`.
    name: ClassVar[str]
    # Whether a table can hold its result: only scales, and which layers stay float.
    fits_table: ClassVar[bool] = False

    def rewrite(self, draft: Draft) -> None:
        """Change the float model so that its inner blobs suit int8, but not its results."""

    def fit(self, fit: LayerFit) -> None:
        """Improve one layer's weight scales, rounding or bias."""

    def candidate(self, draft: Draft, layer: Layer) -> Candidate | None:
        """Another way to run a layer. It is taken if it removes enough noise for its cost."""
        return None
