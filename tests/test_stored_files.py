"""What 0.1.0 wrote still opens, and means what it meant."""

import json

import pytest

from ncnnq.cli.main import app
from ncnnq.quant import compare, read_table
from ncnnq.quant.record import read_record
from ncnnq.runtime import load_graph
from support.corpus import DATA, ROOT
from support.pipeline import invoke

OLD = DATA / "0.1.0"


def test_the_record_is_read_whole():
    stored = json.loads((OLD / "small.int8.ncnnq.json").read_text())
    again = json.loads(read_record(OLD / "small.int8.ncnnq.json").to_json())
    assert {key: again[key] for key in stored} == stored


def test_the_model_compares_with_its_recorded_preprocessing():
    result = compare(DATA / "small.param", OLD / "small.int8.param", ROOT / "calibration_data")
    assert result.preprocessing["data"].mean == (127.5,)
    assert result.metrics["sqnr_db"] == pytest.approx(52.1, abs=0.5)


def test_the_table_is_read():
    plan = read_table(load_graph(DATA / "small.param"), OLD / "small.table")
    rows = {
        key: scales
        for key, *scales in map(str.split, (OLD / "small.table").read_text().splitlines())
    }
    assert 2 * len(plan.int8_layers) == len(rows)
    for name, decision in plan.int8_layers.items():
        assert decision.input_scale == pytest.approx(float(rows[name][0]))


def test_inspect_gives_the_same_json():
    found = json.loads(invoke(app, "inspect", OLD / "small.int8.param", "--json").stdout)
    stored = json.loads((OLD / "small.inspect.json").read_text())
    assert {key: found[key] for key in stored} == stored
