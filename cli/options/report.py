"""The option that writes an HTML report."""

from pathlib import Path

from ...runtime.errors import DataError


def check_report_name(html: Path) -> Path:
    """A report must not replace a file of another kind, such as the labels."""
    if html.suffix.lower() not in (".html", ".htm"):
        raise DataError(f"{html}: the report's name must end in .html")
    return html
