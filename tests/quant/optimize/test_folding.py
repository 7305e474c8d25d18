import numpy as np
import pytest

from ncnnq.quant.optimize import optimize
from ncnnq.runtime.layers.geometry import SAME_UPPER
from support.optimizing import (
    CHANNELS,
    IMAGES,
    batch_norm,
    binary,
    chain,
    constant,
    conv,
    dense,
    global_pool,
    layer,
    optimized,
    scalar,
)

AFFINES = {
    "BatchNorm": lambda: [batch_norm()],
    "Scale": lambda: [layer("Scale", scale_data_size=CHANNELS, bias_term=1)],
    "Bias": lambda: [layer("Bias", bias_data_size=CHANNELS)],
    "Dropout": lambda: [layer("Dropout", scale=0.5)],
    "Power": lambda: [layer("Power", scale=2, shift=1)],
    "negation": lambda: [layer("UnaryOp", op_type=1)],
    "scalars": lambda: [scalar(op, 1.5) for op in ("MUL", "ADD", "RSUB", "DIV", "SUB")],
    "vector": lambda: [constant("k", (CHANNELS,)), binary("MUL", ".", "k")],
    "pixel": lambda: [constant("k", (CHANNELS, 1, 1)), binary("ADD", "k", ".")],
    "minuend": lambda: [constant("k", (CHANNELS,)), binary("SUB", "k", ".")],
    "divisor": lambda: [constant("k", (CHANNELS, 1, 1)), binary("DIV", ".", "k")],
    "one value": lambda: [constant("k", (1,)), binary("RDIV", "k", ".")],
}


@pytest.mark.parametrize("name", AFFINES)
@pytest.mark.parametrize(
    "kind, params",
    [
        ("Convolution", {"bias_term": 1, "pad_left": 1, "pad_value": 2}),
        ("ConvolutionDepthWise", {"group": 2}),
        ("Deconvolution", {"stride_w": 2, "output_pad_right": 1}),
        ("DeconvolutionDepthWise", {"group": CHANNELS, "bias_term": 1}),
    ],
)
def test_folding_into_the_layer_before(kind, params, name):
    assert optimized(conv(kind, kernel_w=3, **params), *AFFINES[name]()) == kind


@pytest.mark.parametrize(
    "kind, shape", [("Convolution1D", (4, 9)), ("Convolution3D", (4, 3, 4, 5))]
)
def test_folding_at_other_ranks(kind, shape):
    assert optimized(conv(kind, kernel_w=2), batch_norm(), shapes=[shape]) == kind


@pytest.mark.parametrize("name", ["BatchNorm", "Scale", "scalars", "vector"])
def test_folding_into_an_inner_product(name):
    assert optimized(global_pool(), dense(), *AFFINES[name]()) == "Pooling InnerProduct"


def test_the_rows_of_a_matrix_are_not_an_inner_products_channels():
    square = [(CHANNELS, CHANNELS)]
    assert optimized(dense(), batch_norm(), shapes=square) == "Gemm BatchNorm"
    assert optimized(batch_norm(), dense(), shapes=square) == "BatchNorm InnerProduct"


@pytest.mark.parametrize(
    "rest",
    [
        lambda: [scalar("RDIV", 2)],
        lambda: [scalar("MAX", 0.1)],
        lambda: [layer("Power", power=2)],
        lambda: [constant("k", (CHANNELS,)), binary("DIV", "k", ".")],
        lambda: [constant("k", (7,)), binary("MUL", ".", "k")],
        lambda: [constant("k", (1, 1, 7)), binary("MUL", ".", "k")],
        lambda: [constant("k", IMAGES[0]), binary("ADD", ".", "k")],
    ],
)
def test_other_arithmetic_stays(rest):
    assert len(optimized(conv(), *rest(), shapes=IMAGES[:1]).split()) == 1 + len(rest())


def test_nothing_folds_across_an_activation_or_a_blob_that_others_see():
    unfolded = "Convolution BatchNorm"
    assert optimized(conv(activation_type=1), batch_norm()) == unfolded
    assert optimized(conv(output="y"), batch_norm(), keep=["y"]) == unfolded
    shared = optimized(conv(output="y"), batch_norm(), binary("ADD", ".", "y"))
    assert shared == f"{unfolded} BinaryOp"


def test_nothing_folds_into_int8():
    int8 = conv(int8_scale_term=2)
    assert optimized(scalar("MUL", 9), int8, batch_norm()) == "BinaryOp Convolution BatchNorm"


