"""Keypoints, instance masks, rotated boxes and faces."""

import json
import re

import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from scipy.stats import multivariate_normal

from ncnnq.quant import open_samples
from ncnnq.quant.tasks.detection.boxes import box_iou, outlines, rotated_iou
from ncnnq.quant.tasks.detection.masks import instance_masks
from ncnnq.quant.tasks.prediction import predict
from ncnnq.quant.tasks.task import TaskOptions
from ncnnq.runtime import DataError, ModelError, load_graph
from ncnnq.runtime.preprocess import Preprocessing
from support.comparing import sample, score, task_for
from support.corpus import CORPUS, model_path, needs_corpus
from support.graphs import noise

SIZE = (64, 64)
# The cell at x=2, y=1 of the second grid has its centre at (40, 24).
CELL, CELLS = 8 * 8 + 1 * 4 + 2, 8 * 8 + 4 * 4 + 2 * 2
SQUARE = (24, 8, 56, 40)
PLANES = np.full((2, 16, 16), -1, np.float32)
PLANES[0, :, 10:] = PLANES[1, :6] = 1


def table(background, row, count=CELLS, index=CELL):
    rows = np.tile(np.float32(background), (count, 1))
    rows[index] = row
    return rows


def decoded(*extras):
    background = [40, 30, 9, 9, 0, *extras]
    return {"out": table(background, [40, 24, 32, 32, 1, *extras]).T}


def raw(*extras, sides=(1, 1, 1, 1)):
    box = [30 * (step == side) for side in sides for step in range(16)]
    rows = table([-1] * 64 + [-9], [*box, 9])
    return {"out": rows, "extras": table([-2] * len(extras), extras)}


def listed(*row):
    return {"out": table([0] * len(row), row, count=300, index=0)}


def faces(score, box, points):
    """The second anchor of that cell, in tables that have two anchors for a cell."""
    rows = {"scores": ([0] * len(score), score), "boxes": ([-1] * 4, box)}
    rows["points"] = [-1] * 10, points * 5
    return {name: table(*x, count=2 * CELLS, index=2 * CELL + 1) for name, x in rows.items()}


def as_planes(tables):
    return {
        f"{name}{side}": part.reshape(side, side, -1).transpose(2, 0, 1)
        for name, rows in tables.items()
        for side, part in zip((8, 4, 2), np.split(rows, [128, 160]), strict=True)
    }


MXNET = as_planes(faces([0, 1], [0.25, 0, 0, 0], [0.5, 0]))
SCRFD = faces([1], [0.5, 0.5, 1.5, 1.5], [1, 0.5])
CUT = {"boxes": table([30, 30, 39, 39], SQUARE), "scores": table([0] * 3, [1, 0, 0])}
CUT["best"] = CUT["scores"].max(axis=1)
HEADS = {
    "keypoints": (decoded(30, 20, 0.9, 50, 9, 0.1), "pose", (*SQUARE, 30, 20, 0.9, 50, 9, 0.1)),
    "plain keypoints": (decoded(30, 20, 50, 9), "pose", (*SQUARE, 30, 20, 1, 50, 9, 1)),
    "raw keypoints": (raw(0.25, 1, 0), "pose", (*SQUARE, 40, 48, 0.5)),
    "listed keypoints": (listed(*SQUARE, 1, 0, 30, 20, 0.9), "pose", (*SQUARE, 30, 20, 0.9)),
    "masks": (decoded(2, 3) | {"planes": PLANES}, "instances", (*SQUARE, 2, 3)),
    "raw masks": (raw(2, 3) | {"planes": PLANES}, "instances", (*SQUARE, 2, 3)),
    "listed masks": (listed(*SQUARE, 1, 0, 2, 3) | {"p": PLANES}, "instances", (*SQUARE, 2, 3)),
    "angle": (decoded(-0.5), "obb", (*SQUARE, -0.5)),
    "raw angle": (raw(np.log(3), sides=(1, 1, 3, 1)), "obb", (8, 24, 72, 56, np.pi / 2)),
    "listed angle": (listed(40, 24, 32, 32, 1, 0, 0.5), "obb", (*SQUARE, 0.5)),
    "cut before TopK": (
        CUT | {"points": table([9, 9, 0], [30, 20, 1])},
        "pose",
        (*SQUARE, 30, 20, 1),
    ),
    "cut masks": (CUT | {"mix": table([-1, 2], [2, 3]), "p": PLANES}, "instances", (*SQUARE, 2, 3)),
    "scrfd": (SCRFD, "pose", (*SQUARE, *(48, 24, 1) * 5)),
    "scrfd planes": (as_planes(SCRFD), "pose", (*SQUARE, *(48, 24, 1) * 5)),
    "retinaface": (
        faces([0, 1], [0, 0, 5 * np.log(0.25), 5 * np.log(0.25)], [1.25, 0]),
        "pose",
        (*SQUARE, *(56, 24, 1) * 5),
    ),
    "mxnet's retinaface": (MXNET, "pose", (24, -8, 88, 56, *(72, 24, 1) * 5)),
}


