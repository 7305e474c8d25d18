"""Rewrite the table in ncnn-builds.md from the rules: `python docs/rule_table.py`."""

from pathlib import Path

from ncnnq.runtime.compatibility.rules import RULES

PAGE = Path(__file__).with_name("ncnn-builds.md")
HEADER = "| construct | builds | what happens | what ncnnq does |\n| --- | --- | --- | --- |\n"


def current_page() -> str:
    """The page as it should be. The table is its last part."""
    rows = (f"| {x.construct} | {x.builds} | {x.fault} | {x.remedy.description} |\n" for x in RULES)
    return PAGE.read_text(encoding="utf-8").partition(HEADER)[0] + HEADER + "".join(rows)


if __name__ == "__main__":
    PAGE.write_text(current_page(), encoding="utf-8", newline="\n")
