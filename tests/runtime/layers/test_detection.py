import numpy as np
import pytest

from ncnnq.runtime.formats.param import read_param
from support.graphs import noise
from support.layers import check, check_refused, run

SSD = {"min_sizes": (20.0, 35.0), "aspect_ratios": (2.0, 3.0), "offset": 0.5}
FROM_INPUT = {"image_width": -233, "image_height": -233}
YOLO = {"num_class": 4, "num_box": 2, "biases": (1.0, 2.0, 3.0, 1.5, 20.0, 30.0, 50.0, 40.0)}
YOLO_V3 = {**YOLO, "mask": (2.0, 3.0, 0.0, 1.0), "anchors_scale": (32.0, 16.8)}


@pytest.mark.parametrize(
    "params",
    [
        FROM_INPUT,
        {**FROM_INPUT, "max_sizes": (40.0, 60.0), "flip": 0, "clip": 1, "variance_1": 0.3},
        {**FROM_INPUT, "step_mmdetection": 1, "center_mmdetection": 1},
        {"image_width": 90, "image_height": 70, "step_width": 16.0, "step_height": 12.0},
    ],
)
def test_prior_box(params):
    check("PriorBox", (4, 3, 5), (3, 50, 64), **SSD, **params)


def test_mxnet_prior_box():
    params = {"min_sizes": (0.2, 0.4), "aspect_ratios": (1.0, 2.0, 0.5), "offset": 0.5}
    check("PriorBox", (4, 3, 5), clip=1, **params, **FROM_INPUT)


def ssd_inputs():
    priors = run("PriorBox", (4, 3, 5), (3, 50, 64), **SSD, **FROM_INPUT)
    count = priors.shape[1] // 4
    return noise((count * 4,)), run("Softmax", 2 * noise((count, 5), 1), axis=1, fixbug0=1), priors


@pytest.mark.parametrize(
    "params",
    [{}, {"nms_threshold": 0.45, "nms_top_k": 9, "keep_top_k": 20}, {"nms_threshold": 0.6}],
)
def test_ssd_output(params):
    offsets, scores, priors = ssd_inputs()
    params = {"confidence_threshold": 0.3, "tolerance": 1e-5, **params}
    check("DetectionOutput", offsets, scores.ravel(), priors, num_class=5, **params)
    check("DetectionOutput", offsets, scores.T, priors[0].reshape(-1, 4), num_class=-233, **params)


@pytest.mark.parametrize("params", [{}, {"confidence_threshold": 0.4, "nms_threshold": 0.2}])
def test_yolo_outputs(params):
    check("YoloDetectionOutput", (18, 5, 7), **YOLO, **params)
    check("Yolov3DetectionOutput", (18, 3, 4), (18, 6, 8), **YOLO_V3, **params)


def test_no_detection_gives_zero_rows():
    none = {"confidence_threshold": 1.5}
    assert run("DetectionOutput", *ssd_inputs(), num_class=5, **none).shape == (0, 6)
    assert run("YoloDetectionOutput", (18, 5, 7), **YOLO, **none).shape == (0, 6)
    assert run("Yolov3DetectionOutput", (18, 5, 7), **YOLO_V3, **none).shape == (0, 6)


def test_a_mask_written_as_float_bits():
    text = b"""7767517
        2 2
        Input x 0 1 x
        Yolov3DetectionOutput y 1 1 x y 1=2 4=1.0,2.0,3.0,4.0 -23305=2,1065353216,0 -23306=1,32.0
    """
    assert read_param(text).producer("y").mask == (1.0, 0.0)


@pytest.mark.parametrize("params", [{}, {"pre_nms_topN": 40, "after_nms_topN": 7, "base_size": 3}])
def test_proposal(params):
    image = np.array([200, 260, 1.5], np.float32)
    check("Proposal", (18, 6, 8), noise((36, 6, 8), 5) / 3, image, outputs=2, **params)


def test_refusals():
    check_refused(
        "18 channels, but its input is (17, 2, 2)", "YoloDetectionOutput", (17, 2, 2), **YOLO
    )
    check_refused("too short for 1 inputs", "Yolov3DetectionOutput", (18, 2, 2), **YOLO)
    check_refused("(8,), (9,), (2, 8)", "DetectionOutput", (8,), (9,), (2, 8), num_class=3)
    check_refused("needs min_sizes", "PriorBox", (4, 2, 2))