@pytest.mark.parametrize("head", HEADS)
def test_each_head_is_recognised_decoded_and_drawn(head):
    outputs, name, row = HEADS[head]
    task = task_for(outputs)
    (found,) = task.decoder.boxes(outputs, SIZE, 0.25)
    assert task.name == name
    np.testing.assert_allclose(found, [*row[:4], 1, 0, *row[4:]], atol=1e-3)
    assert score(task, [(outputs, outputs)])["map_to_float"] == pytest.approx(100)
    nothing = {key: -9 * np.ones_like(array) for key, array in outputs.items()}
    assert score(task, [(nothing, nothing), (outputs, nothing)])["boxes_lost"] == 1
    before, after = task.draw(sample(), outputs, nothing)
    assert (before.picture != after.picture, len(before.lines)) == (True, 1)
    assert task.describe(sample(), nothing, None) == ["no box has a score of 0.25"]
    assert "(100%)" in task.describe(sample(), outputs, None)[0]


def test_a_task_needs_its_head_but_any_head_has_boxes():
    with pytest.raises(ModelError, match="give --task pose"):
        task_for(SCRFD, task="obb")
    assert "keypoint_shift" not in score(task_for(SCRFD, task="detection"), [(SCRFD, SCRFD)])


def test_an_angle_that_looks_like_a_score_needs_the_task():
    rows = decoded(0, 0.7)
    assert task_for(rows, task="obb").details == "YOLOv8/11 boxes, 2 classes"


def test_only_visible_keypoints_count_as_moved():
    before, after = decoded(30, 20, 0.9, 50, 9, 0.1), decoded(33, 24, 0.9, 9, 50, 0.1)
    metrics = score(task_for(before), [(before, after)])
    assert metrics["keypoint_shift"] == pytest.approx(100 * 5 / 32)
    assert metrics["keypoint_oks"] == pytest.approx(100 * np.exp(-25 / (2 * 0.53 * 32**2)))


def test_masks_are_compared_within_their_boxes():
    right, top = (decoded(*x) | {"planes": PLANES} for x in ((2, 0), (0, 2)))
    task = task_for(right)
    assert score(task, [(right, top)])["mask_iou"] == pytest.approx(100 / 3)
    assert task.describe(sample(), right, None)[0].endswith("(56, 40); a mask of 512 pixels")


def test_rotated_overlap_is_that_of_the_gaussians():
    boxes = np.array([[-10, -3, 10, 3, 1, 0, 0.4], [-6, -2, 10, 6, 1, 0, 1.1]])
    grid = np.mgrid[-40:40:0.25, -40:40:0.25].transpose(1, 2, 0)
    # A box's corners vary three times as much as the points within it.
    densities = [
        multivariate_normal(x.mean(axis=0), np.cov(x.T, bias=True) / 3).pdf(grid)
        for x in outlines(boxes, rotated=True)
    ]
    expected = 1 - np.sqrt(1 - np.sqrt(np.prod(densities, axis=0)).sum() / 16)
    np.testing.assert_allclose(rotated_iou(boxes, boxes), [[1, expected], [expected, 1]], atol=1e-4)


@pytest.fixture
def photo(tmp_path):
    Image.new("RGB", (128, 64)).save(path := tmp_path / "photo.png")
    return path


