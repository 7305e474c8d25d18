import numpy as np
import pytest

from ncnnq.quant import open_samples
from ncnnq.quant.analysis.histogram import BINS, Histogram
from ncnnq.quant.calibration.collect import collect as collect_statistics
from ncnnq.quant.plan.decisions import plannable_layers
from ncnnq.runtime import ModelError
from ncnnq.runtime.layers.elementwise import Unary, UnaryOp
from support.graphs import graph_of, noise
from support.pipeline import arrays, conv, layer_named, small_model


def histogram_of(*blobs, start=None):
    histogram = start or Histogram()
    for blob in blobs:
        histogram.add(blob)
    return histogram


def collect(graph, data):
    return collect_statistics(
        graph, plannable_layers(graph), open_samples(data, graph), 1
    ).histograms


@pytest.mark.parametrize("seed", range(8))
def test_counts_are_exact_in_any_order_and_grouping(seed):
    rng = np.random.default_rng(seed)
    sizes = 10.0 ** (rng.uniform(-4, 4, 6) + rng.uniform(-25, 25))
    blobs = [np.maximum(noise((3, 5, 7), n), -0.0) * np.float32(x) for n, x in enumerate(sizes)]
    blobs.append(np.zeros(4, np.float32))
    merged = histogram_of(*blobs[:3])
    merged.merge(histogram_of(*blobs[:2:-1]))
    values = np.abs(np.concatenate([blob.ravel() for blob in blobs]), dtype=np.float64)
    expected = np.histogram(values[values > 0], BINS, (0, BINS * merged.bin_width))[0]
    for histogram in (merged, histogram_of(*blobs), histogram_of(*blobs[::-1])):
        np.testing.assert_array_equal(histogram.counts, expected)
        assert (histogram.peak, histogram.total) == (values.max(), values.size)


@pytest.mark.parametrize("size", [1e-44, 1e-30, 1.0, 3e38])
def test_the_ends_of_float32(size):
    blob = np.float32([size, -size / 2, 0])
    for start in (Histogram(), Histogram.aligned_to(float(blob[0]))):
        assert histogram_of(blob, start=start).rebinned(2048).sum() == pytest.approx(2)


def test_aligned_bins_rebin_exactly():
    blob = noise(500)
    peak = float(np.abs(blob).max())
    counts = histogram_of(blob, start=Histogram.aligned_to(peak)).rebinned(2048)
    np.testing.assert_allclose(counts, np.histogram(np.abs(blob), 2048, (0, peak))[0], atol=0.01)


def test_the_share_clipped_counts_zeros_too():
    assert histogram_of(np.float32([0, 1, -2, 3])).share_above(1.5) == 0.5


def test_siblings_share_a_histogram():
    graph = graph_of(conv("a", "data", 3, 4), conv("b", "data", 3, 4)).with_splits()
    histograms = collect(graph, arrays(2))
    assert histograms["a"] is histograms["b"]
    assert histograms["a"].peak == np.abs(arrays(2)).max()


def test_a_nan_names_the_layer_and_the_sample():
    graph = graph_of(
        UnaryOp("root", ["data"], ["root"], op_type=Unary.SQRT), conv("a", "root", 3, 4)
    )
    with pytest.raises(ModelError, match=r"sample 1: layer root \(UnaryOp\): it gives NaN"):
        collect(graph, [np.abs(arrays(1)[0]), arrays(1)[0]])
    with pytest.raises(ModelError, match="sample 0: the data for input data holds infinity"):
        collect(small_model(), [arrays(1)[0] * np.inf])


def test_faults_in_the_last_layer_are_seen():
    graph = small_model()
    with pytest.raises(ModelError, match="sample 0: layer fc"):
        collect(graph, arrays(1, (3, 9, 9)))
    layer_named(graph, "fc").weights["weight"][2, 2] = np.nan
    with pytest.raises(ModelError, match=r"sample 0: layer fc .* NaN"):
        collect(graph, arrays(1))
