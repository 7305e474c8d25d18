"""A model that runs in bands of rows gives the very bits that it gives whole."""

import numpy as np
import pytest

from ncnnq.runtime import Net
from ncnnq.runtime.compiler import banding
from ncnnq.runtime.layers.activations import swish
from ncnnq.runtime.layers.primitives import convolve, pool, quantize
from support.graphs import noise
from support.random_graphs import Grower
from support.tracing import compile_function


def cut_small_blobs(monkeypatch):
    for name, value in (("_LARGE_BYTES", 0), ("_BAND_BYTES", 1), ("_ROWS_PER_SHARED_ROW", 1)):
        monkeypatch.setattr(banding, name, value)


def random_layer(rng, x, earlier):
    channels, (taps, stride, gap) = len(x), rng.choice([(3, 1, 1), (3, 2, 1), (5, 1, 1), (2, 1, 2)])
    padded = np.pad(x, ((0, 0), rng.integers(3, size=2), (2, 2)), constant_values=-0.5)
    window = (int(stride),) * 2, (int(gap),) * 2

    def weights(*shape):
        return rng.integers(-9, 9, shape, np.int8)

    match rng.integers(7):
        case 0:
            return swish(convolve(x, weights(20, channels, 1, 1) / np.float32(9), (1, 1), (1, 1)))
        case 1:
            filters = weights(channels, 1, taps, taps) / np.float32(9)
            return np.maximum(convolve(padded, filters, *window, channels), 0.0)
        case 2:
            sums = convolve(quantize(padded, 9.0), weights(17, channels, taps, taps), *window)
            return sums.astype(np.float32) * 0.002
        case 3:
            return pool(padded, (int(taps),) * 2, window[0], "max")
        case 4:
            return np.concatenate([x, next(y for y in earlier if y.shape[1:] == x.shape[1:])])
        case 5:
            return x * rng.normal(size=(1, *x.shape[1:])).astype(np.float32)
    return x + next(y for y in earlier if y.shape == x.shape)


def test_random_programs(monkeypatch):
    banded = 0
    for seed in range(25):

        def program(x, seed=seed):
            rng, values = np.random.default_rng(seed), [x]
            for _ in range(6):
                values.append(random_layer(rng, values[-1], values))
            return [values[-1], values[rng.integers(len(values))]]

        x = noise((8, 91, 12), seed)
        whole = compile_function(program, x)
        with monkeypatch.context() as patch:
            cut_small_blobs(patch)
            in_bands = compile_function(program, x)
        banded += len(in_bands.kernel_names) > len(whole.kernel_names)
        for actual, expected in zip(in_bands.run([x], 2), whole.run([x], 1), strict=True):
            np.testing.assert_array_equal(actual, expected)
    assert banded > 15


@pytest.mark.parametrize("seed", range(8))
def test_random_graphs(monkeypatch, seed):
    grower = Grower(seed)
    graph, (channels, height, width) = grower.grow(6), grower.blobs["in"].shape
    inputs = {"in": noise((channels, height, width))}
    expected = Net(graph, threads=1).run(inputs)
    cut_small_blobs(monkeypatch)
    monkeypatch.setattr(banding, "_FEWEST_ROWS", 2)
    for name, actual in Net(graph, threads=1).run(inputs).items():
        np.testing.assert_array_equal(actual, expected[name])


def test_the_expanded_blobs_of_a_large_picture_never_exist_whole():
    def block(x):
        wide = np.pad(convolve(x, noise((96, 8, 1, 1)), (1, 1), (1, 1)), ((0, 0), (1, 1), (1, 1)))
        filtered = convolve(wide, noise((96, 1, 3, 3)), (1, 1), (1, 1), 96)
        return convolve(filtered, noise((8, 96, 1, 1)), (1, 1), (1, 1))

    executable = compile_function(block, noise((8, 256, 256)))
    assert executable._sized.arena_bytes < 4 * 96 * 256 * 256 / 2
