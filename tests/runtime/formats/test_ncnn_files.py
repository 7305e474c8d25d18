import io
import random

import numpy as np
import pytest

from ncnnq.runtime import NcnnqError, Net, read_ncnn, write_ncnn
from ncnnq.runtime.formats import encode_ncnn
from ncnnq.runtime.formats.param import read_param
from ncnnq.runtime.layer import FLOAT_MAX, layer_type
from support.corpus import model_path, ncnn_model_names, needs_corpus
from support.graphs import graph_of, noise
from support.wheel import extract, load_wheel, run_wheel

PARAM = """7767517
4 5
Input data 0 1 x 0=6 1=6 2=1
Convolution conv 1 1 x a 0=1 1=3 4=1 5=1 6=9 9=3 -23310=2,0.0,6.0
Split fork 1 2 a b c
BinaryOp add 2 1 b c y 0=0
"""
WEIGHT = np.linspace(-1, 1, 9, dtype=np.float32)
BIAS = np.float32([0.25]).tobytes()
BIN = bytes(4) + WEIGHT.tobytes() + BIAS
X = noise((1, 6, 6))


def tag(number):
    return number.to_bytes(4, "little")


@pytest.mark.parametrize(
    "weight",
    [
        tag(0) + WEIGHT.tobytes(),
        tag(0x0002C056) + WEIGHT.tobytes(),
        tag(0x01306B47) + WEIGHT.astype("<f2").tobytes() + bytes(2),
        tag(1) + np.resize(WEIGHT[::-1], 256).tobytes() + bytes(range(8, -1, -1)) + bytes(3),
    ],
    ids=["fp32", "tagged fp32", "fp16", "codebook"],
)
def test_every_weight_storage(tmp_path, weight):
    param = tmp_path / "m.param"
    param.write_text(PARAM)
    param.with_suffix(".bin").write_bytes(weight + BIAS)
    net = Net.load(param)
    np.testing.assert_array_equal(net.graph.producer("a").weights["weight"].ravel(), WEIGHT)
    expected = extract(load_wheel(param), {"x": X}, ["y"])["y"]
    np.testing.assert_allclose(net.run({"x": X})["y"], expected, atol=1e-5)


@pytest.mark.parametrize(
    "text",
    [
        PARAM.replace("-23310=2,0.0,6.0", "10=0.0,6.0"),
        PARAM.replace("-23310=2,0.0,6.0", "10=0,6,"),
        PARAM.replace("\n", "\r\n"),
        PARAM.replace("\n", "  \n\n"),
        PARAM.replace(" ", "\t"),
        PARAM.replace("4 5", "4 99"),
        PARAM.rstrip(),
        "\ufeff" + PARAM,
    ],
)
def test_files_as_people_save_them(text):
    expected = encode_ncnn(read_ncnn(PARAM.encode(), BIN))
    assert encode_ncnn(read_ncnn(io.StringIO(text, newline=""), io.BytesIO(BIN))) == expected


@pytest.mark.parametrize("name", ["123", "n" * 250, "卷积", "fork"])
def test_odd_and_repeated_layer_names(name):
    graph = read_ncnn(PARAM.replace(" conv ", f" {name} ").encode(), BIN)
    assert read_ncnn(*encode_ncnn(graph)).producer("a").name == name
    np.testing.assert_allclose(Net(graph).run({"x": X})["y"], run_wheel(graph, {"x": X})["y"], 1e-5)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("7767517", "7767518", "not an ncnn .param"),
        ("4 5", "5 5", "param:2: it declares 5 layers, but 4"),
        ("4 5", "99999999 5", "layer count must be"),
        ("Convolution", "Convolutoin", r"param:4: unknown .*did you mean Convolution\?"),
        ("1 1 x a", "1 1 z a", "param:4: layer conv.*no earlier layer makes its input z"),
        ("1 1 x a", "1 1 y a", "param:4: layer conv.*cycle"),
        ("b c y", "b c a", "param:6: layer add.*already made by layer conv"),
        ("2 1 b c y 0=0", "2 1 b", "param:6: layer add.*fewer blobs"),
        ("6=9", "6=10", "param:4: layer conv.*10 weights do not make"),
        ("1=3", "1=3.5", "kernel_w .* whole number"),
        ("=2,0.0,6.0", "=2,0,0,6,0", "declares 2 values, but has 4"),
        ("5=1", "5=1 40=1", "keys run from"),
        ("9=3", "9=8", "unknown activation_type"),
        ("6=9", "6=2147483637", "too short"),
    ],
)
def test_a_bad_param_is_refused(old, new, message):
    with pytest.raises(NcnnqError, match=message):
        read_ncnn(PARAM.replace(old, new).encode(), BIN)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (BIN[:-4], "too short.* bias of layer conv"),
        (b"", "too short.* weight of layer conv"),
        (BIN + bytes(8), "too long.* 8 bytes.* layer conv"),
    ],
)
def test_a_bin_of_the_wrong_length_is_refused(content, message):
    with pytest.raises(NcnnqError, match=message):
        read_ncnn(PARAM.encode(), content)


