"""Rewrite the table in onnx.md from the registry and ONNX's node cases.

It needs the `test` extra: `PYTHONPATH=tests python docs/operator_table.py`.
"""

from pathlib import Path

import onnx

from ncnnq.runtime.formats.onnx import OPERATORS
from support.node_cases import refusals

PAGE = Path(__file__).with_name("onnx.md")
HEADER = "| operator | cases that pass | cases |\n| --- | --- | --- |\n"


def current_page() -> str:
    """The page as it should be. The table is its last part."""
    counts = {name: (refusals(name).count(None), len(refusals(name))) for name in sorted(OPERATORS)}
    passed, total = map(sum, zip(*counts.values(), strict=True))
    counts[f"**all {len(counts)}, with onnx {onnx.__version__}**"] = (passed, total)
    rows = (f"| {name} | {good} | {count} |\n" for name, (good, count) in counts.items())
    return PAGE.read_text(encoding="utf-8").partition(HEADER)[0] + HEADER + "".join(rows)


if __name__ == "__main__":
    PAGE.write_text(current_page(), encoding="utf-8", newline="\n")