def test_nothing_folds_that_would_not_be_finite():
    graph = chain(conv(), scalar("DIV", 0), conv(), scalar("MUL", 3e38), scalar("MUL", 3e38))
    assert all(np.isfinite(w).all() for x in optimize(graph) for w in x.weights.values())


@pytest.mark.parametrize("name", AFFINES)
@pytest.mark.parametrize("params", [{}, {"kind": "ConvolutionDepthWise", "group": 2}])
def test_folding_into_the_layer_after(name, params):
    after = conv(kernel_w=2, num_output=6, **params)
    result = optimized(conv(activation_type=1), *AFFINES[name](), after)
    assert result == f"Convolution {after.type_name}"


def test_folding_into_an_inner_product_that_flattens():
    assert optimized(batch_norm(), dense(4 * 6 * 7), shapes=IMAGES[:1]) == "InnerProduct"


def test_folding_into_several_readers_needs_all_of_them():
    def fork(second):
        return optimized(scalar("ADD", 1, output="y"), conv(), second)

    assert fork(conv(inputs=["y"])) == "Convolution Convolution"
    assert fork(layer("TanH", ["y"])) == "BinaryOp Convolution TanH"


@pytest.mark.parametrize("pad", [1, SAME_UPPER])
def test_a_border_takes_a_scale_but_no_shift(pad):
    assert optimized(scalar("MUL", 3), conv(kernel_w=3, pad_left=pad)) == "Convolution"
    for before, pad_value in ((scalar("ADD", 3), 0), (scalar("MUL", 3), 1)):
        padded = conv(kernel_w=3, pad_left=pad, pad_value=pad_value)
        assert optimized(before, padded) == "BinaryOp Convolution"


@pytest.mark.parametrize("scales", [[1, 1, 1, 50], [1e-5] * 4, [0, 1, 1, 1]])
def test_scales_that_guard_a_range_stay(scales):
    scale = layer("Scale", weights={"scale": np.float32(scales)}, scale_data_size=CHANNELS)
    assert optimized(scale, conv()) == "Scale Convolution"


def test_chains_merge():
    assert optimized(batch_norm(), *AFFINES["Scale"](), scalar("MUL", 2)) == "Scale"
    assert optimized(batch_norm(), batch_norm(), shapes=[(CHANNELS, 2, 3, 5)]) == "Scale"
    assert optimized(scalar("MUL", 2), scalar("DIV", 3)) == "BinaryOp"
    assert optimized(scalar("ADD", 2), scalar("SUB", 3)) == "BinaryOp"
    assert optimized(conv(activation_type=1), *AFFINES["scalars"]()) == "Convolution Scale"


def test_a_scalar_chain_does_not_fix_the_channel_count():
    assert optimized(*AFFINES["scalars"](), shapes=[(3, 4, 5), (2, 4, 5)]) == "BinaryOp BinaryOp"


def test_a_chain_stops_at_a_kept_blob():
    kept = optimized(scalar("MUL", 2, output="y"), scalar("MUL", 3), keep=["y"])
    assert kept == "BinaryOp BinaryOp"


def padding(**params):
    return layer("Padding", top=1, left=2, right=1, **params)


@pytest.mark.parametrize("params", [{}, {"pad_left": 1}, {"int8_scale_term": 2}])
def test_padding_folds(params):
    assert optimized(padding(), conv(kernel_w=3, stride_w=2, **params)) == "Convolution"


@pytest.mark.parametrize(
    "border, params",
    [
        ({"type": 2}, {}),
        ({"value": 1}, {}),
        ({"per_channel_pad_data_size": CHANNELS}, {}),
        ({"front": 1}, {"channels": CHANNELS + 1}),
        ({}, {"pad_left": SAME_UPPER}),
        ({}, {"pad_left": 1, "pad_value": 1}),
    ],
)
def test_other_padding_stays(border, params):
    assert optimized(padding(**border), conv(kernel_w=3, **params)) == "Padding Convolution"


@pytest.mark.parametrize("factor", [1e3, 1e-3])
def test_no_constant_is_made_that_fp16_cannot_hold(factor):
    assert optimized(scalar("MUL", factor), scalar("MUL", factor)) == "BinaryOp BinaryOp"
    assert optimized(conv(), scalar("MUL", factor**2)) == "Convolution BinaryOp"
