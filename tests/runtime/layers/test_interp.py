import numpy as np
import pytest

from support.layers import check, check_refused, run

TARGETS = [
    {"height_scale": 2.0, "width_scale": 2.0},
    {"height_scale": 0.6, "width_scale": 1.7},
    {"height_scale": 3.0},
    {"height_scale": 2.0, "width_scale": 1.1},
    {"height_scale": 1.1, "width_scale": 1.1},
    {"width_scale": 1.7, "output_width": 5},
    {"output_height": 13, "output_width": 4},
    {"output_height": 6, "output_width": 7},
    {"size_expr": "*(0w,3),-(0h,1)"},
    {"size_expr": "+(0w,2)"},
]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("resize_type", "align"), [(1, 0), (2, 0), (2, 1), (3, 0), (3, 1)])
def test_resizing(resize_type, align, target):
    for shape in [(4, 6, 7), (5, 7)]:
        check("Interp", shape, resize_type=resize_type, align_corner=align, **target)


def test_nearest_picks_the_same_pixels_at_awkward_ratios():
    for size, count in [(14, 46), (26, 22), (6, 74), (21, 69), (30, 58), (10, 25)]:
        ramp = np.arange(size, dtype=np.float32)[None]
        check("Interp", ramp, resize_type=1, output_height=1, output_width=count, tolerance=0)


@pytest.mark.parametrize("resize_type", [1, 2, 3])
def test_size_from_a_second_input(resize_type):
    check("Interp", (4, 6, 7), (1, 9, 12), resize_type=resize_type, dynamic_target_size=1)
    check("Interp", (4, 6, 7), (1, 9, 12), resize_type=resize_type, size_expr="1w,1h")


def test_a_vector_becomes_flat_channels():
    check("Interp", (8,), resize_type=2, output_height=3, output_width=5)
    check("Interp", (3,), resize_type=1, height_scale=2.0, width_scale=4.0)


def test_a_single_pixel_is_repeated():
    x = np.full((1, 1, 1), 3, np.float32)
    for resize_type in (2, 3):
        y = run("Interp", x, resize_type=resize_type, output_height=2, output_width=3)
        np.testing.assert_allclose(y, np.full((1, 2, 3), 3), rtol=1e-6)


def test_refusals():
    check_refused("(4, 6, 7) to (0, 7)", "Interp", (4, 6, 7), resize_type=1, height_scale=0.1)
    check_refused("no resize_type", "Interp", (4, 6, 7), height_scale=2.0)
    check_refused("need 2", "Interp", (4, 6, 7), resize_type=1, dynamic_target_size=1)
    check_refused("past the limit", "Interp", (4, 6, 7), resize_type=1, width_scale=1e9)
