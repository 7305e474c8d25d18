import random

import numpy as np
import pytest

from ncnnq.quant import calibrate, read_table
from ncnnq.quant.convert import convert
from ncnnq.quant.plan.table import format_table
from ncnnq.runtime import DataError, ModelError, NcnnqError, Net
from support.graphs import graph_of
from support.pipeline import arrays, conv, layer_named, small_model

MODEL = small_model()
PLAN = calibrate(MODEL, arrays(3), method="minmax")
TABLE = format_table(MODEL, PLAN)
ROWS = dict(line.split(" ", 1) for line in TABLE.splitlines())


def with_rows(**changes):
    return "".join(f"{key} {row}\n" for key, row in (ROWS | changes).items() if row is not None)


def read(text, graph=MODEL):
    return read_table(graph, text.encode())


def test_rows_come_in_upstreams_order_and_scales_survive():
    names = ["first", "depthwise", "last", "fc"]
    assert list(ROWS) == [f"{name}_param_0" for name in names] + names
    for name, decision in read(TABLE).layers.items():
        assert decision.input_scale == PLAN.layers[name].input_scale
        np.testing.assert_array_equal(decision.weight_scales, PLAN.layers[name].weight_scales)


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + TABLE.replace("\n", " \r\n\r\n"),
        TABLE.replace(" ", "\t ").rstrip(),
        "# scales\n" + TABLE.replace("\n", " # checked\n"),
        "\n".join(reversed(TABLE.splitlines())),
        TABLE + TABLE,
    ],
)
def test_tables_as_people_save_them(text):
    assert format_table(MODEL, read(text)) == TABLE


@pytest.mark.parametrize("name", ["123", "n" * 250, "卷积", "#1", "a_param_b"])
def test_unusual_layer_names(name):
    graph = small_model()
    layer_named(graph, "last").name = name
    table = TABLE.replace("last", name)
    assert format_table(graph, read(table, graph)) == table


@pytest.mark.parametrize("row", ["depthwise_param_0 ", "depthwise "])
def test_commenting_out_a_row_leaves_only_that_layer_float(row):
    reasons = read(TABLE.replace(row, f"#{row}")).float_reasons
    assert reasons == {"depthwise": f"the table has no row {row.strip()}"}


@pytest.mark.parametrize("word", ["inf", "0.000000", "-nan", "-nan(ind)", "1e99"])
def test_unusable_weight_scales_come_from_the_weights(word):
    row = " ".join([word, *ROWS["last_param_0"].split()[1:]])
    assert format_table(MODEL, read(with_rows(last_param_0=row))) == TABLE


def test_unusable_input_scales():
    plan = read(with_rows(first="inf", last="0.000000", fc="70000"))
    assert plan.layers["first"].input_scale == 127
    assert list(plan.float_reasons) == ["last", "fc"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (with_rows(lost="1"), r"table:9: .* row lost \(did you mean last"),
        (with_rows(last_param_0="1 2 3"), "table:3: .* has 3 scales, but its layer takes 4"),
        (with_rows(fc=""), "table:8: .* has 0 scales"),
        (TABLE.replace(".", ","), "table:1: .* write decimals with a point"),
        (with_rows(fc="-2"), "table:8: .* negative"),
        (with_rows(fc="nan"), "table:8: .* NaN"),
        (with_rows(fc="1_0"), "table:8: .* not a number"),
        (TABLE + "fc 2\n", "table:9: fc has other scales at table:8"),
    ],
)
def test_faults_name_their_line(text, message):
    with pytest.raises(DataError, match=message):
        read(text)


def test_a_table_for_other_weights_is_refused_but_one_bold_row_is_not():
    graph = small_model()
    for count, name in enumerate(["first", "last", "fc"], start=1):
        layer_named(graph, name).weights["weight"] *= 20
        if count < 3:
            assert len(read(TABLE, graph).int8_layers) == 4
    with pytest.raises(DataError, match="3 of 4 layers, from first on"):
        read(TABLE, graph)


def test_a_layer_named_like_a_weight_row_is_refused():
    graph = graph_of(conv("a", "data", 3, 1), conv("a_param_0", "a", 1, 1))
    with pytest.raises(ModelError, match="cannot tell"):
        read("", graph)


@pytest.mark.filterwarnings("error")
def test_damaged_tables_are_refused_or_run():
    rng = random.Random(0)
    pieces = [b"", b" ", b"\n", b"#", b"-", b"e", b"e35", b"e-44", b"0", b"inf", b"\xff", b"\0"]
    accepted = 0
    for trial in range(600):
        content = bytearray(TABLE.encode())
        for _ in range(rng.randint(1, 3)):
            start = rng.randrange(len(content))
            content[start : start + rng.choice([0, 1, 4, 30])] = rng.choice(pieces)
        try:
            int8 = convert(MODEL, read_table(MODEL, content))
        except NcnnqError:
            continue
        accepted += 1
        assert all(np.isfinite(x).all() for layer in int8 for x in layer.weights.values())
        if trial % 10 == 0:
            assert Net(int8, threads=1).run({"data": arrays(1)[0]})["out"].shape == (5,)
    assert 0 < accepted < 600
