import multiprocessing
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from ncnnq.runtime import DataError, Layer, ModelError, Net
from ncnnq.runtime.execution.reference import evaluate
from ncnnq.runtime.formats import encode_ncnn
from ncnnq.runtime.formats.weights import encode_weights, read_weights
from ncnnq.runtime.layer import layer_type
from ncnnq.runtime.layers.convolution import Convolution
from support.graphs import graph_of, noise
from support.wheel import assert_close

X = noise((3, 40, 52))


def conv(name, source, channels, outputs):
    size = 9 * channels * outputs
    return Convolution(
        name, [source], [name], num_output=outputs, kernel_w=3, pad_left=1, weight_data_size=size
    )


class Counted(Layer):
    """It runs in NumPy, and counts how often."""

    def forward(self, x):
        self.weights["calls"][0] += 1
        return np.sort(x, axis=0)


def counted(name, source):
    return Counted(name, [source], [name], {"calls": np.zeros(1, int)})


@pytest.fixture
def graph():
    layers = conv("trunk", "x", 3, 24), conv("left", "trunk", 24, 32), conv("right", "trunk", 24, 5)
    return graph_of(*layers).with_splits()


def check(graph, results, x=X):
    for name, expected in evaluate(graph, {"x": x}, results).items():
        assert_close(results[name], expected, 1e-4)


def test_sizes_may_change_between_calls(graph):
    net = Net(graph)
    assert (net.input_names, net.output_names) == (["x"], ["left", "right"])
    for shape in [(3, 8, 8), (3, 31, 5), (3, 1, 1), (3, 64, 70), (3, 8, 8)]:
        check(graph, net.run({"x": noise(shape)}), noise(shape))


@pytest.mark.parametrize("fp16", [False, True])
def test_a_weight_that_was_packed_cannot_change_unnoticed(graph, fp16):
    loaded = graph.copy()
    read_weights(loaded, encode_weights(graph, fp16=fp16))
    Net(loaded).run({"x": X})
    weights = loaded.producer("trunk").weights
    with pytest.raises(ValueError, match="read-only"):
        weights["weight"] *= 2
    weights["weight"] = weights["weight"] * 2
    check(loaded, Net(loaded).run({"x": X}))


def test_results_do_not_depend_on_the_thread_count(graph):
    expected = Net(graph, threads=1).run({"x": X})
    for threads in (2, 3, 7):
        net = Net(graph, threads)
        for _ in range(20):
            np.testing.assert_equal(net.run({"x": X}), expected)


def test_one_net_serves_several_threads(graph):
    net = Net(graph, threads=2)
    inputs = [{"x": noise((3, 20 + n % 3, 30), n)} for n in range(60)]
    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_equal(list(pool.map(net.run, inputs)), [net.run(x) for x in inputs])


def test_batches(graph):
    net, batch = Net(graph, threads=2), noise((5, 3, 9, 9))
    singles = [net.run({"x": x}) for x in batch]
    np.testing.assert_equal(net.run([{"x": x} for x in batch]), singles)
    np.testing.assert_equal(net.run({"x": batch})["left"], [y["left"] for y in singles])


@pytest.mark.parametrize(
    "form",
    [
        np.asfortranarray,
        lambda x: x.astype(np.float64),
        lambda x: x.astype(">f4"),
        lambda x: np.repeat(x, 2, axis=2)[:, :, ::2],
        lambda x: x[::-1].copy()[::-1],
        lambda x: x.transpose(1, 2, 0).copy().transpose(2, 0, 1),
        lambda x: np.frombuffer(b"." + x.tobytes(), np.float32, offset=1).reshape(x.shape),
        np.ndarray.tolist,
    ],
)
def test_arrays_in_any_form(graph, form):
    np.testing.assert_equal(Net(graph).run({"x": form(X)}), Net(graph).run({"x": X}))