def test_swapped_files_are_named():
    with pytest.raises(NcnnqError, match=r"Is this the \.param file"):
        read_ncnn(BIN, PARAM.encode())


@pytest.mark.parametrize("number", [1 / 6, -1.2345678e-30, 3.0, 1e10, -FLOAT_MAX, np.inf, 1e-7])
def test_stock_ncnn_reads_our_numbers_exactly(number):
    graph = graph_of(layer_type("BinaryOp")("add", ["x"], ["y"], with_scalar=1, b=number))
    assert max(map(len, encode_ncnn(graph)[0].split())) <= len("2=") + 15
    assert run_wheel(graph, {"x": np.float32([0])})["y"][0] == np.float32(min(number, FLOAT_MAX))


def test_unknown_keys_and_strings_are_kept():
    text = PARAM.replace("c y 0=0", 'c y 0=0 20="a b" 21=word 22=1.5 23=1,2 31=64')
    params = read_param(encode_ncnn(read_ncnn(text.encode(), BIN))[0]).producer("y").params
    assert params == {0: 0, 20: "a b", 21: "word", 22: 1.5, 23: (1, 2), 31: 64}


@pytest.mark.parametrize(("gain", "size"), [(1, 28), (1e6, 44), (1e-25, 44)])
def test_fp16_is_used_only_where_the_weights_survive_it(tmp_path, gain, size):
    graph = read_ncnn(PARAM.encode(), bytes(4) + (WEIGHT * np.float32(gain)).tobytes() + BIAS)
    write_ncnn(graph, tmp_path / "m.param", fp16=True)
    assert (tmp_path / "m.bin").stat().st_size == size


@needs_corpus
@pytest.mark.parametrize("name", ncnn_model_names())
def test_real_models_are_written_without_loss(name):
    graph = read_ncnn(model_path(name), model_path(name).with_suffix(".bin"))
    for before, after in zip(graph, read_ncnn(*encode_ncnn(graph)), strict=True):
        assert (repr(before), before.params) == (repr(after), after.params)
        np.testing.assert_equal(before.weights, after.weights)


def test_damaged_files_run_or_are_refused():
    rng, outcomes = random.Random(0), set()
    words = [
        "0",
        "1",
        "2",
        "-1",
        "-233",
        "9",
        "70000",
        "2147483647",
        "1e39",
        "x",
        "=",
        ",",
        "\n",
        "",
    ]
    for _ in range(1500):
        text, content = PARAM, bytearray(BIN)
        at = rng.randrange(8, len(text))
        if rng.random() < 0.5:
            text = text[:at] + rng.choice(words) + text[at + rng.randrange(3) :]
        else:
            text = text.replace(" 9=3", f" 9=3 {rng.randrange(20)}={rng.choice(words)}")
        content[rng.randrange(len(content))] = rng.randrange(256)
        try:
            net = Net(read_ncnn(text.encode(), content), threads=1)
            net.run(dict.fromkeys(net.input_names, X))
            outcomes.add("ran")
        except NcnnqError:
            outcomes.add("refused")
    assert outcomes == {"ran", "refused"}
