"""ONNX's own cases: each passes in stock ncnn or is refused, and the docs have the counts."""

import runpy

import onnx
import pytest

from ncnnq.runtime.formats.onnx import OPERATORS
from support.corpus import ROOT
from support.node_cases import cases_by_operator, refusals


@pytest.mark.parametrize("name", sorted(OPERATORS))
def test_no_case_gives_a_wrong_result(name):
    for case, refusal in zip(cases_by_operator()[name], refusals(name), strict=True):
        assert "malformed" not in (refusal or ""), case.name
        assert "failed its check" not in (refusal or ""), case.name


def test_the_operator_table_is_current():
    script = runpy.run_path(str(ROOT / "docs" / "operator_table.py"))
    page = script["PAGE"].read_text(encoding="utf-8")
    if f"onnx {onnx.__version__}" not in page:
        pytest.skip("the table counts the cases of another onnx release")
    assert page == script["current_page"](), "run docs/operator_table.py"