def labelled(outputs, photo, labels, **options):
    """In the network's input, the photo is half as large, and starts 16 pixels down."""
    settings = Preprocessing(SIZE, norm=1, resize="letterbox")
    task = task_for(outputs, SIZE, [photo], settings, labels, **options)
    return score(task, [(outputs, outputs)])


@pytest.mark.parametrize(
    ("outputs", "key", "right", "wrong"),
    [
        (decoded(32, 24, 1), "keypoint_map", "0 .6 .4 .1 .1 .5 .25 2", "0 .6 .4 .1 .1 .9 .9 2"),
        (decoded(32, 24, 1), "keypoint_map", "0 .6 .4 .1 .1 .5 .25", "0 .6 .4 .1 .1 .9 .9"),
        (
            listed(24, 16, 56, 40, 1, 0, 2, 0) | {"planes": PLANES},
            "mask_map",
            "0 .625 0 .875 0 .875 .75 .625 .75",
            "0 .375 0 .625 0 .625 .75 .375 .75",
        ),
        (
            listed(32, 32, 20, 5, 1, 0, np.arctan2(3, 4)),
            "map",
            "0 .398 .25 .648 .625 .602 .75 .352 .375",
            "0 .602 .25 .352 .625 .398 .75 .648 .375",
        ),
    ],
)
def test_yolo_labels(photo, outputs, key, right, wrong):
    for line, expected in ((right, 100), (wrong, 0)):
        photo.with_suffix(".txt").write_text(line)
        assert labelled(outputs, photo, photo.parent)[f"{key}_float"] == pytest.approx(expected)


def test_labels_of_boxes_alone_score_the_boxes(photo):
    photo.with_suffix(".txt").write_text("0 .625 .375 .5 .75")
    for outputs in (decoded(32, 24, 1), decoded(2, 0) | {"planes": PLANES}):
        metrics = labelled(outputs, photo, photo.parent)
        assert metrics["map_float"] == pytest.approx(100)
        assert not {"mask_map_float", "keypoint_map_float"} & metrics.keys()


@pytest.mark.parametrize(
    "runs", [{}, {"size": [64, 128], "counts": [5, 10**9]}, {"size": [9, 9], "counts": [81]}]
)
def test_a_faulty_coco_mask_is_refused(photo, runs):
    item = {"image_id": 1, "category_id": 1, "bbox": [0, 0, 9, 9], "segmentation": runs | {"x": 0}}
    content = {"images": [{"id": 1, "file_name": photo.name}], "categories": [{"id": 1}]}
    (path := photo.with_suffix(".json")).write_text(json.dumps(content | {"annotations": [item]}))
    with pytest.raises(DataError, match="no runs of 128x64"):
        labelled(decoded(2, 0) | {"planes": PLANES}, photo, path)


def test_the_verdict_is_the_worse_of_boxes_and_keypoints():
    before, after = decoded(30, 20, 0.9), decoded(33, 24, 0.9)
    task = task_for(before)
    figures = task.metrics(task.observe(sample(), before, after).counts)
    verdict = task.verdict({figure.name: figure for figure in figures})
    assert verdict.grade == "poor"
    assert verdict.reason.endswith("1 box, and their keypoints move by 15.6% of the box's size.")


def random_objects(rng, count):
    near = rng.integers(0, 6, (count, 2)) * 4
    return np.column_stack([near, near + rng.integers(8, 11, (count, 2)) * 4])


