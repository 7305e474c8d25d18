import itertools
import math

import numpy as np
import pytest

from support.graphs import check_against_wheel, noise
from support.layers import RANKS, check, check_refused, make


@pytest.mark.parametrize("shape", RANKS)
def test_batch_norm(shape):
    check("BatchNorm", shape, channels=shape[0], eps=0.1)


def test_batch_norm_of_a_constant_channel():
    layer = make("BatchNorm", channels=4, weights={"var": np.zeros(4, np.float32)})
    check_against_wheel(layer, noise((4, 2, 3)))


@pytest.mark.parametrize("affine", [0, 1])
@pytest.mark.parametrize("shape", RANKS)
def test_norms_by_channel(shape, affine):
    x = noise(shape) + 3
    check("InstanceNorm", x, channels=shape[0] if x.ndim > 2 else 1, affine=affine, eps=0.1)
    for group in (1, 3 if shape[0] % 3 == 0 else 2):
        check("GroupNorm", x, channels=shape[0], group=group, affine=affine, eps=0.1)


@pytest.mark.parametrize("name", ["LayerNorm", "RMSNorm"])
@pytest.mark.parametrize("shape", RANKS)
def test_norms_over_inner_axes(name, shape):
    for first in range(min(1, len(shape) - 1), len(shape)):
        check(name, noise(shape) + 3, affine_size=math.prod(shape[first:]), eps=0.1)
    check(name, shape, affine_size=shape[-1], affine=0)
    check(name, shape, affine=0)


@pytest.mark.parametrize("shape", RANKS[1:])
def test_mvn(shape):
    for variance, across in itertools.product((0, 1), repeat=2):
        check("MVN", shape, normalize_variance=variance, across_channels=across, eps=0.1)


@pytest.mark.parametrize(("spatial", "channel"), list(itertools.product((0, 1), repeat=2)))
def test_normalize(spatial, channel):
    axes = {"across_spatial": spatial, "across_channel": channel, "eps": 2.0}
    for mode, shape in enumerate([(4, 2, 3), (3, 1, 2, 2), (5, 1, 2)]):
        check("Normalize", shape, scale_data_size=shape[0], eps_mode=mode, **axes)
    check("Normalize", (12,), scale_data_size=1, channel_shared=1, **axes)


@pytest.mark.parametrize("region", [0, 1])
@pytest.mark.parametrize("size", [1, 3, 4, 11])
def test_lrn(region, size):
    check("LRN", (4, 5, 7), region_type=region, local_size=size, alpha=0.5, beta=0.6, bias=2.0)


def test_refusals():
    check_refused("(3,) channels, but its input is (4, 2, 2)", "BatchNorm", (4, 2, 2), channels=3)
    check_refused("(6,), but its input is (4, 2, 5)", "LayerNorm", (4, 2, 5), affine_size=6)
    check_refused("do not make 3 groups", "GroupNorm", (4, 2, 2), channels=4, group=3)
    check_refused("local_size must be positive", "LRN", (4, 2, 2), local_size=0)
