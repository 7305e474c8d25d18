"""The output layers of SSD, YOLO and Faster R-CNN. Boxes are rows of (x1, y1, x2, y2)."""

import math
from typing import Any

import numpy as np

from ..layer import Array, Float, Floats, Int, Layer, register
from .activations import sigmoid
from .axes import UNSET, named_sizes, require_inputs, require_positive, require_size


def _boxes(centres: Array, sizes: Array) -> Array:
    return np.concatenate(np.broadcast_arrays(centres - sizes / 2, centres + sizes / 2), axis=-1)


def _grid(height: int, width: int) -> Array:
    """(height, width, 2): the x and y of each cell."""
    return np.moveaxis(np.indices((height, width), np.float32)[::-1], 0, -1)


def _best_first(scores: Array, chosen: Array) -> Array:
    indices = np.flatnonzero(chosen)
    return indices[np.argsort(-scores[indices], kind="stable")]


def _suppress(boxes: Array, order: Array, threshold: float) -> Array:
    """The indices in `order` whose box overlaps no box kept before it by more than `threshold`."""
    areas = np.prod(boxes[:, 2:] - boxes[:, :2], axis=1)
    kept = []
    while len(order):
        best, order = order[0], order[1:]
        kept.append(best)
        near = np.maximum(boxes[order, :2], boxes[best, :2])
        far = np.minimum(boxes[order, 2:], boxes[best, 2:])
        shared = np.prod(np.maximum(far - near, 0), axis=1)
        order = order[~(shared > threshold * (areas[best] + areas[order] - shared))]
    return np.array(kept, np.intp)


@register
class PriorBox(Layer):
    """SSD's default boxes for each cell of the first input, above a row of their variances."""

    input_count = (1, 2)
    traced = True

    min_sizes = Floats(0)
    max_sizes = Floats(1)
    aspect_ratios = Floats(2)
    variance_0 = Float(3, 0.1)
    variance_1 = Float(4, 0.1)
    variance_2 = Float(5, 0.2)
    variance_3 = Float(6, 0.2)
    flip = Int(7, 1)
    clip = Int(8)
    image_width = Int(9)
    image_height = Int(10)
    step_width = Float(11, UNSET)
    step_height = Float(12, UNSET)
    offset = Float(13)
    step_mmdetection = Int(14)
    center_mmdetection = Int(15)

    @property
    def is_mxnet(self) -> bool:
        """In this form sizes are shares of the image, and there are no variances."""
        no_image = len(self.inputs) == 1 and self.image_width == self.image_height == UNSET
        return no_image and not self.max_sizes

    def check(self) -> None:
        if not self.min_sizes or len(self.max_sizes) not in (0, len(self.min_sizes)):
            raise self.error("it needs min_sizes, and as many max_sizes or none")
        if min(self.aspect_ratios, default=1) <= 0:
            raise self.error(f"its aspect_ratios {self.aspect_ratios} must be positive")
        if not self.is_mxnet and UNSET in (self.image_width, self.image_height):
            require_inputs(self, 2)

    def forward(self, *inputs: Array) -> Array:
        cells, last = named_sizes(inputs[0].shape), named_sizes(inputs[-1].shape)
        height, width = cells["h"], cells["w"]
        if self.is_mxnet:
            image, sizes = np.ones(2), self._mxnet_sizes() * (height / width, 1)
        else:
            stated = np.array([self.image_width, self.image_height])
            image, sizes = np.where(stated == UNSET, (last["w"], last["h"]), stated), self._sizes()
        require_size(self, (height, width, len(sizes), 8))
        step = image / (width, height)
        step = np.ceil(step) if self.step_mmdetection and not self.is_mxnet else step
        stated = np.array([self.step_width, self.step_height])
        step = np.where(stated == UNSET, step, stated)
        start = self.offset * (step - 1 if self.center_mmdetection and not self.is_mxnet else step)
        centres = _grid(height, width)[:, :, None] * step + start
        boxes = _boxes(centres / image, sizes / image).astype(np.float32).reshape(-1)
        boxes = np.clip(boxes, 0, 1) if self.clip else boxes
        if self.is_mxnet:
            return boxes
        return np.stack([boxes, np.resize(_variances(self), len(boxes))])

    def _sizes(self) -> Array:
        sizes = []
        for n, side in enumerate(self.min_sizes):
            sizes.append((side, side))
            if self.max_sizes:
                sizes.append((math.sqrt(side * self.max_sizes[n]),) * 2)
            for root in map(math.sqrt, self.aspect_ratios):
                wide = (side * root, side / root)
                sizes += [wide, wide[::-1]] if self.flip else [wide]
        return np.array(sizes)

    def _mxnet_sizes(self) -> Array:
        first, roots = self.min_sizes[0], np.sqrt(self.aspect_ratios[1:])
        squares = [(side, side) for side in self.min_sizes]
        return np.array(squares + [(first * root, first / root) for root in roots])