@pytest.mark.parametrize("kind", ["keypoints", "segm"])
def test_map_equals_cocos_own(tmp_path, kind):
    rng, planes = np.random.default_rng(0), noise((4, 16, 16)) + 0.7
    boxes = random_objects(rng, 5)
    if kind == "segm":
        extras, spread = rng.random((5, 4)), 0.4
    else:
        extras, spread = rng.uniform((0, 0, 0.4), (64, 64, 1), (5, 17, 3)).reshape(5, -1), 2
    truths = np.column_stack([boxes, np.ones(5), np.zeros(5), extras]).astype(np.float32)
    found = np.tile(truths, (3, 1))
    found[:, 4] = np.sort(rng.random(15))[::-1]
    found[:, 6:] += rng.normal(0, spread, found[:, 6:].shape)
    if kind == "keypoints":
        found[:, 8::3] = 1

    def items(rows):
        for number, row in enumerate(rows, start=1):
            size = (row[2:4] - row[:2]).tolist()
            item = {"id": number, "image_id": 1, "category_id": 1, "score": float(row[4])}
            item |= {"bbox": row[:2].tolist() + size, "area": 0.53 * size[0] * size[1]}
            if kind == "segm":
                (mask,) = instance_masks(row[None], planes, SIZE, enlarge=False)
                runs = coco_mask.encode(np.asfortranarray(np.kron(mask, np.ones((4, 4), np.uint8))))
                item["segmentation"] = runs | {"counts": runs["counts"].decode()}
            else:
                points = row[6:].reshape(17, 3).copy()
                points[:, 2] = 2 * (points[:, 2] > 0.5)
                item |= {"keypoints": points.ravel().tolist(), "num_keypoints": 17}
            yield item | {"iscrowd": int(number == 5 and kind == "segm")}

    Image.new("RGB", SIZE).save(photo := tmp_path / "photo.png")
    image = {"id": 1, "file_name": "photo.png", "width": 64, "height": 64}
    content = {"info": {}, "images": [image], "categories": [{"id": 1}]}
    (path := tmp_path / "all.json").write_text(
        json.dumps(content | {"annotations": [*items(truths)]})
    )
    reference = COCO(path)
    evaluation = COCOeval(reference, reference.loadRes([*items(found)]), kind)
    for step in (evaluation.evaluate, evaluation.accumulate, evaluation.summarize):
        step()
    outputs = {"out": found} | ({"planes": planes} if kind == "segm" else {})
    key = "mask_map" if kind == "segm" else "keypoint_map"
    metrics = labelled(outputs, photo, path)
    assert 0.1 < evaluation.stats[0] < 0.9
    assert [metrics[f"{key}{x}_float"] for x in ("", 50)] == pytest.approx(
        100 * evaluation.stats[:2]
    )
    if kind == "keypoints":
        with pytest.raises(DataError, match="17 keypoints, and the model's 5"):
            labelled(SCRFD, photo, path)


SKIER = CORPUS / "images" / "coco-eval" / "000000000785.jpg"


def on_the_skier(model, preprocessing=None):
    """What `run` says of a trained model's best object, and the points in those words."""
    graph = load_graph(model)
    samples = open_samples([SKIER], graph, preprocessing)
    (prediction,) = predict(graph, samples, TaskOptions(), 1, threads=1)
    (line,) = prediction.lines
    points = re.findall(r"\((\d+), (\d+)\)", line)
    return line, np.array(points, float)


@needs_corpus
def test_trained_models_agree_with_the_labels_and_with_each_other():
    label = np.loadtxt(SKIER.parents[1] / "coco-eval-labels" / f"{SKIER.stem}.txt")[0]
    centre, size = label[1:].reshape(2, 2) * Image.open(SKIER).size
    person, more = np.hstack([centre - size / 2, centre + size / 2])[None], CORPUS / "more"
    outlined, pixels = on_the_skier(more / "yolov8n_seg" / "model.onnx", "yolo")
    posed, body = on_the_skier(more / "yolo11n_pose" / "model.onnx", "yolo")
    for line, points in ((outlined, pixels), (posed, body)):
        assert line.startswith("person")
        assert box_iou(person, points[:2].reshape(1, 4)) > 0.8
    assert 0.25 < int(outlined.split()[-2].replace(",", "")) / size.prod() < 0.5

    settings = Preprocessing((640, 416), 127.5, 1 / 128)
    _, scrfd = on_the_skier(more / "scrfd_500m" / "model.param", settings)
    line, ultraface = on_the_skier(model_path("ultraface_rfb"), settings)
    assert line.startswith("face")
    assert box_iou(scrfd[:2].reshape(1, 4), ultraface.reshape(1, 4)) > 0.6
    # The nose is a body's first keypoint, and a face's third.
    assert np.linalg.norm(body[2] - scrfd[4]) < 8
