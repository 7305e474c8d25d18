"""An added Scale layer, for a gain per channel and a zero shift where neither can be folded."""

import math

import numpy as np

from ...runtime.layer import Layer
from ...runtime.layers.affine import fold_before
from ...runtime.layers.arithmetic import Scale
from ...runtime.layers.primitives import INT8_MAX
from ..analysis import costs
from ..fitting import settings
from ..fitting.channels import FIXED
from ..fitting.draft import Candidate, Draft
from ..fitting.noise_model import best_qparams
from ..fitting.technique import Technique
from .equalization import balance


class ScaleLayers(Technique):
    name = "scale-layers"

    def candidate(self, draft: Draft, layer: Layer) -> Candidate | None:
        item, shape = draft.inputs.get(layer), draft.shapes[layer.inputs[0]]
        if not item or layer.channel_axis(shape) != 0:
            return None
        model = item.model
        above, below = model.reaches()
        extents = {
            zero: np.maximum(above / (INT8_MAX - zero + 0.5), below / (INT8_MAX + zero + 0.5))
            for zero in ((0,) if item.layer.is_padded else settings.ZEROS)
        }
        zero = min(extents, key=lambda zero: model.rounding_weights @ extents[zero] ** 2)
        own_classes = np.arange(len(above)) + FIXED + 1
        gain = balance([own_classes], [extents[zero]], [model.rounding_weights])[own_classes]
        qparams = best_qparams([(model, gain)], (zero,))
        gain = gain * qparams.scale
        factors = (gain / (item.gain * item.stretch)).astype(np.float32)
        pays = qparams.noise * settings.WORTH_A_SCALE_LAYER <= draft.qparams[layer].noise
        if not pays or np.abs(factors).max() > settings.MAX_SCALE:
            return None
        name = draft.graph.unused_name(f"levels{draft.layers.index(layer)}")
        weights = {"scale": factors, "bias": zero - factors * np.float32(item.zero)}
        scale = Scale(name, layer.inputs, [name], weights, scale_data_size=len(gain), bias_term=1)
        reader = item.layer.copy()
        reader.inputs = [name]
        inverse = 1 / factors.astype(np.float64)
        fold_before(reader, inverse, -weights["bias"] * inverse)
        time = costs.SCALE_TIME_PER_VALUE * math.prod(shape)
        cost = draft.cost(size=costs.stored_bytes(scale), time=time)
        decision = draft.fit(reader, item.seen.mapped(gain, zero), 1.0)
        return Candidate(reader, decision, cost, before=(scale,))
