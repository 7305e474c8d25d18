import re

from typer.testing import CliRunner

from ncnnq.cli.main import app
from ncnnq.quant import calibrate
from ncnnq.quant.analysis.timing import interleaved_medians
from ncnnq.quant.convert import convert
from ncnnq.runtime import write_ncnn
from ncnnq.runtime.layers.convolution import Convolution
from support.graphs import graph_of, noise


def test_models_are_timed_in_both_engines(tmp_path):
    graph = graph_of(
        Convolution("stem", ["x"], ["y"], num_output=8, kernel_w=1, weight_data_size=24)
    )
    paths = [str(tmp_path / name) for name in ("float.param", "int8.param")]
    write_ncnn(graph, paths[0])
    write_ncnn(convert(graph, calibrate(graph, [noise((3, 9, 9))], method="kl")), paths[1])

    result = CliRunner().invoke(app, ["bench", *paths, "--shape", "16,8,3", "--seconds", "0"])
    assert result.exit_code == 0, result.output
    assert re.findall(r"stem +Convolution +(\w+)", result.output) == ["float", "int8"]
    assert re.search(r"int8\.param +stock ncnn +[\d.]+ \([\d.]+x\) +ncnnq's own", result.output)
    assert "on 1 thread\n" in result.output
    assert "int8.param: in stock ncnn on this CPU, int8 is" in result.output

    result = CliRunner().invoke(app, ["bench", paths[0]])
    assert result.exit_code == 1
    assert "give --shape" in result.output


def test_contenders_take_turns():
    calls = []
    interleaved_medians({name: lambda name=name: calls.append(name) for name in "ab"}, 0, turns=2)
    assert "".join(calls) == "aaabbbaaabbb"
