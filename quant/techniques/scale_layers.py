"""An added scaling layer, which gives each channel a gain and moves zero off the middle level.

ncnn's int8 has one scale and no zero point, so a blob that is hardly ever negative uses half of the
levels. The layer after undoes both in its weights and bias. Its border has to be shifted too,
so that goes to a Padding layer in front.
"""

import numpy as np

from ...runtime.layer import Layer
from ...runtime.layers.affine import fold_before
from ...runtime.layers.convolution import Convolution
from ...runtime.layers.normalization import BatchNorm
from ...runtime.layers.primitives import INT8_MAX
from ...runtime.layers.regions import Padding
from ...runtime.layers.weighted import Weighted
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
            for zero in (settings.ZEROS if _can_shift(item.layer) else (0,))
        }
        zero = min(extents, key=lambda zero: model.rounding_weights @ extents[zero] ** 2)
        own_classes = np.arange(len(above)) + FIXED + 1
        gain = balance([own_classes], [extents[zero]], [model.rounding_weights])[own_classes]
        qparams = best_qparams([(model, gain)], (zero,))
        gain = gain * qparams.scale
        factors = (gain / item.gain).astype(np.float32)
        pays = qparams.noise * settings.WORTH_A_SCALE_LAYER <= draft.qparams[layer].noise
        if not pays or np.abs(factors).max() > settings.MAX_SCALE:
            return None
        name = draft.graph.unused_name(f"{layer.outputs[0]}_levels")
        shift = np.full_like(factors, zero)
        # On phones BatchNorm takes a sixth of the time of Scale, which has no fp16 kernel.
        reader = item.layer.copy()
        border = [_take_border(draft, reader)] if zero and reader.is_padded else []
        scale = BatchNorm.scaling(name, reader.inputs, [name], factors, shift)
        reader.inputs = [name]
        inverse = 1 / factors.astype(np.float64)
        fold_before(reader, inverse, -shift * inverse)
        decision = draft.fit(reader, item.seen.mapped(gain, zero), 1.0)
        return Candidate(reader, decision, before=(*border, scale))


def _can_shift(layer: Weighted) -> bool:
    """SAME has no border that a Padding layer could state."""
    return not layer.is_padded or (isinstance(layer, Convolution) and layer.pad_left >= 0)


def _take_border(draft: Draft, layer: Weighted) -> Padding:
    """Move the padding out of the convolution, which then reads the layer that is returned."""
    assert isinstance(layer, Convolution)
    name = draft.graph.unused_name(f"{layer.outputs[0]}_border")
    border = Padding(name, layer.inputs, [name])
    (border.top, border.bottom), (border.left, border.right) = layer.pads
    layer.pad_left = layer.pad_right = layer.pad_top = layer.pad_bottom = 0
    layer.inputs = [name]
    return border
