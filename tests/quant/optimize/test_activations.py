import numpy as np
import pytest

from support.optimizing import CHANNELS, binary, conv, dense, layer, optimized, scalar

ACTIVATIONS = [
    ("ReLU", {}),
    ("ReLU", {"slope": 0.1}),
    ("Clip", {"min": -0.5, "max": 1}),
    ("Sigmoid", {}),
    ("Mish", {}),
    ("HardSwish", {"alpha": 0.3, "beta": 0.4}),
    ("PReLU", {"num_slope": 1}),
]


@pytest.mark.parametrize("activation, params", ACTIVATIONS)
@pytest.mark.parametrize(
    "make, shape",
    [
        (lambda: conv(kernel_w=3), (4, 5, 6)),
        (lambda: conv(kernel_w=3, int8_scale_term=2), (4, 5, 6)),
        (lambda: conv("ConvolutionDepthWise", kernel_w=3, group=4), (4, 5, 6)),
        (lambda: conv("Deconvolution", kernel_w=2), (4, 5, 6)),
        (lambda: conv("DeconvolutionDepthWise", kernel_w=2, group=4), (4, 5, 6)),
        (lambda: conv("Convolution1D", kernel_w=2), (4, 5)),
        (dense, (4,)),
    ],
)
def test_activations_fuse(make, shape, activation, params):
    assert optimized(make(), layer(activation, **params), shapes=[shape]) == make().type_name


def test_activations_that_must_stay():
    assert optimized(conv(activation_type=4), layer("ReLU")) == "Convolution ReLU"
    assert optimized(conv(output="y"), layer("ReLU"), keep=["y"]) == "Convolution ReLU"
    assert optimized(conv(), layer("Swish")) == "Convolution Swish"
    assert optimized(conv(), layer("PReLU", num_slope=CHANNELS)) == "Convolution PReLU"


def test_equal_slopes_are_a_leaky_relu():
    slopes = {"slope": np.full(CHANNELS, 0.25, np.float32)}
    assert optimized(layer("PReLU", weights=slopes, num_slope=CHANNELS)) == "ReLU"


def test_relu_fuses_between_int8_layers():
    result = optimized(conv(int8_scale_term=102), layer("ReLU"), conv(int8_scale_term=2))
    assert result == "Convolution Convolution"


@pytest.mark.parametrize("order", [("x", "."), (".", "x")])
def test_gates_are_recognised(order):
    assert optimized(layer("Sigmoid"), binary("MUL", *order)) == "Swish"
    assert optimized(layer("HardSigmoid", alpha=0.3), binary("MUL", *order)) == "HardSwish"


def test_a_sigmoid_after_a_convolution_becomes_swish_before_it_can_fuse():
    result = optimized(conv(output="y"), layer("Sigmoid"), binary("MUL", "y", "."))
    assert result == "Convolution Swish"


def relu6_of_shifted():
    return scalar("ADD", 3), layer("Clip", min=0, max=6)


def test_hard_gates_are_recognised_from_their_parts():
    gate, sixth = binary("MUL", "x", "."), scalar("DIV", 6)
    assert optimized(*relu6_of_shifted(), sixth.copy()) == "HardSigmoid"
    assert optimized(*relu6_of_shifted(), sixth.copy(), gate.copy()) == "HardSwish"
    assert optimized(*relu6_of_shifted(), gate.copy(), scalar("MUL", 1 / 6)) == "HardSwish"
    assert optimized(*relu6_of_shifted(), gate.copy()) == "HardSwish BinaryOp"


def test_look_alikes_are_not_gates():
    assert "Swish" not in optimized(layer("TanH"), layer("Sigmoid"), binary("MUL", "x", "."))
    assert "Swish" not in optimized(layer("Sigmoid"), binary("ADD", "x", "."))
    assert "Swish" not in optimized(layer("Sigmoid", output="y"), binary("MUL", "x", "y"), keep="y")
    assert "Hard" not in optimized(*relu6_of_shifted(), scalar("DIV", 5))
    assert "Hard" not in optimized(scalar("RSUB", 3), layer("Clip", min=0, max=6), scalar("DIV", 6))
    assert "Hard" not in optimized(scalar("ADD", 3), layer("Clip", min=1, max=6), scalar("DIV", 6))
