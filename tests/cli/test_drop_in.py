"""ncnn2table and ncnn2int8, as users call them."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from ncnnq.cli.dropin import ncnn2int8, ncnn2table
from ncnnq.quant import calibrate
from ncnnq.quant.plan.table import format_table
from ncnnq.runtime import load_graph, write_ncnn
from ncnnq.runtime.layer import LAYER_TYPES
from ncnnq.runtime.layers.matrix import Gemm
from ncnnq.runtime.layers.recurrent import LSTM, Embed
from ncnnq.runtime.preprocess import Preprocessing
from support.graphs import graph_of
from support.pipeline import arrays, conv, invoke, keeping_float, save_pictures, small_model, sqnr
from support.wheel import extract, load_wheel

SETTINGS = Preprocessing((16, 12, 3), (104, 117, 123), (0.5, 0.25, 0.125), "BGR")
KEYS = "mean=[104,117,123] norm=[0.5,0.25,0.125] shape=[16,12,3] pixel=BGR"


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_ncnn(small_model(), "m.param")
    Path("list.txt").write_text("\n".join(map(str, save_pictures(Path("images")))))


def table(line):
    return invoke(ncnn2table.app, *line.split())


def int8(line):
    return invoke(ncnn2int8.app, *line.split())


def files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def sqnr_in_ncnn(inputs, output="out"):
    actual, expected = (extract(load_wheel(p), inputs, [output]) for p in ("q.param", "m.param"))
    return sqnr(actual[output], expected[output])


@pytest.mark.parametrize(
    "arguments",
    [
        f"list.txt m.table {KEYS} thread=2 type=0",
        "images m.table mean=[ 104, 117 ,123 ] norm=[1/2.f,0.25f,.125] pixel=bgr",
        "images m.table preset=caffe norm=0.5,0.25,0.125",
    ],
)
def test_spellings_give_one_table(arguments):
    result = table(f"m.param m.bin {arguments} method=kl")
    graph = small_model()
    expected = format_table(graph, calibrate(graph, "images", SETTINGS, method="kl"))
    assert Path("m.table").read_text() == expected
    assert "4 images, BGR, stretch to 16x12" in result.stderr
    assert "values from -52 to 75.5" in result.stderr
    assert result.stdout.split()[:5] == ["layer", "max", "threshold", "scale", "clipped"]


@pytest.mark.parametrize("method", ["", "method=eq", "method=aciq"])
def test_from_images_to_a_model_that_ncnn_runs(method):
    assert table(f"m.param m.bin list.txt m.table {KEYS} {method}").exit_code == 0
    assert int8("m.param m.bin q.param q.bin m.table").exit_code == 0
    assert sqnr_in_ncnn({"data": SETTINGS.load("images/0.png")}) > 20


def test_the_converter_says_why_layers_stay_float():
    table(f"m.param m.bin list.txt m.table {KEYS} method=kl")
    Path("m.table").write_text(Path("m.table").read_text().replace("first_", "#first_"))
    assert int8("m.param m.bin q.param q.bin m.table --keep-float Inner*").stdout.startswith(
        "int8: 2 of 4 layers (1 ConvolutionDepthWise, 1 Convolution); 1 of them hand int8 "
        "straight to the next\nfloat: first: the table has no row first_param_0\n"
        "float: fc: kept float on request\n"
    )


def test_a_list_and_settings_for_each_input():
    write_ncnn(
        graph_of(conv("a", "x", 3, 2), conv("b", "y", 1, 2), conv("c", "z", 2, 2)), "m.param"
    )
    Path("list.txt").rename("cats, dogs.txt")
    np.save("z.npy", np.full((4, 2, 3, 5), 2.0))
    keys = "shape=[8,8,3],[6,0,1],[5,3,2] pixel=RGB,GRAY,RAW norm=[1,1,1], [0.5], [1] method=minmax"
    lists = "cats, dogs.txt,images,z.npy"
    result = invoke(ncnn2table.app, "m.param", "m.bin", lists, "m.table", *keys.split())
    assert "input y: 4 images, GRAY, resize to a width of 6, mean 0, norm 0.5" in result.stderr
    assert Path("m.table").read_text().endswith("c 63.5\n")


def test_sequence_layers_need_no_list():
    graph = graph_of(
        Embed("embed", ["ids"], ["words"], num_output=8, input_dim=20, weight_data_size=160),
        LSTM("lstm", ["words"], ["states"], num_output=8, weight_data_size=256),
        Gemm("gemm", ["states"], ["out"], constantB=1, constantN=4, constantK=8),
    )
    write_ncnn(graph, "m.param")
    assert table("m.param m.bin m.table").exit_code == 0
    keys = [line.split()[0] for line in Path("m.table").read_text().splitlines()]
    assert keys == ["embed_param_0", "lstm_param_0", "lstm_param_1"]
    assert "ncnn: 20241226 or newer" in int8("m.param m.bin q.param q.bin m.table").stdout
    assert sqnr_in_ncnn({"ids": np.arange(9, dtype=np.int32)}) > 25

    def int8_names(options):
        assert int8(f"m.param m.bin q.param q.bin {options}").exit_code == 0
        return [x.name for x in load_graph("q.param") if x.is_int8]

    assert int8_names("m.table") == ["embed", "lstm", "gemm"]
    assert int8_names("m.table --keep-float LSTM --keep-float GRU") == ["embed", "gemm"]
    assert int8_names("") == ["gemm"]
    plan = keeping_float(calibrate(graph), ["gemm"], "too noisy")
    Path("m.table").write_text(format_table(graph, plan))
    assert int8_names("m.table") == ["embed", "lstm"]


@pytest.mark.parametrize(
    ("command", "line", "message"),
    [
        (table, "m.bin m.param list.txt m.table", "m.bin"),
        (table, "m.param m.bin m.table list.txt", "not a table"),
        (table, "m.param m.bin list.txt", "not a table"),
        (table, "m.param m.bin list.txt list.txt", "also an input"),
        (table, "m.param m.bin list.txt images/0.png", "in the place of OUT_TABLE"),
        (table, "m.param m.bin list.txt no/m.table", "cannot write"),
        (table, "m.param m.bin nowhere.txt m.table", "nowhere.txt"),
        (table, "m.param m.bin m.table", "give a LIST"),
        (table, "m.param m.bin images list.txt m.table", "expected [LIST,...] OUT_TABLE"),
        (table, "m.param m.bin list.txt m.table meen=[1]", "did you mean mean?"),
        (table, "m.param m.bin list.txt m.table method=kld", "did you mean kl?"),
        (table, "m.param m.bin list.txt m.table pixel=BGR kl", "expected KEY=VALUE"),
        (table, "m.param m.bin list.txt m.table mean=[1 2 3]", "between commas"),
        (table, "m.param m.bin list.txt m.table norm=[0,5,0,5,0,5]", "norm"),
        (table, "m.param m.bin list.txt m.table mean=[1],[2]", "2 times for 1 input"),
        (table, "m.param m.bin list.txt m.table thread=-1", "thread count"),
        (table, "m.param m.bin list.txt m.table norm=1 scheduler=unused", "use the Dask scheduler"),
        (table, "m.param m.bin list.txt m.table norm=1 type=1", "type=1"),
        (table, "m.param m.bin list.txt m.table norm=1 shape=[9,9,3] method=kl", ".png: layer fc"),
        (
            table,
            "m.param m.bin list.txt m.table norm=1 shape=[16,12,1] method=kl",
            "3 channels",
        ),
        (table, "m.param m.bin list.txt m.table shape=[99999,99999,3]", "is over"),
        (table, "m.param m.bin list.txt m.table --plugin none.py", "none.py"),
        (int8, "m.param m.bin m.param m.bin m.table", "also an input"),
        (int8, "m.param m.bin q.bin q.param m.table", "in the place of OUT_PARAM"),
        (int8, "m.param m.bin q.param m.table", "in the place of OUT_BIN"),
        (int8, "m.param m.bin q.param q.bin", "give a table"),
        (int8, "m.param m.bin q.param q.bin list.txt", "list.txt:1"),
        (int8, "m.param m.bin q.param q.bin m.table --keep-float frist", "did you mean first?"),
        (int8, "m.param m.bin q.param q.bin m.table --keep-blob frist", "did you mean first?"),
    ],
)
def test_a_mistake_gets_one_message_and_touches_nothing(command, line, message):
    graph = small_model()
    Path("m.table").write_text(format_table(graph, calibrate(graph, arrays(1), method="minmax")))
    before = files()
    result = command(line)
    assert result.exit_code == 1
    assert message in result.stderr.split("error: ")[1]
    assert files() == before


@pytest.mark.parametrize("method", ["kl", "auto"])
def test_corrupt_images_are_listed_or_skipped(method):
    for name in ("1.png", "9.jpg"):
        Path("images", name).write_text("damaged")
    message = table(f"m.param m.bin images m.table norm=1 method={method}").stderr
    assert "1.png" in message and "9.jpg" in message
    assert not Path("m.table").exists()
    result = table(f"m.param m.bin images m.table norm=1 method={method} --skip-bad")
    assert result.exit_code == 0
    assert "skipped" in result.stderr and "3 images" in result.stderr


def test_ctrl_c_leaves_no_file(monkeypatch):
    def interrupted(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr(ncnn2table, "calibrate", interrupted)
    before = files()
    assert table("m.param m.bin images m.table norm=1").exit_code == 130
    assert files() == before


def test_a_plugin_registers_a_layer():
    text = Path("m.param").read_text().replace("5 5", "6 6", 1)
    Path("m.param").write_text(text + "Halve halve 1 1 out half\n")
    assert "--plugin" in table("m.param m.bin images m.table norm=1 method=kl").stderr
    Path("halve.py").write_text(
        "from ncnnq.runtime import Layer, register\n"
        "@register\n"
        "class Halve(Layer):\n"
        "    def forward(self, x):\n"
        "        return x / 2\n"
    )
    try:
        assert (
            table("m.param m.bin images m.table norm=1 method=kl --plugin halve.py").exit_code == 0
        )
    finally:
        LAYER_TYPES.pop("Halve", None)
    Path("halve.py").write_text("import os\nos.halve\n")
    message = table("m.param m.bin images m.table norm=1 --plugin halve.py").stderr
    assert "halve.py:2: the plugin failed: AttributeError" in message


def test_starting_a_command_imports_no_heavy_library():
    code = (
        "import sys, ncnnq.cli.main, ncnnq.cli.dropin.ncnn2table, ncnnq.cli.dropin.ncnn2int8;"
        "print({'onnx', 'scipy', 'llvmlite', 'rich'} & sys.modules.keys())"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
