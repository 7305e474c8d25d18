import pytest

from ncnnq.runtime.layers.reduction import Reduce
from support.optimizing import CHANNELS, binary, conv, dense, global_pool, layer, optimized


def reduction(*axes, operation=Reduce.MEAN, **params):
    return layer("Reduction", operation=operation, reduce_all=0, axes=axes, fixbug0=1, **params)


@pytest.mark.parametrize(
    "make",
    [
        lambda: [reduction(1, 2)],
        lambda: [reduction(-1, -2, operation=Reduce.MAX)],
        lambda: [reduction(2), reduction(1)],
        lambda: [reduction(1, 2, keepdims=1), layer("Flatten")],
        lambda: [reduction(1, keepdims=1), reduction(2, keepdims=1), layer("Reshape", w=-1)],
    ],
)
def test_a_reduction_over_the_image_is_global_pooling(make):
    assert optimized(*make()) == "Pooling"


@pytest.mark.parametrize(
    "make",
    [
        lambda: [reduction(0, 1)],
        lambda: [reduction(2)],
        lambda: [reduction(1, 2, operation=Reduce.SUM)],
        lambda: [reduction(1, 2, coeff=2)],
        lambda: [reduction(1, 2, keepdims=1)],
        lambda: [reduction(1, 2, keepdims=1), conv()],
        lambda: [reduction(1, 2, keepdims=1), conv(pad_left=1), layer("Flatten")],
        lambda: [reduction(1, 2, keepdims=1), layer("Permute", order_type=3), layer("Flatten")],
        lambda: [reduction(2, operation=Reduce.MAX), reduction(1)],
    ],
)
def test_other_reductions_stay(make):
    assert "Pooling" not in optimized(*make())


def test_a_reduction_of_a_volume_stays():
    assert optimized(reduction(1, 2), shapes=[(4, 3, 5, 6)]) == "Reduction"


def excitation():
    squeeze = conv(num_output=2, activation_type=2, activation_params=[0.1], bias_term=1)
    return squeeze, conv(channels=2), layer("HardSigmoid"), binary("MUL", "y", ".")


@pytest.mark.parametrize(
    "make",
    [
        lambda: [reduction(1, 2, keepdims=1)],
        lambda: [global_pool(), layer("Reshape", w=1, h=1, c=-1)],
        lambda: [global_pool()],
    ],
)
def test_squeeze_and_excitation_runs_on_vectors(make):
    result = optimized(conv(kernel_w=3, pad_left=1, output="y"), *make(), *excitation())
    assert result == "Convolution Pooling InnerProduct InnerProduct HardSigmoid BinaryOp"


def test_a_vector_that_would_lie_along_the_width_is_not_made():
    pixel = (global_pool(inputs=["x"]), layer("Reshape", w=1, h=1, c=CHANNELS))
    assert "Reshape" in optimized(conv(num_output=1, output="y"), *pixel, binary("MUL", "y", "."))


def test_two_branches_of_one_pixel_keep_their_rank():
    pixel = (conv(), global_pool(), layer("Reshape", w=1, h=1, c=CHANNELS, output="p"))
    assert "Reshape" in optimized(*pixel, conv(), binary("ADD", "p", "."))


def test_only_a_convolution_of_a_vector_becomes_an_inner_product():
    assert optimized(dense(), conv(), shapes=[(CHANNELS,)]) == "InnerProduct InnerProduct"
    assert optimized(conv()) == "Convolution"
    assert optimized(global_pool(), conv(int8_scale_term=2)) == "Pooling Convolution"
