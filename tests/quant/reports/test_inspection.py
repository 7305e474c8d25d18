from ncnnq.quant import calibrate
from ncnnq.quant.convert import convert
from ncnnq.quant.reports.inspection import inspect_graph
from support.graphs import graph_of
from support.pipeline import arrays, conv, keeping_float, small_model


def test_shapes_work_bytes_and_transitions():
    graph = small_model()
    plan = keeping_float(calibrate(graph, arrays(2), method="minmax"), ["last"], "asked")
    result = inspect_graph(convert(graph, plan))
    work = [0, 8 * 27 * 192, 8 * 9 * 192, 4 * 8 * 192, 5 * 4 * 192]
    assert (result.inputs, result.outputs) == ({"data": (3, 12, 16)}, {"out": (5,)})
    assert [layer.multiply_adds for layer in result.layers] == work
    assert result.int8_share == (sum(work) - work[3]) / sum(work)
    # The weights; then a bias and a scale for each filter, and two more scales.
    assert result.layers[1].bytes == 8 * 27 + 4 * (8 + 8 + 2)
    assert [(x.precision, x.quantizes, x.dequantizes) for x in result.layers[1:]] == [
        ("int8", True, False),
        ("int8", False, True),
        ("float", False, False),
        ("int8", True, True),
    ]
    assert "2 transitions from float to int8, 2 back" in str(result)


def test_without_an_input_size_the_rest_is_still_listed():
    graph = graph_of(conv("only", "data", 3, 2))
    assert inspect_graph(graph).outputs == {"only": None}
    assert inspect_graph(graph).layers[1].bytes == 4 * (6 + 2)
    assert inspect_graph(graph, {"data": (3, 5, 7)}).multiply_adds == 6 * 35
