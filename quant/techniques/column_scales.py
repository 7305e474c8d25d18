"""A weight scale for each output, in the layers to which ncnn gives one scale in all.

The weights of each output are stretched to the same peak, and a product after the layer undoes it.
"""

import numpy as np

from ...runtime.layer import Array
from ...runtime.layers.recurrent import Embed
from ..fitting import settings
from ..fitting.technique import Technique
from ..fitting.token_layer import TokenLayer


class ColumnScales(Technique):
    name = "column-scales"

    def adapt_output(self, item: TokenLayer) -> None:
        layer, matrix = item.layer, item.layer.matrices()[-1].name
        is_table = isinstance(layer, Embed)
        weight = item.weight(matrix).T if is_table else item.weight(matrix)
        peaks = np.maximum(weight.max(axis=1), -weight.min(axis=1))
        if peaks.max() ** 2 <= settings.WORTH_A_PRODUCT * np.mean(np.square(peaks)):
            return
        results = peaks + np.abs(layer.weights.get("bias", 0))
        if not is_table:
            results = np.abs(item.outputs(matrix)).max(axis=0)
        factors = _factors(peaks, results)
        if is_table:
            layer.weights = {name: x / factors for name, x in layer.weights.items()}
        else:
            item.map_output(matrix, 1 / factors)
        item.append(factors)


def _factors(peaks: Array, results: Array) -> Array:
    """What each output is divided by. Its `results` stay within fp16, which holds it exactly."""
    typical = max(np.median(peaks[peaks > 0]), peaks.max() / settings.MAX_GAIN)
    least = np.clip(results / settings.MOST_STRETCHED, 1 / settings.MAX_GAIN, 1)
    return np.maximum(peaks / typical, least).astype(np.float16).astype(np.float32)
