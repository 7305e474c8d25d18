"""What `compare` returns."""

from ..reports.findings import Findings
from ..reports.summary import summarize


class Comparison(Findings):
    """`print` gives the summary, `to_json` all figures, and `to_html` the report."""

    def to_html(self) -> str:
        # Matplotlib is slow to import.
        from ..reports.page import render_page

        return render_page(self)

    def __str__(self) -> str:
        return summarize(self)
