import runpy

from support.corpus import ROOT


def test_the_manual_has_the_table():
    script = runpy.run_path(str(ROOT / "docs/rule_table.py"))
    assert script["PAGE"].read_text(encoding="utf-8") == script["current_page"]()
