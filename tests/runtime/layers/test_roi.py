import itertools

import numpy as np
import pytest

from support.layers import check, check_refused

BINS = {"pooled_width": 3, "pooled_height": 2, "spatial_scale": 0.5}
INSIDE = [(2.3, 1.2, 17.9, 13.4), (5, 3, 9, 7), (4.2, 4.4, 4.9, 4.8)]
OVERHANGING = [(-6.3, -4.1, 12.2, 9.7), (10.4, 8.3, 45.2, 33.9)]


@pytest.mark.parametrize("region", INSIDE + OVERHANGING)
def test_pooling(region):
    region = np.array(region, np.float32)
    check("ROIPooling", (4, 9, 11), region, **BINS)
    check("PSROIPooling", (12, 9, 11), region, output_dim=2, **BINS)


@pytest.mark.parametrize(
    ("version", "region"),
    # Version 0 reads past the image's far edges in ncnn.
    [*itertools.product((0, 1), [*INSIDE, OVERHANGING[0]]), (1, OVERHANGING[1])],
)
def test_align(version, region):
    for aligned, ratio in itertools.product((0, 1), (0, 2)):
        params = {"version": version, "aligned": aligned, "sampling_ratio": ratio}
        check("ROIAlign", (4, 9, 11), np.array(region, np.float32), **params, **BINS)


def test_refusals():
    check_refused("second input is (3,)", "ROIPooling", (4, 9, 11), (3,), **BINS)
    check_refused(
        "(2, 2, 3), but its input is (4, 9, 9)",
        "PSROIPooling",
        (4, 9, 9),
        (4,),
        output_dim=2,
        **BINS,
    )
