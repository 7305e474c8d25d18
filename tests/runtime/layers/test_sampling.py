import itertools

import numpy as np
import pytest

from support.graphs import noise
from support.layers import check, check_refused


@pytest.mark.parametrize("padding_mode", [1, 2, 3])
@pytest.mark.parametrize(("rank", "sample_type"), [(2, 1), (2, 2), (2, 3), (3, 1), (3, 2)])
def test_grid_sample(rank, sample_type, padding_mode):
    grid = np.clip(noise((*(3, 4, 5)[-rank:], rank), 7), -1.7, 1.7)
    params = {"sample_type": sample_type, "padding_mode": padding_mode}
    for align, fused in itertools.product((0, 1), repeat=2):
        blobs = [(4, *(5, 6, 7)[-rank:]), np.moveaxis(grid, -1, 0) if fused else grid]
        check("GridSample", *blobs, align_corner=align, permute_fusion=fused, **params)


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize(
    ("window", "counts"),
    [({}, (6, 6)), ({"stride_w": 2, "pad_left": 1, "dilation_h": 2, "activation_type": 1}, (4, 4))],
)
def test_deformable_convolution(window, counts, masked):
    blobs = [(4, 7, 8), (12, *counts), (6, *counts)][: 2 + masked]
    params = {"num_output": 5, "kernel_w": 3, "kernel_h": 2, "weight_data_size": 120}
    check("DeformableConv2D", *blobs, bias_term=masked, **params, **window)


def test_refusals():
    check_refused("(3, 3, 3) does not suit its input (4, 5, 5)", "GridSample", (4, 5, 5), (3, 3, 3))
    params = {"num_output": 1, "kernel_w": 1, "weight_data_size": 4}
    check_refused("(2, 5, 5), not (2, 4, 4)", "DeformableConv2D", (4, 5, 5), (2, 4, 4), **params)
