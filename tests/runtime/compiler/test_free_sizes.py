"""One trace serves many sizes, and gives the very bits that a trace of each size gives."""

import numpy as np
import pytest

from ncnnq.runtime import ModelError, Net
from ncnnq.runtime.compiler.sizes import Recording, per_size
from ncnnq.runtime.compiler.trace import CompiledLayers
from ncnnq.runtime.layer import Layer, layer_type
from support.graphs import graph_of, noise
from support.random_graphs import Grower


def layer(kind, inputs, output, **params):
    return layer_type(kind)(output, inputs.split(), [output], **params)


def convolution(x, output, channels, count, kernel, kind="Convolution", **params):
    size = count * channels * kernel**2 // params.get("group", 1)
    params |= {"num_output": count, "kernel_w": kernel, "weight_data_size": size}
    return layer(kind, x, output, **params)


def encoder(int8):
    attention = {"embed_dim": 16, "num_heads": 2, "weight_data_size": 256, "kdim": 16, "vdim": 16}
    linear = {"constantB": 1, "transB": 1, "constantN": 24, "constantK": 16}
    graph = graph_of(
        layer("MemoryData", "", "table", w=16, h=128),
        layer("Crop", "table in", "positions"),
        layer("BinaryOp", "in positions", "sum"),
        layer("MultiHeadAttention", "sum", "mixed", **attention),
        layer("LayerNorm", "mixed", "normal", affine_size=16),
        layer("Gemm", "normal", "out", **linear),
    )
    if int8:
        products = (x for x in graph if x.name in ("mixed", "out"))
        int8 = {x.name: x.to_int8(x.weight_scales()) for x in products}
        return type(graph)([int8.get(x.name, x) for x in graph])
    return graph


def line_reader():
    return graph_of(
        convolution("in", "a", 3, 8, 3, stride_w=2, pad_left=1, activation_type=1),
        convolution("a", "b", 8, 8, 3, "ConvolutionDepthWise", group=8, pad_left=1),
        layer("Pooling", "b", "c", pooling_type=1, kernel_w=2, stride_w=2, pad_mode=1),
        layer("Reshape", "c", "d", w=-1, h=16),
        layer("Permute", "d", "e", order_type=1),
        layer("GRU", "e", "out", num_output=8, weight_data_size=3 * 8 * 16),
    )


def pyramid():
    return graph_of(
        convolution("in", "a", 3, 8, 3, stride_w=2, pad_left=1),
        layer("Interp", "a", "b", resize_type=1, height_scale=2.0, width_scale=2.0),
        layer("Concat", "b in", "c"),
        convolution("c", "out", 11, 4, 1),
    )


@pytest.fixture
def traces(monkeypatch):
    made, compile_layers = [], CompiledLayers._compile

    def counted(self, signatures):
        made.append(signatures)
        return compile_layers(self, signatures)

    monkeypatch.setattr(CompiledLayers, "_compile", counted)
    return made


def check_same_as_fresh(net, x):
    try:
        expected = Net(net.graph, threads=1).run({"in": x})
    except ModelError:
        with pytest.raises(ModelError):
            net.run({"in": x})
        return
    for name, actual in net.run({"in": x}).items():
        np.testing.assert_array_equal(actual, expected[name], strict=True)


@pytest.mark.parametrize(
    ("graph", "shape"),
    [
        (encoder(int8=False), lambda n: (n, 16)),
        (encoder(int8=True), lambda n: (n, 16)),
        (line_reader(), lambda n: (3, 8, 4 * n + n % 3)),
        (pyramid(), lambda n: (3, 2 * n, 300 - 2 * n)),
    ],
    ids=["encoder", "int8 encoder", "line reader", "pyramid"],
)
def test_new_lengths_are_not_traced(traces, graph, shape):
    net = Net(graph, threads=2)
    for length in range(99, 9, -1):
        net.run({"in": noise(shape(length))})
    assert len(traces) <= 3
    for length in (41, 70, 99, 127, 129, 32, 17, 16, 10, 8, 5, 1):
        check_same_as_fresh(net, noise(shape(length)))


def test_a_length_may_pass_the_other_sizes_of_a_reshape(traces):
    net = Net(graph_of(layer("Reshape", "in", "out", w=32, h=12, c=-1)), threads=1)
    for length in (20, 21, 5, 12, 13, 32, 33, 400):
        x = noise((length, 384))
        np.testing.assert_array_equal(net.run({"in": x})["out"], x.reshape(length, 12, 32))
    assert len(traces) == 2


def check_random_graph(seed):
    grower = Grower(seed)
    net, (channels, height, width) = Net(grower.grow(4), threads=1), grower.blobs["in"].shape
    for taller, wider in [(0, 0), (0, 12), (0, 24), (0, 25), (0, 36), (4, 28), (5, 31), (0, 1)]:
        check_same_as_fresh(net, noise((channels, height + taller, width + wider)))


@pytest.mark.parametrize("seed", range(8))
def test_random_graphs(seed):
    check_random_graph(seed)


class Ramp(Layer):
    traced = True

    def forward(self, x):
        return x + np.arange(x.shape[0], dtype=np.float32) * isinstance(x.shape[0], int)


def test_a_layer_that_needs_the_size_gets_it():
    net = Net(graph_of(Ramp("ramp", ["in"], ["out"])), threads=1)
    for size in range(20, 40):
        assert net.run({"in": np.ones(size)})["out"].tolist() == list(range(1, size + 1))


def test_a_recording_holds_for_the_sizes_that_take_its_path():
    recording = Recording([10])
    (size,) = recording.inputs
    half = size // 2 if size > 4 else 0
    digits = per_size(lambda number: len(str(number)))(size)
    assert recording.replay([1000]).of((half, (digits, 7))) == (500, (4, 7))
    assert recording.replay([4]) is None
    range(half)
    assert recording.replay([11]).of(half) == 5
    assert recording.replay([12]) is None
