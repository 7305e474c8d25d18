import json

import numpy as np
import pytest
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from ncnnq.quant import compare, read_table
from ncnnq.quant.convert import convert
from ncnnq.quant.tasks.detection.boxes import box_iou, same_class, suppress
from ncnnq.quant.tasks.detection.objects import box_likeness
from ncnnq.quant.tasks.detection.precision import average_precision, match_labels
from ncnnq.runtime import DataError, ModelError, load_graph
from ncnnq.runtime.preprocess import Preprocessing
from support.comparing import corpus_data, score, task_for
from support.corpus import CORPUS, model_path, needs_corpus
from support.graphs import noise
from support.pipeline import save_pictures

SIZE, STRIDES = (96, 64), (8, 16, 32)
# The cell at x=2, y=1 of the second grid, among the cells of all three.
CELL, CELLS = 12 * 8 + 1 * 6 + 2, 12 * 8 + 6 * 4 + 3 * 2


def v5_heads(layout):
    heads = [np.full((3, 7, 64 // s, 96 // s), -9, np.float32) for s in STRIDES]
    heads[1][0, :, 1, 2] = 0, 0, 0, 0, 9, -9, 9
    return {f"out{2 - index}": layout(head) for index, head in enumerate(heads)}


def table(count, background, row, index=CELL):
    rows = np.tile(np.float32(background), (count, 1))
    rows[index] = row
    return rows


def distances(*sides, steps=16):
    return [30 * (step == side) for side in sides for step in range(steps)]


def by_grid(rows, name="out", planes=False):
    parts = dict(zip(STRIDES, np.split(rows, [12 * 8, 12 * 8 + 6 * 4]), strict=True))
    return {
        f"{name}{s}": x.T.reshape(-1, 64 // s, 96 // s) if planes else x for s, x in parts.items()
    }


ANCHORED, SQUARE = (25, -6.5, 55, 54.5), (24, 8, 56, 40)
RAW_V8 = table(CELLS, [-1] * 64 + [-9, -9], [*distances(1, 1, 1, 1), -9, 9])
DECODED_V8 = table(CELLS, [40, 30, 9, 9, 0, 0], [40, 24, 32, 32, 0, 1])
NANODET = table(CELLS, [0, 0] + [-1] * 32, [0, 1, *distances(1, 1, 1, 1, steps=8)])
NANODET_LOGITS = np.hstack([18 * NANODET[:, :2] - 9, NANODET[:, 2:]])
LAYOUTS = {
    "v5 planes": (v5_heads(lambda x: x.reshape(21, *x.shape[2:])), ANCHORED),
    "v5 rows": (v5_heads(lambda x: x.reshape(3, 7, -1).swapaxes(1, 2)), ANCHORED),
    "v5 grids": (v5_heads(lambda x: 1 / (1 + np.exp(-x.transpose(0, 2, 3, 1)))), ANCHORED),
    "v5 boxes": (
        {"out": table(3 * CELLS, [40, 30, 9, 9, 0, 1, 0], [40, 24, 32, 32, 1, 0, 1])},
        SQUARE,
    ),
    "yolox boxes": (
        {"out": table(CELLS, [40, 30, 9, 9, 0, 1, 0], [40, 24, 32, 32, 1, 0, 1])},
        SQUARE,
    ),
    "v8 boxes": ({"out": DECODED_V8.T}, SQUARE),
    "v8 masks": ({"out": np.hstack([DECODED_V8, noise((CELLS, 32))]).T}, SQUARE),
    "v8 raw": ({"mask": noise((CELLS, 32)), "out": RAW_V8}, SQUARE),
    "v8 planes": (by_grid(RAW_V8, planes=True), SQUARE),
    "v8 split": (by_grid(RAW_V8[:, :64], "box") | by_grid(DECODED_V8[:, 4:], "class"), SQUARE),
    "one to one": ({"out": table(CELLS, [40, 30, 49, 39, 0, 0], [*SQUARE, 0, 1])}, SQUARE),
    "end to end": ({"out": table(300, [40, 30, 49, 39, 0, 7], [*SQUARE, 1, 1])}, SQUARE),
    "nanodet": (by_grid(NANODET[:, 2:], "box") | by_grid(DECODED_V8[:, 4:], "class"), SQUARE),
    "nanodet plus": ({"out": NANODET}, (16, 0, 48, 32)),
    "nanodet plus planes": (by_grid(NANODET_LOGITS, planes=True), (16, 0, 48, 32)),
    "v8 raw columns": ({"out": RAW_V8.T}, SQUARE),
    "yolox": (
        {"out": table(CELLS, [0, 0, -1, -1, 0, 1, 0], [0.5, 0.5, *np.log([2, 2]), 1, 0, 1])},
        SQUARE,
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_is_recognised_and_decoded(layout):
    outputs, corners = LAYOUTS[layout]
    boxes = task_for(outputs, SIZE).decoder.boxes(outputs, SIZE, 0.25)
    np.testing.assert_allclose(boxes[:, :6], [(*corners, 1, 1)], atol=1e-3)


def test_the_class_count_does_not_depend_on_the_masks_coefficients():
    outputs = {"out": np.hstack([DECODED_V8, np.zeros((CELLS, 8))]).T, "planes": noise((8, 16, 24))}
    assert task_for(outputs, SIZE).details == "YOLOv8/11 boxes, 2 classes"


def test_given_anchors_replace_the_default():
    outputs = LAYOUTS["v5 planes"][0]
    boxes = task_for(outputs, SIZE, anchors=[32] * 18).decoder.boxes(outputs, SIZE, 0.25)
    np.testing.assert_allclose(boxes[0, :4], SQUARE)
    with pytest.raises(DataError, match="18 numbers"):
        task_for(outputs, SIZE, anchors=[32] * 6)


def test_feature_maps_are_not_taken_for_heads():
    outputs = {f"out{s}": noise((96, 64 // s, 96 // s)) for s in STRIDES}
    assert task_for(outputs, SIZE).name == "outputs"
    with pytest.raises(ModelError, match="--plugin"):
        task_for({"out": outputs["out8"]}, SIZE, task="detection")


def own_rows(outputs, size):
    return outputs["out"]


def rows(*boxes):
    return {"out": np.array(boxes, np.float32).reshape(-1, 6)}


def test_boxes_kept_lost_and_gained():
    before = rows((0, 0, 10, 10, 0.9, 0), (20, 20, 30, 30, 0.8, 1), (40, 40, 50, 50, 0.3, 1))
    after = rows((1, 0, 10, 10, 0.7, 0), (20, 20, 30, 30, 0.8, 0), (40, 40, 50, 50, 0.2, 1))
    task = task_for(before, decoder=own_rows)
    metrics = score(task, [(before, after), (rows(), rows())])
    assert [metrics[f"boxes_{word}"] for word in ("kept", "lost", "gained")] == [1, 2, 1]
    assert (metrics["box_recall"], metrics["box_precision"]) == pytest.approx((100 / 3, 50))
    assert score(task, [(before, before)])["map_to_float"] == pytest.approx(100)
    assert score(task, [(before, rows())])["map_to_float"] == 0
    assert score(task, [(rows(), after)])["box_recall"] is None


def test_a_faulty_decoder_is_named():
    for decoder, message in ((lambda *_: 1 / 0, "ZeroDivision"), (lambda *_: [1, 2], "rows of")):
        with pytest.raises(ModelError, match=message):
            score(task_for(rows((0,) * 6), decoder=decoder), [(rows(), rows())])


def random_boxes(rng, count):
    near = rng.uniform(0, 40, (count, 2))
    far = near + rng.uniform(40, 60, (count, 2))
    return np.column_stack([near, far, rng.random(count), rng.integers(0, 3, count)])


@pytest.mark.parametrize("seed", range(3))
def test_suppression_by_blocks_is_plain_suppression(seed):
    boxes = random_boxes(np.random.default_rng(seed), 500).astype(np.float32)
    kept = boxes[:0]
    for box in sorted(boxes, key=lambda box: -box[4]):
        if not (box_iou(kept, box[None]) * same_class(kept, box[None]) > 0.6).any():
            kept = np.vstack([kept, box])
    np.testing.assert_array_equal(suppress(boxes), kept[:100])


def test_map_equals_the_reference_evaluator():
    rng = np.random.default_rng(0)
    truths, found = ([random_boxes(rng, count) for _ in range(5)] for count in (6, 40))
    found = [boxes[np.argsort(-boxes[:, 4])] for boxes in found]
    for boxes in truths:
        boxes[:, 4] = boxes[:, 4] > 0.8

    def items(pictures, key):
        listed = [(n, *box) for n, boxes in enumerate(pictures) for box in boxes.tolist()]
        return [
            {"id": i + 1, "image_id": n, "category_id": int(label), key: value, "area": 1}
            | {"bbox": [x1, y1, x2 - x1, y2 - y1]}
            for i, (n, x1, y1, x2, y2, value, label) in enumerate(listed)
        ]

    reference = COCO()
    reference.dataset = {"info": {}, "annotations": items(truths, "iscrowd")}
    reference.dataset |= {key: [{"id": n} for n in range(5)] for key in ("images", "categories")}
    reference.createIndex()
    evaluation = COCOeval(reference, reference.loadRes(items(found, "score")), "bbox")
    for step in (evaluation.evaluate, evaluation.accumulate, evaluation.summarize):
        step()
    crowds = [boxes[:, 4] > 0 for boxes in truths]
    pictures = zip(truths, crowds, found, strict=True)
    matches = [match_labels(*picture, box_likeness(*picture)) for picture in pictures]
    assert average_precision(matches) == pytest.approx(100 * evaluation.stats[:2])
    assert evaluation.stats[0] > 0.01


@pytest.fixture
def labelled(tmp_path):
    """The mAP of one box, in a photo that is 200x100 once it is turned upright and letterboxed."""
    photo, exif = tmp_path / "photo.jpg", Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (100, 200)).save(photo, exif=exif)

    def run(name, text, **options):
        (path := tmp_path / name).parent.mkdir(exist_ok=True)
        path.write_bytes(text.encode())
        settings, found = (
            Preprocessing((64, 64), norm=1, resize="letterbox"),
            rows((16, 24, 32, 40, 1, 1)),
        )
        labels = path if path.suffix == ".json" else path.parent
        task = task_for(found, (64, 64), [photo], settings, labels, decoder=own_rows, **options)
        return score(task, [(found, found)])["map_float"]

    return run


@pytest.mark.parametrize(
    "text",
    [
        "1 0.375 0.5 0.25 0.5\n",
        "\ufeff\r\n1.0\t0.375 0.5  0.25 5e-1 \r\n\r\n",
        "1 0.25 0.25 0.5 0.25 0.5 0.75",
    ],
)
def test_yolo_labels(labelled, text):
    assert labelled("labels/photo.txt", text) == pytest.approx(100)


@pytest.mark.parametrize("text", ["1 75 50 50 50", "1 0,375 0,5 0,25 0,5", "cat 0 0 1 1", "1 0 0"])
def test_doubtful_yolo_labels_are_refused(labelled, text):
    with pytest.raises(DataError, match=r"photo.txt:1: "):
        labelled("labels/photo.txt", text)


def test_yolo_labels_of_other_images_are_refused(labelled):
    with pytest.raises(DataError, match="named like one of the images"):
        labelled("labels/other.txt", "")


def test_a_data_yaml_leads_to_the_labels_beside_the_images(tmp_path):
    (photo,) = save_pictures(tmp_path / "images" / "set" / "images" / "val", 1)
    (tmp_path / "data.yaml").write_text("val: images/set/images/val\nnames: [cat, dog]")
    found, settings = rows((16, 16, 48, 48, 1, 1)), Preprocessing((64, 64), norm=1)
    arguments = found, (64, 64), [photo], settings, tmp_path / "data.yaml"
    with pytest.raises(DataError, match=r"data.yaml: no image has a .txt"):
        task_for(*arguments, decoder=own_rows)
    (folder := tmp_path / "images" / "set" / "labels" / "val").mkdir(parents=True)
    (folder / "0.txt").write_text("1 0.5 0.5 0.5 0.5")
    task = task_for(*arguments, decoder=own_rows)
    assert score(task, [(found, found)])["map_float"] == pytest.approx(100)
    assert task.class_name(1) == "dog"


def test_equal_scores_give_one_map_in_any_order():
    label, no_crowd = np.float32([[0, 0, 9, 9, 1, 0]]), np.array([False])
    hit, miss = (match_labels(label, no_crowd, label, np.array([[x]])) for x in (1.0, 0.0))
    assert average_precision([hit, miss]) == average_precision([miss, hit])


def test_coco_labels(labelled):
    content = {
        "images": [{"id": 7, "file_name": "val/photo.jpg"}],
        "categories": [{"id": 90, "name": "dog"}, {"id": 3, "name": "cat"}],
        "annotations": [{"image_id": 7, "category_id": 90, "bbox": [50, 25, 50, 50]}],
    }
    assert labelled("all.json", "\ufeff" + json.dumps(content)) == pytest.approx(100)
    as_text = json.dumps(content).replace(
        '"category_id": 90', '"category_id": "90", "iscrowd": "0"'
    )
    assert labelled("all.json", as_text) == pytest.approx(100)
    assert labelled("all.json", json.dumps(content), names=["dog", "cat"]) == 0
    for text in ("[]", "{", as_text.replace("25", "NaN"), json.dumps(content | {"categories": []})):
        with pytest.raises(
            DataError, match=r"all.json: (cannot use this COCO|image 7 has a faulty)"
        ):
            labelled("all.json", text)


@needs_corpus
def test_yolov5n_has_about_its_published_map():
    graph = load_graph(model_path("yolov5n"))
    int8 = convert(graph, read_table(graph, CORPUS / "golden" / "yolov5n.kl.table"))
    labels = CORPUS / "images" / "coco-eval-labels"
    result = compare(graph, int8, *corpus_data("yolov5n", 32, "letterbox"), labels=labels)
    assert 25 < result.metrics["map_float"] < 35
    assert result.metrics["boxes_lost"] > result.metrics["boxes_gained"]
    assert not result.warnings
