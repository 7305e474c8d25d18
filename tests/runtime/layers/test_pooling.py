import numpy as np
import pytest

from support.layers import RANKS, check, check_refused

SHAPES = {"Pooling1D": (4, 11), "Pooling": (4, 9, 11), "Pooling3D": (3, 6, 7, 8)}
PADS = ["pad_left", "pad_right", "pad_top", "pad_bottom", "pad_front", "pad_behind"]


@pytest.mark.parametrize("pad_mode", range(4))
@pytest.mark.parametrize("name", SHAPES)
def test_windows(name, pad_mode):
    rng = np.random.default_rng(pad_mode)
    rank = len(SHAPES[name]) - 1
    for pooling_type, include_pad in [(0, 0), (1, 0), (1, 1)] * 2:
        params = {f"kernel_{letter}": rng.integers(3, 5) for letter in "whd"[:rank]}
        params |= {f"stride_{letter}": rng.integers(1, 3) for letter in "whd"[:rank]}
        if pad_mode < 2:
            params |= {pad: rng.integers(2) for pad in PADS[: 2 * rank]}
        params |= {"pad_mode": pad_mode, "avgpool_count_include_pad": include_pad}
        check(name, SHAPES[name], pooling_type=pooling_type, **params)


@pytest.mark.parametrize("pooling_type", [0, 1])
@pytest.mark.parametrize("name", SHAPES)
def test_defaults_global_and_adaptive(name, pooling_type):
    shape = SHAPES[name]
    check(name, shape, pooling_type=pooling_type, kernel_w=3, stride_w=2, pad_left=1)
    check(name, shape, pooling_type=pooling_type, global_pooling=1)
    for size in (1, 3, 4, 13):
        check(name, shape, pooling_type=pooling_type, adaptive_pooling=1, out_w=size)


def test_adaptive_pooling_may_keep_an_axis():
    check("Pooling", (4, 9, 11), pooling_type=1, adaptive_pooling=1, out_w=-233, out_h=2)


def test_a_lower_rank_is_one_channel():
    check("Pooling", (7, 9), kernel_w=2, stride_w=2)
    check("Pooling", (7, 9), adaptive_pooling=1, out_w=-233)
    check("Pooling1D", (9,), kernel_w=2, stride_w=2)


@pytest.mark.parametrize("shape", RANKS)
def test_statistics_pooling(shape):
    check("StatisticsPooling", shape)
    check("StatisticsPooling", shape, include_stddev=1)


def test_refusals():
    check_refused("must be positive", "Pooling", (4, 5, 5))
    check_refused("out_h must be positive", "Pooling", (4, 5, 5), adaptive_pooling=1)
    check_refused("(4, 2, 2)", "Pooling", (4, 2, 2), kernel_w=3, pad_mode=1)
    check_refused("(c, h, w), but its input is (4, 2, 2, 2)", "Pooling", (4, 2, 2, 2), kernel_w=1)
    check_refused("past the limit", "Pooling", (4, 2, 2), kernel_w=2, pad_left=10**6)
    check_refused("not run", "SPP", (4, 2, 2))