def _variances(layer: "PriorBox | DetectionOutput") -> Array:
    values = [layer.variance_0, layer.variance_1, layer.variance_2, layer.variance_3]
    return np.array(values, np.float32)


def _moved(centres: Array, sizes: Array, deltas: Array) -> Array:
    """Boxes shifted by shares of their size, and scaled by exponentials."""
    return _boxes(centres + deltas[..., :2] * sizes, np.exp(deltas[..., 2:]) * sizes)


@register
class DetectionOutput(Layer):
    """From SSD's offsets, scores and priors to rows of (class, score, *box), best first.

    A `num_class` of -233 means MXNet's layout: a row per class, and a row per prior.
    """

    input_count = (3, 3)
    shape_follows_data = True

    num_class = Int(0)
    nms_threshold = Float(1, 0.05)
    nms_top_k = Int(2, 300)
    keep_top_k = Int(3, 100)
    confidence_threshold = Float(4, 0.5)
    variance_0 = Float(5, 0.1)
    variance_1 = Float(6, 0.1)
    variance_2 = Float(7, 0.2)
    variance_3 = Float(8, 0.2)

    def check(self) -> None:
        require_positive(self, "nms_top_k", "keep_top_k")
        if self.num_class != UNSET:
            require_positive(self, "num_class")

    def forward(self, *inputs: Array) -> Array:
        offsets, scores, priors = inputs
        if self.num_class == UNSET:
            priors, variances = priors.reshape(-1, 4), _variances(self)
            scores = scores.reshape(named_sizes(scores.shape)["h"], -1)
        else:
            priors, variances = priors.reshape(2, -1, 4)
            scores = scores.reshape(-1, self.num_class).T
        if offsets.size != priors.size or scores.shape[1] != len(priors):
            shapes = ", ".join(str(blob.shape) for blob in inputs)
            raise self.error(f"its offsets, scores and priors {shapes} differ in their box count")
        near, far = priors[:, :2], priors[:, 2:]
        boxes = _moved((near + far) / 2, far - near, offsets.reshape(-1, 4) * variances)
        found = [np.zeros((0, 6))]
        for label, row in enumerate(scores[1:], start=1):
            order = _best_first(row, row > self.confidence_threshold)[: self.nms_top_k]
            kept = _suppress(boxes, order, self.nms_threshold)
            found.append(np.column_stack([np.full(len(kept), label), row[kept], boxes[kept]]))
        rows = np.concatenate(found)
        return rows[np.argsort(-rows[:, 1], kind="stable")[: self.keep_top_k]]


@register
class YoloDetectionOutput(Layer):
    """From YOLOv2's feature maps to rows of (class + 1, score, *box), best first."""

    input_count = (1, None)
    shape_follows_data = True

    num_class = Int(0, 20)
    num_box = Int(1, 5)
    confidence_threshold = Float(2, 0.01)
    nms_threshold = Float(3, 0.45)
    biases = Floats(4)

    def check(self) -> None:
        require_positive(self, "num_class", "num_box")
        self.check_anchors()

    def check_anchors(self) -> None:
        if len(self.biases) < 2 * self.num_box:
            raise self.error(f"it has {len(self.biases)} biases for {self.num_box} boxes")

    def anchors(self, level: int, cells: Array) -> Array:
        """Each box's width and height, as shares of the image, for one input."""
        return np.reshape(self.biases[: 2 * self.num_box], (-1, 2)) / cells

    def confidence(self, objectness: Array, classes: Array) -> Array:
        others = np.exp(classes - classes.max(axis=-1, keepdims=True))
        return sigmoid(objectness) / others.sum(axis=-1)

    def forward(self, *inputs: Array) -> Array:
        rows = np.concatenate([self._decode(level, x) for level, x in enumerate(inputs)])
        order = _best_first(rows[:, 1], rows[:, 1] >= self.confidence_threshold)
        return rows[_suppress(rows[:, 2:], order, self.nms_threshold)]

    def _decode(self, level: int, x: Array) -> Array:
        channels = self.num_box * (5 + self.num_class)
        if x.ndim != 3 or len(x) != channels:
            raise self.error(f"it takes {channels} channels, but its input is {x.shape}")
        height, width = x.shape[1:]
        cells = np.array([width, height], np.float32)
        values = np.moveaxis(x.reshape(self.num_box, -1, height, width), 1, -1)
        centres = (_grid(height, width) + sigmoid(values[..., :2])) / cells
        sizes = np.exp(values[..., 2:4]) * self.anchors(level, cells)[:, None, None]
        labels = values[..., 5:].argmax(axis=-1) + 1
        scores = self.confidence(values[..., 4], values[..., 5:])
        columns = [labels.ravel(), scores.ravel(), _boxes(centres, sizes).reshape(-1, 4)]
        return np.column_stack(columns).astype(np.float32)


