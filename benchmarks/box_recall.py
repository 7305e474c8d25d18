"""How many of a float detector's confident boxes its int8 model finds again, in stock ncnn."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ncnnq.runtime import Graph, Net, load_graph
from ncnnq.runtime.execution.ncnn_wheel import StockNet
from ncnnq.runtime.layer import Array
from ncnnq.runtime.layers.activations import sigmoid
from ncnnq.runtime.layers.wiring import Input
from ncnnq.runtime.preprocess import Preprocessing

CONFIDENT, FOUND, SAME_BOX_IOU, NMS_IOU = 0.4, 0.25, 0.7, 0.45
STRIDES = (8, 16, 32)
About = Mapping[str, Any]


def _cells(about: About, stride: int) -> Array:
    rows, columns = np.indices((about["shape"][1] // stride, about["shape"][0] // stride))
    return np.stack([columns.ravel(), rows.ravel()], axis=1)


def _yolov5(outputs: Sequence[Array], about: About) -> Array:
    found = []
    for head, stride in zip(outputs, STRIDES, strict=True):
        rows = sigmoid(head.reshape(3, 85, -1).swapaxes(1, 2))
        anchors = np.reshape(about["anchors"][str(stride)], (3, 1, 2))
        rows[..., :2] = (2 * rows[..., :2] - 0.5 + _cells(about, stride)) * stride
        rows[..., 2:4] = (2 * rows[..., 2:4]) ** 2 * anchors
        found.append(rows.reshape(-1, 85))
    return np.concatenate(found)


def _yolox(outputs: Sequence[Array], about: About) -> Array:
    rows = outputs[0].copy()
    cells = [_cells(about, stride) for stride in STRIDES]
    strides = np.repeat(STRIDES, list(map(len, cells)))[:, None]
    rows[:, :2] = (rows[:, :2] + np.concatenate(cells)) * strides
    rows[:, 2:4] = np.exp(rows[:, 2:4]) * strides
    return rows


# Each gives rows of centre x, centre y, width, height, objectness and class scores.
DECODERS: dict[str, Callable[[Sequence[Array], About], Array]] = {
    "yolov5n": _yolov5,
    "yolox_nano": _yolox,
}


def _matches(box: Array, others: Array, least_iou: float) -> Array:
    """Boxes are rows of two corners and a class."""
    sides = np.minimum(box[2:4], others[:, 2:4]) - np.maximum(box[:2], others[:, :2])
    shared = sides.clip(0).prod(axis=1)
    areas = (box[2:4] - box[:2]).prod() + (others[:, 2:4] - others[:, :2]).prod(axis=1)
    return (shared / (areas - shared) >= least_iou) & (others[:, 4] == box[4])


def _detections(rows: Array, least_score: float) -> Array:
    scores = rows[:, 4] * rows[:, 5:].max(axis=1)
    rows = rows[np.argsort(-scores)[: np.count_nonzero(scores >= least_score)]]
    centres, halves = rows[:, :2], rows[:, 2:4] / 2
    boxes = np.column_stack([centres - halves, centres + halves, rows[:, 5:].argmax(axis=1)])
    kept = boxes[:0]
    for box in boxes:
        if not _matches(box, kept, NMS_IOU).any():
            kept = np.vstack([kept, box])
    return kept


def _runner(param: Path, about: About) -> Callable[[Array], list[Array]]:
    """ncnn lacks the custom YoloV5Focus layer, which only moves pixels, so that runs here."""
    graph = load_graph(param)
    focus = [layer.outputs[0] for layer in graph if layer.type_name == "YoloV5Focus"]
    (entry,) = focus or graph.input_names
    rest = graph.needed_for(about["outputs"], [entry])
    front, stock = Net(graph, threads=1), StockNet(Graph([Input("entry", [], [entry]), *rest]))
    return lambda image: list(
        stock.run(front.run({about["inputs"][0]: image}, [entry]), about["outputs"]).values()
    )


def box_recall(
    name: str, about: About, float_param: Path, int8_param: Path, images: Sequence[Path]
) -> tuple[int, float]:
    """The number of confident boxes, and the share that is found again. Both lists follow NMS."""
    settings = Preprocessing(about["shape"], about["mean"], about["norm"], about["pixel"])
    runners = [_runner(param, about) for param in (float_param, int8_param)]
    found = []
    for path in images:
        exact, rough = (DECODERS[name](run(settings.load(path)), about) for run in runners)
        candidates = _detections(rough, FOUND)
        found += [
            _matches(x, candidates, SAME_BOX_IOU).any() for x in _detections(exact, CONFIDENT)
        ]
    return len(found), float(np.mean(found))
