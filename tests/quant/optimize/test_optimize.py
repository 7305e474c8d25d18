import numpy as np
import pytest

from ncnnq.quant.optimize import PASSES, Options, optimize, optimize_and_count
from ncnnq.runtime.errors import ModelError
from ncnnq.runtime.formats import encode_ncnn, load_graph
from support.corpus import ROOT, about, model_path, ncnn_model_names, needs_corpus
from support.graphs import noise
from support.optimizing import (
    CHANNELS,
    batch_norm,
    binary,
    chain,
    checked,
    conv,
    global_pool,
    layer,
    optimized,
    scalar,
)
from support.wheel import assert_close, run_wheel


def random_block(rng, index, earlier):
    """A few layers that keep the blob's shape. Some read an earlier blob too."""
    value, other = rng.uniform(0.5, 2), str(rng.choice(earlier))
    pixel = layer("Reshape", w=1, h=1, c=CHANNELS)
    blocks = [
        [conv(bias_term=index % 2)],
        [conv(kernel_w=3, pad_left=1)],
        [conv("ConvolutionDepthWise", kernel_w=3, pad_left=1, group=CHANNELS)],
        [layer("Padding", top=1, right=1), conv(kernel_w=2)],
        [batch_norm()],
        [scalar(rng.choice(["ADD", "MUL", "RSUB", "DIV"]), value)],
        [layer(rng.choice(["ReLU", "Sigmoid", "HardSwish", "Dropout", "Noop"]))],
        [layer("Sigmoid"), binary("MUL", ".", earlier[-1])],
        [
            scalar("ADD", 3),
            layer("Clip", min=0, max=6),
            binary("MUL", other, "."),
            scalar("DIV", 6),
        ],
        [binary("ADD", ".", other)],
        [global_pool(), pixel, conv(), batch_norm(), binary("ADD", ".", other)],
    ]
    block = blocks[rng.integers(len(blocks))]
    block[-1].outputs = [f"block{index}"]
    return block


@pytest.mark.parametrize("seed", range(60))
def test_random_graphs_keep_their_results(seed):
    rng = np.random.default_rng(seed)
    layers, blobs = [], ["x"]
    for index in range(8):
        layers += random_block(rng, index, blobs)
        blobs += layers[-1].outputs
    optimized(*layers, keep=[blob for blob in blobs if rng.random() < 0.15])


def random_branch(rng, channels, earlier):
    """Layers that keep the blob's shape, at a channel count that ncnn's packs do not fit."""

    def mix(inputs=channels, **params):
        return conv(channels=inputs, num_output=channels, bias_term=1, **params)

    other, window = str(rng.choice(earlier)), {"kernel_w": 3, "pad_left": 1}
    halves = layer("Slice", slices=[-233, -233])
    halves.outputs = left, right = [f"{earlier[-1]}_{side}" for side in ("left", "right")]
    blocks = [
        [mix()],
        [mix(activation_type=rng.choice([1, 4]), **window)],
        [mix(kind="ConvolutionDepthWise", group=channels, **window)],
        [mix(kind="Deconvolution", **window)],
        [mix(**window), binary("ADD", ".", other)],
        [binary(rng.choice(["ADD", "MUL", "MAX"]), ".", other), layer("Sigmoid")],
        [layer("Concat", [".", other]), mix(2 * channels)],
        [layer("ShuffleChannel", group=2, reverse=rng.integers(2))],
        [halves, layer("Concat", [left, right][:: rng.choice([1, -1])])],
        [
            halves,
            layer("Swish", [right]),
            layer("Concat", [left, right, "."]),
            mix(channels * 3 // 2),
        ],
        [layer("Pooling", kernel_w=3, pad_left=1)],
        [layer("Permute", order_type=1), layer("ReLU"), layer("Permute", order_type=1)],
    ]
    return blocks[rng.integers(len(blocks))]


@pytest.mark.parametrize("seed", range(60))
def test_random_graphs_keep_their_results_through_all_rewrites(seed):
    rng = np.random.default_rng(seed)
    channels = int(rng.choice([12, 14, 22, 28]))
    layers, blobs = [conv(num_output=channels, output="start")], ["start"]
    for index in range(6):
        layers += random_branch(rng, channels, blobs)
        layers[-1].outputs = [f"block{index}"]
        blobs += layers[-1].outputs
    keep = [blob for blob in blobs if rng.random() < 0.1]
    options = Options(for_int8=seed % 2 == 0)
    checked(chain(*layers, conv(channels=channels)), keep=keep, options=options)


def test_it_counts_what_it_did():
    graph = chain(conv(), batch_norm(), scalar("MUL", 2), layer("ReLU"))
    counts = {"scales and shifts folded into the layer before": 2, "activations fused": 1}
    assert optimize_and_count(graph)[1] == counts


def test_outputs_keep_their_order():
    heads = (conv(output="a"), conv(inputs=["x"]), layer("ReLU"), layer("ReLU", ["a"]))
    graph = chain(*heads)
    assert optimize(graph).output_names == graph.output_names == ["blob2", "blob3"]


def test_an_unknown_kept_blob_is_refused():
    with pytest.raises(ModelError, match="no blob blob9"):
        optimize(chain(conv()), ["blob9"])


def test_the_manual_lists_every_pass():
    page = (ROOT / "docs" / "optimize.md").read_text(encoding="utf-8")
    assert [name for name in PASSES if f"| {name} |" not in page] == []


@needs_corpus
# enet's result is undefined in ncnn: it adds blobs of different shapes.
@pytest.mark.parametrize("name", [name for name in ncnn_model_names() if name != "enet"])
def test_real_models_keep_their_results(name):
    graph, facts = load_graph(model_path(name)), about(name)
    result = optimize(graph)
    assert result.input_names == graph.input_names
    assert result.output_names == graph.output_names
    assert encode_ncnn(optimize(result))[1] == encode_ncnn(result)[1]
    stated = facts.get("input_shapes") or {facts["inputs"][0]: facts["shape"]}
    # The others take any size, so a small one saves time and is not the size they were made at.
    fixed = "input_shapes" in facts or name.startswith(("crnn", "ppocrv5_rec"))
    inputs = {
        blob: noise((c, h, w) if fixed else (c, 64, 96)) for blob, (w, h, c) in stated.items()
    }
    # On noise, a list of detections is empty: compare what it is made from.
    ends = [graph.producer(blob) for blob in graph.output_names]
    blobs = [b for x in ends for b in (x.inputs if x.shape_follows_data else x.outputs)]
    expected, actual = (run_wheel(model, inputs, blobs) for model in (graph, result))
    for blob in blobs:
        assert_close(actual[blob], expected[blob])