def test_inner_blobs_go_in_and_come_out(graph):
    net = Net(graph)
    results = net.run({"x": X}, ["trunk", "left", "x"])
    check(graph, results)
    np.testing.assert_equal(net.run({"trunk": results["trunk"]}, "left")["left"], results["left"])
    np.testing.assert_equal(net.peek({"x": X}, results), results)
    assert net.shapes({"x": X.shape})["right"] == (5, 40, 52)


def test_a_peeked_blob_may_be_fed_back(graph):
    net = Net(graph)
    expected = net.run({"x": X})
    np.testing.assert_equal(net.run(net.peek({"x": X}, ["trunk"])), expected)


def test_numpy_layers_run_between_compiled_ones():
    class Claims(Counted):
        traced = True

    second = Claims("c", ["b"], ["c"], {"calls": np.zeros(1, int)})
    graph = graph_of(conv("a", "x", 3, 8), counted("b", "a"), second, conv("d", "c", 8, 4))
    check(graph, Net(graph).run({"x": X}, ["a", "d"]))


def test_a_layer_that_cannot_run_blocks_only_its_own_blobs():
    graph = graph_of(conv("a", "x", 3, 8), type("Opaque", (Layer,), {})("opaque", ["x"], ["b"]))
    extractor = Net(graph).create_extractor()
    extractor.input("x", X)
    check(graph, {"a": extractor.extract("a")[1]})
    with pytest.raises(ModelError, match="layer opaque"):
        extractor.extract("b")


def test_the_extractor_is_lazy_and_runs_nothing_twice():
    trunk, idle = counted("trunk", "x"), counted("idle", "x")
    graph = graph_of(trunk, idle, conv("a", "trunk", 3, 4), conv("b", "trunk", 3, 4))
    with Net(graph).create_extractor() as extractor:
        extractor.input("x", X)
        results = {name: extractor.extract(name)[1] for name in ("a", "trunk", "b")}
    assert (trunk.weights["calls"][0], idle.weights["calls"][0]) == (1, 0)
    check(graph, results)


def test_the_calls_of_ncnn_s_wheel(graph):
    net = Net()
    assert [net.load_param(encode_ncnn(graph)[0]), net.load_model(encode_ncnn(graph)[1])] == [0, 0]
    with net.create_extractor() as extractor:
        for x in (X, -X):
            extractor.input(0, x)
            status, right = extractor.extract(graph.blob_names.index("right"))
            assert status == 0
            check(graph, {"right": right, "left": extractor.extract("left")[1]}, x)


def test_mistakes_are_named(graph):
    net = Net(graph)
    with pytest.raises(ModelError, match=r"no blob lfet \(did you mean left"):
        net.run({"x": X}, ["lfet"])
    with pytest.raises(DataError, match="no data was given for the input x"):
        net.run({})
    with pytest.raises(DataError, match="dict of arrays"):
        net.run(X)
    with pytest.raises(DataError, match="array of numbers"):
        net.run({"x": "cat.jpg"})
    net.load_param(encode_ncnn(graph)[0])
    with pytest.raises(ModelError, match="call load_model"):
        net.run({"x": X})


def test_a_huge_blob_is_refused_before_it_is_allocated():
    grow = layer_type("Padding")("grow", ["x"], ["y"], top=10**6, left=10**6)
    with pytest.raises(ModelError, match=r"layer grow.*past the limit"):
        Net(graph_of(grow)).run({"x": X})


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="no fork here")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_net_works_after_fork_and_pickling(graph):
    net = Net(graph, threads=2)
    expected = net.run({"x": X})
    np.testing.assert_equal(pickle.loads(pickle.dumps(net)).run({"x": X}), expected)

    def in_child():
        np.testing.assert_equal(net.run({"x": X}), expected)
        net.run({"x": noise((3, 7, 3))})

    child = multiprocessing.get_context("fork").Process(target=in_child)
    child.start()
    child.join(60)
    assert child.exitcode == 0