class _FloatsOrBits(Floats):
    """ncnnoptimize writes this list as the integers that have its floats' bits."""

    def convert(self, value: Any) -> tuple[float, ...]:
        array = np.asarray(value)
        if array.dtype.kind == "i" and (array >= 2**23).any():
            value = array.astype(np.int32).view(np.float32).tolist()
        return super().convert(value)


@register
class Yolov3DetectionOutput(YoloDetectionOutput):
    """`mask` picks each input's anchors from `biases`, and `anchors_scale` holds their strides."""

    mask = _FloatsOrBits(5)
    anchors_scale = Floats(6)

    def check_anchors(self) -> None:
        levels = len(self.inputs)
        if len(self.mask) < levels * self.num_box or len(self.anchors_scale) < levels:
            raise self.error(f"its mask or its anchors_scale is too short for {levels} inputs")
        if not all(0 <= index < len(self.biases) // 2 for index in self.mask):
            raise self.error(f"its mask {self.mask} points past its {len(self.biases)} biases")

    def anchors(self, level: int, cells: Array) -> Array:
        picked = map(int, self.mask[level * self.num_box :][: self.num_box])
        sizes = np.array([self.biases[2 * index : 2 * index + 2] for index in picked])
        return sizes / np.trunc(cells * self.anchors_scale[level])

    def confidence(self, objectness: Array, classes: Array) -> Array:
        # This is ncnn's formula. It is not quite the product of two sigmoids that Darknet uses.
        return 1 / (1 + np.exp(-objectness) * (1 + np.exp(-classes.max(axis=-1))))


@register
class Proposal(Layer):
    """Faster R-CNN's regions (n, 1, 4), and maybe their scores (n, 1, 1).

    Its inputs are scores, box deltas, and the image's (height, width, scale).
    """

    RATIOS, SCALES = (0.5, 1, 2), (8, 16, 32)

    input_count = (3, 3)
    output_count = (1, 2)
    shape_follows_data = True

    feat_stride = Int(0, 16)
    base_size = Int(1, 16)
    pre_nms_topN = Int(2, 6000)
    after_nms_topN = Int(3, 300)
    nms_thresh = Float(4, 0.7)
    min_size = Int(5, 16)

    def forward(self, *inputs: Array) -> list[Array]:
        scores, deltas, image = inputs
        anchors = self._anchors()
        count, cells = len(anchors), scores.shape[1:]
        if scores.ndim != 3 or len(scores) != 2 * count or deltas.shape != (4 * count, *cells):
            raise self.error(
                f"it takes {2 * count} and {4 * count} channels of one size, "
                f"but its inputs are {scores.shape} and {deltas.shape}"
            )
        height, width, scale = image.reshape(-1)[:3]
        centres = _grid(*cells) * self.feat_stride + self.base_size / 2
        deltas = np.moveaxis(deltas.reshape(count, 4, *cells), 1, -1)
        boxes = _moved(centres, anchors[:, None, None], deltas).reshape(-1, 4)
        boxes = np.clip(boxes, 0, [width - 1, height - 1] * 2)
        scores = scores[count:].reshape(-1)
        large = (boxes[:, 2:] - boxes[:, :2] + 1 >= self.min_size * scale).all(axis=1)
        order = _best_first(scores, large)[: self.pre_nms_topN if self.pre_nms_topN > 0 else None]
        kept = _suppress(boxes, order, self.nms_thresh)[: self.after_nms_topN]
        return [boxes[kept, None], scores[kept, None, None]][: len(self.outputs)]

    def _anchors(self) -> Array:
        sizes = []
        for ratio in self.RATIOS:
            width = int(self.base_size / math.sqrt(ratio) + 0.5)
            sizes += [(width * scale, int(width * ratio + 0.5) * scale) for scale in self.SCALES]
        return np.array(sizes, np.float32)
