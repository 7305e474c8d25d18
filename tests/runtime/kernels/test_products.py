"""Convolution kernels against NumPy's integer arithmetic, on every target that this CPU runs."""

import itertools

import numpy as np
import pytest

from ncnnq.runtime.compiler import lower_anchors
from ncnnq.runtime.kernels.gemm import Gemm
from ncnnq.runtime.kernels.target import TARGETS, host_targets
from ncnnq.runtime.kernels.winograd_transforms import VARIANTS
from ncnnq.runtime.layers.activations import hard_swish, swish
from ncnnq.runtime.layers.blocks import BlockFormat, BlockMatrix, pack
from ncnnq.runtime.layers.primitives import convolve, convolve_transposed, matmul, pool, quantize
from support.graphs import noise
from support.tracing import check_compiled, compile_function, every_target, run_compiled


def integer_convolution(x, weight, stride, dilation, groups):
    """The definition, in int64, sharing nothing with the product."""
    x, weight = x.astype(np.int64), weight.astype(np.int64)
    outputs, channels, *kernel = weight.shape
    height, width = (
        (size - gap * (taps - 1) - 1) // step + 1
        for size, taps, step, gap in zip(x.shape[1:], kernel, stride, dilation, strict=True)
    )
    sums = np.zeros((groups, outputs // groups, height, width), np.int64)
    for row, column in itertools.product(*map(range, kernel)):
        patch = x[:, row * dilation[0] :: stride[0], column * dilation[1] :: stride[1]]
        patch = patch[:, :height, :width].reshape(groups, channels, height, width)
        taps = weight[:, :, row, column].reshape(groups, -1, channels)
        sums += np.einsum("goc,gchw->gohw", taps, patch)
    return sums.reshape(outputs, height, width)


# channels, outputs, kernel, stride, dilation, groups, height, width
SHAPES = [
    (3, 16, (3, 3), (2, 2), (1, 1), 1, 11, 13),
    (1, 1, (1, 1), (1, 1), (1, 1), 1, 1, 1),
    (37, 45, (1, 1), (1, 1), (1, 1), 1, 1, 1),
    (17, 65, (1, 1), (1, 1), (1, 1), 1, 5, 7),
    (64, 24, (3, 3), (1, 1), (1, 1), 1, 9, 10),
    (64, 64, (3, 3), (1, 1), (1, 1), 1, 27, 21),
    (35, 41, (3, 3), (1, 1), (1, 1), 1, 30, 33),
    (6, 5, (2, 3), (1, 2), (2, 3), 1, 9, 14),
    (12, 40, (3, 1), (1, 1), (1, 1), 2, 6, 5),
    (4, 8, (3, 3), (1, 1), (1, 1), 4, 5, 6),
    (24, 24, (3, 3), (1, 1), (1, 1), 24, 6, 19),
    (37, 37, (5, 5), (2, 2), (1, 1), 37, 9, 21),
    (3, 3, (3, 2), (1, 3), (2, 2), 3, 8, 9),
]


def _operands(shape, values):
    channels, outputs, kernel, _, _, groups, height, width = shape
    rng = np.random.default_rng(channels)
    sizes = (channels, height, width), (outputs, channels // groups, *kernel)
    return [
        rng.choice(np.array(choices, np.int8), size)
        for choices, size in zip(values, sizes, strict=True)
    ]


FULL = range(-127, 128)


@every_target
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_int32_sums_are_exact(target, shape):
    geometry = shape[3:6]
    for values in [
        (FULL, FULL),
        (FULL, range(-64, 65)),
        ([127], [127]),
        ([-127], [127]),
        ([127], [-64]),
        ([-127, 127], [-127, 127]),
    ]:
        x, weight = _operands(shape, values)
        signed, rectified = run_compiled(
            lambda x, weight=weight: [
                convolve(x, weight, *geometry),
                convolve(np.maximum(x, 0), weight, *geometry),
            ],
            x,
            target=target,
        )
        assert signed.dtype == np.int32
        np.testing.assert_array_equal(signed, integer_convolution(x, weight, *geometry))
        np.testing.assert_array_equal(rectified, integer_convolution(x.clip(0), weight, *geometry))


@every_target
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_float_convolution(target, shape):
    x, weight = (a.astype(np.float32) / 64 for a in _operands(shape, (FULL, FULL)))
    check_compiled(lambda x: convolve(x, weight, *shape[3:6]), x, target=target, tolerance=1e-4)


@every_target
def test_sums_too_large_for_winograd_are_exact(target):
    x, weight = np.full((256, 26, 26), 127, np.int8), np.full((64, 256, 3, 3), 127, np.int8)
    (sums,) = run_compiled(lambda x: convolve(x, weight, (1, 1), (1, 1)), x, target=target)
    assert (sums == 127 * 127 * 256 * 9).all()


GATES = {
    "swish": swish,
    "hard swish": lambda x: hard_swish(x, 1 / 6, 0.5),
    "scaled sum": lambda x: (swish(x) + swish(x * 0.9)) * np.float32([[[0.25]], [[0.5]]] * 32),
    "pooled": lambda x: pool(
        np.pad(swish(x), ((0, 0), (1, 1), (1, 1)), constant_values=-3e38), (3, 3), (1, 1), "max"
    ),
    "padded": lambda x: np.pad(swish(x), ((0, 0), (1, 1), (1, 1)), constant_values=-1.0),
    "unbounded": lambda x: x,
}


@pytest.mark.parametrize("gate", GATES.values(), ids=GATES)
@pytest.mark.parametrize(("kernel", "dilation"), [(1, 1), (2, 1), (2, 2)])
def test_signed_bytes_are_exact_with_a_few_large_pairs(gate, kernel, dilation):
    if TARGETS["avx2"] not in host_targets():
        pytest.skip("this CPU has no AVX2")
    rng = np.random.default_rng(kernel)
    # Where each gate is lowest, and far into both ends.
    x = rng.choice(np.float32([-1.2785, -1.5, -50, 50]), (64, 7, 9))
    x[:, :3, :4], x[:, 4:, 5:] = 50, -1.2785
    weight = rng.integers(-64, 65, (24, 64, kernel, kernel), np.int8)
    weight[3, 10:12, -1, -1], weight[20, 60:, 0, 0] = 127, -127
    geometry = (1, 1), (dilation, dilation)

    def function(x):
        return convolve(quantize(gate(x), 40.0), weight, *geometry)

    executable = compile_function(function, x, target=TARGETS["avx2"])
    kernel = next(step.kernel for step in executable._steps if isinstance(step.kernel, Gemm))
    assert kernel.dot in ("bytes", "paired")
    assert kernel.has_extra_steps
    with np.errstate(over="ignore"):
        expected = integer_convolution(quantize(gate(x), 40.0), weight, *geometry, 1)
    np.testing.assert_array_equal(executable.run([x], 1)[0], expected)


@every_target
@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(("channels", "kernel"), [(8, 1), (68, 1), (21, 2)])
def test_steps_are_paired_up_to_the_edge_of_int16(target, sign, channels, kernel):
    """Four weights of 258 in all fit with inputs of 127. One more does not."""
    rng = np.random.default_rng(channels)
    weight = np.full((40, channels, kernel, kernel), 64, np.int8)
    weight[:, ::2] = 65
    weight.flat[rng.integers(weight.size, size=6)] = 66
    weight *= sign
    x = np.full((channels, 5, 6), 127, np.int8)
    (sums,) = run_compiled(
        lambda x: convolve(np.maximum(x, 0), weight, (1, 1), (1, 1)), x, target=target
    )
    np.testing.assert_array_equal(sums, integer_convolution(x, weight, (1, 1), (1, 1), 1))


@every_target
@pytest.mark.parametrize(("height", "width", "border"), [(13, 31, 0), (9, 24, 1), (4, 199, 1)])
def test_tiles_that_stay_in_rows(target, height, width, border):
    weight, bias = noise((24, 5, 1, 1), 1), noise((24, 1, 1), 2)

    def function(x):
        y = np.maximum(convolve(x, weight, (1, 1), (1, 1)) + bias, 0.0)
        return np.pad(y, ((0, 0), (border, border), (border, border))).transpose(1, 2, 0)

    x = noise((5, height, width))
    steps = compile_function(function, x, target=target)._steps
    assert any(getattr(step.kernel, "stays_in_rows", False) for step in steps)
    check_compiled(function, x, target=target)


@every_target
def test_the_floats_around_each_tie_round_as_in_c(target):
    ties = np.arange(-130, 130, dtype=np.float32) + 0.5
    x = (ties.view(np.int32) + np.arange(-3, 4, dtype=np.int32)[:, None]).view(np.float32)
    expected = np.trunc(x + np.copysign(0.5, x.astype(np.float64))).clip(-127, 127)
    (actual,) = run_compiled(lambda x: quantize(x, 1.0), x, target=target)
    np.testing.assert_array_equal(actual, expected)
    np.testing.assert_array_equal(quantize(x, 1.0), expected)


@every_target
def test_rounding_is_half_away_from_zero(target):
    x = np.float32(
        [0.5, 1.5, 2.5, -0.5, -1.5, -2.5, 0.49999997, 126.5, 127.5, -128, 1e30, -1e30, 0]
    )
    expected = [1, 2, 3, -1, -2, -3, 0, 127, 127, -127, 127, -127, 0]
    signed, rectified = run_compiled(
        lambda x: [quantize(x, 1.0), quantize(np.maximum(x, 0.0), 1.0)], x, target=target
    )
    assert quantize(x, 1.0).tolist() == signed.tolist() == expected
    assert rectified.tolist() == [max(value, 0) for value in expected]


@every_target
@pytest.mark.parametrize(
    ("left", "right"),
    [((7, 5), (5, 3)), ((3, 9, 33), (3, 33, 70)), ((5,), (2, 5, 17)), ((2, 1, 4, 6), (3, 6, 1))],
)
def test_products_of_two_blobs(target, left, right):
    def both(a, b):
        # Inputs that cannot be negative take another kernel.
        sums = [matmul(quantize(x, 50.0), quantize(b, 60.0)) for x in (a, np.abs(a))]
        return [matmul(a, b), *sums]

    check_compiled(both, noise(left), noise(right, 1), target=target)


@every_target
@pytest.mark.parametrize(
    ("bits", "tokens", "width"), [(4, 1, 70), (6, 3, 64), (8, 4, 20), (4, 5, 70)]
)
def test_products_with_weights_in_blocks(target, bits, tokens, width):
    rng, form = np.random.default_rng(bits), BlockFormat(bits, 32)
    levels = rng.integers(-form.top_level, form.top_level + 1, (37, width), np.int8)
    scales = rng.uniform(1, 9, form.scale_shape(levels.shape)).astype(np.float32)
    matrix, x = BlockMatrix(form, width, pack(levels, bits), scales), noise((tokens, width))
    expected = x @ (levels / np.repeat(scales, 32, axis=1)[:, :width].astype(float)).T
    for actual in (matrix.times(x), *run_compiled(matrix.times, x, target=target)):
        np.testing.assert_allclose(actual, expected, 0, 1e-5 * np.abs(expected).max())


@every_target
@pytest.mark.parametrize("channels", [1, 5, 70])
def test_pooling(target, channels):
    def pools(x):
        padded = np.pad(x, ((0, 0), (1, 1), (1, 2)), constant_values=-3e38)
        largest = pool(padded, (3, 3), (2, 2), "max")
        weight = np.ones((4, channels, 1, 1), np.int8)
        quantized = quantize(pool(x, (2, 2), (1, 1), "max"), 40.0)
        return [
            largest,
            pool(x, (2, 5), (1, 2), "sum"),
            convolve(quantized, weight, (1, 1), (1, 1)),
        ]

    check_compiled(pools, noise((channels, 9, 20)), target=target)


@pytest.mark.parametrize(
    ("kernel", "stride", "dilation", "groups"),
    [((4, 4), (2, 2), (1, 1), 1), ((2, 2), (2, 2), (1, 1), 6), ((3, 2), (2, 3), (2, 1), 2)],
)
def test_transposed_convolution(kernel, stride, dilation, groups):
    weight = noise((6, 6 // groups, *kernel), 1)
    check_compiled(
        lambda x: convolve_transposed(x, weight, stride, dilation, groups), noise((6, 5, 7))
    )


@every_target
@pytest.mark.parametrize("tiling", VARIANTS, ids=str)
@pytest.mark.parametrize(("channels", "outputs", "side"), [(1, 3, 6), (35, 70, 13), (64, 16, 40)])
def test_winograd(monkeypatch, target, tiling, channels, outputs, side):
    monkeypatch.setattr(lower_anchors, "choose_tiling", lambda *_: tiling)
    stride, side = (tiling.stride,) * 2, side * tiling.stride
    shape = (channels, outputs, (3, 3), stride, (1, 1), 1, side, side + 3)
    for values in [(FULL, FULL), ([127], [-127]), ([-127, 127], [-127, 127])]:
        x, weight = _operands(shape, values)
        expected = integer_convolution(x, weight, *shape[3:6])
        floats = weight.astype(np.float32)
        exact, rounded = run_compiled(
            lambda x, weight=weight, floats=floats: [
                convolve(x, weight, stride, (1, 1)),
                convolve(x.astype(np.float32), floats, stride, (1, 1)),
            ],
            x,
            target=target,
        )
        np.testing.assert_array_equal(exact, expected)
        np.testing.assert_allclose(rounded, expected, 0, 2e-5 * np.abs(expected).max())


def test_a_scale_after_a_concatenation_needs_no_pass():
    weights = [noise((count, 16, 1, 1), count) for count in (16, 24)]
    gains, last = noise((40, 1, 1)), np.ones((8, 40, 1, 1), np.int8)

    def function(x):
        # Whole numbers keep the floats exact.
        parts = [convolve(x, np.rint(weight), (1, 1), (1, 1)) for weight in weights]
        return convolve(quantize(np.concatenate(parts) * gains + 0.25, 9.0), last, (1, 1), (1, 1))

    x = np.rint(noise((16, 6, 7)))
    check_compiled(function, x)
    assert set(compile_function(function, x).kernel_names) == {"Transpose", "Gemm"}
