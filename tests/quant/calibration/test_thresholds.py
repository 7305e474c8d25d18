import numpy as np
import pytest

from ncnnq.quant.analysis.histogram import Histogram
from ncnnq.quant.calibration.thresholds import THRESHOLDS, kl, mse, percentile
from ncnnq.runtime.layers.primitives import quantize

RNG = np.random.default_rng(0)
BLOBS = {
    "gaussian": RNG.standard_normal(50000),
    "heavy tail": RNG.standard_t(3, 50000),
    "spikes": RNG.binomial(4000, 0.5, 50000) % 300 * 0.37,
    "few": RNG.exponential(1, 300),
}


def histogram_of(values):
    histogram = Histogram()
    histogram.add(np.float32(values))
    return histogram


def plain_divergence(shares, cut):
    """The definition, with each bin cut into 128 parts so that the levels are whole."""
    p = shares[:cut] + 1e-4
    p[-1] += shares[cut:].sum()
    levels = np.repeat(shares[:cut], 128).reshape(128, cut).mean(axis=1)
    q = np.repeat(levels, cut).reshape(cut, 128).mean(axis=1) + 1e-4
    return np.sum(p * np.log(p / q))


@pytest.mark.parametrize("name", BLOBS)
def test_kl_finds_the_least_divergence(name):
    histogram = histogram_of(BLOBS[name])
    shares = histogram.rebinned(2048) / histogram.counts.sum()
    best = int(kl(histogram) / histogram.peak * 2048)
    rivals = [cut for cut in (*range(128, 2048, 7), best - 1, best + 1) if 128 <= cut < 2048]
    assert plain_divergence(shares, best) <= min(plain_divergence(shares, cut) for cut in rivals)


@pytest.mark.parametrize("name", ["gaussian", "heavy tail"])
def test_mse_is_near_the_best_real_error(name):
    values = np.float32(BLOBS[name])

    def error(threshold):
        return np.square(quantize(values, 127 / threshold) * (threshold / 127) - values).sum()

    best = min(map(error, np.linspace(0.2, 1, 40) * np.abs(values).max()))
    assert error(mse(histogram_of(values))) < 1.02 * best


def test_kl_does_not_clip_a_few_constants():
    assert kl(histogram_of(np.repeat([0.02, 0.11, 0.13, 0.25], 100))) == 0.25


def test_percentile():
    expected = np.percentile(np.abs(BLOBS["gaussian"]), 99.99, method="inverted_cdf")
    assert percentile(histogram_of(BLOBS["gaussian"])) == pytest.approx(expected, rel=1e-3)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("method", THRESHOLDS)
def test_constant_blobs(method):
    assert THRESHOLDS[method](histogram_of(np.zeros(9))) == 0
    for count in (1, 9):
        assert 2.9 < THRESHOLDS[method](histogram_of(np.full(count, 3))) < 7
