"""Whatever traces gives what NumPy gives."""

import numpy as np
import pytest

from ncnnq.runtime.compiler.nodes import Untraceable
from ncnnq.runtime.layers.primitives import convolve, pool, quantize, scan
from support.graphs import noise
from support.tracing import check_compiled, compile_function, every_target, run_compiled


@every_target
@pytest.mark.parametrize(
    ("function", "values"),
    [
        (np.exp, np.linspace(-87, 88, 999)),
        (np.log, np.geomspace(1e-37, 1e38, 999)),
        (np.log, np.linspace(0.9, 1.1, 99)),
        (np.log, [0, -1, np.inf, 1]),
        (np.tanh, np.sinh(np.linspace(-6, 6, 999))),
        (np.tanh, np.geomspace(1e-20, 1, 99)),
        *((f, np.arange(-9, 9, 0.25) ** 7) for f in (np.floor, np.ceil, np.trunc, np.sign)),
        (np.rint, np.arange(-9, 9, 0.25)),
    ],
)
def test_functions_are_accurate_to_the_last_digits(target, function, values):
    x = np.float32(values)
    with np.errstate(all="ignore"):
        expected = function(x.astype(np.float64))
    np.testing.assert_allclose(run_compiled(function, x, target=target)[0], expected, rtol=1e-6)


def test_a_border_of_no_width():
    check_compiled(lambda x: np.pad(x, 0), noise((1, 1)))


def test_a_nan_survives_activations():
    (result,) = run_compiled(lambda x: np.clip(x, 0.0, 6.0), np.float32([np.nan, 7]))
    np.testing.assert_array_equal(result, [np.nan, 6])


def _random_step(rng, x, earlier):
    """One of the things that layers do, with seeded arguments. It works on arrays and Tensors."""
    axis = int(rng.integers(x.ndim))
    size = x.shape[axis]
    match rng.integers(13):
        case 0:
            return x.transpose(rng.permutation(x.ndim).tolist())
        case 1:
            cut = slice(int(rng.integers(size)), None, int(rng.choice([1, 1, 2, 3, 5, -1])))
            return x[(slice(None),) * axis + (cut,)]
        case 2:
            return np.take(x, rng.integers(size, size=size + 2), axis)
        case 3:
            return np.concatenate([x, np.abs(x)[..., ::-1] if rng.integers(2) else x * 2.0], axis)
        case 4:
            return np.pad(x, rng.integers(3, size=(x.ndim, 2)), constant_values=rng.normal())
        case 5:
            reduce = [x.mean, x.max, x.min][rng.integers(3)]
            return x - reduce(axis=tuple({axis, int(rng.integers(x.ndim))}), keepdims=True)
        case 6:
            shape = [n if rng.integers(2) else 1 for n in x.shape]
            return x * rng.normal(size=shape).astype(np.float32)
        case 7:
            factor = next(n for n in (4, 3, 2, 1) if size % n == 0)
            split = x.reshape(*x.shape[:axis], factor, -1, *x.shape[axis + 1 :])
            return split.swapaxes(axis, axis + 1).reshape(x.shape)
        case 8:
            groups = next(n for n in (2, 3, 1) if size % n == 0)
            return np.take(x, np.arange(size).reshape(groups, -1).T.ravel(), axis)
        case 9:
            return x + next(other for other in earlier if other.shape == x.shape)
        case 10:
            weight = rng.normal(size=(int(rng.choice([3, 16, 40])), len(x), 1, 1)) / len(x) ** 0.5
            return convolve(x, weight.astype(np.float32), (1, 1), (1, 1))
        case 11:
            return pool(np.pad(x, ((0, 0), (1, 0), (0, 1))), (2, 2), (1, 1), "max")
    return np.where(x > 0.0, x, x * 0.5)


@pytest.mark.parametrize("seed", range(60))
def test_random_array_programs(seed):
    def program(x):
        rng, values = np.random.default_rng(seed), [x]
        for _ in range(6):
            values.append(_random_step(rng, values[-1], values))
        return [values[-1], values[rng.integers(len(values))]]

    shape = np.random.default_rng(seed).choice([1, 2, 3, 6, 8, 18, 33], 3)
    check_compiled(program, noise(shape, seed), tolerance=1e-4)


@every_target
@pytest.mark.parametrize("shape", [(3, 9, 40), (2, 1, 7), (20, 5, 37), (6, 33, 2), (1, 1, 1)])
def test_quantized_copies(target, shape):
    def moves(x):
        q = quantize(x, 30.0)
        last = q.transpose(1, 2, 0)
        return [last, np.pad(last, 1, constant_values=-5), np.concatenate([q[:1], q[::-1, ::-1]])]

    check_compiled(moves, noise(shape), target=target)


@every_target
@pytest.mark.parametrize("cell", [2, 3, 4])
def test_short_runs_move_together(target, cell):
    def moves(x):
        blocks = x.reshape(3, 6, cell, 7, cell).transpose(1, 3, 0, 2, 4)
        rows = x.reshape(18, 7 * cell, cell)
        return [blocks, rows.swapaxes(0, 1), quantize(rows, 30.0).swapaxes(0, 1)]

    check_compiled(moves, noise((3, 6 * cell, 7 * cell)), target=target)


def test_a_scan_is_traced_once_for_any_length():
    def smooth(x):
        return scan(x[::-1], x[0], lambda row, state: np.tanh(row + state - state.mean())).T

    check_compiled(smooth, noise((9, 20)))
    short, long = (compile_function(smooth, noise((n, 20))).kernel_names for n in (9, 900))
    assert short == long


def test_a_residual_block_is_one_kernel_per_convolution():
    weight, steps = np.ones((16, 16, 1, 1), np.int8), noise((16, 1, 1))

    def layer(x):
        return convolve(quantize(x, 9.0), weight, (1, 1), (1, 1)).astype(np.float32) * steps

    def block(x):
        first = np.maximum(layer(x), 0.0)
        return layer(layer(first) + first)

    kernels = compile_function(block, noise((16, 8, 8))).kernel_names
    assert kernels[kernels.index("Gemm") :] == ["Gemm"] * 3 + ["Transpose"]


@pytest.mark.parametrize("function", [np.sin, np.sort, np.asarray, bool, lambda x: x.argmax()])
def test_what_needs_values_does_not_trace(function):
    with pytest.raises(Untraceable):
        compile_function(function, noise((3,)))
